"""A client's files as chunks of rows, read in one pass and never stored."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrf.data.formats.blocks import Names, refuse_cell
from fedrf.data.formats.tables import TableFile
from fedrf.data.layout import Layout
from fedrf.data.options import NO_LABEL, ReadOptions
from fedrf.data.reader import Reader
from fedrf.data.schema import Schema
from fedrf.data.survey import no_labels
from fedrf.errors import InputError, listing
from fedrf.once.labels import Labels

CHUNK_ROWS = 6144
_SAMPLE_ROWS, _SAMPLE_NUMBERS = 1 << 16, 1 << 23


class Chunk(NamedTuple):
    """Some rows. ``y`` has a column for each label met so far, and NaN in a row that has none."""

    x: Tensor
    y: Tensor


Stream = Callable[[Labels], Iterable[Chunk]]


class Files:
    """One client's file or folder.

    Attributes:
        label_columns: The columns of numbers that hold the labels: a regression's, or one for each of several labels.
        unlabelled: The same files, read as if they had no labels.
        owner: Who wants the columns, for errors.
        pads: Whether a column that the files lack counts as gaps.
    """

    def __init__(self, path: Path, options: ReadOptions, task: str) -> None:
        self.reader, self.task = Reader(path, options), task
        self.owner, self.pads = "the invitation", options.fills
        first, self.label_columns = self.reader.first, []
        if task == "multilabel" and not first.label and "," in options.label:
            self.label_columns = re.split(r"\s*,\s*", options.label)
        elif task == "regression" and first.label and first.columns and isinstance(first, TableFile):
            self.label_columns = [first.label]
        self.label_names = self.label_columns or [first.label] * bool(first.label)
        hidden = replace(options, label=NO_LABEL, ignore=(*options.ignore, *self.label_names))
        self.unlabelled = Reader(path, hidden) if first.columns else self.reader

    @property
    def has_labels(self) -> bool:
        first = self.reader.first
        return bool(first.label) or bool(self.label_columns and set(self.label_columns) <= set(first.columns or ()))

    def rows(self, layout: Layout) -> Iterator[Tensor]:
        selection = layout.selection()._replace(several_labels=True)
        for _, block in self.unlabelled.blocks(selection, owner="the invitation"):
            yield torch.from_numpy(layout.encode(block))

    def chunks(self, layout: Schema, labels: Labels, *, strict: bool) -> Iterator[Chunk]:
        """With ``strict``, every file must have labels, and so must every row unless gaps are allowed."""
        if taken := [name for name in self.label_names if name in layout.columns]:
            raise InputError(
                f"The invitation takes {listing(taken)} for a feature, but it is the label of {self.reader.path}. "
                "The target must invite again, with --label."
            )
        options = self.reader.options if strict else replace(self.reader.options, missing="mean")
        reader = Reader(self.reader.path, replace(options, label=NO_LABEL) if self.label_columns else options)
        selection = layout.selection()._replace(several_labels=self.task == "multilabel")
        selection = selection._replace(numbers=[*layout.numbers, *self.label_columns])
        for shard, block in reader.blocks(selection, owner=self.owner, pads=self.pads):
            if block.labels is None and not self.label_columns:
                if strict:
                    raise InputError(no_labels(reader, shard))
                continue
            numbers = block.values[:, : len(layout.numbers)] if self.label_columns else block.values
            x = torch.from_numpy(layout.encode(block._replace(values=numbers)))
            for start in range(0, len(x), CHUNK_ROWS):
                part = slice(start, start + CHUNK_ROWS)

                def where(row: int, start: int = start, in_block: Callable[[int], str] = block.where) -> str:
                    return in_block(start + row)

                if block.labels is None:
                    y = labels.of_columns(block.values[part, len(layout.numbers) :], self.label_columns, where)
                else:
                    y, empty = labels.of_names(Names(block.labels.distinct, block.labels.codes[part]), where)
                    if empty.any() and not options.fills:
                        way_out = "Fill it in, or pass --missing mean, which leaves such rows out"
                        refuse_cell(where(int(empty.argmax())), shard.label, "the label is missing", way_out)
                yield Chunk(x[part], y)


def labelled(chunks: Iterable[Chunk], tally: Counter[str]) -> Iterator[Chunk]:
    """The rows that have a label. ``tally`` counts them as "kept", and the others as "left out"."""
    for x, y in chunks:
        keep = ~y.isnan().any(1)
        tally.update({"kept": int(keep.sum()), "left out": int((~keep).sum())})
        if keep.any():
            yield Chunk(x, y) if keep.all() else Chunk(x[keep], y[keep])


def sample_of(parts: Iterable[Tensor], owner: object) -> tuple[Tensor, int]:
    """A bounded number of rows in a random order, which their grouping into parts does not change, and their total."""
    random, count = np.random.RandomState(0), 0
    held: list[Tensor] = []
    keys, threshold = np.empty(0), 1.0

    def thin(most: int) -> None:
        nonlocal held, keys
        order = keys.argsort(kind="stable")[:most]
        held, keys = [torch.cat(held)[order].double()], keys[order]

    for x in parts:
        most = min(_SAMPLE_ROWS, max(256, _SAMPLE_NUMBERS // x.shape[1]))
        own = random.rand(len(x))
        count += len(x)
        held.append(x[torch.from_numpy(own < threshold)])
        keys = np.concatenate([keys, own[own < threshold]])
        if len(keys) > 2 * most:
            thin(most)
            threshold = keys[-1]
    if not count:
        raise InputError(f"{owner} has no rows.")
    thin(most)
    return held[0], count
