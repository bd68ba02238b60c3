"""``fedrf train``, from the flags to the files that it writes."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import fedrf
from fedrf.config import METHODS, Config
from tests.support import QUICK, patients, refusal, succeed, write_clients

SMALL = Config(rounds=4, local_steps=3, feature_dim=16, num_frequencies=32, device="cpu")


def result_of(out):
    return json.loads((out / "result.json").read_text())


def train(folder, frames, *flags):
    folder.mkdir(exist_ok=True)
    succeed("train", write_clients(folder / "data", frames), "--target", "c", "--out", folder / "run", *QUICK, *flags)
    return result_of(folder / "run")


def test_a_run_leaves_a_model_a_result_metrics_and_a_report(trained):
    names = {path.name for path in trained.iterdir()} - {".lock"}
    assert names == {"model.safetensors", "checkpoint.safetensors", "result.json", "metrics.jsonl", "report.html"}
    result = result_of(trained)
    assert (result["format_version"], result["method"], result["rounds"]) == (1, "fedrf-plus", 4)
    assert result["backend"] in ("cpp", "triton", "reference")
    assert result["target_accuracy"] > 85
    assert all(result["traffic"][kind] > 0 for kind in ("sketch", "classifier", "extractor", "scaling"))
    assert [json.loads(line)["round"] for line in (trained / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3, 4]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_shows_progress_and_a_summary(tmp_path, data, method):
    outcome = succeed("train", data, "--target", "c.csv", "--out", tmp_path, *QUICK[:-1], "--method", method)
    assert "4/4" in outcome.err
    assert f"{result_of(tmp_path)['target_accuracy']:.1f}%" in outcome.out
    assert fedrf.load(tmp_path)(patients()).shape == (60, 2)


def test_the_same_seed_gives_the_same_files_and_another_does_not(tmp_path, data):
    for name, seed in (("first", 1), ("second", 1), ("other", 2)):
        succeed("train", data, "--target", "c", "--out", tmp_path / name, *QUICK, "--seed", seed)
    for name in ("result.json", "model.safetensors", "metrics.jsonl"):
        first, second, other = ((tmp_path / run / name).read_bytes() for run in ("first", "second", "other"))
        assert first == second != other


def test_the_targets_labels_change_the_score_and_nothing_else(tmp_path):
    target = patients(seed=2)
    targets = {
        "right": target,
        "flipped": target.assign(label=target.label.map({"sick": "well", "well": "sick"})),
        "half": target.assign(label=target.label.where(target.index < 30)),
        "foreign": target.assign(label=target.label.where(target.index < 30, "dead")),
        "empty": target.assign(label=None),
        "placeholder": target.assign(label=-1),
        "absent": target.drop(columns="label"),
    }
    results = {name: train(tmp_path / name, {"a": patients(), "c": frame}) for name, frame in targets.items()}
    assert len({(tmp_path / name / "run/model.safetensors").read_bytes() for name in targets}) == 1
    accuracy = {name: result["target_accuracy"] for name, result in results.items()}
    assert accuracy["right"] + accuracy["flipped"] == pytest.approx(100)
    assert results["half"]["target_scores"]["rows"] == 30
    assert accuracy["foreign"] == pytest.approx(accuracy["half"] / 2)
    assert any('No source has the class "dead"' in warning for warning in results["foreign"]["warnings"])
    assert accuracy["empty"] is accuracy["placeholder"] is accuracy["absent"] is None


def test_constant_columns_one_class_at_a_client_and_tiny_clients_train(tmp_path):
    frames = {"a": patients().query("label == 'sick'"), "b": patients(3), "c": patients(1)}
    train(tmp_path, {name: frame.assign(year=2024, zero=0) for name, frame in frames.items()})
    assert fedrf.load(tmp_path / "run")(patients().assign(year=2025, zero=1)).isfinite().all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "d"], 'The target "d" is not among the clients: "a", "b", "c".'),
        (["--rounds", 0], "rounds must be at least 1"),
        (["--learning-rate", "nan"], "must be finite"),
        (["--method", "magic"], "invalid choice"),
        (["--device", "tpu"], "device must be"),
        (["--encoding", "klingon"], "not an encoding"),
        (["--label", "outcome"], 'no column or array named "outcome"'),
        (["--ignore", "age,agge"], 'names "agge", but no client'),
        (["--backbone", "resnet18"], "are for images"),
        (["--resume", "--overwrite"], "either --resume or --overwrite"),
    ],
)
def test_bad_flags_end_in_one_line_and_leave_nothing(tmp_path, data, flags, message):
    assert message in refusal("train", data, "--target", "c", "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_bad_data_ends_in_one_line(tmp_path, data):
    flags = ("--target", "c", "--out", tmp_path / "run")
    assert "does not exist" in refusal("train", tmp_path / "nowhere", *flags)
    assert "is a file" in refusal("train", data / "a.csv", *flags)
    assert "holds 0 of the two or more clients" in refusal("train", tmp_path, *flags)
    write_clients(tmp_path, {"a": patients().assign(label="well"), "c": patients()})
    assert 'only the class "well"' in refusal("train", tmp_path, *flags)
    write_clients(tmp_path, {"a": patients(), "c": patients().assign(dose=[0] * 5 + [np.nan] * 55)})
    assert 'c.csv, line 7, column "dose": the value is missing' in refusal("train", tmp_path, *flags)


def test_the_command_and_the_python_api_train_the_same_model(tmp_path):
    (tmp_path / "data").mkdir()
    clients = {}
    for seed, name in enumerate("abc"):
        frame = patients(seed=seed)
        x, y = frame[["dose", "cost"]].to_numpy(np.float32), pd.factorize(frame.label, sort=True)[0]
        np.savez(tmp_path / "data" / name, x=x, y=y)
        clients[name] = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    succeed("train", tmp_path / "data", "--target", "c", "--out", tmp_path / "run", *QUICK, "--device", "cpu")
    model = fedrf.fit(clients, target="c", config=SMALL).model.cpu()
    torch.testing.assert_close(fedrf.load(tmp_path / "run")(x), model(torch.tensor(x)))


def test_a_toml_file_stands_in_for_flags_and_yields_to_them(tmp_path, data):
    settings = 'target = "c"\nout = "run"\nrounds = 9\nlearning_rate = 1\nmessage-loss = 0.1\nignore = "age"\n'
    (tmp_path / "run.toml").write_text("\ufeff" + settings)
    succeed("train", data, "--config", tmp_path / "run.toml", *QUICK)
    found = result_of(tmp_path / "run")["settings"]
    assert [found[name] for name in ("rounds", "learning_rate", "message_loss", "ignore")] == [4, 1, 0.1, ["age"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("round = 3", '"round" is not a setting. Did you mean rounds?'),
        ('rounds = "3"', "rounds must be a whole number"),
        ('resume = "no"', "resume must be true or false"),
        ('method = "magic"', "method must be fedrf-plus or"),
        ("[train]\nrounds = 3", "outside any [table]"),
        ("rounds 3", "cannot be read as TOML"),
    ],
)
def test_a_faulty_toml_file_is_named(tmp_path, data, settings, message):
    (tmp_path / "run.toml").write_text(settings)
    line = refusal("train", data, "--config", tmp_path / "run.toml")
    assert "run.toml" in line
    assert message in line
