"""How much of the scatter a wide summary holds, and the guards on adapting in one round."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn import functional as F

from fedrf.adaptation.neighbours import Graph
from fedrf.once import discriminant, least_squares, vector_sums
from fedrf.once.features import VectorFeatures
from fedrf.once.fitting import Linear
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import VectorSums
from tests.once.exchange import fit, invite, result_of, summarize, wide
from tests.support import succeed


def close_pairs(directions, gap):
    """Three sites of one distribution. Classes come in close pairs, and rows vary in directions that tell no class."""
    random = np.random.default_rng(0)
    means = np.repeat(random.normal(size=(4, 256)), 2, 0) + gap * random.normal(size=(8, 256))
    nuisance = 1.5 * random.normal(size=(directions, 256)) / directions**0.5
    y = np.arange(640) % 8

    def rows():
        return means[y] + random.normal(size=(640, directions)) @ nuisance + 0.3 * random.normal(size=(640, 256))

    return {name: (rows().astype("f4"), y) for name in ("a", "b", "target")}


def test_scatter_in_many_directions_is_all_sent(monkeypatch):
    sites = close_pairs(80, 0.12)
    x, y = (np.concatenate([sites[name][part] for name in "ab"]) for part in (0, 1))
    pooled = 100 * LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(x, y).score(*sites["target"])
    assert fit(sites).target_accuracy > pooled - 2
    monkeypatch.setattr(vector_sums, "MOST_BYTES", 0)
    assert fit(sites).target_accuracy < pooled - 4


def test_neighbours_do_not_overrule_a_model_that_is_rightly_sure(monkeypatch):
    sites = close_pairs(6, 0.08)
    never = fit(sites, adapt="never").target_accuracy
    assert fit(sites).target_accuracy > never - 1
    monkeypatch.setattr(discriminant, "_SURE", 1.0)
    assert fit(sites).target_accuracy < never - 1


def sums_of(x, y):
    features = VectorFeatures.of(x.numpy(), 8, 0)
    return VectorSums.of(features(x), F.one_hot(y).float(), features.random_features()), features(x)


def test_the_sums_stay_under_their_limit_and_are_fewer_than_the_rows(monkeypatch):
    monkeypatch.setattr(vector_sums, "MOST_BYTES", 30_000)
    many, few = (sums_of(*map(torch.from_numpy, wide(rows, 0)))[0] for rows in (900, 60))
    assert 29_000 < sum(each.nbytes for each in many.state().values()) + 8 * 256 <= 30_000
    assert len(few.state()["directions"]) == 30


def test_many_rows_are_compacted_without_loss():
    x, y = map(torch.from_numpy, wide(900, 0))
    sums, rows = sums_of(x, y)
    rest = rows - sums.means[y]
    assert len(sums.directions) == 256
    torch.testing.assert_close(sums.directions.T @ sums.directions, rest.T @ rest, atol=1e-3, rtol=0)


def test_beyond_the_dense_width_factors_give_the_same_discriminant(monkeypatch):
    sums, _ = sums_of(*map(torch.from_numpy, wide(100, 0)))
    dense = discriminant.Classes.pooled([sums]).discriminant(0.3)
    monkeypatch.setattr(discriminant, "DENSE_WIDTH", 0)
    factored = discriminant.Classes.pooled([sums]).discriminant(0.3)
    torch.testing.assert_close(factored.weights, dense.weights, atol=0.01, rtol=1e-3)


def test_wide_rows_take_no_step_that_loses_the_sources_classes(monkeypatch):
    sums, rows = sums_of(*map(torch.from_numpy, wide(200, 0, strength=1)))
    plain = discriminant.Classes.pooled([sums]).discriminant(0.5)
    swapped = F.one_hot((plain(rows).argmax(1) + 1) % 4).float()
    monkeypatch.setattr(discriminant, "_label_rows", lambda *_: (swapped.clone(), None, 1.0))

    def step():
        return discriminant._adapted(plain, [sums], torch.ones(1).double(), Graph(rows, 4), rows)[1]

    assert step() < 1
    monkeypatch.setattr(discriminant, "_KEPT_CLASSES", 0)
    assert step() == 1


@pytest.mark.parametrize(("excess", "step"), [(0.0, 0.0), (0.1, 0.25), (10.0, 1.0)])
def test_a_table_adapts_only_as_far_as_the_sources_error_allows(excess, step):
    y = torch.arange(300) % 3
    x = F.one_hot(y).double() + 0.01 * torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    total, contrary = (TableSums.of(x, F.one_hot(labels).double()) for labels in (y, (y + 1) % 3))

    def ridge(sums):
        weights = torch.linalg.solve(sums.xx + torch.eye(3), sums.xy)
        return Linear(weights, sums.y - sums.x @ weights)

    assert least_squares._adapted(ridge(total), ridge, total, contrary, 1, 2 * excess)[1] == step


@pytest.mark.parametrize("columns", [60, 256])
def test_adapt_never_leaves_the_sources_model(tmp_path, columns):
    for seed, name in enumerate("abt"):
        x, y = wide(200, seed, shift=0.3 * (name == "t"), strength=60 / columns / 2)
        np.savez(tmp_path / name, x=x[:, :columns], y=y)
    invitation = invite(tmp_path / "t.npz", tmp_path / "invitation")
    summaries = [summarize(tmp_path / f"{name}.npz", invitation) for name in "ab"]
    for flag in ("auto", "never"):
        succeed("adapt", tmp_path / "t.npz", *summaries, "--adapt", flag, "--out", tmp_path / flag)
    auto, never = (result_of(tmp_path / flag) for flag in ("auto", "never"))
    assert (never["changed_predictions"], never["one_round"]["adaptation"]) == (0, 0)
    assert list(never["one_round"]["source_weights"].values()) == [0.5, 0.5]
    assert auto["changed_predictions"] > 0
