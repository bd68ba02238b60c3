"""Made-up clients of any size, written a block at a time. Rows are sorted by label, the worst case for shuffling."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

NAMES = ("a", "b", "c", "target")
COLUMNS, CLASSES = 64, 10
FORMATS = ("npy", "npz", "parquet", "csv")
_BLOCK = 50_000


def _labels(rows: int) -> np.ndarray:
    return np.arange(rows) * CLASSES // rows


def _blocks(rows: int, client: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Gaussian classes, which each client sees through a shift of its own."""
    centres = np.random.default_rng(0).normal(0, 0.4, (CLASSES, COLUMNS))
    random = np.random.default_rng(1 + client)
    centres = (centres + random.normal(0, 0.3, COLUMNS)).astype(np.float32)
    for y in np.split(_labels(rows), range(_BLOCK, rows, _BLOCK)):
        yield (centres[y] + random.standard_normal((len(y), COLUMNS), np.float32)).round(3), y


def _write_samples(stream: IO[bytes], rows: int, client: int) -> None:
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, COLUMNS)})
    for x, _ in _blocks(rows, client):
        stream.write(x.tobytes())


def _tables(rows: int, client: int) -> Iterator[pa.Table]:
    for x, y in _blocks(rows, client):
        yield pa.table({f"f{place}": column for place, column in enumerate(x.T)} | {"label": y})


def write_clients(folder: Path, total_rows: int, format: str) -> None:
    folder.mkdir(parents=True)
    rows = total_rows // len(NAMES)
    for client, name in enumerate(NAMES):
        path = folder / f"{name}.{format}"
        if format == "npy":
            np.save(folder / f"{name}_labels.npy", _labels(rows))
            with path.open("wb") as file:
                _write_samples(file, rows, client)
        elif format == "npz":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                with archive.open("x.npy", "w", force_zip64=True) as member:
                    _write_samples(member, rows, client)
                with archive.open("y.npy", "w", force_zip64=True) as member:
                    np.save(member, _labels(rows))
        elif format == "parquet":
            # A single row group: a reader that holds a group at a time would hold the whole file.
            pa.parquet.write_table(pa.concat_tables(_tables(rows, client)), path, row_group_size=rows)
        else:
            with pa.csv.CSVWriter(path, next(_tables(rows, client)).schema) as writer:
                for table in _tables(rows, client):
                    writer.write_table(table)
