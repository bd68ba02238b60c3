import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fedrf.once import privacy, summary
from fedrf.once.features import Column, TableFeatures, VectorFeatures
from fedrf.once.vector_sums import VectorSums
from tests.once.exchange import invite, result_of, summarize, wide
from tests.support import patients, refusal, succeed, write_clients

pytest.importorskip("opendp")
PRIVATE = ("--epsilon", 8, "--delta", 1e-6)


@pytest.fixture
def releases(monkeypatch):
    """Each vector that would get noise, with the sensitivity claimed for it."""
    seen = []
    monkeypatch.setattr(
        privacy, "add_gaussian_noise", lambda vector, bound, *_: seen.append((vector, bound)) or (vector, 1.0)
    )
    return seen


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_no_row_moves_a_tables_sums_further_than_the_noise_allows_for(task, releases):
    random = np.random.default_rng(0)
    columns = [Column([0, 1, 1 + 1e-12, 5], 0.5, 2.0, True), Column([-1, 0, 1], 0.3, 1.0, False)]
    features, budget = TableFeatures(columns, [2], 8, 0), privacy.Budget(1, 1e-6, label_range=(0, 10))
    labels = {"classification": [0.0, 1, 0], "multilabel": [1.0, 1, 1], "regression": [1e9]}[task]
    for _ in range(60):
        row = [*random.choice([np.nan, -1e30, 0, 0.5, 1, 1 + 5e-13, 3, 1e30], 2), random.integers(-1, 2)]
        chunk = torch.tensor([row], dtype=torch.float64), torch.tensor([labels])
        privacy.private_table_sums([chunk], features, task, len(labels), budget)
    shares = [float(vector.norm()) / bound for vector, bound in releases]
    assert 0.99 < max(shares) <= 1


def test_no_row_moves_the_sums_of_wide_rows_further_than_the_noise_allows_for(releases):
    x = torch.from_numpy(wide(50, 0)[0]).double()
    features = VectorFeatures.of(x.numpy(), 8, 0)
    x[-1] = 1e30
    for rows in (x[:-1], x):
        y = F.one_hot(torch.arange(len(rows)) % 2).float()
        exact = VectorSums.of(features(rows).double(), y, features.random_features())
        privacy.private_vector_sums(exact, privacy.Budget(1, 1e-6))
    (without, bound), (with_it, _) = releases
    assert 0.99 * bound < (with_it - without).norm() <= bound


def test_naming_the_classes_spends_part_of_the_budget_and_hides_a_rare_one():
    rest = privacy.nameable_classes({"common": 5000, "unique": 1}, privacy.Budget(1, 1e-9))
    assert rest.classes == ("common",)
    assert rest.epsilon == pytest.approx(0.8, abs=1e-3)
    assert 0.5e-9 <= rest.delta < 1e-9


def test_a_private_summary_has_noise_on_everything_and_still_gives_a_model(exchanged, tmp_path):
    frame = patients(3000, seed=5)
    frame.loc[0, "label"] = "a rare disease"
    source = write_clients(tmp_path / "data", {"big": frame}) / "big.csv"
    paths = [summarize(source, exchanged.invitation, *PRIVATE, out=tmp_path / name) for name in "12"]
    first, second = map(summary.FORMAT.load, paths)
    assert (first["classes"], first["losses"]) == (["sick", "well"], None)
    assert all((first["sums"][name] != second["sums"][name]).float().mean() > 0.99 for name in first["sums"])
    assert "ε = 8" in succeed("inspect", paths[0]).out
    assert "duplicate" in refusal("adapt", exchanged.target, *paths, "--out", tmp_path / "run")
    for others in ([], [exchanged.a]):
        succeed("adapt", exchanged.target, paths[0], *others, "--overwrite", "--out", tmp_path / "run")
        assert result_of(tmp_path / "run")["target_accuracy"] > 90
    assert result_of(tmp_path / "run")["one_round"]["privacy"] == {"a": None, "big": {"epsilon": 8, "delta": 1e-6}}


def test_private_wide_rows_give_a_model_and_no_exact_count(tmp_path):
    for seed, name in enumerate("ac"):
        np.savez(tmp_path / name, **dict(zip("xy", wide(2000 if name == "a" else 100, seed), strict=True)))
    invitation = invite(tmp_path / "c.npz", tmp_path / "invitation")
    path = summarize(tmp_path / "a.npz", invitation, "--epsilon", 1, "--delta", 1e-6, "--classes", "0,1,2,3")
    assert summary.FORMAT.load(path)["sums"]["counts"].tolist() != [500] * 4
    succeed("adapt", tmp_path / "c.npz", path, "--out", tmp_path / "run")
    assert result_of(tmp_path / "run")["target_accuracy"] > 60


def test_a_private_regression_needs_public_bounds_and_half_a_budget_is_refused(tmp_path):
    frames = {
        name: patients(rows, rows).assign(label=lambda f: 100 + f.dose) for name, rows in (("a", 4000), ("c", 80))
    }
    data = write_clients(tmp_path / "data", frames)
    invitation = invite(data / "c.csv", tmp_path / "invitation", "--task", "regression")
    command = "summarize", data / "a.csv", "--invitation", invitation, "--out", tmp_path / "s"
    assert "--label-range" in refusal(*command, *PRIVATE)
    assert "both --epsilon" in refusal(*command, "--epsilon", 1)
    succeed(*command, *PRIVATE, "--label-range", 96, 108)
    succeed("adapt", data / "c.csv", tmp_path / "s", "--out", tmp_path / "run")
    assert result_of(tmp_path / "run")["target_scores"]["r2"] > 0.8
