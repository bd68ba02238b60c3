"""What a run says about untidy data, and about whether its model can be used."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

from fedrf.cli import main
from fedrf.config import Config
from fedrf.data.checks.labels import are_amounts
from fedrf.data.discovery import find_clients
from fedrf.evaluation.shifts import shifted_columns
from fedrf.federation.averaging import Update, average
from fedrf.federation.schedule import steps_for
from fedrf.methods import method_of
from tests.federations import clients, federation, fit
from tests.support import succeed

SHORT = "--rounds", 4, "--local-steps", 8, "--feature-dim", 8, "--num-frequencies", 16, "--learning-rate", 0.03
BOTH = pytest.mark.parametrize("method", ["fedrf-plus", "fedrf-once"])


def clinic(seed, rows=400):
    random = np.random.RandomState(seed)
    sick = random.rand(rows) < 0.4
    numbers = {"weight": 70 + 3 * seed + 12 * random.randn(rows), "pulse": random.randn(rows) + 2 * sick}
    numbers["cost"] = random.exponential(100, rows) * (random.rand(rows) < 0.3)
    return pd.DataFrame(numbers | {"wing": random.choice(["east", "west"], rows), "label": sick.astype(int)})


def train(folder, *flags, **changes):
    """The result for three clinics, of which those named are changed first."""
    (folder / "data").mkdir()
    for seed, name in enumerate("abc"):
        changes.get(name, lambda frame: frame)(clinic(seed)).to_csv(folder / f"data/{name}.csv", index=False)
    succeed("train", folder / "data", "--target", "c", "--out", folder / "run", "--quiet", *SHORT, *flags)
    return json.loads((folder / "run/result.json").read_text())


@BOTH
@pytest.mark.parametrize(("site", "column", "factor"), [("c", "weight", 2.2), ("b", "cost", 1e-3)])
def test_a_column_in_another_unit_is_named_with_its_site(tmp_path, method, site, column, factor):
    result = train(
        tmp_path, "--method", method, **{site: lambda frame: frame.assign(**{column: factor * frame[column]})}
    )
    (warning,) = (each for each in result["warnings"] if "unit" in each)
    assert f'"{column}" may be in another unit at {site}:' in warning
    assert [result["shifted_columns"][0][key] for key in ("column", "site")] == [column, site]
    assert "Columns that shifted most" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(("mean", "spread", "warned"), [(0.004, 0.0055, True), (0.0017, 0.0095, False)])
def test_among_many_columns_a_nearly_silent_one_is_not_in_another_unit(mean, spread, warned):
    moments = {name: np.tile([[0.4], [0.55**2]], 300) for name in "abc"}
    moments["b"][:, 34] = mean, spread**2
    warnings = shifted_columns(moments, dict.fromkeys("abc", 1000), [str(place) for place in range(300)], {})[1]
    assert [each.startswith('Column "34" may be in another unit at b') for each in warnings] == [True] * warned


@BOTH
def test_the_right_unit_raises_no_warning_and_a_shifted_category_goes_by_its_columns_name(tmp_path, method):
    holdout = ["--holdout", 0.25] * (method == "fedrf-plus")
    result = train(
        tmp_path, "--method", method, *holdout, b=lambda frame: frame.assign(wing=["east"] * 380 + ["west"] * 20)
    )
    assert result["warnings"] == []
    assert [result["shifted_columns"][0][key] for key in ("column", "site")] == ["wing", "b"]
    assert list(result["holdout_by_source" if holdout else "left_out"]) == ["a", "b"]
    assert "Scores by source" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    "flags", [("--holdout", 0.25), ("--method", "fedrf-once"), ("--method", "fedrf-once", "--clients", "a,c")]
)
def test_a_model_of_shuffled_labels_is_no_better_than_chance(tmp_path, flags):
    def shuffled(frame):
        return frame.assign(label=np.roll(frame.label, 7))

    assert any("no better than chance" in each for each in train(tmp_path, *flags, a=shuffled, b=shuffled)["warnings"])


@pytest.mark.parametrize(("spread", "warned"), [(1e4, True), (1.5, False)])
def test_chance_is_judged_among_several_classes_too(spread, warned):
    summary = fit(clients(400, spread=spread), holdout=0.3, learning_rate=0.02).summary
    assert any("chance" in each for each in summary["warnings"]) == warned


@pytest.mark.parametrize(("method", "column"), [("fedrf-plus", "wing"), ("fedrf-once", "weight")])
def test_a_source_that_lacks_a_column_goes_on_when_it_fills_gaps(tmp_path, method, column):
    result = train(tmp_path, "--missing", "mean", "--method", method, a=lambda frame: frame.drop(columns=column))
    (warning,) = result["warnings"]
    assert re.search(rf'\ba(\.csv)? lacks the column "{column}", so its rows count as gaps there', warning)
    assert result["target_accuracy"] > 75
    run, lacking = str(tmp_path / "run"), str(tmp_path / "data/a.csv")
    assert main(["predict", run, lacking]) == 1
    assert f'lacks the column "{column}"' in succeed("predict", run, lacking, "--missing", "mean").err


def test_the_model_does_without_a_column_that_the_target_lacks(tmp_path):
    result = train(tmp_path, "--missing", "mean", c=lambda frame: frame.drop(columns=["weight", "wing"]))
    assert result["input"]["shape"] == [2]
    assert "so the model does without" in result["warnings"][0]


def test_a_misspelt_column_is_still_refused(tmp_path):
    with pytest.raises(AssertionError, match='lacks "weight" and also has "Weight"'):
        train(tmp_path, "--missing", "mean", a=lambda frame: frame.rename(columns={"weight": "Weight"}))


def test_whole_numbers_that_are_amounts_point_to_regression_and_codes_of_classes_do_not(tmp_path):
    def amounts(frame):
        frame = pd.concat([frame] * 5)
        return frame.assign(label=np.random.RandomState(0).exponential(20, len(frame)).astype(int))

    assert any("--task regression" in each for each in train(tmp_path, a=amounts)["warnings"])
    random = np.random.RandomState(0)
    for sizes in (random.poisson(50, 100), 1 + random.pareto(1, 100) * 10):
        assert not are_amounts({str(code): int(size) for code, size in enumerate(sizes)})


def test_the_default_budget_grows_to_one_pass_and_one_that_is_set_does_not():
    def steps(rows, **settings):
        return steps_for(method_of(Config(**settings)), rows)

    assert [steps(rows) for rows in (19_200, 192_000, 10**9)] == [0, 100, 400]
    assert steps(256_000, method="source-only") == 100
    assert steps(10**6, rounds=20) == 0


def test_epochs_set_the_sources_steps_and_leave_the_targets(tmp_path):
    assert 12 * 400 <= train(tmp_path, "--epochs", 12)["source_steps"] * 64 < 12.5 * 400
    assert federation(epochs=64)[0].task.steps == 19, "a table's sources train in all eight rounds"
    server, engine = federation(epochs=64, wide_columns=6)
    assert server.task.steps == 25
    assert engine.clients["target"].schedule.steps(6, 0, eager=False) == 3


def test_the_cap_on_a_weight_and_the_switch_of_model_are_settings():
    updates = [Update({"w": torch.tensor(value)}, rows) for value, rows in ((0.0, 200), (1.0, 600))]
    assert [float(average(updates, cap)["w"]) for cap in (200, 300, 0)] == pytest.approx([0.5, 0.6, 0.75])
    data = clients(100) | {"a": clients(600)["a"]}
    assert not torch.equal(*(fit(data, weight_cap=cap).model.classifier.weight for cap in (200, 0)))
    assert [len(fit(data, wide_columns=width).model.extractor) for width in (6, 7)] == [1, 3]


def test_a_workbook_beside_clients_in_common_formats_is_no_client_unless_it_is_named(tmp_path):
    for name in ("a.csv", "b.parquet", "codebook.xlsx", "notes/weights.pt", "c/part.csv", "c/codebook.xlsx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x,label\n1,0\n")
    found, notes = find_clients(tmp_path)
    assert list(found) == ["a", "b", "c"]
    assert 'left out "codebook.xlsx"' in notes[0]
    assert list(find_clients(tmp_path, target="codebook")[0]) == ["a", "b", "c", "codebook"]
    assert list(find_clients(tmp_path, ["a", "codebook"])[0]) == ["a", "codebook"]


def test_mmd_names_the_columns_that_differ_most(tmp_path):
    clinic(0).to_csv(tmp_path / "a.csv", index=False)
    clinic(1).assign(weight=lambda frame: 2 * frame.weight, wing="east").to_csv(tmp_path / "b.csv", index=False)
    command = "mmd", tmp_path / "a.csv", tmp_path / "b.csv", "--permutations", 9
    columns = json.loads(succeed(*command, "--json").out)["columns"]
    assert [each["column"] for each in columns if each["distance"] > 0.1] == ["weight", "wing"]
    assert "from 0 to 1: weight (0." in succeed(*command).out
