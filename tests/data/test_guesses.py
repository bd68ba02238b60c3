"""Inputs on which a guess could lose data, or one cell could spoil the rest."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fedrf.data.discovery import find_clients
from fedrf.data.moments import Fences, Sample
from fedrf.errors import InputError
from fedrf.model.scaling import moments_of
from tests.data.formats.test_tables import CLEAN, FRAME, assert_clean, edited, written
from tests.support import QUICK, patients, read, refusal, succeed, write_clients

RANDOM = np.random.default_rng(0)
ORDINARY = {
    "normal": RANDOM.normal(50, 10, 300),
    "long tail": RANDOM.lognormal(size=300),
    "rare flag": (np.arange(300) < 15) * 1.0,
    "sparse": RANDOM.exponential(size=300) * (RANDOM.random(300) < 0.2),
}


def mmd(*arguments):
    outcome = succeed("mmd", *arguments, "--json", "--num-frequencies", 64, "--permutations", 199)
    return json.loads(outcome.out), outcome.err


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize("wild", [[], [-999], [9.97e36], [-999] * 10, [-9999, 1e6]], ids=str)
def test_wild_cells_and_no_others_stay_out_of_the_moments(kind, wild):
    column = np.append(wild, ORDINARY[kind])[:, None]
    assert Fences.of(column).wild(column).ravel().tolist() == [True] * len(wild) + [False] * 300
    assert moments_of(torch.tensor(column))[:2, 0].tolist() == pytest.approx(
        [ORDINARY[kind].mean(), ORDINARY[kind].var()]
    )


def test_among_a_networks_features_a_rare_activation_is_not_wild():
    values = np.random.default_rng(0).exponential(size=(100, 300))
    values[:, 0] /= 1000
    values[5, 0], values[6, 1] = 2, -999
    assert np.argwhere(Fences.of(values).wild(values)).tolist() == [[6, 1]]


def test_one_wild_cell_is_found_in_a_long_stream():
    values, sample = np.random.default_rng(0).normal(size=(50_000, 2)), Sample(2)
    values[31_234, 1] = -999
    for block in np.array_split(values, 70):
        sample.add(block)
    assert np.argwhere(sample.fences().wild(values)).tolist() == [[31_234, 1]]


@pytest.mark.parametrize(("cell", "scaling"), [("-9999", "standard"), ("1e12", "none")])
def test_a_wild_cell_is_named_and_hides_no_shift(tmp_path, cell, scaling):
    a, b = (
        written(tmp_path, CLEAN),
        written(tmp_path, edited(9, "dose", cell, patients(60, 1, 9).to_csv(index=False)), "b.csv"),
    )
    found, warnings = mmd(a, b, "--scaling", scaling, "--ignore", "cost", "age")
    assert found["p_value"] == 0.005
    assert f'{float(cell):g} at line 9, column "dose"' in warnings


@pytest.mark.parametrize(
    ("text", "rows", "says"),
    [
        ("0\n0\n1\n0\n", 3, "1 column"),
        ("10,30,20,class\n1,2,3,a\n4,5,7,b\n", 2, "3 columns"),
        ("0,1\n0,1\n2,3\n0,1\n", 3, "2 columns"),
        ("red,small\nred,big\nblue,small\n", 3, "no header"),
        ("7.5,0.25\n6.5,0.5\n", 2, "no header"),
        ("dose\n1,15\n8,16\n6,17\n", 3, "1 column"),
        (
            "Spring\n\n,u,y\n0,1.5,a\n1,2.5,b\n",
            2,
            '1 line above the table skipped, the label "y" set aside; left out "Un',
        ),
    ],
)
def test_every_row_is_kept_and_the_command_says_what_it_read(tmp_path, text, rows, says):
    found, _ = mmd(path := written(tmp_path, text), path)
    assert found["rows"] == [rows, rows]
    assert says in found["read"][0]


@pytest.mark.parametrize(
    "text", ["0.5,7.5,rare\n1.5,3.5,common\n2.5,1.5,common\n", "0.5,7.5,2.5,V57\n1.5,3.5,1.5,40\n2.5,1.5,0.5,41\n"]
)
def test_a_first_row_that_may_be_data_needs_a_flag(tmp_path, text):
    path = written(tmp_path, text)
    assert "--no-header" in refusal("mmd", path, path)
    assert mmd(path, path, "--no-header", *["--ignore", "3"] * ("V57" in text))[0]["rows"] == [3, 3]
    assert mmd(path, path, "--header", "yes")[0]["rows"] == [2, 2]


@pytest.mark.parametrize("name", ["y", ""])
def test_measurements_are_compared_whatever_their_column_is_called(tmp_path, name):
    for file, shift in (("a", 0), ("b", 5)):
        values = np.random.default_rng(shift).normal(size=(60, 2)) + np.array([shift, 0])
        pd.DataFrame(values, columns=[name, "t"]).to_csv(tmp_path / f"{file}.csv", index=False)
    assert mmd(tmp_path / "a.csv", tmp_path / "b.csv")[0]["p_value"] == 0.005


@pytest.mark.parametrize(
    "form", ["2024-01-{:02}", "1/{}/2024", "{} Mar 2024", "2024-01-05 10:{:02}:00", "{} kg", "{}°C"]
)
def test_dates_and_quantities_are_categories_only_on_request(tmp_path, form):
    path = written(tmp_path, FRAME.assign(extra=[form.format(1 + row % 12) for row in range(60)]).to_csv())
    with pytest.raises(InputError, match=r'"extra": it holds (dates|numbers with a unit)'):
        read(path)
    assert len(read(path, categorical="extra").schema.categories["extra"]) == 12


@pytest.mark.parametrize("cell", ["V57", ">=90", "≤0.5", "90+", "<LOD", "10-19"])
def test_codes_and_bounds_are_not_gaps(tmp_path, cell):
    with pytest.raises(InputError, match='line 5, column "age"'):
        read(written(tmp_path, edited(5, "age", cell)), missing="mean")


def test_a_class_is_one_however_its_number_is_written_and_categories_stay_apart(tmp_path):
    found = read(written(tmp_path, 'dose,label\n1,0.50\n"1,000",0.5\n10,.5\n1,+2\n'), categorical="dose")
    assert (found.labels, found.schema.categories) == (["0.5", "0.5", "0.5", "2"], {"dose": ["1", "10", "1,000"]})


def test_a_series_keeps_every_step_and_a_12_bit_folder_its_shades(tmp_path):
    series = np.random.default_rng(0).random((4, 6, 26), np.float32)
    np.savez(tmp_path / "a.npz", x=series, y=[0, 1, 0, 1])
    assert np.array_equal(read(tmp_path / "a.npz").x, series.reshape(4, -1))
    for name, brightest in (("bright", 4095), ("dark", 255)):
        (folder := tmp_path / "scans" / name).mkdir(parents=True)
        Image.fromarray(np.linspace(0, brightest, 1024).reshape(32, 32).astype(np.uint16)).save(folder / "a.tif")
    assert [len(image.unique()) for image in read(tmp_path / "scans", image_size=32).x] == [256, 17]


def test_capitals_in_a_suffix_an_inch_mark_and_a_long_line_past_the_head(tmp_path):
    assert_clean(read(written(tmp_path, gzip.compress(CLEAN.encode()), "A.CSV.GZ")))
    row = '1.5,"' + "a line of some length\n" * 9 + '",a\n'
    assert len(read(written(tmp_path, 'x,note,label\n2.5,15" screen,b\n' + row * 22_000), ignore="note").x) == 22_001
    with pytest.raises(InputError, match="limit of 8 MiB"):
        read(written(tmp_path, "x,note,label\n" + "1,a,b\n" * 3000 + f"1,{'a' * (9 << 20)},b\n"), ignore="note")


def test_side_files_and_our_own_output_are_no_clients(tmp_path):
    data = write_clients(tmp_path)
    succeed("train", data, "--target", "c", "--out", data / "runs/c", "--cache", data / "cache", *QUICK)
    succeed("predict", data / "runs/c", data / "c.csv", "--out", data / "guesses.csv")
    succeed("sketch", data / "c.csv", "--out", data / "s.safetensors", "--num-frequencies", 8)
    (data / "image_list").mkdir()
    for name in ("classes.txt", "a.xlsx", "image_list/a.txt"):
        (data / name).touch()
    clients, notes = find_clients(data)
    assert [path.name for path in clients.values()] == ["a.csv", "b.csv", "c.csv"]
    assert '"classes.txt"' in notes[0]
    assert find_clients(data, ["c", "image_list/a.txt"]) == ({"a": data / "image_list/a.txt", "c": data / "c.csv"}, [])
    assert '--clients names "x"' in refusal("train", data, "--target", "c", "--out", data / "o", "--clients", "c,x")


def test_warnings_of_one_kind_are_one_and_foreign_labels_are_not_called_absent(tmp_path):
    gaps = {f"text{number}": [None, "u", "v"] * 20 for number in range(9)}
    frames = {name: patients().assign(**gaps) for name in "abcde"}
    frames["e"]["label"] += "."
    outcome = succeed(
        "train",
        write_clients(tmp_path, frames),
        "--target",
        "e",
        "--out",
        tmp_path / "run",
        *QUICK,
        "--missing",
        "mean",
    )
    assert sum("no category" in line for line in outcome.err.splitlines()) == 1
    assert "labels match no class" in outcome.out
