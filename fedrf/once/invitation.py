"""The target's half of the exchange: the features that every source is to sum."""

import hashlib
import json
import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedrf import storage
from fedrf.config import ONE_ROUND, SMALLEST_GROUP, Config
from fedrf.data.formats.cells import natural, value_name
from fedrf.data.layout import Layout
from fedrf.data.moments import WIDE
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, listing, quote, reading
from fedrf.once.features import (
    MOST_CATEGORIES,
    MOST_TABLE_COLUMNS,
    Column,
    Features,
    TableFeatures,
    VectorFeatures,
    features_from,
    knots_per_column,
)

# Version 2 pins the weights of a backbone. If it is from ranges, the names of its columns come from no row.
FORMAT = storage.Format("invitation", (lambda state: state | {"weights": ""},))
EVERY_COLUMN = "*"
_SETTINGS = ("task", "seed", "num_frequencies", "backbone")
_READING = ("label", "ignore", "categorical", "missing", "header")

Ranges = dict[str, list[Any]]
"""For each column, its least and greatest value, or its categories."""


@dataclass(frozen=True)
class InvitationSettings:
    """All that decides an invitation besides the target's rows. A summary repeats it, so the target keeps no file."""

    config: Config
    options: ReadOptions
    ranges: Ranges | None = None

    def state(self) -> dict[str, Any]:
        state = {name: getattr(self.config, name) for name in _SETTINGS}
        return state | {name: getattr(self.options, name) for name in _READING} | {"ranges": self.ranges}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "InvitationSettings":
        if state.keys() != {*_SETTINGS, *_READING, "ranges"}:
            raise ValueError("its settings are malformed")
        config = Config(method=ONE_ROUND, **{name: state[name] for name in _SETTINGS})
        ranges = state["ranges"] and _checked(state["ranges"], "Its ranges")
        return cls(config, ReadOptions(**{name: state[name] for name in _READING}), ranges)


@dataclass(frozen=True)
class Invitation:
    """``weights`` is the digest of the frozen network's weights, if rows pass through one before the features."""

    recipe: InvitationSettings
    layout: Layout
    features: Features
    weights: str = ""

    @property
    def task(self) -> str:
        return self.recipe.config.task

    @cached_property
    def digest(self) -> str:
        """Two invitations share it only if they give every row the same features."""
        rows = self.recipe.config.backbone if self.layout.image_size else [self.layout.numbers, self.layout.categories]
        pinned = [self.weights] if self.weights else []
        text = json.dumps([self.task, rows, self.features.state(), *pinned], sort_keys=True, default=Tensor.tolist)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def state(self) -> dict[str, Any]:
        state = {"recipe": self.recipe.state(), "layout": self.layout.brief(), "features": self.features.state()}
        return state | {"weights": self.weights}

    def encode(self) -> bytes:
        return FORMAT.encode(self.state())

    @classmethod
    def decode(cls, content: bytes, origin: Path | str) -> "Invitation":
        state = FORMAT.decode(content, origin)
        with reading(origin, "a fedrf invitation"):
            if state.keys() != {"recipe", "layout", "features", "weights"} or type(state["weights"]) is not str:
                raise ValueError("it has other fields than an invitation has")
            recipe, layout = InvitationSettings.from_state(state["recipe"]), Layout.of(**state["layout"])
            self = cls(recipe, layout, features_from(state["features"]), state["weights"])
            table = self.features if isinstance(self.features, TableFeatures) else None
            kinds = (len(table.columns), table.categories) if table else (self.features.width, [])
            is_embedded = self.weights or self.layout.image_size
            if not is_embedded and kinds != (len(self.layout.numbers), _sizes(self.layout)):
                raise ValueError("its features are not those of its columns")
            return self


def _sizes(layout: Layout) -> list[int]:
    return [len(values) for values in layout.categories.values()]


def _are_vectors(config: Config, numbers: int, layout: Layout) -> bool:
    if numbers >= WIDE and not layout.categories and config.task == "classification":
        return True
    if numbers > MOST_TABLE_COLUMNS:
        raise InputError(
            f"The target has {numbers:,} columns of numbers. Beside categories, or for --task regression or "
            f"multilabel, the limit of {ONE_ROUND} is {MOST_TABLE_COLUMNS:,}. Leave some out, or project them."
        )
    return False


def invite(recipe: InvitationSettings, layout: Layout, rows: Tensor, weights: str = "") -> Invitation:
    """From a sample of the target's rows. Its rare categories are left out."""
    config, x = recipe.config, rows.numpy()
    if _are_vectors(config, x.shape[1] - len(layout.categories), layout):
        return Invitation(recipe, layout, VectorFeatures.of(x, config.num_frequencies, config.seed), weights)
    counts = category_counts(layout, x)
    # Among equally common categories, the first of each column comes before the second of any.
    ranked = sorted(counts, key=lambda key: (-counts[key], key[1]))[:MOST_CATEGORIES]
    kept = {key for key in ranked if counts[key] >= fewest_rows(len(x))}
    return replace(invite_to_table(recipe, layout, x, kept), weights=weights)


def category_counts(layout: Layout, x: np.ndarray) -> dict[tuple[str, int], int]:
    """The rows of each category, by its column and its number there."""
    columns = zip(layout.categories, x[:, x.shape[1] - len(layout.categories) :].T, strict=True)
    return {
        (column, code): count
        for column, codes in columns
        for code, count in enumerate(np.bincount(codes[codes >= 0].astype(int)).tolist())
    }


def fewest_rows(rows: int) -> int:
    """An invitation names no category that fewer of the target's rows have."""
    return min(SMALLEST_GROUP, max(2, rows // 100))


def invite_to_table(
    recipe: InvitationSettings, layout: Layout, x: np.ndarray, kept: Collection[tuple[str, int]]
) -> Invitation:
    config, numbers = recipe.config, x.shape[1] - len(layout.categories)
    categories = {
        column: [name for code, name in enumerate(names) if (column, code) in kept]
        for column, names in layout.categories.items()
    }
    layout = replace(layout, categories=categories)
    most = knots_per_column(numbers, sum(_sizes(layout)))
    columns = [Column.of(values, most) for values in x[:, :numbers].T]
    return Invitation(recipe, layout, TableFeatures(columns, _sizes(layout), config.num_frequencies, config.seed))


def invite_publicly(recipe: InvitationSettings, columns: list[str]) -> Invitation:
    """From the recipe's ranges and the names of the target's columns, and from none of its rows."""
    config, ranges = recipe.config, recipe.ranges or {}
    if unknown := sorted(ranges.keys() - {*columns, EVERY_COLUMN}):
        raise InputError(f"The ranges name {listing(unknown)}, but the target has no such column.")
    if lacking := [name for name in columns if name not in ranges and EVERY_COLUMN not in ranges]:
        raise InputError(f'The ranges lack {listing(lacking)}. Add them, or a range for "*", or pass --ignore.')
    ranges = {name: ranges.get(name) or ranges[EVERY_COLUMN] for name in sorted(columns, key=natural)}
    texts = {name for name in ranges if isinstance(ranges[name][0], str) or name in recipe.options.categorical}
    categories = {name: sorted(set(map(value_name, ranges[name])), key=natural) for name in ranges if name in texts}
    layout = Layout.of(columns, categories)
    if sum(_sizes(layout)) > MOST_CATEGORIES:
        raise InputError(f"The ranges have {sum(_sizes(layout)):,} categories, and the limit is {MOST_CATEGORIES}.")
    if wrong := [name for name in layout.numbers if len(ranges[name]) != 2 or ranges[name][0] >= ranges[name][1]]:
        raise InputError(f"The range of {listing(wrong)} must be [least, greatest]. Put categories in quotes.")
    low, high = np.array([ranges[name] for name in layout.numbers], dtype=float).reshape(-1, 2).T
    if _are_vectors(config, len(low), layout):
        return Invitation(recipe, layout, VectorFeatures.between(low, high, config.num_frequencies, config.seed))
    most = knots_per_column(len(low), sum(_sizes(layout)))
    spans = [
        Column.between(*span, most, recipe.options.fills) for span in zip(low.tolist(), high.tolist(), strict=True)
    ]
    return Invitation(recipe, layout, TableFeatures(spans, _sizes(layout), config.num_frequencies, config.seed))


def read_ranges(path: Path) -> Ranges:
    with reading(path, "TOML"):
        return _checked(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)


def _checked(ranges: Mapping[str, Any], origin: Path | str) -> Ranges:
    if not ranges:
        raise InputError(f"{origin} names no column.")
    for name, values in ranges.items():
        items = values if isinstance(values, list) else []
        numbers = all(type(item) in (int, float) and math.isfinite(item) for item in items)
        if not items or not (numbers or all(isinstance(item, str) for item in items)):
            raise InputError(f'{origin}: {quote(name)} must be a range, [0, 120], or a list of categories, ["a", "b"].')
    return dict(ranges)
