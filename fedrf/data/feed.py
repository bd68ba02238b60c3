"""A client's batches: which rows train, and which are held out."""

import math
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedrf.data.loaders import LoaderRows
from fedrf.data.rows import Batch, Relabelled, Rows, rows_per_batch

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class _Unlabelled(Relabelled):
    def __init__(self, rows: Rows) -> None:
        super().__init__(rows, None)
        self._shape = rows.shape  # A loader cannot give the first row by its number.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape


class Feed:
    """Reads a bounded number of rows at a time.

    Attributes:
        position: How many training batches have been read: all the state there is.
        loader: The rows, if the user's loader makes the batches. Their size is then its own.
        has_classes: Whether each label is one class number. Others are handed on as they are.
        inference_rows: The rows in a batch that is not trained on.
    """

    def __init__(
        self,
        rows: Rows,
        name: str,
        num_classes: int,
        batch_size: int,
        holdout: float,
        seed: int,
        *,
        hides_labels: bool = False,
        has_classes: bool = True,
    ) -> None:
        self.loader = rows if isinstance(rows, LoaderRows) else None
        self.rows = _Unlabelled(rows) if hides_labels else rows
        self.name, self.holdout = name, holdout
        self.batch_size = batch_size if self.loader is None else self.loader.batch_size
        self.num_classes, self.has_classes = num_classes, has_classes
        self.shape = self.rows.shape
        self.inference_rows = rows_per_batch(self.shape)
        self._hides_labels = hides_labels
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
        size = min(self.inference_rows, limit)
        batches: Iterable[Batch]
        if self.loader is not None:
            batches = [batch._replace(y=None) if self._hides_labels else batch for batch in self.loader.sample(limit)]
        elif len(self.rows) <= limit:
            batches = self.rows.scan(size)
        else:
            batches = islice(self.rows.stream(size, self.seed + 1), limit // size)
        return (kept for batch in batches if len((kept := self._keep(batch, held_out)).x))

    def shuffled(self, limit: int) -> Iterator[Batch]:
        """Training batches that each mix the classes, with about ``limit`` distinct rows. They never change."""
        if self.loader is not None:
            return self.sample(limit)
        batches: Iterable[Batch]
        if len(self.rows) <= limit:
            order = torch.from_numpy(np.random.default_rng(self.seed).permutation(len(self.rows)))
            batches = map(self.rows.take, order.tensor_split(math.ceil(len(order) / self.batch_size)))
        else:
            batches = islice(self.rows.stream(self.batch_size, self.seed + 1), max(1, limit // self.batch_size))
        return (kept for batch in batches if len((kept := self._keep(batch, held_out=False)).x))

    def labels(self, batch: Batch) -> Tensor:
        """A source's labels. They are checked here, on the CPU: on a GPU a bad one ends in an obscure assertion."""
        y = batch.y
        if y is None:
            raise ValueError(f"{self.name} is a source, but has no labels.")
        if not self.has_classes:
            return y
        values = y.tolist()  # Between two steps, Python's own min and max are faster than a library's.
        if y.ndim != 1 or y.is_floating_point() or min(values) < 0 or max(values) >= self.num_classes:
            hint = "" if self.loader is None else " If its first rows lack the last class, pass num_classes."
            raise ValueError(
                f"Each label of {self.name} must be one whole number from 0 to {self.num_classes - 1}, but they are "
                f"{y.dtype} of shape {tuple(y.shape[1:])}, from {y.min()} to {y.max()}.{hint}"
            )
        return y.long()

    def _keep(self, batch: Batch, held_out: bool) -> Batch:
        if not self.holdout and not held_out:
            return batch
        # Multiples of the golden ratio spread evenly, so a file that is sorted by class gives up a fair share of each.
        keep = ((batch.index.double() * GOLDEN_RATIO).frac() >= 1 - self.holdout) == held_out
        return Batch(batch.x[keep], None if batch.y is None else batch.y[keep], batch.index[keep])
