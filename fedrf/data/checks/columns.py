"""What whole columns show: gaps, wild cells, ids, and categories that are unknown or spelt in two ways."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedrf.data.checks import Verdicts
from fedrf.data.formats.blocks import Block, Names
from fedrf.data.formats.cells import class_name, is_missing, looks_numeric, mostly_numbers, value_name
from fedrf.data.moments import Moments, Sample
from fedrf.data.options import MAX_CATEGORIES
from fedrf.errors import gather, listing, quote

FEW_ROWS = 20  # Fewer rows than this may all differ, or rise in order, by chance.
_TOTALS = ("total", "totals", "grand total", "subtotal", "sum")
_NAMED_CELLS = 3


def totals_among(counts: Mapping[str, int]) -> list[str]:
    return [name for name, count in counts.items() if count == 1 and name.lower().rstrip(":") in _TOTALS]


def unseen_notes(path: Path | str, unseen: Mapping[str, Collection[str]]) -> list[str]:
    return gather(
        f"{path}, column {quote(column)}: the unknown categories {listing(sorted(values))} count as no category."
        for column, values in unseen.items()
        if values
    )


class Spellings:
    """Finds codes such as 731.0 and 731.00. They are read as one number, but a file that has both may mean two."""

    def __init__(self, *, of_classes: bool = False) -> None:
        self._of_classes = of_classes
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self.merged: set[str] = set()

    def add(self, names: Names) -> None:
        for cell in filter(looks_numeric, names.written if len(self._by_name) < 10 * MAX_CATEGORIES else ()):
            name = class_name(value_name(cell)) if self._of_classes else value_name(cell)
            self._by_name[name].add(cell.strip())
            if len(self._by_name[name]) > 1 and not self.merged:
                self.merged = self._by_name[name]

    def next_file(self) -> None:
        """One program may write 3 where another writes 3.0."""
        self._by_name.clear()

    def notes(self, path: Path | str, column: str) -> list[str]:
        if not self.merged:
            return []
        return [
            f"{path}, column {quote(column)}: {listing(sorted(self.merged))} are one number, and are taken as one. "
            "If they are different codes, put a letter before each."
        ]


class ColumnChecks:
    """Watches the columns of one pass.

    Attributes:
        rows: How many it has seen.
        moments: Of the columns of numbers. Once the pass has been judged, wild cells play no part in them.
        texts: For each text column, its rows by value. Past the limit on categories, no new value is counted.
    """

    def __init__(self, path: Path | str, numbers: Sequence[str], texts: Collection[str]) -> None:
        self._path, self._numbers = path, numbers
        self.rows = 0
        self.moments = Moments.of(np.empty((0, len(numbers))))
        self.texts = {name: Counter[str]() for name in texts}
        self._spellings = {name: Spellings() for name in texts}
        self._sample = Sample(len(numbers))
        # Columns that have so far held whole numbers in rising order, with the last of them.
        self._rising = dict.fromkeys(range(len(numbers)), -np.inf)

    def next_file(self) -> None:
        for spellings in self._spellings.values():
            spellings.next_file()

    def add(self, block: Block) -> None:
        self.rows += len(block.values)
        for (column, counts), names in zip(self.texts.items(), block.texts, strict=True):
            has_room = len(counts) <= MAX_CATEGORIES
            counts.update({name: count for name, count in names.counts().items() if has_room or name in counts})
            self._spellings[column].add(names)
        if not self._numbers:
            return
        self.moments = self.moments.merge(Moments.of(block.values))
        self._sample.add(block.values)
        if self._rising:
            places = list(self._rising)
            values = block.values[:, places]
            steps = np.diff(values, axis=0, prepend=[list(self._rising.values())])
            still = (steps > 0).all(axis=0) & (values % 1 == 0).all(axis=0)
            self._rising = {place: last for place, last, keep in zip(places, values[-1], still, strict=True) if keep}

    def judge_gaps(self, verdicts: Verdicts, words: Mapping[str, set[str]], lacking: Collection[str]) -> None:
        """``words`` were taken for gaps. The columns ``lacking`` have a warning of their own."""
        filled = dict(zip(self._numbers, (self.rows - self.moments.present).astype(int).tolist(), strict=True))
        filled = {name: count for name, count in filled.items() if count and name not in lacking}
        for name, count in filled.items():
            if count == self.rows and words.get(name):
                verdicts.refuse(
                    f"{self._path}, column {quote(name)}: it holds text, such as {listing(sorted(words[name]), 3)}, "
                    "where the others have numbers. Write both alike, or pass --ignore."
                )
        if filled:
            taken = sorted({word for name in filled for word in words.get(name, ())})
            verdicts.warn(
                f"{self._path}: filled in {sum(filled.values()):,} values that were missing or not numbers"
                f"{f', such as {listing(taken, 3)}' if taken else ''}, in "
                f"{listing(sorted(filled, key=lambda name: -filled[name]))}; "
                f"at most {max(filled.values()):,} of {self.rows:,} in one column."
            )
        for name, counts in self.texts.items():
            if "" in counts and name not in lacking:
                verdicts.warn(f"{self._path}: {counts['']:,} rows have no category in {quote(name)}.")

    def judge_texts(self, verdicts: Verdicts) -> None:
        for name, counts in self.texts.items():
            if totals := totals_among(counts):
                verdicts.warn(f"{self._path}: the row {listing(totals)} looks like a sum, and is used.")
            verdicts.warn(*self._spellings[name].notes(self._path, name))

    def judge_categories(self, verdicts: Verdicts, known: Mapping[str, Sequence[str]], owner: object) -> None:
        """Name the values that are not among the ``known`` categories."""
        unseen = {name: counts.keys() - {"", *known[name]} for name, counts in self.texts.items()}
        for name, values in unseen.items():
            values = {value for value in values if not is_missing(value)}
            none_known = self.texts[name].keys().isdisjoint(known[name])
            if none_known and mostly_numbers(values) and known[name] and not any(map(looks_numeric, known[name])):
                verdicts.refuse(
                    f"{self._path}, column {quote(name)}: it holds numbers, such as {listing(sorted(values), 3)}, "
                    f"where {owner} has text, such as {listing(known[name], 3)}. Write both alike."
                )
        verdicts.warn(*unseen_notes(self._path, unseen))

    def judge_ids(self, verdicts: Verdicts) -> None:
        if self._rising and self.rows >= FEW_ROWS:
            verdicts.warn(
                f"{self._path}: {listing(self._numbers[place] for place in self._rising)} rises from row to row, "
                "like an id, and is used as a feature. To leave it out, pass --ignore."
            )

    def judge_wild_cells(self, verdicts: Verdicts, again: Iterable[Block]) -> None:
        """If there are any, read the blocks ``again``, to name them and to take the moments without them."""
        fences = self._sample.fences()
        if not np.isfinite(fences.high).any():
            return
        tame = Moments.of(np.empty((0, len(self._numbers))))
        cells: list[str] = []
        for block in again:
            wild = fences.wild(block.values)
            tame = tame.merge(Moments.of(np.where(wild, np.nan, block.values)))
            for row, place in np.argwhere(wild)[: _NAMED_CELLS - len(cells)]:
                where = block.where(row).removeprefix(f"{self._path}, ")
                cells.append(f"{block.values[row, place]:g} at {where}, column {quote(self._numbers[place])}")
        more = int((self.moments.present - tame.present).sum()) - len(cells)
        if cells:  # A user's data set may draw other values each time.
            verdicts.warn(
                f"{self._path}: values far from the rest of their column play no part in scaling: {'; '.join(cells)}"
                f"{f' and {more:,} more' if more > 0 else ''}. If they stand for gaps, empty them."
            )
        self.moments = tame._replace(present=self.moments.present)
