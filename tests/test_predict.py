"""``fedrf predict`` and ``fedrf.load``."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch

import fedrf
from tests.support import ODD_NAMES, QUICK, patients, refusal, succeed, write_clients


def predictions(*arguments):
    return pd.read_csv(io.StringIO(succeed("predict", *arguments).out), dtype={"patient": str})


def test_predictions_give_the_accuracy_in_the_result(trained, data):
    table, target = predictions(trained, data / "c.csv"), pd.read_csv(data / "c.csv")
    assert list(table) == ["row", "class", "p_sick", "p_well"]
    assert list(table.row) == list(range(60))
    accuracy = json.loads((trained / "result.json").read_text())["target_accuracy"]
    assert 100 * (table["class"] == target.label).mean() == pytest.approx(accuracy)
    model = fedrf.load(trained)
    assert isinstance(model, torch.nn.Module)
    assert model.classes == ["sick", "well"]
    np.testing.assert_allclose(model(target).softmax(1).detach(), table[["p_sick", "p_well"]], atol=1e-6)


def test_input_may_be_in_another_format_and_order_with_more_columns_and_ids(trained, data, tmp_path):
    frame = pd.read_csv(data / "c.csv").drop(columns="label").iloc[:, ::-1]
    frame = frame.assign(patient=[f"{row:03}" for row in range(60)], note="a; b")
    frame.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    table = predictions(trained, tmp_path / "new.csv", "--id", "patient")
    assert list(table.patient) == list(frame.patient)
    assert table.p_sick.equals(predictions(trained, data / "c.csv").p_sick)


def test_shards_are_named_beside_their_rows(trained, data):
    table = predictions(trained, data)
    assert table.loc[[0, 61], ["file", "row"]].values.tolist() == [["a.csv", 0], ["b.csv", 1]]


def test_an_unseen_category_is_predicted_with_a_warning(trained, tmp_path):
    patients(1).assign(ward="attic").to_csv(tmp_path / "new.csv")
    outcome = succeed("predict", trained, tmp_path / "new.csv")
    assert len(outcome.out.splitlines()) == 2
    assert 'column "ward": the unknown categories "attic"' in outcome.err


@pytest.mark.parametrize("column", ["dose", "ward"])
def test_a_gap_is_refused_or_filled_on_request(trained, tmp_path, column):
    frame = patients()
    frame.loc[40, column] = None
    frame.to_csv(tmp_path / "new.csv")
    line = refusal("predict", trained, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    assert f'line 42, column "{column}": the value is missing' in line
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]
    assert predictions(trained, tmp_path / "new.csv", "--missing", "mean").notna().all(axis=None)


def test_faults_end_in_one_line(trained, data, tmp_path):
    patients().drop(columns="age").to_csv(tmp_path / "new.csv")
    assert 'it lacks "age"' in refusal("predict", trained, tmp_path / "new.csv")
    assert 'no column "patient"' in refusal("predict", trained, data / "c.csv", "--id", "patient")
    assert "holds no trained model" in refusal("predict", tmp_path, data / "c.csv")
    assert "new.csv exists" in refusal("predict", trained, data / "c.csv", "--out", tmp_path / "new.csv")
    succeed("predict", trained, data / "c.csv", "--out", tmp_path / "new.csv", "--overwrite")
    assert (tmp_path / "new.csv").read_text() == succeed("predict", trained, data / "c.csv").out


def test_a_loaded_model_takes_tensors_in_the_files_column_order(tmp_path):
    frames = {name: patients(seed=seed).drop(columns="ward") for seed, name in enumerate("ac")}
    frames = {name: frame.assign(cost=frame.cost + 1e12) for name, frame in frames.items()}
    succeed("train", write_clients(tmp_path / "data", frames), "--target", "c", "--out", tmp_path / "run", *QUICK)
    model = fedrf.load(tmp_path / "run")
    assert model.columns == ["dose", "cost", "age"]
    x = torch.tensor(frames["c"][model.columns].to_numpy())
    torch.testing.assert_close(model(x), model(frames["c"]))
    with pytest.raises(ValueError, match=r"\(n, 3\), not \(60, 2\)"):
        model(x[:, :2])


def test_an_array_of_another_width_is_refused(tmp_path):
    for name in "ac":
        np.savez(tmp_path / name, x=np.eye(20)[:, :4], y=np.arange(20) % 2)
    succeed("train", tmp_path, "--target", "c", "--out", tmp_path / "run", *QUICK)
    np.save(tmp_path / "wide.npy", np.zeros((3, 5)))
    assert "has 5 columns, but the model has 4" in refusal("predict", tmp_path / "run", tmp_path / "wide.npy")


def test_no_cell_of_the_output_is_a_formula(odd_names, tmp_path):
    patients(60).assign(patient=["@cmd", "-7", "+a"] * 20).to_csv(tmp_path / "new.csv")
    table = predictions(odd_names, tmp_path / "new.csv", "--id", "patient")
    assert list(table.patient[:3]) == ["'@cmd", "-7", "'+a"]
    assert set(table["class"]) == {"'=1+1", ODD_NAMES["well"]}
