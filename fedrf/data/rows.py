"""One client's samples, as the training loop sees them.

The loop never assumes that rows fit in memory: it reads a bounded number of batches a round.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrf.devices import to_device


class Batch(NamedTuple):
    """Some rows of one client. ``x`` is wherever the user keeps it, and the rest is on the CPU.

    Attributes:
        x: Unscaled numbers ``(n, columns)``, or ``uint8`` images ``(n, 3, height, width)``. The model scales them.
        y: Class numbers ``(n,)``, ``int64``, or None without labels.
        index: Each row's place in the ordered pass, ``(n,)``, ``int64``. It decides which rows are held out.
    """

    x: Tensor
    y: Tensor | None
    index: Tensor  # type: ignore[assignment]  # It hides tuple.index, which nothing needs.


def rows_per_batch(shape: tuple[int, ...]) -> int:
    """A batch size for inference that keeps the input to about a million numbers."""
    return max(32, min(8192, 2**20 // torch.Size(shape).numel()))


class Rows(ABC):
    """A client's data set."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, index: Tensor) -> Batch:
        """The rows with these numbers."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return tuple(self.take(torch.zeros(1, dtype=torch.int64)).x.shape[1:])

    def labels(self) -> Tensor | None:
        """The labels of all rows, in order."""
        parts = [batch.y for batch in self.scan(rows_per_batch(self.shape)) if batch.y is not None]
        return torch.cat(parts) if parts else None

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        """Endless shuffled batches of ``min(batch_size, len(self))`` rows, skipping the first ``position`` batches.

        The batches depend on the arguments alone, so that a resumed run sees what an unbroken one does. Each pass has
        its own order, and its ragged end is left out.
        """
        size = min(batch_size, len(self))
        per_pass = len(self) // size
        epoch, first = divmod(position, per_pass)
        while True:
            order = torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(len(self)))
            for batch in range(first, per_pass):
                yield self.take(order[batch * size : (batch + 1) * size])
            epoch, first = epoch + 1, 0

    def scan(self, batch_size: int) -> Iterator[Batch]:
        """Every row once, in order, in batches of at most ``batch_size``."""
        for start in range(0, len(self), batch_size):
            yield self.take(torch.arange(start, min(start + batch_size, len(self))))


class TensorRows(Rows):
    """Rows held in tensors, which may be memory-mapped or on a GPU."""

    def __init__(self, x: Tensor, y: Tensor | None = None) -> None:
        if y is not None and y.shape != x.shape[:1]:
            raise ValueError(f"{len(x)} rows need labels of shape ({len(x)},), not {tuple(y.shape)}.")
        self.x, self.y = x, None if y is None else y.cpu()

    def __len__(self) -> int:
        return len(self.x)

    def take(self, index: Tensor) -> Batch:
        x = self.x.index_select(0, to_device(index, self.x.device))
        return Batch(x, None if self.y is None else self.y[index], index)


class Relabelled(Rows):
    """The same rows with other labels, or with none, as the target's client gets them."""

    def __init__(self, rows: Rows, labels: Tensor | None) -> None:
        self._rows, self._labels = rows, labels

    def __len__(self) -> int:
        return len(self._rows)

    def _relabel(self, batch: Batch) -> Batch:
        return batch._replace(y=None if self._labels is None else self._labels[batch.index])

    def take(self, index: Tensor) -> Batch:
        return self._relabel(self._rows.take(index))

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        return map(self._relabel, self._rows.stream(batch_size, seed, position))

    def scan(self, batch_size: int) -> Iterator[Batch]:
        return map(self._relabel, self._rows.scan(batch_size))
