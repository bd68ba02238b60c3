"""``--target-labels train``, and scores that never rest on trained rows."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedrf
from fedrf.adaptation.few_labels import ModelSample, correct
from tests.federations import QUICK, blobs, clients, fit, same_weights
from tests.support import QUICK as QUICK_FLAGS
from tests.support import patients, refusal, succeed, write_clients

METHODS = ["fedrf-plus", "fedrf-once"]


def swapped(labelled):
    """At the target two classes have changed places, which only labels can tell."""
    x, y = blobs(300, seed=2)
    y = torch.tensor([1, 0, 2])[y]
    return clients(200) | {"target": (x, y.where(torch.arange(300) < labelled, -1))}, x[labelled:], y[labelled:]


@pytest.mark.parametrize("method", METHODS)
def test_a_few_labels_mend_what_no_adaptation_can(method):
    data, x, y = swapped(50)
    result = fit(data, method=method, target_labels="train")
    assert (result.model(x).argmax(1) == y).float().mean() > 0.85
    assert result.summary["target_labels"]["rows"] == result.summary["target_scores"]["rows"] == 50
    assert result.summary["target_labels"]["without"]["accuracy"] < 50 < 80 < result.target_accuracy


@pytest.mark.parametrize("method", METHODS)
def test_by_default_no_label_touches_the_model(method):
    data, _, _ = swapped(50)
    bare = data | {"target": data["target"][:1]}
    assert same_weights(fit(data, method=method).model, fit(bare, method=method).model)


def test_labels_that_the_features_cannot_tell_are_not_scored_as_learned():
    random = torch.Generator().manual_seed(0)
    features, labels = torch.randn(60, 200, generator=random), torch.randint(3, (60,), generator=random)
    outputs = torch.zeros(60, 3)
    found = correct(features, outputs, labels, ModelSample(features, outputs), "classification")
    assert (found.held_out.argmax(1) == labels).float().mean() < 0.5


def test_a_class_that_no_labelled_row_has_is_still_predicted(monkeypatch):
    """The model is right and unsure, so the labels make it surer. The last class lies near the first."""
    truth = torch.arange(400) % 10
    outputs, labelled = torch.eye(10)[truth], (truth < 9).nonzero()[:45, 0]
    features = outputs + 0.02 * torch.randn(400, 10, generator=torch.Generator().manual_seed(0))
    features[truth == 9] = 0.4 * features[truth == 9] + 0.9 * torch.eye(10)[0]

    def recall_of_the_last_class():
        sample = ModelSample(features, outputs)
        found = correct(features[labelled], outputs[labelled], truth[labelled], sample, "classification")
        assert found.weight > 0
        corrected = outputs + features.double() @ found.weights + found.bias
        return float((corrected[truth == 9].argmax(1) == 9).float().mean())

    assert recall_of_the_last_class() > 0.9
    monkeypatch.setattr("fedrf.adaptation.few_labels._stand_ins", lambda *_, **__: labelled[:0])
    assert recall_of_the_last_class() < 0.5


def test_labels_that_add_only_noise_mostly_choose_no_weight():
    def weight(seed):
        random = torch.Generator().manual_seed(seed)
        features, outputs, noise = (torch.randn(60, width, generator=random) for width in (20, 1, 1))
        sample = ModelSample(features, outputs)
        return correct(features, outputs, (outputs + noise).double(), sample, "regression").weight

    assert [weight(seed) for seed in range(20)].count(0) >= 15


@pytest.mark.parametrize("method", ["source-only", "fedrf-once"])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_numbers_and_several_labels_are_learned_too(method, task):
    def site(seed, offset):
        x = torch.randn(120, 3, generator=torch.Generator().manual_seed(seed))
        return x, 100 * (x[:, 0] + offset) if task == "regression" else (x[:, :2] + offset > 0).float()

    data = {"a": site(0, 0), "b": site(1, 0), "target": site(2, 1.5)}
    result = fit(data, method=method, task=task, target_labels="train", local_steps=10)
    x, y = site(3, 1.5)
    outputs = result.model(x).detach()
    if task == "regression":
        assert (outputs[:, 0] - y).abs().mean() < 50
    else:
        assert ((outputs > 0) == y).float().mean() > 0.88


def test_too_few_labels_and_an_own_head_are_refused_by_name():
    with pytest.raises(ValueError, match=r"needs 10 rows or more .* has 4"):
        fit(swapped(4)[0], target_labels="train")
    datasets = {name: TensorDataset(*each) for name, each in clients().items()}
    config = fedrf.Config(**QUICK, target_labels="train")
    with pytest.raises(ValueError, match="one more source"):
        fedrf.fit(datasets, target="target", extractor=nn.Linear(6, 4), head=nn.Linear(4, 3), config=config)


@pytest.mark.parametrize("method", METHODS)
def test_evaluate_leaves_out_the_rows_that_trained_the_model(tmp_path, method):
    whole = patients(100, seed=2)
    whole["label"] = whole["label"].map({"sick": "well", "well": "sick"})
    whole.to_csv(tmp_path / "whole.csv", index=False)
    target = whole.assign(label=whole["label"].where(np.arange(100) < 30))
    data = write_clients(tmp_path / "data", {"a": patients(seed=0), "b": patients(seed=1), "c": target})
    flags = ["--target", "c", "--method", method, "--out", tmp_path / "run", *QUICK_FLAGS]
    assert "cross-validation" in succeed("train", data, *flags, "--target-labels", "train").out
    scores = json.loads(succeed("evaluate", tmp_path / "run", tmp_path / "whole.csv", "--json").out)
    assert scores["rows"] == 70
    assert scores["intervals"]["accuracy"][0] < scores["accuracy"] <= scores["intervals"]["accuracy"][1]
    assert "was trained on the labelled rows" in refusal("evaluate", tmp_path / "run", data / "c.csv")
    succeed("train", data, *flags, "--overwrite")
    assert "95% intervals" in succeed("evaluate", tmp_path / "run", data / "c.csv").out


@pytest.mark.parametrize("method", METHODS)
def test_a_class_that_no_source_has_counts_as_wrong_in_fit(method):
    x, y = blobs(150, seed=2, spread=0.1)
    data = clients(shares=(1, 1, 0), spread=0.1) | {"target": (x, y)}
    result = fit(data, method=method)
    assert result.target_accuracy == pytest.approx(100 * float((y < 2).float().mean()))
    assert any("No source has the class" in warning for warning in result.summary["warnings"])
