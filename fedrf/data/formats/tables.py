"""Files with named columns: which column is what, and their cells as numbers and names."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrf.data.formats import cells
from fedrf.data.formats.blocks import (
    Block,
    DataFile,
    Names,
    Selection,
    check_width,
    find_label,
    number_problem,
    refuse_cell,
    refuse_gaps,
    unusable,
)
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, listing, quote

# What pandas calls a row index that was saved, or saved and read again.
_ROW_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type)


class TableFile(DataFile):
    """A table with the header ``names``. Those in ``index`` name the rows, and are left out."""

    delimiter = ""

    def __init__(self, path: Path, options: ReadOptions, names: list[str], index: Collection[str] = ()) -> None:
        self.path, self._options, self._decimal = path, options, options.decimal
        twice = [name for name, count in Counter(names).items() if name and count > 1 and name not in options.ignore]
        if twice:
            raise InputError(f"{path} has more than one column named {listing(twice)}. Rename them, or pass --ignore.")
        self._places = {name: place for place, name in enumerate(names)}
        # Beside a column x, y is a coordinate.
        coordinates = {"y", "Y"} if {"x", "X"} & set(names) and not options.label else set()
        self.label = find_label(path, [name for name in names if name not in coordinates], options)
        self.ignored = set(options.ignore) & set(names)
        rest = [name for name in names if name and name != self.label and name not in self.ignored]
        self.unused = [name for name in rest if name in index or self._is_row_index(name)]
        self.columns = self.others = rest if not self.unused else [name for name in rest if name not in self.unused]
        check_width(path, len(self.columns))

    def _is_row_index(self, name: str) -> bool:
        """A column without a name numbers or names the rows, unless it holds fractions."""
        if not _ROW_INDEX.fullmatch(name):
            return False
        head = self.head_of(name).cast(pa.string()).fill_null("")
        numbers = np.fmax(cells.parse_numbers(head, "point") % 1, cells.parse_numbers(head, "comma") % 1)
        if (numbers > 0).any():
            note = "holds measurements, and is read as a column. If it is a row index, pass it to --ignore"
        elif len(head) > 2 * len(head.unique()):
            note = "is left out as a row index, although its values repeat. If it is data, give it a name"
        else:
            return True
        self.notes = [*self.notes, f"{self.path}: the column without a name, {quote(name)}, {note}."]
        return not (numbers > 0).any()

    @abstractmethod
    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        """These columns of every row, each as numbers or as text."""

    def head(self, places: Sequence[int]) -> list[pa.Array]:
        """These columns of the first rows."""
        return [column[:2000] for column in next(self.batches(places), [pa.array([], pa.float64())] * len(places))]

    def head_of(self, name: str) -> pa.Array:
        return self.head([self._places[name]])[0]

    def where(self, row: int) -> str:
        return f"{self.path}, row {row}"

    def text_columns(self) -> set[str]:
        names = self.columns or []
        head = zip(names, self.head([self._places[name] for name in names]), strict=True)
        texts = {name: column.drop_null().to_pylist() for name, column in head if _is_text(column)}
        return {name for name, values in texts.items() if not cells.mostly_numbers(values)}

    def _settle_decimal(self, text: pa.Array) -> None:
        """The first block that has a point or comma among its numbers decides for the file."""
        if self._decimal != "auto" or not pc.any(pc.match_substring_regex(text, "[.,]")).as_py():
            return
        self._decimal, doubtful = cells.decimal_mark(text)
        # Where semicolons part the cells, a point groups thousands as often as not.
        if doubtful and ("," in doubtful or self.delimiter == ";"):
            raise InputError(
                f"{self.path}: {quote(doubtful)} may have a decimal mark or a thousands separator. "
                "Pass --decimal point or --decimal comma."
            )
        self._decimal = "point" if doubtful else self._decimal

    def _check_id(self, selection: Selection) -> None:
        if selection.id and selection.id not in self._places:
            raise InputError(f"{self.path} has no column {quote(selection.id)}. It has {listing(self._places)}.")

    def blocks(self, selection: Selection) -> Iterator[Block]:
        self._check_id(selection)
        names = [*selection.numbers, *selection.texts, *filter(None, [self.label, selection.id])]
        start = 0
        for batch in self.batches([self._places[name] for name in names]):
            columns = dict(zip(names, batch, strict=True))

            def where(row: int, start: int = start) -> str:
                return self.where(start + row)

            values = self._numbers(selection.numbers, columns, len(batch[0]), where)
            texts = [Names.of(columns[name]) for name in selection.texts]
            if not self._options.fills:
                refuse_gaps(selection.texts, texts, where)
            labels = Names.of(columns[self.label]) if self.label else None
            ids = columns[selection.id].cast(pa.string()).fill_null("").to_pylist() if selection.id else None
            yield Block(values, texts, labels, ids, where)
            start += len(values)

    def _numbers(
        self, names: Sequence[str], columns: dict[str, pa.Array], count: int, where: Callable[[int], str]
    ) -> np.ndarray:
        by_column = np.empty((len(names), count))
        written = [place for place, name in enumerate(names) if _is_text(columns[name])]
        if written:
            # One call for all of them, since a table may have thousands.
            text = pa.concat_arrays([columns[names[place]] for place in written])
            self._settle_decimal(text)
            by_column[written] = cells.parse_numbers(text, self._decimal).reshape(len(written), count)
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
                if cells.says_something(cell):
                    self._refuse(where(column.index(cell).as_py()), names[place], cell)
        values[bad] = np.nan
        return values

    def _refuse(self, place: str, column: str, cell: str | float | None) -> None:
        if not isinstance(cell, str) or not cell.strip():
            refuse_cell(place, column, number_problem(None if isinstance(cell, str) else cell))
        if cells.looks_numeric(cell):
            way_out = "Write it as one, name the decimal mark with --decimal, or pass --categorical or --ignore"
            refuse_cell(place, column, f"{quote(cell)} is not a plain number within float32's range", way_out)
        if cells.says_something(cell):
            way_out = "Write it as one or empty it; if the column holds codes, pass --categorical or --ignore"
            refuse_cell(place, column, f"{quote(cell)} is neither a number nor a gap", way_out)
        way_out = "Fill it in, or pass --missing mean"
        if not cells.is_missing(cell):
            way_out += "; if the column holds categories, pass --categorical"
        refuse_cell(place, column, f"{quote(cell)} is not a number", way_out)
