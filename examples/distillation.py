"""Distil 10,000 digits of four domains into 100 rows, by landmarks and by exact minibatches in the same time.

python examples/distillation.py DATA/digits    # docs/accuracy.md says where to get the digits.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fedrf_kernels as fk


def load(path: Path) -> Tensor:
    """Each digit as 16 × 16 pixels in colour."""
    images = torch.tensor(np.load(path)["x"]) / 255
    images = images[:, None].expand(-1, 3, -1, -1) if images.ndim == 3 else images.permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(images, 16, mode="area").flatten(1)


def distil(make_loss: Callable[[], Callable[[Tensor], Tensor]], start: Tensor, seconds: float) -> Tensor:
    """Making the loss counts towards the time. The learning rate falls to 0 as the time runs out."""
    rows = torch.nn.Parameter(start.clone())
    optimizer = torch.optim.Adam([rows], fused=True)
    end = time.perf_counter() + seconds
    loss = make_loss()
    while (left := end - time.perf_counter()) > 0:
        optimizer.param_groups[0]["lr"] = 0.05 * left / seconds
        optimizer.zero_grad()
        loss(rows).backward()
        optimizer.step()
    return rows.detach()


def main(folder: Path, seconds: float = 5.0) -> None:
    torch.manual_seed(0)
    digits = torch.cat([load(folder / f"{name}.npz") for name in ("mnist", "mnistm", "usps", "syn")])
    start = digits[torch.randperm(len(digits))[:100]]
    exact = fk.MMDLoss(method="exact").against(digits)

    def minibatch(rows: Tensor) -> Tensor:
        return fk.mmd(rows, digits[torch.randint(len(digits), (256,))], bandwidth=exact.bandwidth)

    results = {
        "100 random digits": start,
        "Exact minibatches of 256": distil(lambda: minibatch, start, seconds),
        "Landmarks, against all": distil(lambda: fk.MMDLoss(method="landmarks").against(digits), start, seconds),
    }
    for name, rows in results.items():
        print(f"{name:<26} exact MMD to all {len(digits):,} digits: {exact(rows):.2e}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
