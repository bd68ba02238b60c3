"""The matrix Ω of a fast transform's plan, in one kernel. ``_sketch.hadamard`` describes the plan."""

import triton
import triton.language as tl

from .planes import dot_planes, narrow

CHUNK = tl.constexpr(256)


@triton.jit
def _sign(bits: tl.tensor) -> tl.tensor:
    """−1 for an odd number of bits, and 1 for an even one: an entry of a Hadamard matrix, from row & column."""
    for shift in tl.static_range(5):
        bits = bits ^ (bits >> (16 >> shift))
    return 1.0 - 2.0 * (bits & 1)


@triton.jit
def expand_kernel(
    plan: tl.tensor,
    omega: tl.tensor,
    N: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of the second stage's matrix times the first's. All terms are small multiples of ¼, so it is exact."""
    j = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    k = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sources = plan + 1 + WIDTH + tl.program_id(0) * TILE // CHUNK * CHUNK
    gains = sources + (N + CHUNK - 1) // CHUNK * CHUNK
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, CHUNK, 32):
        slot = start + tl.arange(0, 32)
        second = _sign(j & slot[None, :]) * tl.where((j ^ slot[None, :]) & 1 == 0, 0.75, 1.0)
        source, gain = tl.load(sources + slot)[:, None], tl.load(gains + slot)[:, None]
        first = tl.where(source // BLOCK == k // BLOCK, gain * _sign(source & k & (BLOCK - 1)), 0.0)
        second, first = narrow(second, tl.bfloat16), narrow(first, tl.bfloat16)
        total = dot_planes(second, second, first, first, total, False, False)
    entries = total * tl.load(plan + 1 + k, k < DIM, 0)
    tl.store(omega + j.to(tl.int64) * DIM + k, narrow(entries, tl.bfloat16), (j < N) & (k < DIM))
