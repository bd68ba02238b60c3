"""Files of every format, each with ordinary rows and with odd ones that might change how the others are read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import safetensors.numpy
import scipy.io
import torch
from PIL import Image

NAMES = ["weight", "age", "label"]
# Cells that no typed column can hold, and then those that one can.
ODD_TEXT = [["3,5", "40", "0"], ["<LOD", "yes", "0"], ["1e999", "V57", "True"], ["", "", ""], NAMES, ["1", "2", "NA"]]
ODD_NUMBERS = [[np.nan, np.inf, 0], [1e20, -1e30, 1], [2.5, 40.5, 7], [2.5, 40, np.nan], [0, 0, -999]]
ODD_LINES = ['"3.1,40,0', "1,2", "1,2,0,4,5", '1,"two\nlines",0', "\udcff\udcfe,\0,1", "1;2;3;4;5;6", '"fedrf-sketch"']


class Case(NamedTuple):
    """``flags`` are for reading it; ``columns`` is what stands in for a header. ``rows`` makes ordinary ones."""

    format: str
    name: str
    write: Callable[[Path, list[Any]], object]
    odd: list[Any]
    flags: tuple[Any, ...] = ()
    columns: tuple[Any, ...] = ()
    rows: Callable[[np.random.Generator], list[Any]] | None = None


def ordinary(case, random):
    if case.rows:
        return case.rows(random)
    # With three decimals, each weight could as well have a separator of thousands.
    return [
        [(10 * int(random.integers(100, 400)) + 1) / 1000, int(random.integers(20, 90)), row % 2] for row in range(40)
    ]


def _text(header, line):
    """A row that is a string is written as it is."""

    def write(path, rows):
        lines = [*header, *(row if isinstance(row, str) else line(row) for row in rows)]
        path.write_bytes("".join(f"{each}\n" for each in lines).encode(errors="surrogateescape"))

    return write


def _parted(mark):
    return lambda row: mark.join(f'"{cell}"' if mark in str(cell) else str(cell) for cell in row)


def _frame(rows):
    return pd.DataFrame(rows, columns=NAMES, dtype=float)


def _arrays(rows):
    values = np.array(rows, dtype=float)
    return {"x": np.ascontiguousarray(values[:, :2]), "y": np.ascontiguousarray(values[:, 2])}


def _excel(path, rows):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [NAMES, *rows]:
        book.active.append(row)
    book.save(path)


def _readstat(function):
    return lambda path, rows: getattr(pytest.importorskip("pyreadstat"), function)(_frame(rows), str(path))


def _stata_with_bytes(path, rows):
    frame = _frame(rows)
    frame["label"] = ["ZZ" if label == 7 else f"{label:.0f}" for label in frame.label]
    pytest.importorskip("pyreadstat").write_dta(frame, str(path))
    path.write_bytes(path.read_bytes().replace(b"ZZ", b"\xff\xfe"))


def _hdf5(path, rows):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(_arrays(rows))


def _lists(path, rows):
    lists = pa.array([row[:-1] or None for row in rows], pa.list_(pa.float64()))
    pa.parquet.write_table(pa.table({"v": lists, "label": pa.array([row[-1] for row in rows], pa.float64())}), path)


def _one_hot(path, rows):
    arrays = _arrays(rows)
    np.savez(path, x=arrays["x"], y=(arrays["y"][:, None] == [0, 1]).astype(float))


def _scans(random):
    return [(random.integers(2000, 4000, (8, 8)).astype(np.uint16), str(row % 2)) for row in range(12)]


def _scans_as_array(path, rows):
    np.savez(path, x=np.stack([pixels for pixels, _ in rows]), y=[label for _, label in rows])


def _save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pixels) if isinstance(pixels, bytes) else Image.fromarray(pixels).save(path)


def _image_folder(path, rows):
    for number, (pixels, label) in enumerate(rows):
        _save_image(path / ("" if "/" in label else "2023") / label / f"{number}.png", pixels)


def _images_in_parquet(path, rows):
    cells = []
    for pixels, _ in rows:
        _save_image(file := path.with_suffix(".png"), pixels)
        cells.append({"bytes": file.read_bytes(), "path": "a.png"})
    pa.parquet.write_table(pa.table({"image": cells, "label": [label for _, label in rows]}), path)


_BRIGHT = (np.full((8, 8), 30000, np.uint16), "0")
_ODD_IMAGES = [_BRIGHT, (b"no image", "1"), (np.zeros((8, 8), np.uint8), "2024/0")]
_ARFF = ["@relation r", "@attribute weight real", "@attribute age real", "@attribute label {0,1}", "@data"]
_ODD_JSON = ['{"weight": "3,5", "rare": 1}', "{", "[1]", '{"age": [1, 2], "label": "\\ud800"}', '{"age": true, "y": 1}']
_ODD_LIBSVM = ["1 1:0.5 17:1", "1 0:3", "0,1 1:1", "x 1:y", "1 2:1 1:1", "1 99999999999:1", "1 1:nan"]
_NO_HEADER = ("--no-header", "--label", 2)

CASES = [
    Case("csv", "a.csv", _text([",".join(NAMES)], _parted(",")), ODD_TEXT + ODD_LINES),
    Case("csv", "bare.csv", _text([], _parted(",")), ODD_TEXT + ODD_LINES[:3], _NO_HEADER, (3,)),
    Case(
        "csv",
        "index.csv",
        _text([",age,label"], _parted(",")),
        ODD_TEXT,
        rows=lambda _: [[n, n, n % 2] for n in range(40)],
    ),
    Case("text", "a.txt", _text([" ".join(NAMES)], _parted(" ")), ["a.png 1", "1 1:2 3:4", "1,2,3", "3,5 40 0"]),
    Case("arff", "a.arff", _text(_ARFF, _parted(",")), ["1,2,7", "x,2,0", "1,2", "{0 1, 9 1}", "'1,2,0", "?,?,?"]),
    Case("libsvm", "a.svm", _text([], lambda row: f"{row[2]} 1:{row[0]} 2:{row[1]}"), _ODD_LIBSVM, columns=(2,)),
    Case(
        "jsonl",
        "a.jsonl",
        _text([], lambda row: json.dumps(dict(zip(NAMES, row, strict=True)))),
        _ODD_JSON,
        (),
        ("weight", "age"),
    ),
    Case("excel", "a.xlsx", _excel, [*ODD_TEXT[:3], [1, 2, 0, "a note"]]),
    Case("stata", "a.dta", _stata_with_bytes, ODD_NUMBERS[1:]),
    Case("spss", "a.sav", _readstat("write_sav"), ODD_NUMBERS),
    Case("xport", "a.xpt", _readstat("write_xport"), ODD_NUMBERS[1:]),
    Case("parquet", "a.parquet", lambda path, rows: _frame(rows).to_parquet(path), ODD_NUMBERS),
    Case(
        "parquet",
        "text.parquet",
        lambda path, rows: pd.DataFrame(rows, columns=NAMES).astype(str).to_parquet(path),
        ODD_TEXT,
    ),
    Case("parquet", "lists.parquet", _lists, [[1, 2, 3, 0], [1, 0], [0], [None, 2, 1]], columns=(2,)),
    Case("arrow", "a.arrow", lambda path, rows: pa.feather.write_feather(_frame(rows), path), ODD_NUMBERS),
    Case("npy", "a.npy", lambda path, rows: np.save(path, np.array(rows, float)), ODD_NUMBERS, ("--label", 2)),
    Case("npz", "a.npz", lambda path, rows: np.savez(path, **_arrays(rows)), ODD_NUMBERS),
    Case("npz", "one-hot.npz", _one_hot, ODD_NUMBERS[2:]),
    Case("mat", "a.mat", lambda path, rows: scipy.io.savemat(path, _arrays(rows)), ODD_NUMBERS),
    Case("hdf5", "a.h5", _hdf5, ODD_NUMBERS),
    Case(
        "pt", "a.pt", lambda path, rows: torch.save(tuple(map(torch.tensor, _arrays(rows).values())), path), ODD_NUMBERS
    ),
    Case(
        "safetensors", "a.safetensors", lambda path, rows: safetensors.numpy.save_file(_arrays(rows), path), ODD_NUMBERS
    ),
]
IMAGE_CASES = [
    Case("npz", "scans.npz", _scans_as_array, [_BRIGHT], rows=_scans),
    Case("", "scans", _image_folder, _ODD_IMAGES, rows=_scans),
    Case("parquet", "scans.parquet", _images_in_parquet, _ODD_IMAGES, rows=_scans),
]
