"""Collectives that turn each rank's sums into those of the global batch."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """A process group. Copies of a module share it, as a group cannot be copied."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a ProcessGroup, such as dist.group.WORLD; got {group!r}.")
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def add(self, local: Tensor) -> Tensor:
        """The sum over ranks, detached."""
        total = local.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def gather(self, local: Tensor) -> Tensor:
        """Every rank's vector, ``(size, length)``."""
        everyone = [torch.empty_like(local) for _ in range(self.size)]
        dist.all_gather(everyone, local, group=self.group)
        return torch.stack(everyone)

    def add_differing(self, local: Tensor) -> Tensor:
        """The sum over ranks, where each rank goes on with it in its own way."""
        return _Sum.apply(local, self, False) if torch.is_grad_enabled() else self.add(local)

    def add_differentiably(self, local: Tensor) -> Tensor:
        """The sum over ranks, for a loss that all ranks compute alike and whose gradients DDP averages."""
        if torch.compiler.is_compiling():
            return self.add(local) + self.size * (local - local.detach())
        return _Sum.apply(local, self, True)


class _Sum(torch.autograd.Function):
    """The gradient of an all-reduce is an all-reduce. While all ranks hold the same one, that is a product."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, ranks: Ranks, alike: bool) -> Tensor:
        ctx.ranks, ctx.alike = ranks, alike
        return ranks.add(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.alike and not torch.is_grad_enabled():
            return grad * ctx.ranks.size, None, None
        ctx.alike = False  # A penalty on this gradient differs from rank to rank, and comes back through here.
        return _Sum.apply(grad, ctx.ranks, False), None, None
