"""A permutation test for windows of independent rows, and the scores of the window's rows.

The plain MMD is ruled by the few directions in which the data varies most. Whitening the kernel's features by their
own covariance, with a ridge, also finds rows that lie where the reference hardly varies. Everything is fitted to the
pooled rows without regard to their side, so permuting the sides gives the exact null distribution.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from .._features.frequencies import Recipe, shared_draw
from .._sketch.function import centered_sketch
from .._statistics.two_sample import permuted_sketches
from .columns import centred_ranks
from .encoding import Encoding, bounded, gap_as_category

# Whitening takes cubic time, so it sees at most so many rows of each side. The plain MMD sees all.
_REFERENCE_ROWS = 1000
_WINDOW_ROWS = 500
_AT_ONCE = 1000  # Permutations, columns or rows.
_MOST_SKETCH_ENTRIES = 2**22


class Whitening(NamedTuple):
    bandwidth: float
    """σ, as a multiple of the median distance."""
    ridge: float


# docs/statistics.md has the cases that the next three were chosen on.
_BROAD = Whitening(bandwidth=2.0, ridge=2.0)
_FINE = Whitening(bandwidth=1.0, ridge=0.1)
_ISOLATION_SHARE = 0.25  # In the broad statistic.
_FOR_ROW_SCORES = Whitening(bandwidth=1.0, ridge=1.0)


class PooledRows:
    """The first rows of the reference followed by the first of the window, encoded together so units do not count.

    Each statistic takes ``in_window``, a ``(rows, permutations)`` mask, and returns a value for each permutation.
    """

    def __init__(self, reference: Tensor, window: Tensor, categorical: list[int]) -> None:
        self.reference_rest = reference[_REFERENCE_ROWS:]
        self.window_rest = window[_WINDOW_ROWS:]
        self.n = min(len(reference), _REFERENCE_ROWS)
        self._cells = bounded(torch.cat([reference[:_REFERENCE_ROWS], window[:_WINDOW_ROWS]]))
        self._encoding = Encoding.fit(self._cells, categorical)
        self._points = self._encoding(self._cells)
        centred = self._points - self._points.mean(0)
        norms = centred.square().sum(1)
        sizes = norms[:, None] + norms
        squares = torch.addmm(sizes, centred, centred.T, alpha=-2).clamp_min(0)
        median = squares[squares > 1e-12 * sizes].median().nan_to_num(1.0)
        # Where most rows nearly coincide, a smaller bandwidth would resolve nothing but the distances' rounding errors.
        self._sigma = math.sqrt(max(float(median), 1e-8 * float(norms.max())))
        self._squares = squares / self._sigma**2

    def __len__(self) -> int:
        return len(self._points)

    def broad_mmd(self, in_window: Tensor) -> Tensor:
        """The whitened MMD with a wide kernel, which finds most shifts. A little isolation adds changes of spread."""
        mmd = self._whitened_mmd(self._inverse(_BROAD), in_window)
        mmd, isolation = normalize(torch.stack([mmd - mmd.mean(), self.isolation(in_window)]), eps=1e-6)
        return mmd + _ISOLATION_SHARE * isolation

    def fine_mmd(self, in_window: Tensor) -> Tensor:
        """The whitened MMD with a small ridge, which finds a few rows that lie together off a thin manifold."""
        return self._whitened_mmd(self._fine_inverse, in_window)

    def isolation(self, in_window: Tensor) -> Tensor:
        """How much larger a row's variance given all others is in the window. It finds scattered outliers."""
        variances = self._fine_inverse.diagonal().reciprocal()
        return self._over_permutations(lambda weights: variances @ weights, in_window)

    def worst_column(self, in_window: Tensor) -> Tensor:
        """The largest change in one column, in standard errors. Among many columns, a kernel dilutes it."""
        numeric = self._encoding.numeric
        # Ranks show a change of place, and their squares one of spread. Clipping would tie the far cells.
        ranks = centred_ranks(torch.cat([self._cells[:, numeric], self._points[:, len(numeric) :]], dim=1).T)
        squares = ranks.square()
        scores = normalize(torch.cat([ranks, squares - squares.mean(1, keepdim=True)])).split(_AT_ONCE)

        def largest(weights: Tensor) -> Tensor:
            return torch.stack([(part @ weights.float()).abs().amax(0) for part in scores]).amax(0).double()

        standard_error = math.sqrt((1 / self.n + 1 / (len(self) - self.n)) / (len(self) - 1))
        worst = self._over_permutations(largest, in_window) / standard_error
        for position in self._encoding.categories:
            worst = worst.maximum(self._lack_of_overlap(position, in_window))
        return worst

    def _lack_of_overlap(self, position: int, in_window: Tensor) -> Tensor:
        """How few pairs across the sides share a rare category, as a standard score.

        The encoding lumps rare categories together, so it cannot see thousands of codes give way to others.
        """
        codes = gap_as_category(self._cells[:, position])
        is_rare = ~torch.isin(codes, self._encoding.categories[position])
        _, category, counts = codes[is_rare].unique(return_inverse=True, return_counts=True)
        parts = []
        for batch in in_window[is_rare].split(_AT_ONCE, dim=1):
            window_counts = torch.zeros(len(counts), batch.shape[1]).index_add_(0, category, batch.float())
            parts.append((window_counts * (counts[:, None] - window_counts)).sum(0).double())
        pairs = torch.cat(parts)
        return (pairs.mean() - pairs) / pairs.std().clamp_min(1)

    def plain_mmd(self, in_window: Tensor, random: np.random.Generator) -> Tensor:
        """The MMD without whitening, which is the strongest along the main axes. It is the one that sees all rows."""
        if len(self.reference_rest) or len(self.window_rest):
            return self._mmd_of_all_rows(in_window, random)
        return self._quadratic_form(self._kernel(1.0), in_window)

    def row_scores(self) -> Tensor:
        """The side of each of the window's rows as a ridge regression fits it, raised towards 1 if the row is alone."""
        sides = (torch.arange(len(self)) >= self.n).double()
        inverse = self._inverse(_FOR_ROW_SCORES)
        fitted = (sides - inverse @ (sides - sides.mean())).clamp(0, 1)
        variances = (inverse.diagonal().reciprocal() - 1).clamp(0, 1)  # Of each row, given all the others.
        return (fitted + (1 - fitted) * variances)[self.n :]

    def _kernel(self, bandwidth: float) -> Tensor:
        """The centred Gaussian kernel, scaled so that its slope at 0 is the same for every bandwidth."""
        k = torch.expm1(self._squares / (-2 * bandwidth**2)) * bandwidth**2
        return k - k.mean(0) - k.mean(1, keepdim=True) + k.mean()

    def _inverse(self, whitening: Whitening) -> Tensor:
        k = self._kernel(whitening.bandwidth)
        k.diagonal().add_(whitening.ridge)
        return torch.cholesky_inverse(torch.linalg.cholesky(k))

    @cached_property
    def _fine_inverse(self) -> Tensor:
        return self._inverse(_FINE)

    def _whitened_mmd(self, inverse: Tensor, in_window: Tensor) -> Tensor:
        # With a unit diagonal, a row's similarity to itself adds no noise, and isolation is left to its own statistic.
        scale = inverse.diagonal().rsqrt()
        return self._quadratic_form(-inverse * scale.outer(scale), in_window)

    def _quadratic_form(self, matrix: Tensor, in_window: Tensor) -> Tensor:
        return self._over_permutations(lambda weights: ((matrix @ weights) * weights).sum(0), in_window)

    def _over_permutations(self, statistic: Callable[[Tensor], Tensor], in_window: Tensor) -> Tensor:
        """Apply a statistic to the weights 1/m on the window and −1/n on the reference, a batch at a time."""
        batches = in_window.split(_AT_ONCE, dim=1)
        m = len(self) - self.n
        return torch.cat([statistic(batch.double() * (1 / m + 1 / self.n) - 1 / self.n) for batch in batches])

    def _mmd_of_all_rows(self, in_window: Tensor, random: np.random.Generator) -> Tensor:
        """By random features. The rows beyond the pool are permuted among themselves."""
        n = self.n + len(self.reference_rest)
        m = len(self) - self.n + len(self.window_rest)
        dim = self._points.shape[1]
        recipe = Recipe(max(1024, 1 << (dim - 1).bit_length()), "gaussian", "orthogonal", 0)
        omega, tail = shared_draw(recipe, dim, self._points.device)

        def sketch(points: Tensor, in_reference: Tensor) -> Tensor:
            weights = torch.where(in_reference, 1 / n, -1 / m).float()
            return centered_sketch(points.float(), omega, weights, tail / self._sigma, None).double()

        def sketch_of_cells(cells: Tensor, in_reference: Tensor) -> Tensor:
            pieces = zip(cells.split(_AT_ONCE), in_reference.split(_AT_ONCE), strict=True)
            return sum((sketch(self._encoding(piece), sides) for piece, sides in pieces), torch.zeros(()))

        rests = (self.reference_rest, self.window_rest)
        observed, permuted = permuted_sketches(*rests, sketch_of_cells, in_window.shape[1] - 1, len(tail), random)
        batches: Iterator[Tensor]
        if len(self.reference_rest) and len(self.window_rest):
            batches = itertools.chain([observed], permuted)
        else:  # With rows of one side only, every permutation of them is the observed one.
            step = max(1, _MOST_SKETCH_ENTRIES // observed.shape[1])
            batches = (observed.expand(batch.shape[1], -1) for batch in in_window.split(step, dim=1))
        values = []
        done = 0
        for rest in batches:
            pooled = sketch(self._points, ~in_window[:, done : done + len(rest)])
            values.append((pooled + rest).square().sum(1))
            done += len(rest)
        return torch.cat(values)


def permutation_test(
    reference: Tensor, window: Tensor, categorical: list[int], level: float, random: np.random.Generator
) -> tuple[float, Tensor]:
    """The p-value, and the scores of the window's rows. The rows of each side are in random order."""
    pool = PooledRows(reference, window, categorical)
    row_scores = score_rows(reference, window, categorical) if len(pool.window_rest) else pool.row_scores()
    return _p_value(pool, level, random), row_scores


def _p_value(pool: PooledRows, level: float, random: np.random.Generator) -> float:
    """The p-value of a weighted minimum of the statistics' own p-values, calibrated on the same permutations."""
    count = max(1000, math.ceil(20 / level))  # With fewer, a p-value that is multiplied by 8 could not reach the level.
    sides = np.tile(np.arange(len(pool)) >= pool.n, (count, 1))
    random.permuted(sides[1:], axis=1, out=sides[1:])  # The first stays as observed.
    in_window = torch.from_numpy(sides).T

    # Each p-value is multiplied by its factor, so most of the level goes to the first statistic.
    weighted = [
        1 * _count_at_least(pool.broad_mmd(in_window)),
        8 * _count_at_least(pool.fine_mmd(in_window)),
        8 * _count_at_least(pool.isolation(in_window)),
        8 * _count_at_least(pool.worst_column(in_window)),
        (1 if len(pool.window_rest) else 4) * _count_at_least(pool.plain_mmd(in_window, random)),
    ]
    smallest = torch.stack(weighted).amin(0)
    return int((smallest <= smallest[0]).sum()) / count


def score_rows(reference: Tensor, window: Tensor, categorical: list[int]) -> Tensor:
    """The scores of all the window's rows. Its parts are of equal size, so their scores can be compared."""
    parts = window.tensor_split(math.ceil(len(window) / _WINDOW_ROWS))
    return torch.cat([PooledRows(reference, part, categorical).row_scores() for part in parts])


def _count_at_least(values: Tensor) -> Tensor:
    """For each permutation, how many have a value at least as large."""
    tolerance = 1e-5 * values.abs().max() + 1e-9  # A tie must count, however it was rounded.
    return len(values) - torch.searchsorted(values.sort().values, values - tolerance)
