"""What ``fit`` saves, probabilities for a prior, ``fedrf evaluate``, and exported models."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedrf
from fedrf.cli import main
from fedrf.errors import InputError
from tests.federations import IMAGES, blobs, clients, fit
from tests.release.cases import FILES
from tests.support import succeed

SHORT = "--rounds", 12, "--local-steps", 8, "--feature-dim", 16, "--num-frequencies", 64, "--learning-rate", 0.02


def ward(rows, seed, share=0.2):
    """Overlapping classes, a timestamp, text, and gaps that tell of the class."""
    random = np.random.RandomState(seed)
    sick = random.rand(rows) < share
    dose = np.where(random.rand(rows) < 0.05 + 0.3 * sick, np.nan, random.randn(rows))
    columns = {"time": 1.7e9 + 50 * random.randn(rows), "wing": random.choice(["east", "west"], rows), "dose": dose}
    return pd.DataFrame(columns | {"pulse": random.randn(rows) + sick, "label": np.where(sick, "sick", "well")})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("wards")
    (root / "data").mkdir()
    for seed, name in enumerate("abc"):
        ward(2000 + 500 * seed, seed, 0.21 - 0.01 * seed).to_csv(root / f"data/{name}.csv", index=False)
    for method in ("fedrf-plus", "fedrf-once"):
        flags = "--target", "c", "--missing", "mean", "--method", method, "--quiet", *SHORT
        assert main(list(map(str, ["train", root / "data", "--out", root / method, *flags]))) == 0
    return root


@pytest.mark.parametrize("method", ["fedrf-plus", "fedrf-once"])
def test_the_sources_prior_is_calibrated_and_every_way_to_it_agrees(runs, method):
    run, target = runs / method, runs / "data/c.csv"
    result, model, frame = json.loads((run / "result.json").read_text()), fedrf.load(run), pd.read_csv(target)
    labels = pd.concat([pd.read_csv(runs / f"data/{name}.csv").label for name in "ab"])
    assert result["source_mix"] == pytest.approx(labels.value_counts(normalize=True).sort_index().tolist())
    equal, sources = (
        json.loads(succeed("evaluate", run, target, "--json", "--prior", prior).out) for prior in ("equal", "sources")
    )
    assert sources["calibration_error"] < 0.03 < 0.1 < equal["calibration_error"]
    assert json.loads(succeed("evaluate", run, target, "--json").out)["accuracy"] == pytest.approx(
        result["target_accuracy"]
    )
    written = pd.read_csv(io.StringIO(succeed("predict", run, target, "--prior", "sources").out))
    np.testing.assert_allclose(model.predict_proba(frame, prior="sources"), written[["p_sick", "p_well"]], atol=1e-5)
    assert 100 * (written["class"] == frame.label).mean() == pytest.approx(sources["accuracy"])


@pytest.mark.parametrize("method", ["fedrf-plus", "source-only"])
@pytest.mark.parametrize("seed", range(3))
def test_the_sources_labels_set_the_mean_probability_though_training_ends_early(tmp_path, method, seed):
    data = clients(2000, shares=(4, 1), spread=3.0)
    fit(data, method=method, rounds=4, local_steps=10, learning_rate=0.1, seed=seed).save(tmp_path)
    x, y = (torch.cat(parts) for parts in zip(data["a"], data["b"], strict=True))
    found = fedrf.load(tmp_path).predict_proba(x, prior="sources")[:, 1].mean()
    assert found == pytest.approx(y.float().mean().item(), abs=0.015)


def test_a_gap_tells_the_model_more_than_the_mean_in_its_place(runs):
    rows = ward(200, 9)
    model = fedrf.load(runs / "fedrf-plus")
    gap, mean = (model.predict_proba(rows.assign(dose=dose))[:, 0].mean() for dose in (np.nan, 0.0))
    assert gap > mean + 0.2


def test_evaluate_speaks_in_words_and_needs_labels(runs, tmp_path, capsys):
    assert "Class sick" in succeed("evaluate", runs / "fedrf-plus", runs / "data/c.csv").out
    ward(30, 0).drop(columns="label").to_csv(tmp_path / "new.csv", index=False)
    assert main(["evaluate", str(runs / "fedrf-plus"), str(tmp_path / "new.csv")]) == 1
    assert "has no labels to score" in capsys.readouterr().err


def test_the_estimated_prior_follows_a_target_with_another_mix(tmp_path):
    data = clients(1000, shares=(1, 1), spread=2.0) | {"target": blobs(1000, seed=2, shares=(9, 1), spread=2.0)}
    result = fit(data, rounds=20, local_steps=8, learning_rate=0.02)
    low, high = result.summary["target_mix_interval"][1]
    assert low < 0.1 < high < 0.3
    result.save(tmp_path)
    shares = [
        fedrf.load(tmp_path).predict_proba(data["target"][0], prior=p)[:, 1].mean() for p in ("estimated", "sources")
    ]
    assert abs(shares[0] - 0.1) < 0.05 < shares[1] - 0.15


def test_a_model_of_the_first_release_takes_its_prior_from_its_result():
    model, frame = fedrf.load(FILES / "fedrf-plus"), pd.read_csv(FILES / "data/c.csv")
    mix = json.loads((FILES / "fedrf-plus/result.json").read_text())["source_mix"]
    weighted = model.predict_proba(frame) * mix
    np.testing.assert_allclose(
        model.predict_proba(frame, prior="sources"), weighted / weighted.sum(1)[:, None], atol=1e-5
    )
    with pytest.raises(InputError, match="Train it anew"):
        fedrf.load(FILES / "source-only").predict_proba(frame, prior="sources")


@pytest.mark.parametrize("method", ["fedrf-plus", "fedrf-tca", "fedrf-once"])
def test_what_fit_saves_predicts_the_same_from_arrays_frames_and_files(tmp_path, method):
    data, names = clients(), list("zyxcba")
    result, x = fit(data, method=method), data["target"][0]
    result.save(tmp_path / "model", columns=names, classes=["low", "mid", "high"])
    model, frame = fedrf.load(tmp_path / "model"), pd.DataFrame(x.numpy(), columns=names)[sorted(names)]
    frame.to_parquet(tmp_path / "rows.parquet")
    written = pd.read_csv(io.StringIO(succeed("predict", tmp_path / "model", tmp_path / "rows.parquet").out))
    for found in (model.predict_proba(x.numpy()), model.predict_proba(frame), written[["p_low", "p_mid", "p_high"]]):
        np.testing.assert_allclose(found, result.model(x).softmax(1).detach(), atol=1e-5)
    with pytest.raises(ValueError, match="6 different names"):
        result.save(tmp_path / "other", columns=["a"])


@pytest.mark.parametrize("method", ["fedrf-plus", "fedrf-once"])
def test_a_users_own_extractor_is_given_to_load(tmp_path, method):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.Tanh())

    data = {name: (x.view(-1, 2, 3), y) for name, (x, y) in clients().items()}
    result, x = fit(data, extractor=network(), method=method), data["target"][0]
    result.save(tmp_path)
    torch.testing.assert_close(fedrf.load(tmp_path, extractor=network())(x), result.model(x))
    with pytest.raises(InputError, match="extractor=module"):
        fedrf.load(tmp_path)
    with pytest.raises(InputError, match="with this extractor"):
        fedrf.load(tmp_path, extractor=nn.Flatten())


def test_saving_never_replaces_the_model_of_a_run(runs):
    with pytest.raises(InputError, match="holds a run"):
        fit(clients()).save(runs / "fedrf-plus")


def assert_exports(model, samples, folder):
    runtime = pytest.importorskip("onnxruntime")
    x, expected = model.encode(samples), model(samples).detach()
    program = torch.export.export(model, (x[:5],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(program.module()(x), expected, atol=1e-4, rtol=1e-4)
    torch.onnx.export(program, f=folder / "model.onnx", input_names=["x"], verbose=False)
    found = runtime.InferenceSession(folder / "model.onnx").run(None, {"x": x.numpy()})[0]
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["fedrf-plus", pytest.param("fedrf-once", marks=pytest.mark.slow)])
@pytest.mark.ci
def test_a_table_with_text_and_gaps_exports_with_its_scaling(runs, tmp_path, method):
    rows = ward(40, 5)
    rows.loc[0, "wing"] = "north"
    assert_exports(fedrf.load(runs / method), rows, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fedrf-plus", "fedrf-tca", "fedrf-once", "images"])
def test_wide_counts_and_images_export(tmp_path, kind):
    counts = {name: (x.abs(), y) for name, (x, y) in clients(60, columns=300).items()}
    data, method = (IMAGES, "source-only") if kind == "images" else (counts, kind)
    fit(data, method=method, rounds=2).save(tmp_path)
    assert_exports(fedrf.load(tmp_path), data["target"][0], tmp_path)
