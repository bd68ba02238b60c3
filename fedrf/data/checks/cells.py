"""What becomes of a cell that is no number. The cell itself and ``--missing`` decide, and no other row does."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from fedrf.data.formats import cells
from fedrf.data.formats.blocks import Names, Numbers, refuse_cell
from fedrf.errors import quote

_LARGEST = float(np.finfo(np.float32).max)
_KEPT_WORDS = 4

Where = Callable[[int], str]


class Gaps:
    """Refuses gaps or, with ``fills``, lets them pass as NaN. Unless it ``refuses``, any cell that is no number is one.

    Attributes:
        words: For each column, a few of the words that were taken for gaps, besides those that mean one.
        word_counts: For each column, how many cells held such words.
    """

    def __init__(self, *, fills: bool, refuses: bool = True) -> None:
        self.fills, self._refuses = fills or not refuses, refuses
        self.word_counts = Counter[str]()
        self.words: dict[str, set[str]] = defaultdict(set)

    def checked(self, numbers: Numbers, where: Where, advice: str) -> np.ndarray:
        """The values, with NaN for each gap. ``advice`` is the way out of one that is refused."""
        values = numbers.values
        if not values.size or (values.min() >= -_LARGEST and values.max() <= _LARGEST):
            return values
        bad = ~(np.abs(values) <= _LARGEST)
        if not self.fills:
            row, place = divmod(int(bad.argmax()), values.shape[1])
            cell = numbers.cells[place][row].as_py() if place in numbers.cells else values[row, place]
            _refuse(where(row), numbers.names[place], cell, advice)
        for place, column in numbers.cells.items():
            name = numbers.names[place]
            for cell, count in Counter(column.filter(bad[:, place]).drop_null().to_pylist()).items():
                if not cells.is_missing(cell):
                    self.word_counts[name] += count
                if self._refuses and cells.says_something(cell):  # Filling these in would throw real measurements away.
                    _refuse(where(column.index(cell).as_py()), name, cell, advice)
                if not cells.is_missing(cell) and len(self.words[name]) < _KEPT_WORDS:
                    self.words[name].add(cell.strip())
        return np.where(bad, np.nan, values)

    def check_texts(self, columns: Sequence[str], texts: Sequence[Names], where: Where, advice: str) -> None:
        for column, names in zip(columns, texts, strict=True):
            if "" in names.distinct and not self.fills:
                refuse_cell(where(names.first("")), column, "the value is missing", advice)


def _refuse(place: str, column: str, cell: str | float | None, advice: str) -> NoReturn:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        problem = "the value is missing"
    elif not isinstance(cell, str) and np.isnan(cell):
        problem = "the value is missing (NaN)"
    elif not isinstance(cell, str):
        problem = f"{cell} is not finite" if np.isinf(cell) else f"{cell} is too large for float32"
    elif cells.looks_numeric(cell):
        problem = f"{quote(cell)} is not a plain number within float32's range"
        advice = "Write it as one, name the decimal mark with --decimal, or pass --categorical or --ignore"
    elif cells.says_something(cell):
        problem = f"{quote(cell)} is neither a number nor a gap"
        advice = "Write it as one or empty it; if the column holds codes, pass --categorical or --ignore"
    else:
        problem = f"{quote(cell)} is not a number"
        if not cells.is_missing(cell):
            advice += "; if the column holds categories, pass --categorical"
    refuse_cell(place, column, problem, advice)
