"""What the reader of every format hands on. It judges no cell: that is the work of ``data/stream.py``."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from fedrf.data.formats.cells import parse_numbers, value_name
from fedrf.data.options import MAX_COLUMNS, ReadOptions
from fedrf.errors import InputError, listing, quote

LABEL_NAMES = ("label", "labels", "class", "target", "y")
NO_CLIENT = "If it is no client, move it away or choose the others with --clients."
_NONE: Mapping[Any, Any] = MappingProxyType({})


class Names(NamedTuple):
    """A column of names. The empty name is a missing value.

    Attributes:
        distinct: The names that occur.
        codes: Each row's place among them.
        written: The distinct cells of text as the file has them, before "3.0" became "3".
    """

    distinct: list[str]
    codes: np.ndarray
    written: Sequence[str] = ()

    @classmethod
    def of(cls, values: pa.Array | np.ndarray, *, verbatim: bool = False) -> "Names":
        """With ``verbatim``, text stays as it is written, since it may be a list of names."""
        if isinstance(values, np.ndarray):
            found, codes = np.unique(values, return_inverse=True)
        else:
            coded = values.dictionary_encode(null_encoding="encode")
            found, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        written = [] if verbatim else [value for value in found if isinstance(value, str)]
        names = [str(value) if verbatim and isinstance(value, str) else value_name(value) for value in found]
        return cls(names, codes, written).renamed({})

    def renamed(self, new_names: Mapping[str, str]) -> "Names":
        """Names that become equal are merged."""
        places: dict[str, int] = {}
        merged = [places.setdefault(new_names.get(name, name), len(places)) for name in self.distinct]
        return Names(list(places), np.array(merged, dtype=np.int64)[self.codes], self.written)

    def part(self, rows: slice) -> "Names":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Names([self.distinct[code] for code in used], codes)

    def look_up(self, numbers: Mapping[str, int], default: int) -> np.ndarray:
        return np.array([numbers.get(name, default) for name in self.distinct], dtype=np.int64)[self.codes]

    def counts(self) -> dict[str, int]:
        return dict(zip(self.distinct, np.bincount(self.codes, minlength=len(self.distinct)).tolist(), strict=True))

    def first(self, name: str) -> int:
        return int(np.argmax(self.codes == self.distinct.index(name)))


class Numbers(NamedTuple):
    """Named columns of numbers. As labels, they are a regression's one, or one for each of several labels.

    Attributes:
        values: ``(n, len(names))``, with NaN for a cell that is no number.
        cells: For each column that the file has as text, by its place, those cells.
    """

    names: Sequence[str]
    values: np.ndarray
    cells: Mapping[int, pa.Array] = _NONE

    @classmethod
    def of(cls, names: Sequence[str], values: np.ndarray) -> "Numbers":
        """From an array of numbers or of text."""
        values = values.reshape(len(values), -1)
        if values.dtype.kind in "biuf":
            return cls(names, values.astype(np.float64))
        cells = [pa.array(map(value_name, column), pa.string()) for column in values.T]
        return cls(names, np.column_stack([parse_numbers(each, "point") for each in cells]), dict(enumerate(cells)))

    def only(self, wanted: Collection[str]) -> "Numbers":
        kept = [place for place, name in enumerate(self.names) if name in wanted]
        cells = {new: self.cells[old] for new, old in enumerate(kept) if old in self.cells}
        return Numbers([self.names[place] for place in kept], self.values[:, kept], cells)

    def part(self, rows: slice) -> "Numbers":
        return Numbers(self.names, self.values[rows], {place: each[rows] for place, each in self.cells.items()})


class Block(NamedTuple):
    """Consecutive rows of one file.

    Attributes:
        values: Numbers ``(n, columns)``, with NaN for a cell that is none. Without columns, they are the samples:
            uint8 images ``(n, 3, S, S)``, or a tensor of a user's data set.
        texts: The columns of categories.
        labels: None if the file has none, or if none were asked for.
        ids: What the user calls each row, where that was asked for, and the paths of image files.
        where: Names a row of this block in an error.
        cells: For each column of ``values`` that the file has as text, by its place, those cells.
    """

    values: Any
    texts: list[Names]
    labels: Names | Numbers | None
    ids: list[str] | None
    where: Callable[[int], str]
    cells: Mapping[int, pa.Array] = _NONE


class Selection(NamedTuple):
    """What to read: columns by name and in this order, or images at this size.

    Attributes:
        decode: Whether to read the pixels of images.
        task: What the labels are, as in ``Config``; "" leaves them unread.
    """

    numbers: Sequence[str] = ()
    texts: Sequence[str] = ()
    image_size: int = 0
    id: str = ""
    decode: bool = True
    task: str = "classification"


class DataFile(ABC):
    """One opened file, a folder of image files, or a user's data set.

    Attributes:
        columns: Its columns, less the label and those ignored; None if it holds images or other whole samples.
        by_place: Whether its columns have no names of their own, so that one too many may have shifted them all.
        label: The name of its label column, or "" without one.
        label_columns: Those that it has of several labels, which ``--label a,b,c`` names.
        numbers_classes: Whether its classes are the numbers of the model's outputs, and not names.
        value_names: For each column that holds codes, the names that the file gives them.
        ignored: The names in ``--ignore`` that it has.
        unused: Whatever else it has that is not read, such as a row index.
        others: The columns or arrays that ``--label`` could name.
        remarks: How it was understood, in a few words each, where that is not plain.
        notes: Warnings about it.
        image_paths: The image files that it stands for, if it does. Its rows are then named by their paths.
        gap_advice: What to do about a missing value.
        sample_shape: The shape of an array's samples, of which its columns are the flattened values.
        unreadable: Under ``PublicOptions``, the places of the rows that could not be read, and so count as gaps.
    """

    path: Path | str
    columns: list[str] | None
    label: str
    ignored: set[str]
    by_place = False
    label_columns: Sequence[str] = ()
    numbers_classes = False
    value_names: Mapping[str, Mapping[str, str]] = _NONE
    unused: Sequence[str] = ()
    others: Sequence[str] = ()
    remarks: Sequence[str] = ()
    notes: Sequence[str] = ()
    image_paths: Sequence[Path] = ()
    sample_shape: tuple[int, ...] = ()
    gap_advice = "Fill it in, or pass --missing mean"
    unreadable: Collection[str] = ()

    def note_unreadable(self, place: str) -> None:
        vars(self).setdefault("unreadable", {})[place] = None

    def text_columns(self) -> set[str]:
        """The columns whose first rows do not look like numbers."""
        return set()

    def read_as_series(self) -> None:
        """Take no matrix for an image. Only arrays have any."""
        return None

    def add_constants(self, constants: Mapping[str, str]) -> None:
        """Take in the columns that the names of its folders hold, such as year=2024."""
        self.notes = [
            *self.notes,
            f"{self.path}: it is no table, so the column {listing(constants)} in its folders' names is not read.",
        ]

    def names_of_codes(self, column: str, known: Collection[str], *, each_alone: bool = False) -> Mapping[str, str]:
        """The names of a column's codes, unless the classes or categories ``known`` are those codes themselves.

        With ``each_alone``, that is decided code by code, since some programs name only the codes that occur.
        """
        names = self.value_names.get(column, _NONE)
        if each_alone:
            return {code: name for code, name in names.items() if name in known or code not in known}
        if names and not any(name in known for name in names.values()) and any(code in known for code in names):
            return _NONE
        return names

    def missing_labels(self, wanted: str) -> str:
        """Why it has no labels, as the end of a sentence, and the way out. ``wanted`` is the flag."""
        others = self.others if len(self.others) <= 40 else [*self.others[:3], "…", *self.others[-3:]]
        held = f" It has {listing(others, 40)}." if others else ""
        names = quote(wanted) if wanted else listing(LABEL_NAMES)
        return f"has no column or array named {names}.{held} Name it with --label. {NO_CLIENT}"

    @abstractmethod
    def blocks(self, selection: Selection) -> Iterator[Block]: ...


def find_label(path: Path | str, names: Sequence[str], options: ReadOptions) -> str:
    """The name that holds the labels, or "" if none does."""
    if options.label:
        return options.label if options.label in names else ""
    found = [name for name in names if name.lower() in LABEL_NAMES and name not in options.ignore]
    found = [name for name in found if name.lower().startswith("label")] or found
    if len(found) > 1:
        raise InputError(f"{path}: any of {listing(found)} could hold the labels. Name one with --label.")
    return found[0] if found else ""


def several_labels(options: ReadOptions) -> list[str]:
    """The names in ``--label a,b,c``, less those ignored; empty if the flag has one name."""
    names = re.split(r"\s*,\s*", options.label) if "," in options.label else []
    return [name for name in dict.fromkeys(names) if name not in options.ignore]


def are_sparse(columns: Iterable[str] | None) -> bool:
    """Whether these are libsvm's columns, of which a file shows only those up to its last that is not 0."""
    return bool(columns) and all(name.endswith(":") and name[:-1].isdigit() for name in columns or ())


def check_width(path: Path | str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")


def refuse_cell(place: str, column: str, problem: str, way_out: str) -> NoReturn:
    raise InputError(f"{place}, column {quote(column)}: {problem}. {way_out}.")
