"""Ω as two fast transforms: the plan that stands for it, and the same Ω in plain PyTorch.

1. A row is padded with zeros to ``width`` columns and multiplied by ``signs``. Each ``block`` of columns then goes
   through a Walsh–Hadamard transform.
2. Each chunk of 256 frequencies picks the results that ``sources`` names, multiplies them by ``gains`` (±1 or 0) and
   transforms them again. Its first butterfly is [[¾, 1], [1, −¾]], which is as orthogonal as [[1, 1], [1, −1]] but
   puts Ω's entries on a finer grid. On a coarse one, the kernel would repeat along each axis within 25 σ.

A plan is one int32 vector on the CPU: ``block``, ``signs``, ``sources`` and ``gains``. The last two are padded to whole
chunks. ``csrc/cpu/sketch/transform.h`` runs it.
"""

import functools

import torch
from torch import Tensor

from .._runtime.library import define
from .._runtime.modes import lasting_tensors, no_autocast, to_device, transforming

CHUNK = 256
MEAN_SQUARE = (0.75**2 + 1) / 2  # Of the second stage's entries.


def padded_count(count: int) -> int:
    return -(-count // CHUNK) * CHUNK


def is_plan(omega: Tensor) -> bool:
    return omega.ndim == 1


def _walsh(columns: Tensor, size: int, first: float = 1.0) -> Tensor:
    """Transform each run of ``size`` rows. ``first`` is the diagonal of the first butterfly."""
    for stage in range(size.bit_length() - 1):
        a, b = columns.view(-1, 2, 2**stage, *columns.shape[1:]).unbind(1)
        diagonal = 1.0 if stage else first
        columns = torch.stack([b.add(a, alpha=diagonal), a.sub(b, alpha=diagonal)], 1).view_as(columns)
    return columns


def _parts(plan: Tensor, count: int, device: torch.device) -> tuple[Tensor, ...]:
    slots = padded_count(count)
    return to_device(plan[1:], device).split([len(plan) - 1 - 2 * slots, slots, slots])


def _apply(plan: Tensor, vector: Tensor, count: int) -> Tensor:
    signs, sources, gains = _parts(plan, count, vector.device)
    turned = _walsh(torch.nn.functional.pad(vector, (0, len(signs) - len(vector))) * signs, int(plan[0]))
    return _walsh(turned[sources] * gains, CHUNK, 0.75)[:count].clone()


def expand(plan: Tensor, count: int, dim: int, device: torch.device) -> Tensor:
    """The plan's Ω, ``(count, dim)``, in bfloat16, which holds it exactly."""
    block, (signs, all_sources, all_gains) = int(plan[0]), _parts(plan, count, device)
    second = _walsh(torch.eye(CHUNK, dtype=torch.float32, device=device), CHUNK, 0.75)
    step = padded_count((2**20 if device.type == "cpu" else 2**24) // len(signs) + 1)  # On a CPU, within its cache.
    parts = []
    for sources, gains in zip(all_sources[:, None].split(step), all_gains[:, None].split(step), strict=True):
        # The rows of the first stage that these slots take. A Hadamard row doubles, with a sign from each bit.
        rows = gains.to(torch.int8)
        for bit in range(block.bit_length() - 1):
            rows = torch.cat([rows, rows * (1 - 2 * (sources // 2**bit % 2)).to(torch.int8)], 1)
        in_block = sources // block == torch.arange(len(signs) // block, device=device)
        first = (in_block[:, :, None] * rows[:, None]).flatten(1)[:, :dim] * signs[:dim].float()
        with no_autocast(device):  # Small multiples of ¼, which a product of any precision gets exactly.
            parts.append((second @ first.view(-1, CHUNK, dim)).flatten(0, 1).bfloat16())
    return torch.cat(parts)[:count]


_expand = define(
    "expand_plan(Tensor plan, int count, int dim) -> Tensor",
    lambda plan, count, dim: expand(plan, count, dim, plan.device),
    lambda plan, count, dim: plan.new_empty((count, dim), dtype=torch.bfloat16),
)
_project = define(
    "apply_plan(Tensor plan, Tensor vector, int count) -> Tensor",
    _apply,
    lambda plan, vector, count: vector.new_empty(count),
)


@functools.lru_cache(maxsize=2)  # Keyed by identity: plans never change.
def _recently_expanded(plan: Tensor, count: int, dim: int) -> Tensor:
    with lasting_tensors():
        return _expand(plan, count, dim)


def dense(omega: Tensor, count: int, dim: int) -> Tensor:
    """Ω as a matrix, whether it is one or a plan. Read-only."""
    if not is_plan(omega):
        return omega
    traced = torch.compiler.is_compiling() or transforming() or type(omega) is not Tensor
    return (_expand if traced else _recently_expanded)(omega, count, dim)


def project(omega: Tensor, vector: Tensor, count: int) -> Tensor:
    """Ω · vector in the vector's dtype, for a vector that needs no gradient."""
    return _project(omega, vector, count) if is_plan(omega) else omega.to(vector.dtype) @ vector
