"""What the target makes of noisy summaries."""

import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest

from fedrf.once import summary
from tests.once.exchange import invite, result_of, summarize, wide
from tests.support import patients, refusal, succeed

CLASSES = 10


def private(epsilon, classes=CLASSES):
    return "--epsilon", epsilon, "--delta", 1e-6, "--classes", *range(classes)


class Sites:
    """Four alike sites, whose first ``width`` columns make a table or wide rows."""

    def __init__(self, folder, width, rows=400):
        self.folder = folder
        for seed, name in enumerate("tabc"):
            x, y = wide(1000 if name == "t" else rows, seed, classes=CLASSES, strength=3.3 / width**0.5)
            np.savez(folder / name, x=x[:, :width], y=y)
        self.invitation = invite(folder / "t.npz", folder / "invitation")

    def summary(self, name, *flags):
        out = self.folder / f"{name}-{len(list(self.folder.iterdir()))}"
        return summarize(self.folder / f"{name}.npz", self.invitation, *flags, out=out)

    def result(self, *summaries):
        succeed("adapt", self.folder / "t.npz", *summaries, "--overwrite", "--out", self.folder / "run")
        return result_of(self.folder / "run")


@pytest.fixture(params=[20, 256], ids=["table", "wide"])
def sites(request, tmp_path, seeded_noise):
    return Sites(tmp_path, request.param)


def test_a_private_source_never_costs_a_point_and_counts_by_its_noise(sites):
    exact = [sites.summary(name) for name in "bc"]
    alone = sites.result(*exact)["target_accuracy"]
    shares = []
    for epsilon in (0.1, 1, 100):
        result = sites.result(sites.summary("a", *private(epsilon)), *exact)
        assert result["target_accuracy"] >= alone - 1
        shares.append(result["one_round"]["source_weights"]["a"])
    assert shares[0] < 0.01 < shares[-1]


def test_a_private_source_that_is_unlike_the_target_changes_few_predictions(sites):
    x, y = wide(800, 7, shift=0.5, classes=CLASSES)
    np.savez(sites.folder / "a", x=x[:, : np.load(sites.folder / "b.npz")["x"].shape[1]], y=y)
    exact = [sites.summary(name) for name in "bc"]
    alone = sites.result(*exact)["target_accuracy"]
    assert abs(sites.result(sites.summary("a", *private(100)), *exact)["target_accuracy"] - alone) <= 1


def test_a_large_private_source_helps_a_small_exact_one(sites):
    small = dict(np.load(sites.folder / "b.npz"))
    np.savez(sites.folder / "b", **{name: each[:30] for name, each in small.items()})
    exact = sites.summary("b")
    helped = sites.result(sites.summary("a", *private(30)), exact)
    assert helped["target_accuracy"] > sites.result(exact)["target_accuracy"] + 3


def test_a_class_that_only_a_private_source_has_is_learned(sites):
    whole = dict(np.load(sites.folder / "b.npz"))
    np.savez(sites.folder / "b", **{name: each[whole["y"] < 7] for name, each in whole.items()})
    assert sites.result(sites.summary("a", *private(30)), sites.summary("b"))["target_accuracy"] > 75


def test_a_swamped_model_says_so_first_and_is_not_sure_of_itself(sites):
    result = sites.result(*(sites.summary(name, *private(0.1)) for name in "ab"))
    assert result["warnings"][0].startswith("Privacy noise has swamped the model")
    assert result["target_scores"]["calibration_error"] < 0.15
    assert sum(result["source_mix"]) == pytest.approx(1)


def test_a_sound_private_model_names_the_checks_that_were_skipped_and_each_files_digest(sites):
    paths = [sites.summary(name, *private(8)) for name in "ab"]
    result = sites.result(*paths)
    assert result["target_accuracy"] > 70
    assert result["warnings"] == []
    report = (sites.folder / "run/report.html").read_text()
    assert "No check raised a warning" not in report
    assert "shifted columns" in result["skipped_checks"][0]
    assert "shifted columns" in report
    for path, listed in zip(paths, result["one_round"]["summaries"], strict=True):
        assert listed["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        assert listed["sha256"] in report
        assert listed["sha256"] in succeed("inspect", path).out


def test_no_draw_of_the_noise_is_refused_but_a_false_summary_is(sites, seeded_noise):
    exact = sites.summary("c")
    seeded_noise[0] = 6  # Every number is then as far off as one in a billion.
    for epsilon in (0.01, 100):
        paths = [sites.summary(name, *private(epsilon), "--name", "same") for name in "ab"]
        for others in ([], [exact]):
            assert sum(sites.result(*paths, *others)["source_mix"]) == pytest.approx(1)
    state = summary.FORMAT.load(paths[0])
    state["sums"]["xy"] *= 1e6
    summary.FORMAT.save(paths[0], state)
    assert "no rows could" in refusal("adapt", sites.folder / "t.npz", paths[0], "--out", sites.folder / "other")


def test_noise_that_names_one_class_alone_gives_a_warning_and_no_refusal(tmp_path, seeded_noise):
    sites = Sites(tmp_path, 5)
    assert "only the class" in sites.result(sites.summary("a", *private(50, classes=1)))["warnings"][0]


def test_a_target_in_which_no_column_varies_gets_a_warning_and_no_error(tmp_path, seeded_noise):
    sites = Sites(tmp_path, 5)
    np.savez(tmp_path / "t", x=np.ones((30, 5)))
    sites.invitation = invite(tmp_path / "t.npz", tmp_path / "constant")
    assert sites.result(sites.summary("a", *private(8)))["warnings"]


def test_few_rows_send_no_gram_matrix(tmp_path, seeded_noise):
    sites = Sites(tmp_path, 20)
    assert ["gram" in summary.FORMAT.load(sites.summary("a", *private(each)))["sums"] for each in (1, 8)] == [
        False,
        True,
    ]


def test_exact_and_private_shards_of_one_source_merge(sites):
    shards = sites.summary("a", "--shard-of", "s"), sites.summary("b", "--shard-of", "s", *private(8))
    result = sites.result(*shards)
    assert result["target_accuracy"] > 80
    assert result["one_round"]["privacy"] == {"s": None}


@pytest.mark.parametrize("epsilon", [0.01, 0.3, 8])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_other_tasks_hold_up_alone_and_beside_an_exact_source(task, epsilon, tmp_path, seeded_noise):
    for seed, name in enumerate("tab"):
        frame = patients(1000, seed).drop(columns="label")
        labels = (
            {"label": 1e6 + frame.dose} if task == "regression" else {"428.0": frame.dose > 2, "old": frame.age > 70}
        )
        pd.concat([frame, pd.DataFrame(labels).astype(float)], axis=1).to_csv(tmp_path / f"{name}.csv", index=False)
    invitation = invite(tmp_path / "t.csv", tmp_path / "i", "--task", task, "--label", ",".join(labels))
    bounds = ("--label-range", 1e6 - 4, 1e6 + 8) if task == "regression" else ()
    noisy = summarize(tmp_path / "a.csv", invitation, "--epsilon", epsilon, "--delta", 1e-6, *bounds)
    exact = summarize(tmp_path / "b.csv", invitation)

    def score(*summaries):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        succeed("adapt", tmp_path / "t.csv", *summaries, "--out", tmp_path / "run")
        result = result_of(tmp_path / "run")
        return result["target_scores"]["r2" if task == "regression" else "auroc"], result["warnings"]

    alone, warnings = score(noisy)
    assert alone > 0.95 or epsilon < 8
    assert any("swamped" in each for each in warnings) or epsilon > 0.01
    assert score(noisy, exact)[0] > score(exact)[0] - 0.01
