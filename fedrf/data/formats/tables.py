"""Files with named columns: which column is what, and their cells as numbers and names."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedrf.data.formats import cells
from fedrf.data.formats.blocks import (
    LABEL_NAMES,
    Block,
    DataFile,
    Names,
    Numbers,
    Selection,
    check_width,
    find_label,
    several_labels,
)
from fedrf.data.formats.decimals import DecimalMark
from fedrf.data.options import PublicOptions, ReadOptions
from fedrf.errors import InputError, listing, quote

# What pandas calls a row index that was saved, or saved and read again.
_ROW_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_HEAD_ROWS = 2000


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type)


def label_of_table(path: Path | str, names: Sequence[str], options: ReadOptions) -> str:
    """Beside a column x, y is a coordinate and no label."""
    coordinates = {"y", "Y"} if {"x", "X"} & set(names) and not options.label else set()
    return find_label(path, [name for name in names if name not in coordinates], options)


class TableFile(DataFile):
    """A table with the header ``names``. Those in ``index`` name the rows, and are left out.

    Attributes:
        lone_point: What the format tells of the point in 3.125. See ``DecimalMark``.
    """

    path: Path
    lone_point = "likely decimal"

    def __init__(self, path: Path, options: ReadOptions, names: list[str], index: Collection[str] = ()) -> None:
        self.path, self._options = path, options
        twice = [name for name, count in Counter(names).items() if name and count > 1 and name not in options.ignore]
        if twice:
            raise InputError(f"{path} has more than one column named {listing(twice)}. Rename them, or pass --ignore.")
        self._places = {name: place for place, name in enumerate(names)}
        self._constants: dict[str, str] = {}
        self.ignored = set()
        candidates = [name for name in names if name not in options.ignore and name != options.label]
        self.unused = [name for name in candidates if name in index or self._is_row_index(name)]
        self._assign_roles()

    def _assign_roles(self) -> None:
        names = [name for name in (*self._places, *self._constants) if name]
        self.label = label_of_table(self.path, names, self._options)
        if not self.label:
            self.label_columns = [name for name in several_labels(self._options) if name in names]
            self.label = ",".join(self.label_columns)
        self.ignored |= set(self._options.ignore) & set(names)
        self.unused = [name for name in self.unused if name != self.label]
        taken = {self.label, *self.label_columns, *self.ignored, *self.unused}
        self.columns = self.others = [name for name in names if name not in taken]
        check_width(self.path, len(self.columns))

    def add_constants(self, constants: Mapping[str, str]) -> None:
        self._constants = {name: value for name, value in constants.items() if name not in self._places}
        self._assign_roles()

    def _is_row_index(self, name: str) -> bool:
        """A column without a name numbers or names the rows, unless it holds fractions."""
        if not _ROW_INDEX.fullmatch(name):
            return False
        if isinstance(self._options, PublicOptions):
            return name not in self._options.columns
        head = self.head_of(name).cast(pa.string()).fill_null("")
        self._check_orientation(head.to_pylist())
        fractions = np.fmax(cells.parse_numbers(head, "point") % 1, cells.parse_numbers(head, "comma") % 1)
        if (fractions > 0).any():
            note = "holds measurements, and is read as a column. If it is a row index, pass it to --ignore"
        elif len(head) > 2 * len(head.unique()):
            note = "is left out as a row index, although its values repeat. If it is data, give it a name"
        else:
            return True
        self.notes = [*self.notes, f"{self.path}: the column without a name, {quote(name)}, {note}."]
        return not (fractions > 0).any()

    def _check_orientation(self, row_names: Sequence[str]) -> None:
        """A row that is named like the label, where no column is, shows a table with one sample in each column."""
        wanted = [self._options.label] if self._options.label else [name for name in LABEL_NAMES if len(name) > 1]
        found = [name for name in row_names if name in wanted]
        if len(found) == 1 and not any(name in self._places for name in wanted):
            raise InputError(
                f"{self.path} has a row named {quote(found[0])}, so its samples seem to be columns. "
                "Transpose it, so that each is a row. If they are rows, name the first column, and --ignore it."
            )

    @abstractmethod
    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        """These columns of every row, each as numbers or as text."""

    def head(self, places: Sequence[int]) -> list[pa.Array]:
        """These columns of the first rows."""
        empty = [pa.array([], pa.float64())] * len(places)
        return [column[:_HEAD_ROWS] for column in next(self.batches(places), empty)]

    def head_of(self, name: str) -> pa.Array:
        if name in self._constants:
            return pa.array([self._constants[name]])
        return self.head([self._places[name]])[0]

    def where(self, row: int) -> str:
        return f"{self.path}, row {row}"

    def text_columns(self) -> set[str]:
        stored = [name for name in self.columns or () if name in self._places]
        head = dict(zip(stored, self.head([self._places[name] for name in stored]), strict=True)) if stored else {}
        head |= {name: self.head_of(name) for name in self.columns or () if name in self._constants}
        return {name for name, column in head.items() if self._holds_names(name, column)}

    def _holds_names(self, name: str, head: pa.Array) -> bool:
        if name in self.value_names:
            codes = set(Names.of(head).distinct) - {""}
            return 2 * len(codes & self.value_names[name].keys()) > len(codes)
        return _is_text(head) and not cells.mostly_numbers(head.drop_null().to_pylist())

    def _check_id(self, selection: Selection) -> None:
        if selection.id and selection.id not in {*self._places, *self._constants}:
            raise InputError(f"{self.path} has no column {quote(selection.id)}. It has {listing(self._places)}.")

    def _named_batches(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Each batch's length, and its columns by name."""
        stored = [name for name in dict.fromkeys(names) if name not in self._constants]
        # If no stored column is wanted, one is still read, to count the rows.
        for batch in self.batches([self._places[name] for name in stored] or [0]):
            count = len(batch[0])
            constants = {name: pa.repeat(value, count) for name, value in self._constants.items()}
            yield count, constants | dict(zip(stored, batch, strict=False))

    def blocks(self, selection: Selection) -> Iterator[Block]:
        self._check_id(selection)
        label = self.label if selection.task else ""
        numeric_labels = list(self.label_columns) if label else []
        if label and not numeric_labels and selection.task == "regression":
            numeric_labels = [label]
        numbers = [*selection.numbers, *numeric_labels]
        others = [name for name in ("" if numeric_labels else label, selection.id) if name]
        width = len(selection.numbers)
        decimal = DecimalMark(self.path, self._options, self.lone_point)
        start = 0
        for count, columns in self._named_batches([*numbers, *selection.texts, *others]):

            def where(row: int, start: int = start) -> str:
                return self.where(start + row)

            values, written = _parsed([columns[name] for name in numbers], count, decimal)
            labels: Names | Numbers | None = None
            if numeric_labels:
                own = {place - width: written.pop(place) for place in list(written) if place >= width}
                labels = Numbers(numeric_labels, values[:, width:], own)
            elif label:
                labels = Names.of(columns[label], verbatim=selection.task == "multilabel")
            texts = [Names.of(columns[name]) for name in selection.texts]
            ids = columns[selection.id].cast(pa.string()).fill_null("").to_pylist() if selection.id else None
            yield Block(values[:, :width], texts, labels, ids, where, written)
            start += count


def _parsed(columns: Sequence[pa.Array], count: int, decimal: DecimalMark) -> tuple[np.ndarray, dict[int, pa.Array]]:
    """The columns as numbers ``(count, columns)``, and those that were text, by their places."""
    by_column = np.empty((len(columns), count))
    written = {place: column for place, column in enumerate(columns) if _is_text(column)}
    if written:
        text = pa.concat_arrays(list(written.values()))  # One call for all, since a table may have thousands.
        decimal.watch(text, len(written))
        by_column[list(written)] = cells.parse_numbers(text, decimal.mark).reshape(len(written), count)
    for place, column in enumerate(columns):
        if place not in written:
            by_column[place] = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return by_column.T, written
