"""JSON lines: one object for each row. A key within a key is the column "outer.inner", and a null is a gap.

Python's own parser reads them. pyarrow's refuses the NaN that Python writes, and a column whose type changes.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedrf.data.formats.blocks import check_width
from fedrf.data.formats.cells import tidy
from fedrf.data.formats.delimited import LONGEST_LINE, open_text, reading_text
from fedrf.data.formats.tables import TableFile, label_of_table
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, listing, quote

_HEAD_ROWS = 2000
_BATCH_CELLS = 1 << 18
_LARGEST_INTEGER = 2**63


def _column(values: list[Any]) -> pa.Array:
    """Values of several types become text, which is then read as the cells of a CSV file are."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {bool}:
        return pa.array(values, pa.bool_())
    if kinds == {int} and all(value is None or abs(value) < _LARGEST_INTEGER for value in values):
        return pa.array(values, pa.int64())
    if kinds <= {float}:
        return pa.array(values, pa.float64())
    if kinds == {int, float}:
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    cells = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return pa.array(cells, pa.string())


def flatten(content: dict[str, Any], kept_whole: Collection[str]) -> dict[str, Any]:
    """An object's values by their columns."""
    row: dict[str, Any] = {}

    def add(name: str, value: Any) -> None:
        if isinstance(value, dict) and name not in kept_whole:
            for key, inner in value.items():
                add(f"{name}.{tidy(key)}", inner)
        elif isinstance(value, list) and name not in kept_whole:
            for place, inner in enumerate(value):
                add(f"{name}[{place}]", inner)
        else:
            row[name] = value

    for key, value in content.items():
        add(tidy(key), value)
    return row


class JsonLinesFile(TableFile):
    """Its first rows decide the columns. A list becomes name[0], name[1], …, unless it is the label."""

    lone_point = "decimal"

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._options = path, options
        first = next(self._objects(), None)
        if first is None:
            raise InputError(f"{path} has no rows.")
        self._kept_whole = {label_of_table(path, list(first[1]), options), *options.ignore}
        self._head: list[dict[str, Any]] = []
        for _, row in islice(self._rows(), _HEAD_ROWS):
            self._head.append(row)
            if len(self._head) * len(row) > _BATCH_CELLS:
                break
        names = dict.fromkeys(name for row in self._head for name in row)
        check_width(path, len(names))
        # A null in place of an object or a list is a gap in each of its columns, and no column of its own.
        nested = {name[:end] for name in names for end, letter in enumerate(name) if letter in ".["}
        nested -= {name for row in self._head for name, value in row.items() if value is not None}
        self._names = [name for name in names if name not in nested]
        super().__init__(path, options, self._names)

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row, with the number of its line."""
        encoding = self._options.encoding
        with reading_text(self.path, encoding), open_text(self.path, encoding) as text:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise InputError(f"{self.path}, line {number}: over the limit of 8 MiB for a line.")
                if line := line.strip("\ufeff \t\n"):
                    yield number, self._parsed(line, number)

    def _parsed(self, line: str, number: int) -> dict[str, Any]:
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"{error.msg}, at character {error.colno}"
        else:
            if isinstance(row, dict):
                return row
            problem = "it is no object"
        raise InputError(f"{self.path}, line {number}: {problem}. Save each row as one JSON object on one line.")

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return ((number, flatten(content, self._kept_whole)) for number, content in self._objects())

    def _columns(self, rows: Sequence[dict[str, Any]], places: Sequence[int]) -> list[pa.Array]:
        return [_column([row.get(self._names[place]) for row in rows]) for place in places]

    def head(self, places: Sequence[int]) -> list[pa.Array]:
        return self._columns(self._head, places)

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        known = {*self._names, *self._options.ignore}
        rows = self._rows()
        while batch := list(islice(rows, max(1, _BATCH_CELLS // max(len(self._names), 1)))):
            for number, row in batch:
                self.ignored.update(name for name in self._options.ignore if name in row)
                if new := [name for name in row.keys() - known if row[name] is not None]:
                    raise InputError(
                        f"{self.path}, line {number}: the first rows do not have {listing(sorted(new))}. Give the "
                        f"first row every key, with null for a gap, or pass --ignore {quote(min(new).split('[')[0])}."
                    )
            yield self._columns([row for _, row in batch], places)

    def where(self, row: int) -> str:
        number, _ = next(islice(self._objects(), row, None))
        return f"{self.path}, line {number}"
