"""``fedrf invite``, ``summarize``, ``adapt`` and ``inspect``, and the same through ``fedrf train``."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedrf
from fedrf.model.backbones import Backbone
from fedrf.once import network, summary
from tests.once.exchange import SMALL, invite, result_of, summarize, wide
from tests.support import ODD_NAMES, patients, refusal, succeed, write_clients

ONCE = ("--method", "fedrf-once", *SMALL)


def predictions(out, path):
    return pd.read_csv(io.StringIO(succeed("predict", out, path).out))


def same_model(*outs):
    return len({(out / "model.safetensors").read_bytes() for out in outs}) == 1


def test_files_in_any_order_give_the_model_of_train_to_the_bit(exchanged, tmp_path):
    succeed("train", exchanged.data, "--target", "c", *ONCE, "--out", tmp_path / "train")
    succeed("adapt", exchanged.target, exchanged.a, exchanged.b, "--out", tmp_path / "ab")
    succeed("adapt", exchanged.target, exchanged.b, exchanged.a, "--out", tmp_path / "ba")
    assert same_model(tmp_path / "train", tmp_path / "ab", tmp_path / "ba")
    frame, model = exchanged.frames["c"], fedrf.load(tmp_path / "ab")
    predicted = predictions(tmp_path / "ab", exchanged.target)
    accuracy = 100 * (predicted["class"] == frame.label).mean()
    assert result_of(tmp_path / "ab")["target_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 90
    np.testing.assert_allclose(model(frame).softmax(1), predicted[["p_sick", "p_well"]], atol=1e-6)


@pytest.mark.parametrize("sources", ["a", "ab"])
def test_so_do_wide_rows_and_a_single_source(sources, tmp_path):
    (data := tmp_path / "data").mkdir()
    for seed, name in enumerate(sources + "c"):
        np.savez(data / name, **dict(zip("xy", wide(100, seed), strict=True)))
    succeed("train", data, "--target", "c", *ONCE, "--out", tmp_path / "train")
    invitation = invite(data / "c.npz", tmp_path / "invitation")
    summaries = [summarize(data / f"{name}.npz", invitation) for name in reversed(sources)]
    succeed("adapt", data / "c.npz", *summaries, "--out", tmp_path / "files")
    assert same_model(tmp_path / "train", tmp_path / "files")
    x, y = wide(100, 9)
    assert (fedrf.load(tmp_path / "files")(x).argmax(1).numpy() == y).mean() > 0.85


def test_images_go_through_a_frozen_backbone(tmp_path, monkeypatch):
    class Pixels(nn.Module):
        def forward(self, images):
            return images.float().mean((2, 3))

    monkeypatch.setattr(network, "build_backbone", lambda config, pretrained: Backbone(Pixels(), None))
    (data := tmp_path / "data").mkdir()
    y = np.arange(24) % 2
    for seed, name in enumerate("ac"):
        np.savez(
            data / name,
            x=(np.random.default_rng(seed).random((24, 4, 4)) * 99 + 99 * y[:, None, None]).astype("u1"),
            y=y,
        )
    assert "pretrained --backbone" in refusal("train", data, "--target", "c", *ONCE, "--out", tmp_path / "run")
    succeed("train", data, "--target", "c", *ONCE, "--backbone", "resnet18", "--out", tmp_path / "run")
    assert predictions(tmp_path / "run", data / "c.npz")["class"].tolist() == y.tolist()


def test_shards_merge_into_their_source_although_each_lacks_a_class(exchanged, tmp_path):
    shards = write_clients(tmp_path / "shards", dict(list(exchanged.frames["a"].groupby("label"))))
    parts = [
        summarize(path, exchanged.invitation, "--shard-of", "a", out=tmp_path / path.stem) for path in shards.iterdir()
    ]
    succeed("adapt", exchanged.target, *parts, exchanged.b, "--out", tmp_path / "parts")
    succeed("adapt", exchanged.target, exchanged.a, exchanged.b, "--out", tmp_path / "whole")
    assert result_of(tmp_path / "parts")["rows"] == {"a": 120, "b": 120, "c": 120}
    merged, whole = (predictions(tmp_path / name, exchanged.target).p_sick for name in ("parts", "whole"))
    np.testing.assert_allclose(merged, whole, atol=5e-3)


def test_a_summary_for_another_invitation_is_refused_by_name(exchanged, tmp_path):
    other = summarize(exchanged.data / "a.csv", invite(exchanged.data / "b.csv", tmp_path / "other"))
    for summaries in ([other], [other, exchanged.b], [exchanged.b, other]):
        line = refusal("adapt", exchanged.target, *summaries, "--out", tmp_path / "run")
        assert f"{other} answers another invitation" in line
    assert not (tmp_path / "run").exists()


def test_a_target_that_has_changed_names_its_invitation(exchanged, tmp_path):
    patients(50, seed=7).to_csv(later := tmp_path / "later.csv", index=False)
    assert "--invitation" in refusal("adapt", later, exchanged.a, "--out", tmp_path / "run")
    succeed("adapt", later, exchanged.a, "--invitation", exchanged.invitation, "--out", tmp_path / "run")
    assert result_of(tmp_path / "run")["target_accuracy"] > 90


def test_a_duplicate_is_refused_even_with_another_name_and_order(exchanged, tmp_path):
    exchanged.frames["a"][::-1].to_csv(tmp_path / "again.csv", index=False)
    again = summarize(tmp_path / "again.csv", exchanged.invitation, out=tmp_path / "again")
    for second in (again, exchanged.a):
        assert f"{second} is a duplicate" in refusal(
            "adapt", exchanged.target, exchanged.a, second, "--out", tmp_path / "run"
        )


def test_a_damaged_or_newer_file_is_refused_by_name(exchanged, tmp_path):
    content, bad, run = exchanged.a.read_bytes(), tmp_path / "bad", ("--out", tmp_path / "run")
    for damaged in (content[:-9], content[:5000] + bytes([content[5000] ^ 1]) + content[5001:], b""):
        bad.write_bytes(damaged)
        assert str(bad) in refusal("adapt", exchanged.target, bad, *run)
        assert str(bad) in refusal("inspect", bad)
    assert "invitation, not a summary" in refusal("adapt", exchanged.target, exchanged.invitation, *run)
    type(summary.FORMAT)("summary", (*summary.FORMAT.upgrades, dict)).save(bad, summary.FORMAT.load(exchanged.a))
    assert "Upgrade fedrf" in refusal("adapt", exchanged.target, bad, *run)


@pytest.mark.parametrize(
    ("part", "factor", "cause"),
    [
        ("x", torch.nan, "NaN"),
        ("x", 3, "outside its feature's range"),
        ("factor_units", 3, "variance is too large"),
        ("xy", 3, "correlation is above 1"),
        ("y", 1.2, "no rows could have these sums"),
    ],
)
def test_impossible_sums_are_refused_by_name(exchanged, tmp_path, part, factor, cause):
    state = summary.FORMAT.load(exchanged.a)
    state["sums"][part] *= factor
    summary.FORMAT.save(bad := tmp_path / "bad", state)
    line = refusal("adapt", exchanged.target, bad, exchanged.b, "--out", tmp_path / "run")
    assert str(bad) in line
    assert cause in line


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame.drop(columns="age"), 'lacks "age"'),
        (lambda frame: frame.drop(columns="label"), "needs labels"),
        (lambda frame: frame.assign(label=frame.dose), "--task regression"),
        (lambda frame: frame.assign(label=frame.label.where(frame.index != 3)), "the label is missing"),
        (lambda frame: frame[:19], "19 labelled rows"),
    ],
)
def test_a_source_that_cannot_answer_is_told_why(exchanged, tmp_path, change, cause):
    change(patients()).to_csv(tmp_path / "a.csv", index=False)
    assert cause in refusal(
        "summarize", tmp_path / "a.csv", "--invitation", exchanged.invitation, "--out", tmp_path / "s"
    )
    assert not (tmp_path / "s").exists()


def test_a_label_that_the_invitation_took_for_a_feature_is_refused(tmp_path):
    data = write_clients(tmp_path / "data", {name: patients().rename(columns={"label": "state"}) for name in "ac"})
    flags = "--invitation", invite(data / "c.csv", tmp_path / "invitation"), "--label", "state"
    assert "invite again" in refusal("summarize", data / "a.csv", *flags, "--out", tmp_path / "s")


def test_inspect_accounts_for_every_number_and_name(exchanged):
    words = succeed("inspect", exchanged.a).out
    assert '"sick" 60, "well" 60' in words
    assert "NO privacy guarantee" in words
    listed = sum(int(line.split()[0].replace(",", "")) for line in words.splitlines() if line.startswith("  "))
    held = json.loads(succeed("inspect", exchanged.a, "--json").out)
    assert listed == sum(np.size(part) for part in [*held["sums"].values(), held["losses"], held["moments"]])
    words, held = (succeed("inspect", exchanged.invitation, *flags).out for flags in ((), ("--json",)))
    assert all(f"{knot:.10g}" in words for column in json.loads(held)["features"]["columns"] for knot in column[0])
    assert '"Zürich"' in words
    assert "sick" not in held


def test_public_ranges_make_an_invitation_that_no_row_affects(exchanged, tmp_path):
    ranges = tmp_path / "ranges.toml"
    ranges.write_text('dose = [-3, 8]\ncost = [0, 5000]\nward = ["east", "west"]\n')
    assert 'lack "age"' in refusal("invite", exchanged.target, "--ranges", ranges, "--out", tmp_path / "c")
    ranges.write_text(ranges.read_text() + '"*" = [0, 100]\n')
    ours, theirs = (invite(exchanged.data / f"{name}.csv", tmp_path / name, "--ranges", ranges) for name in "ca")
    assert ours.read_bytes() == theirs.read_bytes()
    succeed("adapt", exchanged.target, summarize(exchanged.data / "a.csv", ours), "--out", tmp_path / "run")
    assert result_of(tmp_path / "run")["target_accuracy"] > 90


def test_a_regression_with_gaps_has_its_own_predictions_and_report(tmp_path):
    frames = {name: patients(200, seed) for seed, name in enumerate("abc")}
    for frame in frames.values():
        frame.loc[::5, "cost"] = np.nan
        frame["label"] = frame.dose + 10 * frame.cost.isna()
    data, out = write_clients(tmp_path / "data", frames), tmp_path / "run"
    told = succeed("train", data, "--target", "c", *ONCE, "--task", "regression", "--missing", "mean", "--out", out).out
    predicted = predictions(out, data / "c.csv")
    assert list(predicted) == ["row", "prediction"]
    error = (predicted.prediction - frames["c"].label).abs().mean()
    assert result_of(out)["target_scores"]["mae"] == pytest.approx(error, rel=1e-4)
    assert error < 0.1
    assert "R²" in told
    assert "Predictions against the truth" in (out / "report.html").read_text()


def test_several_labels_may_be_columns_a_list_in_a_cell_or_a_matrix_and_have_a_report(tmp_path):
    found = []
    for form, flags in {"columns": ("--label", "0,1"), "cell": (), "matrix": ("--label", "y")}.items():
        (data := tmp_path / form).mkdir()
        for seed, name in enumerate("ac"):
            y = (x := np.random.default_rng(seed).normal(size=(80, 2)).round(3)) > 0
            frame = pd.DataFrame(x, columns=["u", "v"])
            if form == "matrix":
                np.savez(data / name, x=x, y=y)
            elif form == "cell":
                frame.assign(label=[";".join(map(str, np.flatnonzero(row))) for row in y]).to_parquet(
                    data / f"{name}.parquet"
                )
            else:
                frame.assign(**{"0": y[:, 0], "1": y[:, 1]}).to_parquet(data / f"{name}.parquet")
        out = tmp_path / f"run-{form}"
        succeed("train", data, "--target", "c", *ONCE, "--task", "multilabel", *flags, "--out", out)
        found.append(predictions(out, next(data.glob("c.*"))))
        assert result_of(out)["target_scores"]["exact_match"] > 85
    assert list(found[0]) == ["row", "labels", "p_0", "p_1"]
    assert "0;1" in set(found[0].labels)
    for other in found[1:]:
        pd.testing.assert_frame_equal(found[0], other, atol=1e-4)
    assert "Each label" in (out / "report.html").read_text()


def test_the_report_shows_calibration_and_keeps_names_as_text(tmp_path):
    frames = {name: patients(seed=seed).replace(ODD_NAMES) for seed, name in enumerate("abc")}
    succeed("train", write_clients(tmp_path / "data", frames), "--target", "c", *ONCE, "--out", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert all(text in page for text in ("Calibration", "Confusion matrix", "&lt;b&gt;$5"))
    assert "<b>$5" not in page
