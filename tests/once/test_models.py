"""What the model can do, through ``fedrf.fit``."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import fedrf
from fedrf.once import discriminant
from tests.once.exchange import config, fit, wide

NAMES = ("a", "b", "target")


def drawn(make, rows=2000, names=NAMES):
    randoms = map(np.random.default_rng, range(len(names)))
    return {
        name: (x := random.normal(size=(rows, 3)), make(x, random)) for name, random in zip(names, randoms, strict=True)
    }


def chance(x):
    return 1 / (1 + np.exp(3 - x[:, 0] ** 2 - 1.5 * x[:, 1]))


@pytest.mark.parametrize(("names", "rule"), [(NAMES, "leaving sources out"), (NAMES[1:], "folds of the source")])
def test_probabilities_of_a_rare_class_are_the_true_ones(names, rule):
    arrays = drawn(lambda x, random: (random.random(len(x)) < chance(x)).astype(int), 4000, names)
    result, x = fit(arrays), arrays["target"][0]
    predicted = result.model(torch.from_numpy(x)).softmax(1)[:, 1].numpy()
    assert np.abs(predicted - chance(x)).mean() < 0.035
    assert predicted.mean() == pytest.approx(chance(x).mean(), abs=0.015)
    assert result.summary["one_round"]["chosen_by"] == rule


def test_probabilities_of_several_classes_are_calibrated():
    arrays = drawn(lambda x, random: (1.5 * x + [1, 0, -1] + random.gumbel(size=x.shape)).argmax(1))
    assert fit(arrays).summary["target_scores"]["calibration_error"] < 0.04


@pytest.mark.parametrize("names", [NAMES, NAMES[1:]])
def test_noisier_labels_get_a_larger_penalty(names):
    def penalty(noise):
        arrays = drawn(lambda x, random: np.sin(2 * x[:, 0]) + noise * random.normal(size=len(x)), 300, names)
        return fit(arrays, task="regression").summary["one_round"]["penalties"]["ridge"]

    assert penalty(3.0) > 30 * penalty(0.01)


def test_a_regression_finds_an_interaction_far_from_zero():
    arrays = drawn(lambda x, _: 1e9 + np.tanh(x[:, 0]) * np.tanh(x[:, 1]))
    result, (x, y) = fit(arrays, task="regression", num_frequencies=64), arrays["target"]
    r2 = r2_score(y, result.model(torch.from_numpy(x))[:, 0])
    assert r2 > 0.9
    assert result.summary["target_scores"]["r2"] == pytest.approx(r2)
    assert result.target_accuracy is None


def test_the_scores_of_several_labels_are_scikit_learns():
    arrays = drawn(lambda x, random: (x + 0.5 * random.normal(size=x.shape) > [0, 0.5, 1]).astype(int), 500)
    result, (x, y) = fit(arrays, task="multilabel"), arrays["target"]
    logits, scores = result.model(torch.from_numpy(x)).numpy(), result.summary["target_scores"]
    assert scores["auroc"] == pytest.approx(roc_auc_score(y, logits), abs=1e-3)
    assert scores["auroc"] > 0.9
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(f1_score(y, logits > 0, average=average))


def test_wide_rows_gain_from_the_targets_neighbours(monkeypatch):
    arrays = {"a": wide(40, 0), "b": wide(40, 1), "target": wide(400, 2, shift=0.3)}
    assert fit(arrays).target_accuracy > 97
    monkeypatch.setattr(discriminant, "STEPS", ())
    assert fit(arrays).target_accuracy < 90


def test_a_target_without_clusters_is_left_as_the_sources_see_it():
    noise = wide(400, 2, strength=0)
    assert fit({"a": wide(200, 0), "b": wide(200, 1), "target": noise}).summary["one_round"]["adaptation"] == 0


def test_the_source_that_is_like_the_target_counts_most():
    arrays = {"near": wide(200, 0, 0.3), "far": wide(200, 1, -0.3), "target": wide(200, 2, 0.3)}
    summary = fit(arrays).summary
    assert summary["one_round"]["source_weights"]["near"] > 0.7


@pytest.mark.parametrize("columns", [20, 256])
def test_the_targets_labels_play_no_part_and_a_source_may_lack_a_class(columns):
    arrays = {name: wide(90, seed, strength=1) for seed, name in enumerate(NAMES)}
    arrays = {
        name: (x[y > 0 if name == "a" else y >= 0, :columns], y[y > 0 if name == "a" else y >= 0])
        for name, (x, y) in arrays.items()
    }
    x = arrays["target"][0]
    labelled, bare = fit(arrays), fit(arrays | {"target": (x,)})
    assert labelled.target_accuracy > 90
    assert bare.target_accuracy is None
    assert labelled.model(torch.from_numpy(x)).equal(bare.model(torch.from_numpy(x)))


@pytest.mark.parametrize("columns", [20, 256])
def test_a_class_number_that_no_source_has_keeps_its_output(columns):
    arrays = {name: wide(80, seed, strength=1) for seed, name in enumerate(NAMES)}
    result = fit({name: (x[:, :columns], 2 * y) for name, (x, y) in arrays.items()})
    x, y = arrays["target"]
    predicted = result.model(torch.from_numpy(x[:, :columns])).argmax(1).numpy()
    assert (predicted == 2 * y).mean() > 0.9
    assert not (predicted % 2).any()


def test_a_users_extractor_gives_the_features_and_is_not_trained():
    extractor = nn.Sequential(nn.Flatten(), nn.Linear(256, 24), nn.BatchNorm1d(24)).double()
    arrays = {name: wide(80, seed, strength=1) for seed, name in enumerate(NAMES)}
    clients = {
        name: TensorDataset(torch.tensor(x).view(-1, 16, 16), torch.tensor(y)) for name, (x, y) in arrays.items()
    }
    result = fedrf.fit(clients, target="target", extractor=extractor, config=config())
    x, y = clients["target"].tensors
    assert 100 * float((result.model(x).argmax(1) == y).double().mean()) == pytest.approx(result.target_accuracy)
    assert result.target_accuracy > 90
    assert extractor.training
    assert not extractor[2].running_mean.any()


def test_a_source_with_too_few_rows_sends_nothing():
    result = fit({"a": wide(19, 0), "b": wide(80, 1), "target": wide(40, 2)})
    assert list(result.summary["rows"]) == ["b", "target"]
    assert any("a has 19 labelled rows" in warning for warning in result.summary["warnings"])


def test_what_has_no_fixed_features_or_needs_another_method_is_refused():
    images = torch.zeros(30, 3, 8, 8, dtype=torch.uint8), torch.arange(30) % 2
    with pytest.raises(ValueError, match="pretrained --backbone"):
        fit({"a": images, "target": images})
    with pytest.raises(ValueError, match="holdout"):
        config(holdout=0.1)


def test_fit_counts_each_file_once():
    traffic = fit({name: wide(80, seed) for seed, name in enumerate(NAMES)}).summary["traffic"]
    numbers = 2 * (4 * 256 + 40 * 256 + 2 * 256 + 8 * 256)  # The bytes of two sources' means, scatter and moments.
    assert (traffic["other"], numbers < traffic["sketch"] < 1.5 * numbers) == (0, True)
