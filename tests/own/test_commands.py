import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedrf
from fedrf.engines.flower import node
from fedrf.errors import InputError
from fedrf.model.parts import import_parts
from fedrf.run.coordinator import Job, run
from fedrf.run.engine import Engine
from tests.federations import QUICK, blobs, same_weights
from tests.own import parts
from tests.own.parts import NAMES, waves, write_arrays
from tests.support import patients, refusal, succeed, write_clients

FLAGS = ["--target", "target", "--quiet"]
FLAGS += [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", value)]
MODEL = "tests.own.parts:for_rows"


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    monkeypatch.setattr("fedrf.report.figures._svg", lambda draw, height: "")


@pytest.fixture
def rows(tmp_path):
    return write_arrays(tmp_path / "rows", lambda seed: [each.numpy() for each in blobs(150, seed=seed)])


@pytest.fixture
def series(tmp_path):
    return write_arrays(tmp_path / "series", lambda seed: waves(64, seed))


def result_of(out):
    return json.loads((out / "result.json").read_text())


def loaded(out, function=MODEL):
    own = import_parts(function).parts
    return fedrf.load(out, extractor=own.extractor, head=own.head)


def test_the_flag_gives_the_model_of_fit_and_serves_predict_and_evaluate(rows, tmp_path):
    succeed("train", rows, *FLAGS, "--model", MODEL, "--out", out := tmp_path / "out")
    assert same_weights(loaded(out).network, parts.fit(parts.datasets(), **parts.seeded(parts.for_rows)).model)
    scores = json.loads(succeed("evaluate", out, rows / "target.npz", "--model", MODEL, "--json").out)
    assert scores["accuracy"] == result_of(out)["target_accuracy"] > 80
    by_path = f"{parts.__file__}:for_rows"
    assert len(succeed("predict", out, rows / "target.npz", "--model", by_path).out.splitlines()) == 151
    assert "Pass --model" in refusal("predict", out, rows / "target.npz")
    assert "with this extractor and head" in refusal("predict", out, rows / "a.npz", "--model", "tests.own.parts:wider")
    assert "not that of the checkpoint" in refusal("train", rows, *FLAGS, "--out", out, "--resume")
    for path in out.iterdir():
        assert b"for_rows" not in path.read_bytes()


def test_a_module_in_the_working_folder_is_found_and_flags_win_over_its_config(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("my_settings.py").write_text(
        "import fedrf\n"
        "def build():\n"
        "    return {'config': fedrf.Config(rounds=99, mmd_weight=3), 'on_round': lambda record: record['round'] < 2}\n"
    )
    succeed("train", rows, *FLAGS, "--model", "my_settings:build", "--out", "out")
    result = result_of(Path("out"))
    assert (result["rounds"], result["settings"]["rounds"], result["settings"]["mmd_weight"]) == (2, 8, 3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tests.own.parts", "MODULE:FUNCTION"),
        ("no_such_module:build", 'no module "no_such_module"'),
        ("gone.py:build", "gone.py does not exist"),
        ("tests.own.parts:absent", 'no function "absent"'),
        ("tests.own.parts:perceptron", "must return a dict"),
        ("tests.own.parts:datasets", "no part of a model"),
        ("tests.own.parts:for_series", r"must turn samples of shape (6,)"),
    ],
)
def test_a_function_that_gives_no_model_is_refused_in_one_line(rows, tmp_path, name, cause):
    assert cause in refusal("train", rows, *FLAGS, "--model", name, "--out", tmp_path / "out")


class Nodes(Engine):
    """Flower's nodes without Flower: each message meets a site that is built anew from its own config and disk."""

    def __init__(self, data, folder, models):
        self.configs = {
            name: {"data": str(data / f"{name}.npz"), "out": str(folder / name), "device": "cpu", "model": model}
            for name, model in zip(NAMES, models, strict=True)
        }

    def __call__(self, requests):
        assert not any(b"for_rows" in request for request in requests.values())
        return {name: node.answer(name, request, self.configs[name]) for name, request in requests.items()}


def on_nodes(rows, folder, models):
    config, own = fedrf.Config(**QUICK | {"seed": 5}), import_parts(MODEL, 5).parts
    job = Job(
        clients=dict.fromkeys(NAMES), target="target", out=folder / "server", config=config, own=own, progress=False
    )
    run(job, Nodes(rows, folder, models))


def test_nodes_that_each_name_their_own_code_give_the_model_of_one_process(rows, tmp_path):
    on_nodes(rows, tmp_path, [MODEL] * 3)
    succeed("train", rows, *FLAGS, "--seed", 5, "--model", MODEL, "--out", tmp_path / "alone")
    assert same_weights(loaded(tmp_path / "target"), loaded(tmp_path / "alone"))


@pytest.mark.parametrize("other", ["", "tests.own.parts:wider"])
def test_a_node_with_another_model_or_none_is_named(rows, tmp_path, other):
    with pytest.raises(InputError, match="b has another model than the coordinator"):
        on_nodes(rows, tmp_path, [MODEL, other, MODEL])


@pytest.mark.parametrize(
    ("flags", "is_square"), [(("--backbone", "series-cnn"), True), (("--model", "tests.own.parts:for_series"), False)]
)
def test_series_reach_their_network_in_their_shape(tmp_path, flags, is_square):
    def make(seed):
        x, y = waves(64, seed, steps=24)
        return (np.repeat(x, 12, axis=1) if is_square else x), y

    data, out = write_arrays(tmp_path / "data", make), tmp_path / "out"
    succeed("train", data, *FLAGS, *flags, "--rounds", 12, "--out", out)
    own = flags if flags[0] == "--model" else ()
    scores = json.loads(succeed("evaluate", out, data / "target.npz", "--json", *own).out)
    x, y = make(2)
    accuracy = 100 * (loaded(out, flags[1] if own else "")(x).argmax(1).numpy() == y).mean()
    assert scores["accuracy"] == result_of(out)["target_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 80


def test_the_note_on_flattening_points_to_the_series_network(series, tmp_path):
    assert "see --backbone series-cnn" in succeed("train", series, *FLAGS, "--out", tmp_path / "out").out


def test_series_of_another_shape_with_as_many_numbers_are_refused(series, tmp_path):
    x, y = waves(64, 0)
    np.savez(series / "b.npz", x=x.transpose(0, 2, 1), y=y)
    line = refusal("train", series, *FLAGS, "--backbone", "series-cnn", "--out", tmp_path / "out")
    assert "b has samples of shape (24, 2), but a has (2, 24)" in line


def test_a_model_that_fit_saved_predicts_files_of_series(series, tmp_path):
    data = {name: list(zip(*map(torch.from_numpy, waves(64, seed)), strict=True)) for seed, name in enumerate(NAMES)}
    result = parts.fit(data, **parts.seeded(parts.for_series))
    result.save(tmp_path / "out")
    found = succeed(
        "evaluate", tmp_path / "out", series / "target.npz", "--model", "tests.own.parts:for_series", "--json"
    )
    assert json.loads(found.out)["accuracy"] == result.target_accuracy


def test_a_regression_trains_in_rounds_resumes_and_predicts_in_its_own_unit(tmp_path):
    frames = {name: patients(200, seed) for seed, name in enumerate(NAMES)}
    frames = {name: each.assign(label=5000 + 100 * each["dose"]) for name, each in frames.items()}
    data, out = write_clients(tmp_path / "data", frames), tmp_path / "out"
    command = ["train", data, *FLAGS, "--task", "regression", "--local-steps", 20, "--out", out]
    assert "R² 0.9" in succeed(*command).out
    assert "R² 0.9" in succeed(*command, "--resume").out
    assert "Predictions against the truth" in (out / "report.html").read_text()
    predicted = pd.read_csv(io.StringIO(succeed("predict", out, data / "target.csv").out))["prediction"]
    error = (predicted - frames["target"]["label"]).abs().mean()
    assert error == pytest.approx(result_of(out)["target_scores"]["mae"], rel=1e-3)


@pytest.mark.parametrize("as_columns", [True, False])
def test_several_labels_train_in_rounds(tmp_path, as_columns):
    def frame(seed):
        rows = patients(200, seed).drop(columns="label")
        labels = pd.DataFrame({"high": rows["dose"] > 2, "old": rows["age"] > 55}).astype(int)
        if as_columns:
            return rows.join(labels.drop(columns="old") if seed == 1 else labels)  # One source never records one.
        return rows.assign(label=[";".join(labels.columns[row == 1]) for row in labels.to_numpy()])

    data = write_clients(tmp_path / "data", {name: frame(seed) for seed, name in enumerate(NAMES)})
    flags = ["--task", "multilabel", "--local-steps", 20, *(["--label", "high,old"] if as_columns else [])]
    succeed("train", data, *FLAGS, *flags, "--out", out := tmp_path / "out")
    scores = result_of(out)["target_scores"]
    assert min(scores["labels"][name]["auroc"] for name in ("high", "old")) > 0.9
    assert json.loads(succeed("evaluate", out, data / "target.csv", "--json").out)["micro_f1"] == scores["micro_f1"]
