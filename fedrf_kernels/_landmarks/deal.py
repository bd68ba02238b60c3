"""Deals rows into random blocks, so that every pair has a known chance to meet. Nothing waits for the device.

The rows, in order, are cut into size/2 slots of 2B rows each, for B blocks. Each block takes two rows from every slot,
so it holds its share of each side. Within a slot, the rows are paired as in a round of a round-robin tournament, and
the pairs go to the blocks in turn, from a random one on. So two rows meet with chance 1/B, or 1/(2B − 1) if they
share a slot.

A row with much more than its share of the weight is dealt as several copies. Otherwise a small side would hardly meet
itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.modes import readable

_COPIES = 0.75  # For each fair share of the weight. Below 1, so that equal weights give one copy whatever the rounding.
_BITS = 2**32 - 1


def scramble(value: Tensor) -> Tensor:
    """A hash of 32 bits, which is the same on every device and in ``csrc/cpu/loss/deal.h``."""
    value = value & _BITS
    for _ in range(2):
        value = (((value >> 16) ^ value) * 0x45D9F3B) & _BITS
    return (value >> 16) ^ value


def random_integers(key: Tensor, count: int) -> Tensor:
    return scramble(key + torch.arange(count, device=key.device) * 0x9E3779B1)


class Deal(NamedTuple):
    copies: Tensor
    """``(rows,)``"""
    seats: Tensor
    """``(blocks, size)``: the row in each seat."""
    taken: Tensor
    """``(blocks, size)``: whether the seat is taken. The others hold any row."""
    factors: Tensor
    """``(size, size)``: one over the chance that the rows in these two seats meet."""
    picks: list[Tensor]
    """For each of the ``counts`` asked for, so many rows from all over."""


def most_copies(n: int, m: int, equal_weights: bool) -> int:
    """An upper bound on the rows that are dealt, from the sizes of the two sides alone."""
    if not equal_weights or not n or not m:
        return int((1.01 + _COPIES) * (n + m)) + 1
    return sum(rows * max(1, int(_COPIES * (n + m) / (2 * rows) + 2e-3)) for rows in (n, m))


def deal(weights: Tensor, dealt: Tensor, key: Tensor, size: int, most: int, counts: tuple[int, ...]) -> Deal:
    """Deal the rows that ``dealt`` marks. Their ``weights`` are not negative, and ``most`` is from ``most_copies``."""
    shares = (weights * (_COPIES * dealt.sum() / weights.sum())).nan_to_num(0.0, 0.0, 0.0)
    copies = (shares + 1e-3).long().clamp_min(1) * dealt
    ends = copies.cumsum(0)
    total = ends[-1].clamp_min(1)
    count = (total + size - 1) // size
    last = 2 * count - 1
    random = random_integers(scramble(key), size + 2 * max(counts))

    def rows_at(positions: Tensor) -> Tensor:
        return torch.searchsorted(ends, positions, right=True).clamp_max(len(ends) - 1)

    # Off the CPU, the number of blocks is not known without waiting. Those beyond it stay empty.
    block = torch.arange(int(count) if readable(count) else -(-most // size), device=ends.device)[:, None]
    pivots, steps = random[0:size:2] % last, (block + random[1:size:2]) % count
    pairs = torch.stack([(pivots + steps) % last, torch.where(steps == 0, last, (pivots - steps) % last)], 2)
    slots = torch.arange(size, device=ends.device) // 2
    positions = pairs.flatten(1) + 2 * count * slots
    factors = torch.where(slots[:, None] == slots, last, count)
    factors.diagonal().fill_(1)
    picks = [
        rows_at(
            (torch.arange(each, device=ends.device) * total + random[size + each : size + 2 * each] % total) // each
        )
        for each in counts
    ]
    return Deal(copies, rows_at(positions), (positions < ends[-1]) & (block < count), factors, picks)
