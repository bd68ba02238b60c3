"""The one way to read rows. Every command and every method takes them from a ``Stream``, which checks them.

How a row is read follows from that row, the ``ReadOptions`` and the schema. The checks only watch. What is guessed
from other rows is settled before the stream, by the file's reader or the survey: docs/development.md lists it.

Under ``PublicOptions`` nothing is guessed from other rows and no row is refused: a cell that is no number is a gap, a
label of no use is no label, and every verdict is a warning.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrf.data.checks import Verdicts
from fedrf.data.checks.cells import Gaps
from fedrf.data.checks.columns import ColumnChecks
from fedrf.data.checks.footer import COMPARED_COLUMNS, Footer
from fedrf.data.columns import check_columns, check_first_index, only_lacks
from fedrf.data.formats.arrays import ArrayFile
from fedrf.data.formats.blocks import Block, DataFile, Names, Numbers, Selection, are_sparse, several_labels
from fedrf.data.formats.cells import natural
from fedrf.data.formats.tables import TableFile
from fedrf.data.labels import Labels, Use
from fedrf.data.options import PublicOptions
from fedrf.data.public_labels import PublicLabels
from fedrf.data.reader import Shards
from fedrf.data.schema import Schema
from fedrf.errors import InputError, gather, listing, quote

CHUNK_ROWS = 6144


class Chunk(NamedTuple):
    """Consecutive rows of one file.

    Attributes:
        x: As the schema encodes them.
        y: Their labels, as ``Labels`` gives them; None if none are read.
        ids: What the user calls each row, where that was asked for, and the paths of image files.
        file: Where they are from.
    """

    x: Tensor
    y: Tensor | None = None
    ids: list[str] | None = None
    file: object = None


class Stream:
    """One pass over a site's rows. Iterate it once; ``notes``, ``columns`` and ``labels`` then tell what it found.

    Args:
        schema: The columns and categories to read. Its classes keep their places among the labels.
        owner: Whose schema that is, for messages.
        use: What the labels are for, under this ``task``.
        pads: Whether a column that a file lacks is all gaps. By default it is if gaps are filled in.
        id: The column that names the rows.
        strict: Whether what the checks find at the end may refuse the rows, or only warn.
        repeats: Whether an earlier pass has checked these columns, so that only single cells and labels are now.
    """

    def __init__(
        self,
        shards: Shards,
        schema: Schema,
        owner: object,
        use: Use = Use.NONE,
        *,
        task: str = "classification",
        pads: bool | None = None,
        id: str = "",
        strict: bool = True,
        repeats: bool = False,
    ) -> None:
        self.shards, self.schema, self.use = shards, schema, use
        self._owner, self._task, self._repeats = owner, task, repeats
        self._pads = shards.options.fills if pads is None else pads
        self._selection = schema.selection(id)._replace(task="" if use is Use.NONE else task)
        self._is_public = isinstance(shards.options, PublicOptions)
        self.gaps = Gaps(fills=shards.options.fills, refuses=not self._is_public)
        self._verdicts = Verdicts(strict=strict and not self._is_public)
        self._lacking: set[str] = set()
        self.columns = ColumnChecks(shards.path, schema.numbers, schema.categories)
        self.labels = (PublicLabels if self._is_public else Labels)(
            shards.path, shards.options, task, use, schema.classes
        )
        self.rows = 0

    @property
    def notes(self) -> list[str]:
        return gather(self._verdicts.notes)

    def __iter__(self) -> Iterator[Chunk]:
        for shard, block, labelled_parts in self._checked_blocks():
            x = torch.as_tensor(self.schema.encode(block))
            for part, y in labelled_parts:
                ids = None if block.ids is None else block.ids[part]
                yield Chunk(x[part], None if y is None else torch.from_numpy(y), ids, shard.path)

    def labelled(self) -> Iterator[Chunk]:
        """The rows that have a label."""
        for x, y, _, _ in self:
            if y is not None and (keep := torch.from_numpy(self.labels.are_labelled(y.numpy()))).any():
                yield Chunk(x, y) if keep.all() else Chunk(x[keep], y[keep])

    def _checked_blocks(self) -> Iterator[tuple[DataFile, Block, Iterator[tuple[slice, np.ndarray | None]]]]:
        """Each block, with its parts and their labels. Those must be taken before the next block is."""
        has_labels = False
        for shard in self.shards:
            self._enter(shard)
            has_labels |= bool(shard.label) and self.use is not Use.NONE
            # A regression's labels are new to a repeated pass, and a sum among them would swamp its score.
            is_watched = isinstance(shard, TableFile) and (not self._repeats or self._task == "regression")
            footer = Footer() if is_watched else None
            for block in self._blocks(shard, self._selection):
                self.rows += len(block.values)
                if not self._repeats:
                    self.columns.add(block)
                yield shard, block, self._parts(block, footer)
            if footer:
                footer.judge(self._verdicts, labels_matter=self.use is Use.TRAIN or self._task == "regression")
            if self._is_public:
                self._tell_of_faults(shard)
        if not self.rows and self._is_public:
            self._verdicts.warn(f"{self.shards.path} has no rows.")
            return
        if not self.rows:
            raise InputError(f"{self.shards.path} has no rows.")
        if not self._repeats:
            self._judge_columns()
        if has_labels:
            self.labels.judge(self._verdicts)

    def _tell_of_faults(self, shard: DataFile) -> None:
        self._verdicts.warn(*shard.notes)
        if shard.unreadable:
            self._verdicts.warn(
                f"{self.shards.path}: {len(shard.unreadable):,} of its rows cannot be read, and count as empty. "
                f"The first is {next(iter(shard.unreadable))}."
            )

    def _enter(self, shard: DataFile) -> None:
        """See that a file has what is to be read, and name what it has besides."""
        if self.use is Use.TRAIN and not shard.label:
            cause = shard.missing_labels(self.shards.options.label)
            raise InputError(f"{shard.path} is a source, and needs labels, but {cause}")
        if taken := [name for name in (shard.label, *shard.label_columns) if name in self.schema.columns]:
            raise InputError(
                f"{listing(taken)} is the label of {shard.path}, but {self._owner} takes it for a feature. "
                "The target must train or invite again, with --label."
            )
        self.columns.next_file()
        if shard.label and self.use is not Use.NONE:
            self.labels.next_file(shard)
        if self._repeats:
            return
        have, wanted = shard.columns or [], self.schema.columns
        self._verdicts.warn(*shard.notes, *check_first_index(shard.path, have, self._owner, wanted))
        extra = sorted(set(have).difference(wanted), key=natural)
        if extra and (self.use is Use.TRAIN or are_sparse(have)):
            self._verdicts.warn(f"{self.shards.path}: {self._owner} has no column {listing(extra)}, so it is not read.")
        for name in self.schema.numbers:
            for code, meaning in list(shard.value_names.get(name, {}).items())[:1]:
                self._verdicts.warn(
                    f"{self.shards.path}, column {quote(name)}: it is read as numbers, although {code} stands for "
                    f"{quote(meaning)}. If that is a gap, declare it missing; if all are codes, pass --categorical."
                )

    def _blocks(self, shard: DataFile, selection: Selection) -> Iterator[Block]:
        """The file's rows in the schema's columns, with NaN for each gap that is allowed."""
        if selection.image_size and isinstance(shard, ArrayFile) and shard.is_series:
            shard.columns = None  # A model of images settles what oblong samples are.
        lacking = self._lacking_columns(shard)
        numbers = [name for name in selection.numbers if name not in lacking]
        texts = [name for name in selection.texts if name not in lacking]
        known = self.schema.categories
        meanings = [shard.names_of_codes(name, known[name], each_alone=self._is_public) for name in texts]
        for block in shard.blocks(selection._replace(numbers=numbers, texts=texts)):
            if self.schema.columns:
                named = [each.renamed(new) if new else each for each, new in zip(block.texts, meanings, strict=True)]
                values = self.gaps.checked(Numbers(numbers, block.values, block.cells), block.where, shard.gap_advice)
                self.gaps.check_texts(texts, named, block.where, shard.gap_advice)
                block = block._replace(values=values, texts=named)
            yield _padded(block, selection, lacking) if lacking else block

    def _lacking_columns(self, shard: DataFile) -> set[str]:
        have, wanted = shard.columns, self.schema.columns
        if self._pads and have and not shard.by_place and not are_sparse(have) and only_lacks(have, wanted):
            lacking = set(wanted).difference(have)
            self._lacking |= lacking
            return lacking
        check_columns(shard.path, have, self._owner, wanted or None, exact=self._needs_exact_columns(shard))
        return set()

    def _needs_exact_columns(self, shard: DataFile) -> bool:
        return shard.by_place

    def _parts(self, block: Block, footer: Footer | None) -> Iterator[tuple[slice, np.ndarray | None]]:
        """A block in parts, so that the matrix of several labels stays small."""
        if block.labels is not None:
            self.labels.watch(block.labels)
        for start in range(0, len(block.values), CHUNK_ROWS):
            part = slice(start, start + CHUNK_ROWS)
            where = partial(_shifted, block.where, start)
            y = None if block.labels is None else self.labels.read(block.labels.part(part), where)
            if footer is not None and self.schema.columns:
                values = block.values[part, :COMPARED_COLUMNS]
                if y is not None and self._task == "regression":
                    values = np.column_stack([values, y])
                has_label = np.zeros(len(values), dtype=bool) if y is None else self.labels.are_labelled(y)
                footer.add(values, has_label, where)
            yield part, y

    def _judge_columns(self) -> None:
        verdicts, path = self._verdicts, self.shards.path
        verdicts.warn(*self.shards.notes)
        if self._lacking:
            lacking = listing(sorted(self._lacking, key=natural))
            verdicts.warn(f"{path} lacks the column {lacking}, so its rows count as gaps there.")
        self.columns.judge_gaps(verdicts, self.gaps.words, self._lacking)
        self.columns.judge_texts(verdicts)
        self._judge_by_schema()
        unlabelled = self._selection._replace(task="", id="")
        self.columns.judge_wild_cells(
            verdicts, (each for shard in self.shards for each in self._blocks(shard, unlabelled))
        )

    def _judge_by_schema(self) -> None:
        self.columns.judge_categories(self._verdicts, self.schema.categories, self._owner)


def _shifted(where: Callable[[int], str], start: int, row: int) -> str:
    return where(start + row)


def _padded(block: Block, selection: Selection, lacking: set[str]) -> Block:
    values = np.full((len(block.values), len(selection.numbers)), np.nan)
    values[:, [name not in lacking for name in selection.numbers]] = block.values
    empty, found = Names([""], np.zeros(len(values), np.int64)), iter(block.texts)
    return block._replace(values=values, texts=[empty if name in lacking else next(found) for name in selection.texts])


def recorded_labels(shards: Shards, *, by_header: bool) -> tuple[list[str], list[str]]:
    """Of several labels that have a column each, those that a source has recorded, and a warning about the others.

    A label is not recorded if its column is absent or, unless only the header may tell, empty. Reading stops at the
    first block in which each has had a value.
    """
    first, named = shards.first, several_labels(shards.options)
    columns: Sequence[str] = first.label_columns
    recorded = set(columns) if by_header else set()
    selection = Selection(decode=False, task="multilabel")
    for block in () if recorded else (each for shard in shards for each in shard.blocks(selection)):
        if not isinstance(block.labels, Numbers):
            break
        columns = list(dict.fromkeys([*columns, *block.labels.names]))
        has_value = ~np.isnan(block.labels.values).all(axis=0)
        recorded.update(name for name, has in zip(block.labels.names, has_value, strict=True) if has or by_header)
        if recorded.issuperset(columns):
            break
    if not recorded:
        return [], []
    never = [
        name for name in dict.fromkeys([*columns, *(named if first.label_columns else ())]) if name not in recorded
    ]
    notes = [f"{shards.path} has never recorded the label {listing(never)}, so it has no say in that one."]
    return [name for name in columns if name in recorded], notes if never else []
