"""The first pass over a site's rows, before any schema exists. It finds which columns hold numbers, and which text."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fedrf.data.checks.columns import FEW_ROWS
from fedrf.data.description import Description
from fedrf.data.formats.blocks import DataFile
from fedrf.data.formats.cells import DATE, QUANTITY, is_missing, mostly_numbers, natural
from fedrf.data.labels import Use
from fedrf.data.layout import Layout
from fedrf.data.options import MAX_CATEGORIES
from fedrf.data.reader import Shards
from fedrf.data.stream import Stream, recorded_labels
from fedrf.errors import InputError, quote

_MANY_QUANTITIES = 8  # Fewer, such as "36 months" and "60 months", may well be categories.


@dataclass(frozen=True)
class Survey:
    """What the pass found. Only the description leaves the site.

    Attributes:
        labels: Rows by class name, less those without a label.
        notes: Warnings for the user.
        summary: What was read and what was left out.
    """

    description: Description
    labels: dict[str, int]
    notes: list[str]
    summary: str


class _NumbersAfterAll(Exception):
    """Columns whose first rows were empty or text have turned out to hold numbers."""


def survey(shards: Shards, use: Use, task: str = "classification") -> Survey:
    """Read every row, and its label if that has a use. A regression has one class, which all rows are of."""
    if shards.columns == []:
        raise InputError(f"{shards.first.path} has no columns besides the label and those ignored.")
    texts = shards.first.text_columns() | (set(shards.options.categorical) & set(shards.columns or ()))
    recorded, never = recorded_labels(shards, by_header=False) if (task, use) == ("multilabel", Use.TRAIN) else ([], [])
    while True:
        try:
            found = _FirstPass(shards, texts, use, task, recorded).run()
            return replace(found, notes=found.notes + never)
        except _NumbersAfterAll as numbers:
            texts -= set(numbers.args)


class _FirstPass(Stream):
    """A stream under the first file's own columns. It knows no categories yet, and decodes no image."""

    def __init__(self, shards: Shards, texts: Collection[str], use: Use, task: str, classes: list[str]) -> None:
        layout = Layout.of(shards.columns or [], {name: [] for name in sorted(texts, key=natural)})
        super().__init__(shards, replace(layout, classes=classes), shards.first.path, use, task=task, pads=False)
        self._selection = self._selection._replace(decode=False)
        self._declared = {*shards.options.categorical, *shards.first.value_names}

    def run(self) -> Survey:
        options, named = self.shards.options, set(self.columns.texts)
        for shard, _, parts in self._checked_blocks():
            named |= shard.ignored
            for _ in parts:
                pass
            self._check_limit()
        counts = dict(+self.labels.counts)
        if self._task == "regression" and self.shards.first.label and self.rows > self.labels.unlabelled:
            counts = {self.labels.names[0]: self.rows - self.labels.unlabelled}
        classes = sorted(counts) if self.use is Use.TRAIN else []
        moments = self.columns.moments
        description = Description(
            rows=self.rows - self.labels.unlabelled if self.use is Use.TRAIN else self.rows,
            columns=self.shards.columns,
            categories={name: sorted(values.keys() - {""}) for name, values in self.columns.texts.items()},
            classes=classes,
            named={name: name in named for name in options.ignore + options.categorical},
            empty=[name for name, count in zip(self.schema.numbers, moments.present, strict=True) if not count],
            moments=moments,
            counts=[counts[name] for name in classes],
            fills=options.fills,
        )
        return Survey(description, counts, self.notes, self.shards.summary())

    def _needs_exact_columns(self, shard: DataFile) -> bool:
        return True

    def _check_limit(self) -> None:
        for name, values in self.columns.texts.items():
            if len(values) > MAX_CATEGORIES:
                self._check_kinds()
                raise InputError(
                    f"{self.shards.path}, column {quote(name)}: more than the limit of {MAX_CATEGORIES:,} categories. "
                    "If these are ids, dates or free text, leave the column out with --ignore."
                )

    def _check_kinds(self) -> None:
        guessed = {name: values for name, values in self.columns.texts.items() if name not in self._declared}
        if numbers := [name for name, values in guessed.items() if mostly_numbers(values) is not False]:
            raise _NumbersAfterAll(*numbers)

    def _judge_by_schema(self) -> None:
        """There is no schema yet. So judge whether these columns should be in one."""
        self._check_kinds()
        for name, values in self.columns.texts.items():
            if name in self.shards.options.categorical:
                continue
            if name not in self._declared:
                self._check_order(name, [value for value in values if not is_missing(value)])
            if len(values) >= max(FEW_ROWS, 0.9 * self.rows):
                raise InputError(
                    f"{self.shards.path}, column {quote(name)}: nearly every row has a text of its own, such as "
                    f"{quote(next(iter(values)))}. Leave the column out with --ignore, or pass --categorical."
                )
        self.columns.judge_ids(self._verdicts)

    def _check_order(self, name: str, values: list[str]) -> None:
        """As categories, dates and quantities would lose their order, and a new one would mean nothing."""
        kinds = (("dates or times", DATE, 1), ("numbers with a unit", QUANTITY, _MANY_QUANTITIES))
        for kind, pattern, refused_from in kinds:
            found = [value for value in values if pattern.fullmatch(value)]
            if 2 * len(found) > len(values):
                what = f"{self.shards.path}, column {quote(name)}: it holds {kind}, such as {quote(found[0])}"
                way_out = "Write them as plain numbers, or pass --ignore or --categorical"
                if len(found) >= refused_from:
                    raise InputError(f"{what}. {way_out}.")
                self._verdicts.warn(f"{what}, which are read as categories. {way_out}.")
