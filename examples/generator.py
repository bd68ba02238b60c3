"""A generator that learns a ring of points by MMD alone, 4,096 samples a step."""

import torch
from torch import Tensor, nn

import fedrf_kernels as fk


def ring(count: int) -> Tensor:
    return nn.functional.normalize(torch.randn(count, 2)) * (2 + 0.05 * torch.randn(count, 1))


torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(generator.parameters(), 1e-2)
bandwidths = [0.3, 1.0, 3.0]  # The wide kernel finds the ring; the narrow one sharpens it.
mmd = fk.RFMMDLoss(bandwidth=bandwidths, num_frequencies=192)  # In two dimensions, few frequencies will do.


def exact_distance() -> float:
    with torch.no_grad():
        return float(fk.mmd(generator(torch.randn(2000, 4)), ring(2000), bandwidth=bandwidths))


before = exact_distance()
for _ in range(250):
    optimizer.zero_grad()
    mmd(generator(torch.randn(4096, 4)), ring(4096)).backward()
    optimizer.step()
    mmd.resample()  # A network can learn to fool one fixed set of frequencies.
after = exact_distance()
print(f"Exact MMD to the ring: {before:.4f} before, {after:.4f} after")
