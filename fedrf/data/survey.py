"""The first pass over a client's files: it checks every value, and gathers what the schema is made from."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedrf.config import ONE_ROUND
from fedrf.data.description import Description
from fedrf.data.formats.blocks import LABEL_NAMES, NO_CLIENT, Block, DataFile, Names, Selection, refuse_cell
from fedrf.data.formats.cells import DATE, QUANTITY, is_missing, looks_numeric, mostly_numbers, natural
from fedrf.data.moments import Moments, Sample
from fedrf.data.options import MAX_CATEGORIES, MAX_CLASSES
from fedrf.data.reader import Reader, check_columns
from fedrf.errors import InputError, gather, listing, quote

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_TOTALS = ("total", "totals", "grand total", "sum")
_MANY_QUANTITIES = 8  # Fewer, such as "36 months" and "60 months", may well be categories.
_FEW = 20  # Fewer rows than this may all differ, or rise in order, by chance.


@dataclass(frozen=True)
class Survey:
    """What the pass found. Only the description leaves the site.

    Attributes:
        labels: Rows by class name, less those without a label.
        label: The column that held them.
        notes: Warnings for the user.
        summary: What was read and what was left out.
    """

    description: Description
    labels: dict[str, int]
    label: str
    notes: list[str]
    summary: str


class _Counts:
    """Rows by name in one column, and a way to find the first row that may hold a missing value."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, Callable[[], str]] = {}

    def add(self, names: Names, where: Callable[[int], str]) -> None:
        for name, count in zip(names.distinct, np.bincount(names.codes).tolist(), strict=True):
            if name not in self.counts and is_missing(name):
                self.places[name] = partial(where, names.first(name))
            self.counts[name] += count


def totals_among(counts: Mapping[str, int]) -> list[str]:
    return [name for name, count in counts.items() if count == 1 and name.lower() in _TOTALS]


def are_measurements(names: Collection[str], rows: int) -> bool:
    """Whether the distinct values of so many rows are too many fractions to be classes."""
    return sum(looks_numeric(name) and "." in name for name in names) >= _FEW and 4 * len(names) > rows


def are_amounts(counts: Mapping[str, int]) -> bool:
    """Whether many classes are numbers that behave like a quantity: neighbours are about equally common, yet some
    stretches are far commoner than others. The codes of real classes are evenly filled, or in no order.
    """
    if len(counts) < 2 * _FEW or not all(map(_NUMBER.fullmatch, counts)):
        return False
    sizes = np.log([counts[name] for name in sorted(counts, key=float)])
    return sum("." in name for name in counts) >= _FEW or (sizes.std() > 0.5 and np.diff(sizes).std() < sizes.std())


def amounts_note(label: str, counts: Mapping[str, int]) -> str:
    return (
        f"the {len(counts):,} classes of {quote(label)} look like measurements. To predict a number, pass "
        f"--method {ONE_ROUND} --task regression."
    )


def no_labels(reader: Reader, shard: DataFile) -> str:
    """The error for a source whose labels are not found."""
    start = f"{shard.path} is a source, and needs labels, but"
    if shard.image_paths:
        lack = "its images are not in one folder per class" if reader.image_files else "its lines have none"
        return f"{start} {lack}."
    if shard.path.suffix.lower() == ".npy":
        return f"{start} none are beside it. Save NAME.npy with NAME_labels.npy, or give --label a column's number."
    if "no header" in shard.remarks:
        return f"{start} has no header. Give --label a column's number, from 0 to {(shard.others or '0')[-1]}."
    wanted = quote(reader.options.label) if reader.options.label else listing(LABEL_NAMES)
    others = shard.others if len(shard.others) <= 40 else [*shard.others[:3], "…", *shard.others[-3:]]
    held = f" It has {listing(others, 40)}." * bool(others)
    return f"{start} has no column or array named {wanted}.{held} Name it with --label. {NO_CLIENT}"


class _NumbersAfterAll(Exception):
    """Columns whose first rows were empty or text have turned out to hold numbers."""


def survey(reader: Reader, *, labels: str) -> Survey:
    """Read every row. ``labels`` is "required" of a source, "optional" for the target, or "unused"."""
    columns = reader.first.columns
    if columns == []:
        raise InputError(f"{reader.first.path} has no columns besides the label and those ignored.")
    texts = reader.first.text_columns() | (set(reader.options.categorical) & set(columns or ()))
    while True:
        try:
            return _Pass(reader, texts, labels).run()
        except _NumbersAfterAll as found:
            texts -= set(found.args)


class _Pass:
    def __init__(self, reader: Reader, texts: set[str], labels: str) -> None:
        self.reader, self.options, self.role = reader, reader.options, labels
        self.columns = reader.first.columns
        self.numbers = sorted(set(self.columns or ()) - texts, key=natural)
        self.texts = {name: _Counts() for name in sorted(texts, key=natural)}
        self.labels = _Counts()
        self.moments = Moments.of(np.empty((0, len(self.numbers))))
        self.sample = Sample(len(self.numbers))
        self.rows = 0
        self.notes = list(reader.notes)
        # Columns that have so far held whole numbers in rising order, with the last of them.
        self.rising = dict.fromkeys(range(len(self.numbers)), -np.inf)

    def run(self) -> Survey:
        first, present = self.reader.first, set(self.texts)
        selection = Selection(self.numbers, list(self.texts), image_size=32, decode=False)
        for shard in self.reader.shards():
            check_columns(shard.path, shard.columns, first.path, self.columns)
            if self.role == "required" and not shard.label:
                raise InputError(no_labels(self.reader, shard))
            self.notes += shard.notes
            present |= shard.ignored
            for block in shard.blocks(selection):
                self._add(block)
        if not self.rows:
            raise InputError(f"{self.reader.path} has no rows.")
        self._check_texts()
        self._check_numbers()
        labels = self._check_labels()
        self._tame(selection)
        description = Description(
            rows=sum(labels.values()) if self.role == "required" else self.rows,
            columns=self.columns,
            categories={name: sorted(set(column.counts) - {""}) for name, column in self.texts.items()},
            classes=sorted(labels) if self.role == "required" else [],
            named={name: name in present for name in self.options.ignore + self.options.categorical},
            empty=[name for name, count in zip(self.numbers, self.moments.present, strict=True) if not count],
            moments=self.moments,
            counts=[labels[name] for name in sorted(labels)] if self.role == "required" else [],
            fills=self.options.fills,
        )
        return Survey(description, labels, first.label, gather(self.notes), self.reader.summary())

    def _add(self, block: Block) -> None:
        self.rows += len(block.values)
        if block.labels is not None and self.role == "unused":
            self.labels.add(block.labels, block.where)
            kept = {name: count for name, count in self.labels.counts.items() if name.lower() in _TOTALS}
            self.labels.counts = Counter(kept)
        elif block.labels is not None:
            self.labels.add(block.labels.as_classes(), block.where)
            if len(self.labels.counts) > MAX_CLASSES:
                raise InputError(
                    f"{self.reader.path}: {quote(self.reader.first.label)} has more than the limit of {MAX_CLASSES:,} "
                    "classes. Name the column of classes with --label."
                )
        for (name, column), names in zip(self.texts.items(), block.texts, strict=True):
            column.add(names, block.where)
            if len(column.counts) > MAX_CATEGORIES:
                self._check_kinds()
                raise InputError(
                    f"{self.reader.path}, column {quote(name)}: more than the limit of {MAX_CATEGORIES:,} categories. "
                    "If these are ids, dates or free text, leave the column out with --ignore."
                )
        self.moments = self.moments.merge(Moments.of(block.values))
        self.sample.add(block.values)
        if self.rising:
            places = list(self.rising)
            values = block.values[:, places]
            steps = np.diff(values, axis=0, prepend=[list(self.rising.values())])
            still = (steps > 0).all(axis=0) & (values % 1 == 0).all(axis=0)
            self.rising = {place: last for place, last, keep in zip(places, values[-1], still, strict=True) if keep}

    def _tame(self, selection: Selection) -> None:
        """If there are wild cells, read the rows again, to name them and to take the moments without them."""
        fences = self.sample.fences()
        if not np.isfinite(fences.high).any():
            return
        tame, cells = Moments.of(np.empty((0, len(self.numbers)))), list[str]()
        for block in (block for shard in self.reader.shards() for block in shard.blocks(selection)):
            wild = fences.wild(block.values)
            tame = tame.merge(Moments.of(np.where(wild, np.nan, block.values)))
            for row, place in np.argwhere(wild)[: 3 - len(cells)]:
                where = block.where(row).removeprefix(f"{self.reader.path}, ")
                cells.append(f"{block.values[row, place]:g} at {where}, column {quote(self.numbers[place])}")
        count = int((self.moments.present - tame.present).sum())
        self.notes.append(
            f"{self.reader.path}: values far from the rest of their column play no part in scaling: {'; '.join(cells)}"
            f"{f' and {count - len(cells):,} more' * (count > len(cells))}. If they stand for gaps, empty them."
        )
        self.moments = tame._replace(present=self.moments.present)

    def _check_kinds(self) -> None:
        guessed = {name: column for name, column in self.texts.items() if name not in self.options.categorical}
        if numbers := [name for name, column in guessed.items() if mostly_numbers(column.counts) is not False]:
            raise _NumbersAfterAll(*numbers)

    def _check_texts(self) -> None:
        self._check_kinds()
        for name, column in self.texts.items():
            if name not in self.options.categorical:
                self._check_order(name, [value for value in column.counts if not is_missing(value)])
            if totals := totals_among(column.counts):
                self.notes.append(f"{self.reader.path}: the row {listing(totals)} looks like a sum, and is used.")
            if len(column.counts) >= max(_FEW, 0.9 * self.rows) and name not in self.options.categorical:
                raise InputError(
                    f"{self.reader.path}, column {quote(name)}: nearly every row has a text of its own, such as "
                    f"{quote(next(iter(column.counts)))}. Leave the column out with --ignore, or pass --categorical."
                )
            if "" in column.counts:
                self.notes.append(f"{self.reader.path}: {column.counts['']:,} rows have no category in {quote(name)}.")

    def _check_order(self, name: str, values: list[str]) -> None:
        """As categories, dates and quantities would lose their order, and a new one would mean nothing."""
        kinds = (("dates or times", DATE, 1), ("numbers with a unit", QUANTITY, _MANY_QUANTITIES))
        for kind, pattern, refused_from in kinds:
            found = [value for value in values if pattern.fullmatch(value)]
            if 2 * len(found) > len(values):
                what = f"{self.reader.path}, column {quote(name)}: it holds {kind}, such as {quote(found[0])}"
                way_out = "Write them as plain numbers, or pass --ignore or --categorical"
                if len(found) >= refused_from:
                    raise InputError(f"{what}. {way_out}.")
                self.notes.append(f"{what}, which are read as categories. {way_out}.")

    def _check_numbers(self) -> None:
        filled = self.rows - self.moments.present
        if filled.any():
            names = [self.numbers[place] for place in np.argsort(-filled, kind="stable") if filled[place]]
            self.notes.append(
                f"{self.reader.path}: filled in {int(filled.sum()):,} values that were missing or not numbers, in "
                f"{listing(names)}; at most {int(filled.max()):,} of {self.rows:,} in one column."
            )
        if self.rising and self.rows >= _FEW:
            self.notes.append(
                f"{self.reader.path}: {listing(self.numbers[place] for place in self.rising)} rises from row to row, "
                "like an id, and is used as a feature. To leave it out, pass --ignore."
            )

    def _check_labels(self) -> dict[str, int]:
        counts, label = self.labels.counts, self.reader.first.label
        # Among numbers, NA is a gap. Among words, it may be North America.
        words = mostly_numbers(counts) is False
        gaps = [name for name in self.labels.places if not words or name.lower() in ("", "nan", "?", "n/a", "#n/a")]
        labels = {name: count for name, count in counts.items() if name not in gaps}
        if self.role != "required":
            if totals := totals_among(labels):
                self.notes.append(f"{self.reader.path}: the row {listing(totals)} looks like a sum, and is used.")
            return labels
        if not labels:
            raise InputError(f"{self.reader.path} is a source, and needs labels, but {quote(label)} is empty.")
        if gaps and not self.options.fills:
            place = self.labels.places[gaps[0]]()
            problem = "the label is missing" + (f" ({quote(gaps[0])})" if gaps[0] else "")
            way_out = "Fill it in, or pass --missing mean, which leaves such rows out"
            if self.reader.image_files:
                raise InputError(f"{place} is in no class's folder. Move it into one.")
            refuse_cell(place, label, problem, way_out)
        if gaps:
            self.notes.append(f"{self.reader.path}: left out {self.rows - sum(labels.values()):,} rows with no label.")
        if totals := totals_among(labels):
            raise InputError(f"{self.reader.path}: the row labelled {listing(totals)} looks like a sum. Remove it.")
        if are_measurements(labels, self.rows) or len(labels) == self.rows >= 5 * _FEW:
            raise InputError(
                f"{self.reader.path}: {quote(label)} holds measurements or ids, such as {listing(labels, 3)}. "
                f"Name the column of classes with --label, or pass --method {ONE_ROUND} --task regression."
            )
        if are_amounts(labels):
            self.notes.append(f"{self.reader.path}: {amounts_note(label, labels)}")
        return labels
