"""Files with named columns: which column is what, and their cells as numbers and names."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from fedrf.data import cells
from fedrf.data.blocks import Block, Names, Selection, find_label, number_problem, refuse_cell, refuse_gaps, unusable
from fedrf.data.delimited import DelimitedFile
from fedrf.data.options import ReadOptions
from fedrf.data.parquet import ParquetFile
from fedrf.errors import InputError, listing, quote

# What pandas calls a row index that was saved, or saved and read again.
_ROW_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type)


class TableFile:
    """A CSV, TSV or Parquet file, as a ``DataFile``."""

    def __init__(self, file: DelimitedFile | ParquetFile, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self.path = path = file.path
        names = self._file.names
        twice = [name for name, count in Counter(names).items() if name and count > 1 and name not in options.ignore]
        if twice:
            raise InputError(f"{path} has more than one column named {listing(twice)}. Rename them, or pass --ignore.")
        self._places = {name: place for place, name in enumerate(names)}
        # Beside a column x, y is a coordinate.
        coordinates = {"y", "Y"} if {"x", "X"} & set(names) and not options.label else set()
        self.label = find_label(path, [name for name in names if name not in coordinates], options)
        self.ignored = set(options.ignore) & set(names)
        left_out = {self.label, *self.ignored, *(self._file.index if isinstance(self._file, ParquetFile) else ())}
        self.columns: list[str] | None = [n for n in names if n not in left_out and not _ROW_INDEX.fullmatch(n)]

    def _head(self, names: Sequence[str]) -> dict[str, pa.Array]:
        """The first rows of those of these columns that are stored as text."""
        columns = self._file.head([self._places[name] for name in names])
        return {name: column for name, column in zip(names, columns, strict=True) if _is_text(column)}

    def text_columns(self) -> set[str]:
        head = self._head(self.columns or [])
        return {name for name, column in head.items() if not cells.mostly_numbers(column.drop_null().to_pylist())}

    def _decimal(self, numbers: Sequence[str]) -> str:
        head = list(self._head(numbers).values())
        if self._options.decimal != "auto" or not head:
            return self._options.decimal
        mark, doubtful = cells.decimal_mark(pa.concat_arrays(head))
        # Where semicolons part the cells, a point groups thousands as often as not.
        if doubtful and ("," in doubtful or self._semicolons):
            raise InputError(
                f"{self.path}: {quote(doubtful)} may have a decimal mark or a thousands separator. "
                "Pass --decimal point or --decimal comma."
            )
        return "comma" if mark == "auto" and self._semicolons else mark

    @cached_property
    def _semicolons(self) -> bool:
        return isinstance(self._file, DelimitedFile) and self._file.delimiter == ";"

    def blocks(self, selection: Selection) -> Iterator[Block]:
        if selection.id and selection.id not in self._places:
            raise InputError(f"{self.path} has no column {quote(selection.id)}. It has {listing(self._places)}.")
        names = [*selection.numbers, *selection.texts, *filter(None, [self.label, selection.id])]
        decimal = self._decimal(selection.numbers)
        start = 0
        for batch in self._file.batches([self._places[name] for name in names]):
            columns = dict(zip(names, batch, strict=True))

            def where(row: int, start: int = start) -> str:
                return self._file.where(start + row)

            values = self._numbers(selection.numbers, columns, len(batch[0]), decimal, where)
            texts = [Names.of(columns[name]) for name in selection.texts]
            if not self._options.fills:
                refuse_gaps(selection.texts, texts, where)
            labels = Names.of(columns[self.label]) if self.label else None
            ids = columns[selection.id].cast(pa.string()).fill_null("").to_pylist() if selection.id else None
            yield Block(values, texts, labels, ids, where)
            start += len(values)

    def _numbers(
        self, names: Sequence[str], columns: dict[str, pa.Array], count: int, decimal: str, where: Callable[[int], str]
    ) -> np.ndarray:
        by_column = np.empty((len(names), count))
        written = [place for place, name in enumerate(names) if _is_text(columns[name])]
        if written:
            # One call for all of them, since a table may have thousands.
            text = pa.concat_arrays([columns[names[place]] for place in written])
            by_column[written] = cells.parse_numbers(text, decimal).reshape(len(written), count)
        for place, name in enumerate(names):
            if not _is_text(columns[name]):
                by_column[place] = columns[name].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        values = by_column.T
        if (bad := unusable(values)) is None:
            return values
        if not self._options.fills:
            row, place = np.argwhere(bad)[0]
            self._refuse(where(row), names[place], columns[names[place]][row].as_py())
        for place in written:
            column = columns[names[place]]
            for cell in column.filter(bad[:, place]).unique().drop_null().to_pylist():
                # Filling these in would throw real measurements away.
                if cells.looks_numeric(cell):
                    self._refuse(where(column.index(cell).as_py()), names[place], cell)
        values[bad] = np.nan
        return values

    def _refuse(self, place: str, column: str, cell: str | float | None) -> None:
        if not isinstance(cell, str) or not cell.strip():
            refuse_cell(place, column, number_problem(None if isinstance(cell, str) else cell))
        if cells.looks_numeric(cell):
            way_out = "Write it as one, name the decimal mark with --decimal, or pass --categorical or --ignore"
            refuse_cell(place, column, f"{quote(cell)} is not a plain number within float32's range", way_out)
        way_out = "Fill it in, or pass --missing mean"
        if not cells.is_missing(cell):
            way_out += "; if the column holds categories, pass --categorical"
        refuse_cell(place, column, f"{quote(cell)} is not a number", way_out)
