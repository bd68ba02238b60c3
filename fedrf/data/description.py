"""What a site tells the server about its data, before training."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedrf.data.formats.cells import natural
from fedrf.data.moments import Moments
from fedrf.data.options import MAX_CATEGORIES, MAX_CLASSES, MAX_COLUMNS


@dataclass(frozen=True, kw_only=True)
class Description:
    """One client's data.

    Attributes:
        rows: How many it trains on.
        columns: Their names, in the file's order; None for images.
        categories: The values of each text column.
        classes: The class names of a source.
        named: For each name in ``--ignore`` and ``--categorical``, whether it has such a column.
        empty: Columns in which every value is missing.
        moments: Of the columns of numbers, in the order of ``numbers``. Wild cells move no mean or variance.
        counts: A source's rows in each of its ``classes``; None from the first release.
        fills: Whether it fills in gaps, and so can do without a column.
        shape: Of a sample of a data set from Python; None for files.
        outputs: There, classes are numbers, and this is how many the user wants, or 0 for as many as occur.
    """

    rows: int
    columns: list[str] | None
    categories: dict[str, list[str]]
    classes: list[str]
    named: dict[str, bool]
    empty: list[str]
    moments: Moments
    counts: list[int] | None = None
    fills: bool = False
    shape: tuple[int, ...] | None = None
    outputs: int | None = None

    @property
    def numbers(self) -> list[str]:
        return sorted((name for name in self.columns or () if name not in self.categories), key=natural)

    def unseen(self, known: dict[str, list[str]]) -> dict[str, set[str]]:
        return {column: set(values) - set(known.get(column, values)) for column, values in self.categories.items()}

    def padded(self, columns: list[str]) -> "Description":
        """With these columns of numbers, of which those that it lacks are 0."""
        places = {name: place for place, name in enumerate(columns)}
        moments = np.zeros((3, len(columns)))
        moments[0] = self.moments.present.max()
        moments[:, [places[name] for name in self.numbers]] = self.moments
        return replace(self, columns=columns, moments=Moments(*moments))

    def with_columns(self, columns: list[str]) -> "Description":
        """With just these columns, of which those that it lacks are empty."""
        known = dict(zip(self.numbers, np.stack(self.moments).T, strict=True))
        present = set(self.columns or ())
        categories = {name: values for name, values in self.categories.items() if name in columns}
        empty = [name for name in columns if name in self.empty or name not in present]
        new = replace(self, columns=columns, categories=categories, empty=empty)
        moments = np.array([known.get(name, np.zeros(3)) for name in new.numbers]).reshape(-1, 3)
        return replace(new, moments=Moments(*moments.T))

    def public(self, *, source: bool, smallest_group: int) -> "Description":
        """What may leave the site. The target gives only its row count and its columns' names and kinds."""
        shared = (self.moments.present >= smallest_group) & source
        categories = self.categories if source else {name: [] for name in self.categories}
        return replace(self, categories=categories, moments=Moments(*np.where(shared, np.stack(self.moments), 0)))

    def state(self) -> dict[str, Any]:
        """A site with files says nothing that a coordinator of an earlier release would not know."""
        unset = {"shape", "outputs"} if self.shape is None else set()
        return {name: value for name, value in vars(self).items() if name not in unset} | {
            "moments": self.moments.tensor()
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Description":
        """Raises ValueError, or another error of a wrong type, unless ``state`` is a sound description."""
        self = replace(cls(**state), moments=Moments(*state["moments"].double().numpy()))
        limits = [(names, MAX_COLUMNS) for names in (self.columns or [], list(self.named.keys()), self.empty)]
        limits += [(values, MAX_CATEGORIES) for values in self.categories.values()]
        limits += [(self.classes, MAX_CLASSES if self.outputs is None else self.rows)]
        for names, limit in limits:
            if type(names) is not list or len(names) > limit or not all(type(name) is str for name in names):
                raise ValueError("a list of names is malformed or too long")
        if type(self.rows) is not int or self.rows < 1 or not self.categories.keys() <= set(self.columns or ()):
            raise ValueError("its rows or columns are malformed")
        counts = [1] * len(self.classes) if self.counts is None else self.counts
        if len(counts) != len(self.classes) or not all(type(count) is int and count > 0 for count in counts):
            raise ValueError("its class counts are malformed")
        moments = np.stack(self.moments)
        if moments.shape != (3, len(self.numbers)) or not np.isfinite(moments).all() or (moments[::2] < 0).any():
            raise ValueError("its column statistics are malformed")
        return self
