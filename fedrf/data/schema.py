"""What all clients agree on: columns, categories and classes, and how a row becomes the model's input."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf.config import SMALLEST_GROUP
from fedrf.data.classes import alike, merge_classes
from fedrf.data.columns import check_columns, check_first_index
from fedrf.data.description import Description
from fedrf.data.formats.blocks import Block, Selection, are_sparse, check_width, refuse_cell
from fedrf.data.formats.cells import natural
from fedrf.data.moments import Moments
from fedrf.data.options import MAX_CATEGORIES
from fedrf.errors import InputError, gather, listing, quote

# Rows are stored as float32. A column this many deviations from zero, such as a timestamp, is centred first.
_FAR = 1024


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The model's input is the columns of numbers, sorted by name, then each text column one-hot, then flags for gaps.

    Attributes:
        classes: Class names, in the order of the model's outputs.
        columns: Column names, in the order of the first client's file; empty for images.
        categories: The values of each text column. Any other value is all zeros.
        moments: Of the columns of numbers, pooled.
        image_size: The side of an image; 0 for columns.
        flagged: The places among ``numbers`` whose gaps the model is told of.
    """

    classes: list[str]
    columns: list[str]
    categories: dict[str, list[str]]
    moments: Moments
    image_size: int = 0
    flagged: Sequence[int] = ()

    @cached_property
    def numbers(self) -> list[str]:
        return sorted((name for name in self.columns if name not in self.categories), key=natural)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input to the model."""
        if self.image_size:
            return 3, self.image_size, self.image_size
        return (len(self.numbers) + sum(map(len, self.categories.values())) + len(self.flagged),)

    @cached_property
    def offset(self) -> np.ndarray:
        _, mean, variance = self.moments
        return np.where(mean**2 > _FAR**2 * variance, mean, 0)

    def selection(self, id: str = "") -> Selection:
        return Selection(self.numbers, list(self.categories), self.image_size, id)

    def encode(self, block: Block) -> Any:
        """Rows as they are stored: numbers filled in, then each category's number, or -1, then the flags."""
        if not self.columns:
            return block.values
        values, gaps = block.values, np.isnan(block.values)
        if gaps.any():
            for row, place in np.argwhere(gaps & (self.moments.present == 0))[:1]:
                problem = "the value is missing, and no mean of this column is known to fill it with"
                refuse_cell(block.where(row), self.numbers[place], problem, "Fill it in, or pass --ignore")
            values = np.where(gaps, self.moments.mean, values)
        encoded = np.empty((len(values), len(self.columns)), np.float32)
        encoded[:, : len(self.numbers)] = values - self.offset if self.offset.any() else values
        for place, (known, names) in enumerate(zip(self.categories.values(), block.texts, strict=True)):
            encoded[:, len(self.numbers) + place] = names.look_up({name: i for i, name in enumerate(known)}, -1)
        return np.concatenate([encoded, gaps[:, self.flagged]], 1) if self.flagged else encoded

    def expand(self, encoded: Tensor) -> Tensor:
        """Stored rows as the model's input. One-hot columns are made batch by batch, since they can be many."""
        if not self.categories:
            return encoded
        numbers, codes = encoded[:, : len(self.numbers)], encoded[:, len(self.numbers) :]
        ranges = (torch.arange(len(known), device=codes.device) for known in self.categories.values())
        one_hot = [(codes[:, place, None] == known).to(encoded.dtype) for place, known in enumerate(ranges)]
        return torch.cat([numbers, *one_hot, encoded[:, len(self.columns) :]], dim=1)

    def state(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("classes", "columns", "categories", "image_size")}
        return plain | {"moments": self.moments.tensor()} | ({"flagged": list(self.flagged)} if self.flagged else {})

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Schema":
        return replace(cls(**state), moments=Moments(*state["moments"].numpy()))


def merge(
    descriptions: Mapping[str, Description], image_size: int, target: str = "", task: str = "classification"
) -> tuple[Schema, list[str]]:
    """One schema for these clients, and warnings. The columns that most of them have are the right ones."""
    notes = _duplicate_notes(descriptions)
    if all(are_sparse(each.columns) for each in descriptions.values()):
        (one, its), *others = ((name, each.columns or []) for name, each in descriptions.items())
        notes += gather(note for name, own in others for note in check_first_index(name, own, one, its))
        every = sorted({name for each in descriptions.values() for name in each.columns or ()}, key=natural)
        descriptions = {name: each.padded(every) for name, each in descriptions.items()}
    descriptions, lacking = _common_columns(descriptions, target) if target else (descriptions, [])
    column_sets = {name: frozenset(description.columns or ()) for name, description in descriptions.items()}
    votes = Counter(column_sets.values())
    first = max(column_sets, key=lambda name: votes[column_sets[name]])
    reference = descriptions[first]
    named = {pair for description in descriptions.values() for pair in description.named.items()}
    if unknown := sorted(name for name, _ in named if (name, True) not in named):
        raise InputError(f"--ignore or --categorical names {listing(unknown)}, but no client has such a column.")
    for name, description in descriptions.items():
        check_columns(name, description.columns, first, reference.columns)
    categories = _merge_categories(descriptions)
    columns = reference.columns or []
    numbers = [name for name in reference.numbers if name not in categories]

    def moments(description: Description) -> Moments:
        # A text column that is empty at one site counts as numbers there.
        shared = [name not in categories for name in description.numbers]
        return Moments(*np.stack(description.moments)[:, np.array(shared, dtype=bool)])

    pooled = reduce(Moments.merge, map(moments, descriptions.values()), Moments.of(np.empty((0, len(numbers)))))
    by_source = {name: description.classes for name, description in descriptions.items() if description.classes}
    classes, class_notes = merge_classes(by_source, task, reference.outputs) if by_source else ([], [])
    schema = Schema(
        classes=classes, columns=columns, categories=categories, moments=pooled, image_size=0 if columns else image_size
    )
    if columns:
        check_width("With one column for each category, the data", schema.shape[0])
    return schema, notes + lacking + class_notes + spelling_notes(categories)


def spelling_notes(categories: Mapping[str, Collection[str]]) -> list[str]:
    groups = {column: found[0] for column, values in categories.items() if (found := alike(values))}
    return gather(f"Column {quote(name)}: {listing(group)} are taken as different." for name, group in groups.items())


def _duplicate_notes(descriptions: Mapping[str, Description]) -> list[str]:
    """Sources with equal counts and equal moments are copies of one file."""
    first_with: dict[tuple[Any, ...], str] = {}
    notes = []
    for name, each in descriptions.items():
        if each.classes and each.rows >= SMALLEST_GROUP and each.moments.variance.any():
            moments = np.stack(each.moments).astype(np.float32).tobytes()
            if (first := first_with.setdefault((tuple(each.counts or ()), moments), name)) != name:
                notes.append(f"{name}: it seems to be a duplicate of {first}, whose rows then count twice.")
    return gather(notes)


def _common_columns(
    descriptions: Mapping[str, Description], target: str
) -> tuple[Mapping[str, Description], list[str]]:
    """Let sites that fill in gaps lack columns, if one source has them all. A misspelt name leaves no such source."""
    have = {name: set(each.columns or ()) for name, each in descriptions.items()}
    every = set().union(*have.values())
    whole = next((descriptions[name].columns for name in have if have[name] == every and name != target), None)
    partial = [name for name in have if have[name] != every]
    if not whole or not partial or not all(descriptions[name].fills and have[name] for name in partial):
        return descriptions, []
    if all(name.isdigit() for name in every):  # Columns without names may all have moved.
        return descriptions, []
    kept, notes = [name for name in whole if name in have[target]], []
    for name in partial:
        if lacking := sorted((every if name == target else have[target]) - have[name], key=natural):
            outcome = "so the model does without" if name == target else "so its rows count as gaps there"
            notes.append(f"{name} lacks the column {listing(lacking)}, {outcome}.")
    return {name: each.with_columns(kept) for name, each in descriptions.items()}, notes


def with_flags(schema: Schema, descriptions: Collection[Description], fewest: int, widest: int) -> Schema:
    """With a flag for each column of numbers that has at least ``fewest`` gaps in the sources.

    A column that some site lacks gets none, since its gaps only name the site. Flags never make a table ``widest``.
    """
    gaps, absent = Counter[str](), set[str]()
    for each in descriptions:
        absent |= {*each.empty, *(set(schema.numbers) - set(each.numbers))}
        known = zip(each.numbers, each.moments.present, strict=True)
        gaps.update({name: each.rows - int(present) for name, present in known if 0 < present < each.rows})
    names = [name for name, count in gaps.most_common() if count >= fewest and name not in absent]
    chosen = set(names[: max(0, widest - 1 - schema.shape[0])])
    return replace(schema, flagged=[place for place, name in enumerate(schema.numbers) if name in chosen])


def _merge_categories(descriptions: Mapping[str, Description]) -> dict[str, list[str]]:
    texts = {column: name for name, description in descriptions.items() for column in description.categories}
    merged = {}
    for column in sorted(texts, key=natural):
        values: set[str] = set()
        for name, description in descriptions.items():
            if column not in description.categories and column not in description.empty:
                raise InputError(
                    f"Column {quote(column)} holds numbers at {name}, but text at {texts[column]}. "
                    "Mend the text, or pass --categorical to read both as categories."
                )
            values.update(description.categories.get(column, ()))
        if len(values) > MAX_CATEGORIES:
            raise InputError(
                f"Column {quote(column)} has {len(values):,} categories in all, and the limit is {MAX_CATEGORIES:,}. "
                "Leave it out with --ignore."
            )
        merged[column] = sorted(values, key=natural)
    return merged
