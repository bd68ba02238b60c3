"""``fedrf predict``, ``fedrf.load`` and the report."""

import base64
import io
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch

import fedrf
from tests.support import QUICK, patients, refusal, succeed, write_clients

NAMES = {"sick": "=1+1", "well": "<b>$5 & $6</b>"}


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


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    frames = {name: patients(seed=seed).replace({"label": NAMES}) for seed, name in enumerate(["<i>a", "c"])}
    succeed(
        "train",
        write_clients(folder / "data", frames),
        "--target",
        "c",
        "--out",
        folder,
        *QUICK,
        "--overwrite",
        "--local-steps",
        30,
    )
    return folder


def test_no_cell_of_the_output_is_a_formula(odd_names, tmp_path):
    patients(60).assign(patient=["@cmd", "-7", "+a"] * 20).to_csv(tmp_path / "new.csv")
    table = predictions(odd_names, tmp_path / "new.csv", "--id", "patient")
    assert list(table.patient[:3]) == ["'@cmd", "-7", "'+a"]
    assert set(table["class"]) == {"'=1+1", NAMES["well"]}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_is_self_contained_and_keeps_names_as_text(odd_names):
    page = Page(odd_names / "report.html")
    assert not {"script", "link", "i"} & set(page.tags)
    assert {"<i>a", *NAMES.values()} <= set(page.texts)
    figures = [base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True) for link in page.links]
    assert len(figures) == 2
    assert NAMES["well"] in ElementTree.fromstring(figures[1]).itertext()


def test_the_report_shows_what_the_result_holds(trained):
    result, text = json.loads((trained / "result.json").read_text()), " ".join(Page(trained / "report.html").texts)
    for heading in ("Loss and MMD", "Distances between", "target's features", "Class mix", "Confusion", "Bytes sent"):
        assert heading in text
    (sick, missed), (false, well) = result["target_scores"]["confusion"]
    assert re.search(rf"sick\s+{sick}\s+{missed}\s+well\s+{false}\s+{well}", text)
    assert all(f"{distance:.4f}" in text for distance in result["distances"].values())
    assert f"AUROC {result['holdout']['auroc']:.3f}" in text


def test_the_report_of_an_unlabelled_target_leads_with_warnings_and_claims_no_score(tmp_path):
    frames = {"a": patients(), "c": patients().drop(columns="label").assign(ward="attic")}
    succeed("train", write_clients(tmp_path / "data", frames), "--target", "c", "--out", tmp_path / "run", *QUICK)
    text = " ".join(Page(tmp_path / "run/report.html").texts)
    assert text.index('unknown categories "attic"') < text.index("nothing here proves")
    assert "Confusion" not in text
