"""A test of whether new rows still come from the distribution of a reference.

The plain MMD is ruled by the few directions in which the data varies most. Whitening the kernel's features by their
own covariance, with a ridge, also finds rows that lie where the reference hardly varies. Everything is fitted to the
pooled rows without regard to their side, so permuting the sides gives the exact null distribution.
"""

import json
import math
import os
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .._features.frequencies import Recipe, shared_draw
from .._losses.problem import check_samples
from .._runtime.checks import check_seed
from .._runtime.files import reading_tensors, write_tensors
from .._runtime.modes import no_autocast
from .._sketch.function import centered_sketch
from .columns import column_distances, order_statistics
from .inputs import read_sample
from .two_sample import permuted_sketches

_FORMAT, _VERSION = "fedrf-drift", "1"
# Whitening takes cubic time, so it sees at most so many rows of each side. The plain MMD sees all.
_REFERENCE_ROWS, _WINDOW_ROWS = 1000, 500
_FEWEST_ROWS = 10
# A kernel's width in median distances, and a ridge. The first is good at most shifts; the second finds a few rows
# that lie off a thin manifold. docs/statistics.md has the cases that they were chosen on.
_BROAD, _FINE = (2.0, 2.0), (1.0, 0.1)


@dataclass(frozen=True)
class DriftResult:
    """The scores are tensors, NumPy arrays or pandas Series with the window's labels, as the window was."""

    drift: bool
    p_value: float
    row_scores: Any
    """For each row, how well it can be told from the reference: from 0 to 1. They rank the rows of one window."""
    column_scores: Any
    """For each column, how far its own distribution has moved: from 0 to 1."""


class DriftDetector:
    """Tests windows of independent rows against a reference, with false alarms at the rate ``level``.

    Args:
        reference: ``(n, dim)``: a tensor, a NumPy array or a DataFrame. The detector keeps a copy.
        level: The share of windows without drift that raise an alarm, from 0.001.
        seed: Decides the permutations.

    >>> detector = DriftDetector(torch.randn(300, 4))
    >>> result = detector.test(torch.randn(50, 4) + torch.tensor([0, 0, 2, 0]))
    >>> result.drift, int(result.column_scores.argmax())
    (True, 2)
    """

    def __init__(self, reference: Any, level: float = 0.05, *, seed: int = 0) -> None:
        rows, columns = read_sample("reference", reference)
        if len(rows) < _FEWEST_ROWS:
            raise ValueError(f"The reference has {len(rows)} rows, and needs at least {_FEWEST_ROWS}.")
        check_seed(seed)
        rows = rows.cpu()[torch.from_numpy(np.random.default_rng(seed).permutation(len(rows)))]
        self._set(rows, order_statistics(rows), columns, level, seed)

    def _set(self, rows: Tensor, ordered: Tensor, columns: list[str] | None, level: float, seed: int) -> None:
        if not 0.001 <= level < 1:
            raise ValueError(f"level must be from 0.001 to below 1; got {level!r}.")
        self._rows, self._ordered = rows, ordered
        self.columns, self.level, self._seed = columns, float(level), int(seed)

    @torch.no_grad()
    def test(self, window: Any) -> DriftResult:
        """Test the rows ``(m, dim)``. A DataFrame's columns are matched by name."""
        rows, columns = read_sample("window", window, self.columns)
        _, rows = check_samples(self._rows[:1], rows.cpu(), ("the reference", "the window"))
        if len(rows) == 0:
            raise ValueError("The window has no rows.")
        random = np.random.default_rng([self._seed, 1])
        order = torch.from_numpy(random.permutation(len(rows)))
        parts, core = rows[order].tensor_split(math.ceil(len(rows) / _WINDOW_ROWS)), self._rows[:_REFERENCE_ROWS]
        with no_autocast(rows.device):
            pool = _Pool(core, parts[0])
            p_value = self._p_value(pool, rows[order[len(parts[0]) :]], random)
            scores = torch.cat([pool.row_scores(), *(_Pool(core, part).row_scores() for part in parts[1:])])
        row_scores, column_scores = scores[order.argsort()], column_distances(self._ordered, order_statistics(rows))
        if hasattr(window, "iloc"):
            series = type(window.iloc[:, 0])
            labels = {str(label): label for label in window.columns}
            named = (
                series(row_scores.numpy(), window.index),
                series(column_scores.numpy(), [labels[c] for c in columns or ()]),
            )
            return DriftResult(p_value <= self.level, p_value, *named)
        if isinstance(window, Tensor):
            return DriftResult(p_value <= self.level, p_value, row_scores, column_scores)
        return DriftResult(p_value <= self.level, p_value, row_scores.numpy(), column_scores.numpy())

    def _p_value(self, pool: "_Pool", window_rest: Tensor, random: np.random.Generator) -> float:
        """Of the smallest among several statistics' p-values, calibrated on the same permutations."""
        count = max(1000, math.ceil(20 / self.level))  # With fewer, no handicapped statistic could reach the level.
        in_window = np.tile(np.arange(len(pool.rows)) >= pool.n, (count, 1))
        random.permuted(in_window[1:], axis=1, out=in_window[1:])  # The first stays as observed.
        sides = torch.from_numpy(in_window.T.copy())
        statistics, reference_rest = pool.statistics(sides), self._rows[_REFERENCE_ROWS:]
        # A handicap multiplies a p-value, so that the specialists take little of the level from the all-rounder.
        handicaps = torch.tensor([1, 8, 8, 8, 1 if len(window_rest) else 4])
        if len(reference_rest) or len(window_rest):
            statistics[-1] = pool.plain_over_all(sides, reference_rest, window_rest, random)
        tolerance = 1e-5 * statistics.abs().amax(1, keepdim=True) + 1e-9  # A tie must count, however it was rounded.
        ranks = count - torch.searchsorted(statistics.sort().values, statistics - tolerance)
        best = (ranks * handicaps[:, None]).amin(0)
        return int((best <= best[0]).sum()) / count

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which holds the reference's rows."""
        details = json.dumps({"columns": self.columns, "level": self.level, "seed": self._seed})
        tensors = {"rows": self._rows, "ordered": self._ordered}
        write_tensors(path, tensors, {"format": _FORMAT, "format_version": _VERSION, "details": details})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what :meth:`save` wrote. Nothing is unpickled."""
        with reading_tensors(path, _FORMAT, [_VERSION], "drift detector") as (header, tensors):
            detector = cls.__new__(cls)
            detector._set(tensors["rows"], tensors["ordered"], **json.loads(header["details"]))
            return detector


class _Pool:
    """Some rows of the reference followed by some of the window, standardised together so that units do not count."""

    def __init__(self, reference: Tensor, window: Tensor) -> None:
        rows = torch.cat([reference.double(), window.double()])
        self.n, self.mean = len(reference), rows.mean(0)
        spread = (rows - self.mean).abs().mean(0)  # A few foreign rows move it less than a standard deviation.
        self.spread = spread.where(spread > 1e-9 * self.mean.abs(), 1)
        self.rows = (rows - self.mean) / self.spread
        norms = self.rows.square().sum(1)
        squares = torch.addmm(norms[:, None] + norms, self.rows, self.rows.T, alpha=-2)
        distinct = squares > 1e-12 * (norms[:, None] + norms)
        self.sigma = float(squares[distinct].median().nan_to_num(1.0).sqrt())
        self.squares = squares.where(distinct, 0) / self.sigma**2

    def _kernel(self, width: float) -> Tensor:
        """The centred Gaussian kernel of ``width`` times the median distance. Its slope at 0 is the same for all."""
        k = torch.expm1(self.squares / (-2 * width**2)) * width**2
        return k - k.mean(0) - k.mean(1, keepdim=True) + k.mean()

    def _inverse(self, width: float, ridge: float) -> Tensor:
        k = self._kernel(width)
        k.diagonal().add_(ridge)
        return torch.cholesky_inverse(torch.linalg.cholesky(k))

    def statistics(self, in_window: Tensor) -> Tensor:
        """For each column of sides: two whitened MMDs, the window's isolation, its worst column, the plain MMD."""
        signs = torch.where(in_window, 1 / (len(self.rows) - self.n), -1 / self.n).double()
        wide, fine = self._inverse(*_BROAD), self._inverse(*_FINE)
        # With a unit diagonal, a row's similarity to itself adds no noise, and isolation is left to its own statistic.
        matrices = [-each * each.diagonal().rsqrt().outer(each.diagonal().rsqrt()) for each in (wide, fine)]
        broad, narrow, plain = (((matrix @ signs) * signs).sum(0) for matrix in (*matrices, self._kernel(1)))
        isolation = fine.diagonal().reciprocal() @ signs
        broad, lonely = normalize(torch.stack([broad - broad.mean(), isolation]), eps=1e-6)
        return torch.stack([broad + lonely / 4, narrow, isolation, self._worst_column(signs), plain])

    def _worst_column(self, signs: Tensor) -> Tensor:
        """The largest change in one column's place or spread, by ranks. Among many columns, a kernel dilutes it."""
        ordered, places = self.rows.T.float().contiguous().sort()
        steps, every = ordered.diff() > 0, torch.arange(1, len(self.rows))
        below, above = (pad(each * every, (1, 0)).cummax(1).values for each in (steps, steps.flip(1)))
        ranks = torch.empty_like(ordered).scatter_(1, places, (below - above.flip(1)).float())  # Ties share theirs.
        scores = torch.cat([ranks, ranks.square() - ranks.square().mean(1, keepdim=True)])
        return (normalize(scores) @ signs.float()).abs().amax(0).double()

    def plain_over_all(self, in_window: Tensor, x: Tensor, y: Tensor, random: np.random.Generator) -> Tensor:
        """The plain MMD with these further rows of each side, by random features. They permute among themselves."""
        n, m = self.n + len(x), len(self.rows) - self.n + len(y)
        recipe = Recipe(max(1024, 1 << (self.rows.shape[1] - 1).bit_length()), "gaussian", "orthogonal", 0)
        omega, tail = shared_draw(recipe, self.rows.shape[1], self.rows.device)

        def sketch(rows: Tensor, in_x: Tensor) -> Tensor:
            weights = torch.where(in_x, 1 / n, -1 / m).float()
            return centered_sketch(rows.float(), omega, weights, tail / self.sigma, None).double()

        def scaled(rows: Tensor, in_x: Tensor) -> Tensor:
            return sketch((rows - self.mean.to(rows.dtype)) / self.spread.to(rows.dtype), in_x)

        observed, permuted = permuted_sketches(x, y, scaled, in_window.shape[1] - 1, len(tail), random)
        rest = torch.cat([observed, *permuted]) if len(x) and len(y) else observed
        return (sketch(self.rows, ~in_window) + rest).square().sum(1)

    def row_scores(self) -> Tensor:
        """The side of each of the window's rows as a ridge regression fits it, raised towards 1 if the row is alone."""
        sides, inverse = (torch.arange(len(self.rows)) >= self.n).double(), self._inverse(1.0, 1.0)
        fitted = (sides - inverse @ (sides - sides.mean())).clamp(0, 1)
        alone = (inverse.diagonal().reciprocal() - 1).clamp(0, 1)  # Its variance, given all other rows.
        return (fitted + (1 - fitted) * alone)[self.n :]
