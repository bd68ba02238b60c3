"""The memory of ``fit`` on a stream that is made as it is read, with a hundredth of the rows and with all."""

import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

import fedrf

COLUMNS, CLASSES, BATCH = 64, 10, 1000


class Gaussians(IterableDataset[tuple[Tensor, Tensor]]):
    def __init__(self, rows: int, shift: float) -> None:
        self.rows, self.shift = rows, shift

    def __len__(self) -> int:
        return self.rows // BATCH

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(len(self)):
            y = torch.randint(CLASSES, (BATCH,))
            yield torch.randn(BATCH, COLUMNS) + 3 * torch.eye(CLASSES, COLUMNS)[y] + self.shift, y


def _one_pass(rows: int) -> dict[str, Any]:
    """The default method, with one pass over a source of so many rows. The target has a tenth as many."""
    clients = {"source": Gaussians(rows, 0.0), "target": Gaussians(rows // 10, 0.3)}
    start = time.process_time()
    result = fedrf.fit(
        {name: DataLoader(each, batch_size=None) for name, each in clients.items()},
        target="target",
        extractor=nn.Sequential(nn.Linear(COLUMNS, 64), nn.ReLU()),
        head=nn.Linear(64, CLASSES),
        config=fedrf.Config(epochs=1),
        progress=False,
    )
    return {
        "rows": rows,
        "trained_rows": result.summary["source_steps"] * BATCH,
        "stream_mib": rows * (4 * COLUMNS + 8) >> 20,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        "cpu_s": round(time.process_time() - start, 1),
        "accuracy": round(result.target_accuracy or 0, 1),
    }


def measure(rows: int) -> Iterator[dict[str, Any]]:
    for each in (rows // 100, rows):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # A peak cannot be reset.
            yield fresh.submit(_one_pass, each).result()
