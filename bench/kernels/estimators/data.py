"""The data sets of docs/accuracy.md, as pairs of samples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate


def load(data: Path, name: str) -> tuple[Tensor, Tensor]:
    """Rows and labels, in a fixed random order."""
    file = np.load(data / f"{name}.npz")
    order = torch.randperm(len(file["y"]), generator=torch.Generator().manual_seed(0))
    return torch.tensor(file["x"]).float()[order], torch.tensor(file["y"]).long()[order]


def pairs(data: Path) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Two domains of each, with about 1,000 rows a side."""

    def rows(*names: str) -> list[Tensor]:
        return [load(data, name)[0].flatten(1) for name in names]

    x, y = rows("office-caltech10/resnet50/amazon", "office-caltech10/resnet50/caltech")
    yield "ResNet-50", x, y
    x, y = rows("office-caltech10/surf-npz/amazon", "office-caltech10/surf-npz/caltech")
    yield "SURF", x.sqrt(), y.sqrt()
    x, y = rows("gas/batch2", "gas/batch3")
    deviation, mean = torch.std_mean(torch.cat([x, y]), 0)
    yield "gas", (x - mean) / deviation, (y - mean) / deviation
    x, y = rows("digits/svhn", "digits/syn")
    yield "pixels", x[:1000] / 255, y[:1000] / 255


def digits(data: Path) -> Tensor:
    """Four domains' digits at 16 × 16 in colour."""
    parts = []
    for name in ("mnist", "mnistm", "usps", "syn"):
        images = load(data, f"digits/{name}")[0] / 255
        images = images[:, None].expand(-1, 3, -1, -1) if images.ndim == 3 else images.permute(0, 3, 1, 2)
        parts.append(interpolate(images, 16, mode="area").flatten(1))
    return torch.cat(parts)
