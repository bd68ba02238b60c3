"""What defines a loss besides its data and bandwidth, and what a fused loss returns."""

from typing import NamedTuple

from torch import Tensor

from .._features.frequencies import Draw
from .ranks import Ranks


class Settings(NamedTuple):
    kernel: str
    unbiased: bool = False
    draw: Draw | None = None
    """None for the exact loss."""
    ranks: Ranks | None = None
    backend: str = "auto"
    scale_free: bool = False
    """Whether the median bandwidth has a gradient. See ``spread``."""


class Outcome(NamedTuple):
    value: Tensor
    median: Tensor | None
    gradients: tuple[Tensor | None, ...]
    """Of the pooled rows, x_weights, y_weights, x_labels, y_labels and the bandwidth, where they were asked for."""
