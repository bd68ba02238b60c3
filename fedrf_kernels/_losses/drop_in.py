"""What the losses in ``compat`` share."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._features.bandwidth import Given
from .._features.frequencies import Frequencies, make_recipe
from .._runtime.modes import result_dtype, widest_dtype
from .dispatch import solve, trains
from .problem import LossSettings, Problem, pair_problem
from .ranks import Ranks


class DropIn(nn.Module):
    """Like the originals, it adds nothing to a ``state_dict``: the frequencies follow from the seed."""

    def __init__(
        self,
        kernel: str,
        num_frequencies: int | None,
        sampling: str,
        seed: int,
        process_group: "dist.ProcessGroup | None",
    ) -> None:
        super().__init__()
        if process_group is not None and num_frequencies is None:
            raise ValueError("process_group needs num_frequencies: the exact MMD needs all rows in one place.")
        if sampling != "independent" and num_frequencies is None:
            raise ValueError(f"sampling={sampling!r} needs num_frequencies: the exact MMD has no frequencies.")
        self._kernel = kernel
        self._frequencies = (
            None if num_frequencies is None else Frequencies(make_recipe(num_frequencies, kernel, sampling, seed))
        )
        self._ranks = None if process_group is None else Ranks(process_group)

    def resample(self) -> None:
        """Draw fresh frequencies, between steps. An exact loss has none."""
        if self._frequencies is not None:
            self._frequencies.resample()

    def _problem(self, x: Tensor, y: Tensor, **options: Any) -> Problem:
        return pair_problem(x, y, across_ranks=self._ranks is not None, **options)

    def _mmd(self, problem: Problem, bandwidth: Given, unbiased: bool = False) -> Tensor:
        if self._frequencies is None:
            return solve(problem, bandwidth, LossSettings(self._kernel, unbiased))[0]
        draw = self._frequencies.get(problem.x.shape[-1], problem.x.device, trains(problem, bandwidth))
        return solve(problem, bandwidth, LossSettings(self._kernel, unbiased, "random", draw, ranks=self._ranks))[0]

    def _scatter(self, problem: Problem) -> tuple[Tensor, Tensor | int]:
        """Σ‖z − mean‖² over the pooled rows of all ranks, detached, or 1 if that is 0; and their number."""
        z = torch.cat([problem.x.detach(), problem.y.detach()]).to(result_dtype(problem.x.dtype))
        count: Tensor | int = z.shape[0]
        if self._ranks is None:
            scatter = z.sub_(z.mean(0)).pow_(2).sum()
        else:
            sums = z.sum(0, dtype=widest_dtype(z.device))
            totals = self._ranks.add(torch.cat([sums, sums.new_full((1,), z.shape[0])]))
            mean, count = (totals[:-1] / totals[-1]).to(z.dtype), totals[-1]
            scatter = self._ranks.add((z - mean).square().sum().to(sums.dtype))
        return scatter + (scatter == 0), count
