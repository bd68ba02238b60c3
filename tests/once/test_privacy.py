import numpy as np
import pytest

from fedrf.once import privacy, summary
from tests.once.exchange import invite, result_of, summarize, wide
from tests.support import patients, refusal, succeed, write_clients

pytest.importorskip("opendp")
PRIVATE = ("--epsilon", 8, "--delta", 1e-6)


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
