"""What a loss reads from a few of its rows: a centre and the median distance. Nothing waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._extension import native
from .._runtime.backends import choose_backend
from .._runtime.library import define
from .._runtime.modes import result_dtype
from .._runtime.rows import CENTER_ROWS, MEDIAN_ROWS, column_medians
from .groups import Groups, make_groups
from .problem import Problem, pair_problem
from .ranks import Ranks


def median_bandwidth(
    x: Tensor, y: Tensor | None = None, *, x_weights: Tensor | None = None, y_weights: Tensor | None = None
) -> Tensor:
    """The σ that ``bandwidth="median"`` stands for.

    It is the median of the nonzero distances among at most 256 rows of nonzero weight, spread over both samples. Of
    two middle values it is the lower, and it is 1 if there are no such distances.

    Args:
        x: ``(n, dim)``.
        y: ``(m, dim)``. By default, x stands alone.
        x_weights: ``(n,)``, not negative. Only whether a weight is 0 matters.
        y_weights: ``(m,)``, likewise.

    Returns:
        A detached scalar, in float32 (float64 for float64 samples).

    Raises:
        ValueError: If shapes or devices differ, a sample is empty, or a weight is negative.

    Examples:
        >>> median_bandwidth(torch.tensor([[0.0], [1.0]]), torch.tensor([[3.0]]))
        tensor(2.)
    """
    problem = pair_problem(x, x, x_weights) if y is None else pair_problem(x, y, x_weights, y_weights)
    return Pool.of_problem(problem._replace(y=problem.x[:0]) if y is None else problem).median()[0]


class Pool(NamedTuple):
    """The rows of both sides, ``(sets, rows, dim)``, and which have a weight that is not 0. None stands for all."""

    x: Tensor
    y: Tensor
    x_active: Tensor | None = None
    y_active: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, y: Tensor | None = None, x_active: Tensor | None = None) -> "Pool":
        """The pool of a single pair of sides, as a batch of one set."""
        return cls(x[None], (x[:0] if y is None else y)[None], None if x_active is None else x_active[None])

    @classmethod
    def of_problem(cls, problem: Problem, groups: Groups | None = None) -> "Pool":
        problem = problem if problem.has_sets else problem.select(None)
        x_weighted = problem.x_weights is not None or problem.is_soft(problem.x_labels)
        y_weighted = problem.y_weights is not None or problem.is_soft(problem.y_labels)
        if not x_weighted and not y_weighted:
            return cls(problem.x, problem.y)
        groups = groups or make_groups(problem)
        return cls(
            problem.x, problem.y, groups.x.active if x_weighted else None, groups.y.active if y_weighted else None
        )

    def sample(self, size: int, ranks: Ranks | None = None) -> Tensor:
        """At most ``size`` detached active rows of each set, filled up with rows of NaN.

        Which rows they are depends neither on the order of the sides, nor on padding, nor on how the rows are divided
        among ranks.
        """
        sets, device = self.x.shape[0], self.x.device
        sides = ((self.x.detach(), self.x_active), (self.y.detach(), self.y_active))
        own = torch.stack(
            [torch.full((sets,), rows.shape[1], device=device) if on is None else on.sum(1) for rows, on in sides], 1
        )
        counts, before = own, torch.zeros_like(own)
        if ranks is not None:
            everyone = ranks.gather(own)
            counts, before = everyone.sum(0), everyone[: ranks.rank].sum(0)
        elif not torch.compiler.is_compiling():
            size = min(size, self.x.shape[1] + self.y.shape[1])
        quotas = counts * size // counts.sum(1, keepdim=True).clamp_min(size)
        slots = torch.arange(size, device=device)
        sample = self.x.new_zeros(sets, size, self.x.shape[2], dtype=result_dtype(self.x.dtype))
        for side, (rows, active) in enumerate(sides):
            if rows.shape[1] == 0:
                continue
            slot, quota = slots - side * quotas[:, :1], quotas[:, side, None]
            position = _spread(slot, counts[:, side, None], quota.clamp_min(1)) - before[:, side, None]
            here = (slot >= 0) & (slot < quota) & (position >= 0) & (position < own[:, side, None])
            index = position if active is None else torch.searchsorted(active.cumsum(1), position + 1)
            taken = rows[torch.arange(sets, device=device)[:, None], index.clamp(0, rows.shape[1] - 1)]
            sample = torch.where(here[..., None], taken, sample)
        if ranks is not None:
            sample = ranks.add(sample)
        return torch.where((slots < quotas.sum(1, keepdim=True))[..., None], sample, torch.nan)

    def center(self) -> Tensor:
        """A point ``(sets, dim)`` amid the data, to subtract before rounding eats the phases or the distances.

        It is each column's median over a few rows. It takes half of those to move it, and equal rows become exactly 0.
        """
        if self.x.shape[1] + self.y.shape[1] == 0:
            return self.x.new_zeros(self.x.shape[0], self.x.shape[2], dtype=result_dtype(self.x.dtype))
        return column_medians(self.sample(CENTER_ROWS))

    def sketch_center(self) -> Tensor | None:
        """The centre of a single set, for its sketches. Half precision has no digits that one could save."""
        return None if self.x.dtype.itemsize < 4 else self.center()[0]

    def median(self, ranks: Ranks | None = None) -> Tensor:
        """``(sets,)``: 1 for equal rows, and NaN if the distances overflow, where σ = ∞ would give a loss of 0."""
        return median_distance(self.sample(MEDIAN_ROWS, ranks)).nan_to_num(nan=1.0, posinf=torch.nan)


def _spread(slot: Tensor, count: Tensor, quota: Tensor) -> Tensor:
    """The position that each of ``quota`` slots takes among ``count``: one in each of as many equal runs.

    Its place in the run is scrambled, since a fixed stride would see one phase of periodic data.
    """
    start, end = slot * count // quota, (slot + 1) * count // quota
    return start + (slot * 2654435761 // 4096) % (end - start).clamp_min(1)


def _median_distance(rows: Tensor) -> Tensor:
    """The lower median of each set's distances above 0, or NaN. Products alone would miss equal rows."""
    if rows.is_cpu and choose_backend("auto", rows.device, rows.dtype) == "cpp":
        return native().cpu_median_distance(rows)
    if len(rows) == 1:
        distances = torch.nn.functional.pdist(rows[0].contiguous())[None]
    else:
        distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").triu().flatten(1)
    counted = distances > 0
    ordered = torch.nn.functional.pad(distances.where(counted, torch.nan), (0, 1), value=torch.nan).sort().values
    return ordered.gather(1, ((counted.sum(1, keepdim=True) - 1) // 2).clamp_min(0))[:, 0].clone()


median_distance = define(
    "median_distance(Tensor rows) -> Tensor", _median_distance, lambda rows: rows.new_empty(rows.shape[0])
)
