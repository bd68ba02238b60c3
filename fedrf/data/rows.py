"""One client's samples, as the training loop sees them.

The loop never assumes that rows fit in memory: it reads a bounded number of batches a round.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate


class Batch(NamedTuple):
    """Some rows of one client, on the CPU.

    Attributes:
        x: Unscaled numbers ``(n, columns)``, or ``uint8`` images ``(n, 3, height, width)``. The model scales them.
        y: Class numbers ``(n,)``, ``int64``, or None without labels.
        index: Each row's place in the ordered pass, ``(n,)``, ``int64``. It decides which rows are held out.
    """

    x: Tensor
    y: Tensor | None
    index: Tensor  # type: ignore[assignment]  # It hides tuple.index, which nothing needs.


class Rows(Protocol):
    """A client's data set."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""

    def __len__(self) -> int: ...

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        """Endless shuffled batches of ``min(batch_size, len(self))`` rows, skipping the first ``position`` batches.

        The batches depend on the arguments alone, so that a resumed run sees what an unbroken one does.
        """

    def scan(self, batch_size: int) -> Iterator[Batch]:
        """Every row once, in order, in batches of at most ``batch_size``."""


def shuffled_indices(length: int, batch_size: int, seed: int, position: int = 0) -> Iterator[Tensor]:
    """Endless batches of row numbers. Each pass has its own order, and its ragged end is left out."""
    size = min(batch_size, length)
    per_pass = length // size
    epoch, first = divmod(position, per_pass)
    while True:
        order = torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(length))
        for batch in range(first, per_pass):
            yield order[batch * size : (batch + 1) * size]
        epoch, first = epoch + 1, 0


class IndexedRows:
    """Rows with random access: a subclass gives ``__len__`` and ``take``."""

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, index: Tensor) -> Batch:
        """The rows with these numbers."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.take(torch.zeros(1, dtype=torch.int64)).x.shape[1:])

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        return map(self.take, shuffled_indices(len(self), batch_size, seed, position))

    def scan(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self), batch_size):
            yield self.take(torch.arange(start, min(start + batch_size, len(self))))


class TensorRows(IndexedRows):
    """Rows held in tensors, which may be memory-mapped."""

    def __init__(self, x: Tensor, y: Tensor | None = None) -> None:
        if y is not None and y.shape != x.shape[:1]:
            raise ValueError(f"{len(x)} rows need labels of shape ({len(x)},), not {tuple(y.shape)}.")
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    def take(self, index: Tensor) -> Batch:
        return Batch(self.x.index_select(0, index), None if self.y is None else self.y[index], index)


class DatasetRows(IndexedRows):
    """Rows of a map-style torch ``Dataset`` whose items are ``x``, ``(x,)`` or ``(x, y)``."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset: Any = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, index: Tensor) -> Batch:
        items = default_collate([self.dataset[row] for row in index.tolist()])
        x, *rest = [items] if isinstance(items, Tensor) else items
        return Batch(x, rest[0] if rest else None, index)


class Unlabelled:
    """The same rows with their labels hidden, as the target's client gets them."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._rows.shape

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        return (batch._replace(y=None) for batch in self._rows.stream(batch_size, seed, position))

    def scan(self, batch_size: int) -> Iterator[Batch]:
        return (batch._replace(y=None) for batch in self._rows.scan(batch_size))
