"""Frequencies with ΩᵀΩ ∝ 1, so that all directions count equally and the first-order error of the gradient vanishes.

These rules are part of the stored formats: a seed keeps its frequencies.
"""

from typing import NamedTuple

import numpy as np

from .._sketch.hadamard import CHUNK, MEAN_SQUARE, padded_count


class TransformLayout(NamedTuple):
    """The sizes of a transform; see ``_sketch.hadamard``."""

    block: int
    width: int
    slots: int
    """Inputs of the second stage. A last, partial chunk takes a power of two of them."""

    def plan_length(self, count: int) -> int:
        return 1 + self.width + 2 * padded_count(count)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def transform_layout(count: int, dim: int) -> TransformLayout | None:
    """None where a dense matrix serves better."""
    if dim <= 32 or count <= 32:  # The dense kernel is as fast here.
        return None
    slots = count - count % CHUNK + (max(4, _power_of_two(count % CHUNK)) if count % CHUNK else 0)
    # Smaller blocks pad less, which matters only if it lets the slots cover all columns.
    whole = _power_of_two(dim)
    blocks = (whole >> halvings for halvings in range(4) if whole >> halvings >= 64)
    block = next((size for size in blocks if -(-dim // size) * size <= slots), whole)
    width = -(-dim // block) * block
    # A transform that drops many of its outputs is far from orthogonal. A small matrix is then worth its cost.
    if dim <= count < min(1024, 31 / 32 * max(slots, width)):
        return None
    return TransformLayout(block, width, slots)


def _signs(random: np.random.RandomState, count: int) -> np.ndarray:
    return np.where(random.random_sample(count) < 0.5, -1, 1)


def _lengths(random: np.random.RandomState, count: int, degrees: int) -> np.ndarray:
    """Part of a random unit vector in so many dimensions, times a χ-distributed length, is exactly normal."""
    return np.sqrt(random.chisquare(degrees, count) / degrees)


def draw_rotation(random: np.random.RandomState, count: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """A corner of a uniformly random rotation, and the lengths that make each of its rows standard normal."""
    size = max(count, dim)
    q, r = np.linalg.qr(random.standard_normal((size, min(count, dim))))
    q *= np.sign(r.diagonal()) * size**0.5
    # From 16 to 63 dimensions, exact lengths would differ enough to undo much of the orthogonality.
    degrees = size if size < 16 else max(size, 64)
    return np.ascontiguousarray(q if count >= dim else q.T), _lengths(random, count, degrees)


def draw_plan(random: np.random.RandomState, count: int, layout: TransformLayout) -> tuple[np.ndarray, np.ndarray]:
    """A transform's plan, and the lengths that make each row of its Ω very nearly standard normal."""
    block, width, slots = layout
    plan = np.zeros(layout.plan_length(count), np.int32)
    sources, gains = plan[1 + width :].reshape(2, -1)
    plan[0], plan[1 : 1 + width] = block, _signs(random, width)

    # Every column feeds equally many slots, and the slots that are left over stay empty. They do so in fours,
    # which makes each entry of Ω a multiple of ½. Bfloat16 holds those up to 128, or nine standard deviations.
    used = slots // width * width or slots
    places = (
        np.arange(slots) if used == slots else np.flatnonzero(np.repeat(random.permutation(slots // 4) < used // 4, 4))
    )
    sources[places] = random.permutation(max(used, width))[:used] % width
    gains[places] = _signs(random, used)

    terms = np.where(np.arange(count) < slots // CHUNK * CHUNK, CHUNK, slots % CHUNK)
    variances = terms * (MEAN_SQUARE * used / slots * block / width)
    return plan, _lengths(random, count, max(slots, width)) / np.sqrt(variances)
