"""Warnings about settings that give a useless loss. None waits for the device or breaks a compiled graph."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from .._features.bandwidth import Given, as_vector
from .._features.frequencies import Recipe, Staleness
from .._features.kernels import KERNELS, has_bandwidth
from .._runtime.modes import constant_when_compiled, eager
from .pool import Pool, median_distance
from .problem import Problem

# The median distance over σ. Beyond the first, nearly all of the kernel's values are 0; below the second, 1.
_TOO_NARROW, _TOO_WIDE = 200.0, 1 / 50
_FAINT = 1e-7  # Where even the nearest rows are less alike than this, float32 sees a constant loss.
_ROWS = 32
_EVERY = 128  # Calls between looks, as features drift in training.


class BandwidthWatch:
    """Compares a given bandwidth with the data's distances, and reads the answer on a later call."""

    def __init__(self) -> None:
        self._calls = 0
        self._warned = False
        self._pending: tuple[Tensor, torch.cuda.Event | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return BandwidthWatch, ()  # CUDA events cannot be copied.

    def observe(self, problem: Problem, bandwidth: Given | str, kernel: str) -> None:
        """Of a batch, it looks at the first set."""
        if isinstance(bandwidth, str) or torch.compiler.is_compiling():
            return
        if self._pending is None and self._calls % _EVERY:
            self._calls += 1
            return
        device = problem.x.device
        if problem.rows < 2:  # A rank may hold none.
            return
        if self._warned or not has_bandwidth(kernel) or device.type not in ("cpu", "cuda") or not eager(device):
            return
        if self._pending is not None and (self._pending[1] is None or self._pending[1].query()):
            figures, self._pending = self._pending[0], None
            self._judge(*figures.tolist())
        if self._calls % _EVERY == 0:
            # Nothing here may be saved for backward: a checkpointed call runs twice, and must save the same.
            with torch.no_grad():
                figures = _figures(problem.select(0) if problem.has_sets else problem, bandwidth, kernel)
            host = figures.to("cpu", non_blocking=True)
            self._pending = host, torch.cuda.current_stream(device).record_event() if figures.is_cuda else None
        self._calls += 1

    def _judge(self, distance: float, likeness: float, *sigmas: float) -> None:
        narrow = (distance > 0 and likeness < _FAINT) or all(distance > _TOO_NARROW * sigma for sigma in sigmas)
        if narrow or all(distance < _TOO_WIDE * sigma for sigma in sigmas):
            self._warned = True
            warnings.warn(
                f"fedrf: the bandwidth {', '.join(f'{sigma:.3g}' for sigma in sigmas)} is too "
                f"{'small' if narrow else 'large'} for data whose median distance is {distance:.3g}, so the loss can "
                f'hardly tell samples apart, and has next to no gradient. Try bandwidth={distance:.3g}, or "median".',
                stacklevel=5,
            )


def _figures(problem: Problem, bandwidth: Given, kernel: str) -> Tensor:
    """The median distance among a few rows, the kernel's value between the nearest two, and the bandwidths."""
    rows = Pool.of_problem(problem).sample(_ROWS)
    sigmas = torch.atleast_2d(as_vector(bandwidth, torch.float64, rows.device))[0].abs()
    distances = torch.nn.functional.pdist(rows[0])
    nearest = torch.nn.functional.pad(distances.where(distances > 0, torch.inf), (0, 1), value=torch.inf).min()
    likeness = 1 + KERNELS[kernel].profile((nearest / sigmas.max()).square())[0]
    return torch.cat([median_distance(rows), likeness[None], sigmas])


@functools.lru_cache(maxsize=64)
def _shared_watch(*key: object) -> BandwidthWatch:
    return BandwidthWatch()


def watch_call(function: str, problem: Problem, bandwidth: Given | str, kernel: str) -> None:
    """For functions, which have no state: calls with the same bandwidth and width count as one series."""
    if not isinstance(bandwidth, str) and not torch.compiler.is_compiling():
        key = None if isinstance(bandwidth, Tensor) else bandwidth
        _shared_watch(function, key, kernel, problem.x.shape[1]).observe(problem, bandwidth, kernel)


@functools.lru_cache(maxsize=64)
def _shared_staleness(*key: object) -> Staleness:
    return Staleness("Pass another seed at each step")


def count_training_step(recipe: Recipe, x: Tensor) -> None:
    """Likewise, calls with the same frequencies."""
    if eager(x.device):
        _shared_staleness(recipe, x.shape[1]).count_step()


@functools.cache
def _warn_of_laplacian_once() -> None:
    warnings.warn(
        "fedrf: with the Laplacian kernel, the random-feature MMD converges but its gradient does not, since "
        'the frequencies have no mean. Train with the exact fk.mmd, or with kernel="matern32".',
        stacklevel=5,
    )


@constant_when_compiled
def warn_of_laplacian_gradient() -> bool:
    _warn_of_laplacian_once()
    return True
