"""A client's batches: which rows train, and which are held out."""

import math
import zlib
from collections.abc import Iterator
from itertools import islice

from torch import Tensor

from fedrf.data.rows import Batch, Rows, rows_per_batch

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Feed:
    """Reads a bounded number of rows at a time.

    Attributes:
        position: How many training batches have been read: all the state there is.
    """

    def __init__(self, rows: Rows, name: str, num_classes: int, batch_size: int, holdout: float, seed: int) -> None:
        self.rows, self.name, self.batch_size, self.holdout = rows, name, batch_size, holdout
        self.num_classes = num_classes
        self.seed = zlib.crc32(name.encode(), seed)
        self.seek(0)

    def __len__(self) -> int:
        """The number of rows that train, to within a few."""
        return math.ceil(len(self.rows) * (1 - self.holdout))

    def seek(self, position: int) -> None:
        self.position = position
        self._stream: Iterator[Batch] | None = None

    def next(self) -> Batch:
        """The next training batch, less its held-out rows."""
        if self._stream is None:
            self._stream = self.rows.stream(self.batch_size, self.seed, self.position)
        self.position += 1
        return self._keep(next(self._stream), held_out=False)

    def sample(self, limit: int, *, held_out: bool = False) -> Iterator[Batch]:
        """The same distinct rows on every call: all of them, or a random ``limit`` or so."""
        size = min(rows_per_batch(self.rows.shape), limit)
        if len(self.rows) <= limit:
            batches = self.rows.scan(size)
        else:
            batches = islice(self.rows.stream(size, self.seed + 1), limit // size)
        return (kept for batch in batches if len((kept := self._keep(batch, held_out)).x))

    def labels(self, batch: Batch) -> Tensor:
        """A source's labels. They are checked here, on the CPU: on a GPU a bad one ends in an obscure assertion."""
        y = batch.y
        if y is None:
            raise ValueError(f"{self.name} is a source, but has no labels.")
        if y.ndim != 1 or y.is_floating_point() or y.min() < 0 or y.max() >= self.num_classes:
            raise ValueError(
                f"Each label of {self.name} must be one whole number from 0 to {self.num_classes - 1}, but they are "
                f"{y.dtype} of shape {tuple(y.shape[1:])}, from {y.min()} to {y.max()}."
            )
        return y.long()

    def _keep(self, batch: Batch, held_out: bool) -> Batch:
        if not self.holdout and not held_out:
            return batch
        # Multiples of the golden ratio spread evenly, so a file that is sorted by class gives up a fair share of each.
        keep = ((batch.index.double() * GOLDEN_RATIO).frac() >= 1 - self.holdout) == held_out
        return Batch(batch.x[keep], None if batch.y is None else batch.y[keep], batch.index[keep])
