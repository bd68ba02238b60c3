"""Stata, SPSS, SAS and JSON lines, and ``--format``."""

import gzip
import json

import numpy as np
import pytest

from fedrf.data.discovery import find_clients
from fedrf.data.formats import json_lines, statistical
from fedrf.errors import InputError
from tests.data.formats.test_more_formats import X, Y, assert_same
from tests.data.formats.test_tables import CLEAN, FRAME, assert_clean, written
from tests.support import read

pyreadstat = pytest.importorskip("pyreadstat")
CODED = FRAME.assign(ward=FRAME.ward.map({"west": 1, "east": 2, "Zürich": 3}), label=1 * (FRAME.label == "sick"))
NAMES = {"ward": {1: "west", 2: "east", 3: "Zürich"}, "label": {0: "well", 1: "sick"}}
WRITERS = {
    "a.dta": lambda path: FRAME.to_stata(path, version=118),
    "coded.dta": lambda path: pyreadstat.write_dta(CODED, path, variable_value_labels=NAMES),
    "a.sav": lambda path: pyreadstat.write_sav(FRAME, path, row_compress=True),
    "coded.zsav": lambda path: pyreadstat.write_sav(CODED, path, compress=True, variable_value_labels=NAMES),
    "a.xpt": lambda path: pyreadstat.write_xport(FRAME, path),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "text.ndjson.gz": lambda path: FRAME.astype(str).to_json(path, orient="records", lines=True),
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(statistical, "_BATCH_CELLS", 16 * 20)
    monkeypatch.setattr(json_lines, "_BATCH_CELLS", 100)


@pytest.mark.parametrize("name", WRITERS)
def test_each_reads_as_the_csv_file_does(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_clean(read(tmp_path / name))


@pytest.mark.parametrize("name", ["a.dta", "a.sav", "a.jsonl"])
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(0.8 * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read(path)


def test_a_value_that_spss_declares_missing_is_a_gap_and_one_that_it_only_names_is_warned_of(tmp_path):
    frame, path = FRAME.assign(age=FRAME.age.mask(FRAME.index == 4, 99)), tmp_path / "a.sav"
    pyreadstat.write_sav(frame, path, missing_ranges={"age": [99]})
    with pytest.raises(InputError, match='row 4, column "age": the value is missing'):
        read(path)
    pyreadstat.write_sav(frame, path, variable_value_labels={"age": {99: "refused"}})
    assert '99 stands for "refused"' in read(path).notes[0]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_json_may_nest_and_have_gaps_of_every_kind(tmp_path):
    rows = [{"sample": {"x": x}, "label": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)]
    assert_same(read(written(tmp_path, "\ufeff" + lines(rows) + "\n", "a.jsonl")))
    rows = [
        {"x": 1, "label": 0},
        {"x": np.nan, "label": 1},
        {"x": "n/a", "label": 0},
        {"label": 1},
        {"x": 2.0, "label": 1},
    ]
    path = written(tmp_path, "\n" + lines(rows), "a.jsonl")
    with pytest.raises(InputError, match='line 3, column "x"'):
        read(path)
    assert read(path, missing="mean").x.flatten().tolist() == [1, 1.5, 1.5, 1.5, 2]


def test_a_key_that_first_comes_late_is_not_dropped(tmp_path):
    path = written(tmp_path, lines([{"x": 1, "label": 0}] * 80 + [{"x": 2, "z": 3, "label": 1}]), "a.jsonl")
    with pytest.raises(InputError, match='line 81: the first rows do not have "z"'):
        read(path)
    assert len(read(path, ignore="z").x) == 81


def test_format_names_what_a_suffix_does_not(tmp_path):
    path = written(tmp_path, gzip.compress(CLEAN.encode()), "a.train.gz")
    with pytest.raises(InputError, match="pass --format or rename it"):
        read(path)
    assert_clean(read(path, format="csv"))
    WRITERS["a.dta"](tmp_path / "b")
    assert_clean(read(tmp_path / "b", format="dta"))
    written(tmp_path, CLEAN, "c.csv")
    assert_clean(read(tmp_path / "c.csv", format="stata"))
    assert list(find_clients(tmp_path, format="csv")[0]) == ["a", "b", "c"]


def test_these_are_clients_beside_csv_unless_they_were_exported_to_it(tmp_path):
    for name in ("a.csv", "a.dta", "b.sav", "c.jsonl", "metadata.jsonl"):
        (tmp_path / name).touch()
    clients, notes = find_clients(tmp_path)
    assert [path.name for path in clients.values()] == ["a.csv", "b.sav", "c.jsonl"]
    assert 'left out "a.dta", "metadata.jsonl"' in notes[0]
