"""The benchmark's data sets: a folder with one ``.npz`` (``x`` and ``y``) or one table for each client."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from fedrf.data.rows import TensorRows
from fedrf.model.backbones import SMALL_CNN_SIZE

FOLDERS = {
    "resnet50": "office-caltech10/resnet50",
    "surf": "office-caltech10/surf-npz",
    "gas": "gas",
    "isolet": "isolet",
    "activities-wide": "activities/wide",
    "activities-table": "activities/table",
    "digits": "digits",
    "adult": "tables/adult",
    "flights": "tables/flights",
}
LABELS, CUT_ROWS = {"adult": "income", "flights": "late"}, 1500
IMAGES = "office-caltech10/images"


def client_names(root: Path, data: str) -> list[str]:
    return sorted(path.stem for path in (root / FOLDERS[data]).glob("*.parquet" if data in LABELS else "*.npz"))


@lru_cache(maxsize=3)
def load(root: Path, data: str) -> dict[str, TensorRows]:
    """Each client's rows. Images become RGB at the small CNN's size."""
    if data in LABELS:
        return _cut(root, data)
    clients = {}
    for name in client_names(root, data):
        with np.load(root / FOLDERS[data] / f"{name}.npz") as arrays:
            x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
        clients[name] = TensorRows(x.float() if x.ndim == 2 else _images(x), y.long())
    return clients


def _cut(root: Path, data: str) -> dict[str, TensorRows]:
    """A few rows of each site's table, so that each can be the target in turn. Text is one-hot, and a gap the mean."""
    frames = {name: pd.read_parquet(root / FOLDERS[data] / f"{name}.parquet") for name in client_names(root, data)}
    rows = pd.concat({name: each.sample(min(CUT_ROWS, len(each)), random_state=0) for name, each in frames.items()})
    y = pd.Series(pd.factorize(rows.pop(LABELS[data]), sort=True)[0], rows.index)
    x = pd.get_dummies(rows).astype("float32")
    x = x.fillna(x.mean())
    return {name: TensorRows(*(torch.tensor(part.loc[name].to_numpy()) for part in (x, y))) for name in frames}


def _images(x: Tensor) -> Tensor:
    channels_first = x.permute(0, 3, 1, 2) if x.ndim == 4 else x[:, None].expand(-1, 3, -1, -1)
    return resize(channels_first, [SMALL_CNN_SIZE] * 2).contiguous()


def skewed(rows: TensorRows, num_classes: int) -> TensorRows:
    """All rows of the first 30% of the classes, a tenth of the next 40%, and none of the rest."""
    assert rows.y is not None
    common, present = max(1, round(0.3 * num_classes)), max(2, round(0.7 * num_classes))
    chance = torch.where(rows.y < common, 1.0, torch.where(rows.y < present, 0.1, 0.0))
    keep = torch.rand(len(rows), generator=torch.Generator().manual_seed(0)) < chance
    return TensorRows(rows.x[keep], rows.y[keep])
