"""What the reader of every format hands on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from fedrf.data.formats.cells import class_name, value_name
from fedrf.data.options import MAX_COLUMNS, ReadOptions
from fedrf.errors import InputError, listing, quote

LABEL_NAMES = ("label", "labels", "class", "target", "y")
NO_CLIENT = "If it is no client, move it away or choose the others with --clients."
_LARGEST = float(np.finfo(np.float32).max)


class Names(NamedTuple):
    """A column of names: the distinct ones, and each row's place among them. The empty name is a missing value."""

    distinct: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, values: pa.Array | np.ndarray) -> "Names":
        if isinstance(values, np.ndarray):
            found, codes = np.unique(values, return_inverse=True)
        else:
            coded = values.dictionary_encode(null_encoding="encode")
            found, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        places: dict[str, int] = {}
        merged = np.array([places.setdefault(value_name(value), len(places)) for value in found], dtype=np.int64)
        return cls(list(places), merged[codes])

    def as_classes(self) -> "Names":
        places: dict[str, int] = {}
        merged = np.array([places.setdefault(class_name(name), len(places)) for name in self.distinct], dtype=np.int64)
        return Names(list(places), merged[self.codes])

    def look_up(self, numbers: dict[str, int], default: int) -> np.ndarray:
        return np.array([numbers.get(name, default) for name in self.distinct], dtype=np.int64)[self.codes]

    def first(self, name: str) -> int:
        return int(np.argmax(self.codes == self.distinct.index(name)))


class Block(NamedTuple):
    """Consecutive rows of one file.

    Attributes:
        values: Numbers ``(n, columns)`` with NaN where one is to be filled in, or uint8 images ``(n, 3, S, S)``.
        texts: The columns of categories.
        labels: None if the file has none.
        ids: What the user calls each row, where that was asked for, and the paths of image files.
        where: Names a row of this block in an error.
    """

    values: np.ndarray
    texts: list[Names]
    labels: Names | None
    ids: list[str] | None
    where: Callable[[int], str]


class Selection(NamedTuple):
    """What to read: columns by name and in this order, or images at this size. ``decode`` off skips the pixels.

    With ``several_labels``, a matrix of 0 and 1 gives each row the numbers of its labels, such as "0;3".
    """

    numbers: Sequence[str] = ()
    texts: Sequence[str] = ()
    image_size: int = 0
    id: str = ""
    decode: bool = True
    several_labels: bool = False


class DataFile(ABC):
    """One opened file, or a folder of image files.

    Attributes:
        columns: Its columns, less the label and those ignored; None if it holds images.
        label: The name of its label column, or "" without one.
        ignored: The names in ``--ignore`` that it has.
        unused: Whatever else it has that is not read, such as a row index.
        others: The columns or arrays that ``--label`` could name.
        remarks: How it was understood, in a few words each, where that is not plain.
        notes: Warnings about it.
        image_paths: The image files that it stands for, if it does. Its rows are then named by their paths.
    """

    path: Path
    columns: list[str] | None
    label: str
    ignored: set[str]
    unused: Sequence[str] = ()
    others: Sequence[str] = ()
    remarks: Sequence[str] = ()
    notes: Sequence[str] = ()
    image_paths: Sequence[Path] = ()

    def text_columns(self) -> set[str]:
        """The columns whose first rows do not look like numbers."""
        return set()

    @abstractmethod
    def blocks(self, selection: Selection) -> Iterator[Block]: ...


def find_label(path: Path, names: Sequence[str], options: ReadOptions) -> str:
    """The name that holds the labels, or "" if none does."""
    if options.label:
        return options.label if options.label in names else ""
    found = [name for name in names if name.lower() in LABEL_NAMES and name not in options.ignore]
    found = [name for name in found if name.lower().startswith("label")] or found
    if len(found) > 1:
        raise InputError(f"{path}: any of {listing(found)} could hold the labels. Name one with --label.")
    return found[0] if found else ""


def are_sparse(columns: Iterable[str] | None) -> bool:
    """Whether these are libsvm's columns, of which a file shows only those up to its last that is not 0."""
    return bool(columns) and all(name.endswith(":") and name[:-1].isdigit() for name in columns or ())


def check_width(path: Path | str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")


def unusable(values: np.ndarray) -> np.ndarray | None:
    """Where numbers are NaN, infinite or beyond float32; None if they are nowhere."""
    if not values.size or (values.min() >= -_LARGEST and values.max() <= _LARGEST):
        return None
    return ~(np.abs(values) <= _LARGEST)


def refuse_cell(place: str, column: str, problem: str, way_out: str = "Fill it in, or pass --missing mean") -> NoReturn:
    raise InputError(f"{place}, column {quote(column)}: {problem}. {way_out}.")


def refuse_gaps(columns: Sequence[str], texts: Sequence[Names], where: Callable[[int], str]) -> None:
    for column, names in zip(columns, texts, strict=True):
        if "" in names.distinct:
            refuse_cell(where(names.first("")), column, "the value is missing")


def number_problem(value: float | None) -> str:
    if value is None or np.isnan(value):
        return "the value is missing" + ("" if value is None else " (NaN)")
    return f"{value} is not finite" if np.isinf(value) else f"{value} is too large for float32"
