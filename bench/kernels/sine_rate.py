"""A GPU's limit in sines per second, with no memory traffic."""

import torch
import triton
import triton.language as tl

from fedrf_kernels._triton.trig import sin

from .measure import device_ms

_BLOCK, _STEPS = 1024, 512


@triton.jit
def _sines_kernel(values: tl.tensor, BLOCK: tl.constexpr, STEPS: tl.constexpr) -> None:
    pointers = values + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(pointers)
    for _ in range(STEPS):
        z = sin(z)
    tl.store(pointers, z)


def sine_rate(device: torch.device) -> float:
    values = torch.rand(2**24, device=device)
    return (
        1e3 * len(values) * _STEPS / device_ms(lambda: _sines_kernel[(len(values) // _BLOCK,)](values, _BLOCK, _STEPS))
    )
