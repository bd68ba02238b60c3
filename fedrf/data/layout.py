"""Schemas under which rows stay as they are: nothing is filled in, centred or made one-hot."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedrf.data.formats.blocks import Block
from fedrf.data.moments import Moments
from fedrf.data.options import MAX_COLUMNS
from fedrf.data.schema import Schema


class Layout(Schema):
    """The columns of numbers, sorted by name and with NaN for a gap, then each category's number, or -1.

    One site's columns alone can decide it, so an invitation needs no other site to describe its data.
    """

    @classmethod
    def of(cls, columns: list[str] | int, categories: dict[str, list[str]], image_size: int = 0) -> "Layout":
        """A number of ``columns`` stands for those of an array."""
        if isinstance(columns, int):
            columns = [str(place) for place in range(min(columns, MAX_COLUMNS))]
        moments = Moments.of(np.empty((0, len(columns) - len(categories))))
        return cls(classes=[], columns=columns, categories=categories, moments=moments, image_size=image_size)

    def brief(self) -> dict[str, Any]:
        """The arguments of ``of``."""
        numbered = self.columns == [str(place) for place in range(len(self.columns))]
        columns = len(self.columns) if numbered else self.columns
        return {"columns": columns, "categories": self.categories, "image_size": self.image_size}

    @property
    def shape(self) -> tuple[int, ...]:
        return super().shape if self.image_size else (len(self.columns),)

    @cached_property
    def offset(self) -> np.ndarray:
        return np.zeros(len(self.numbers))

    def encode(self, block: Block) -> Any:
        if isinstance(block.values, Tensor):
            return block.values
        if not self.categories:
            return np.require(block.values, requirements=["C", "W"])
        known = ({name: place for place, name in enumerate(values)} for values in self.categories.values())
        codes = (names.look_up(places, -1) for names, places in zip(block.texts, known, strict=True))
        return np.ascontiguousarray(np.column_stack([block.values, *codes]))

    def expand(self, encoded: Tensor) -> Tensor:
        return encoded


class Placed(Layout):
    """The samples of ``fedrf.fit``. A model takes their columns by place, so naming them does not sort them."""

    @cached_property
    def numbers(self) -> list[str]:
        return self.columns

    @classmethod
    def of_samples(cls, shape: tuple[int, ...], *, images: bool = False) -> "Layout":
        """Samples that are neither rows nor square ``images`` have no columns and no size."""
        is_square = images and len(shape) == 3 and shape[1] == shape[2]
        return cls.of(shape[0] if len(shape) == 1 else 0, {}, shape[1] if is_square else 0)
