"""A client's rows as plain arrays on the disk, from which batches are read whatever the files' format and size.

A large store is shuffled once, on the disk. Any stretch of it is then a fair sample, also of a file that was
sorted by label, and a batch costs one read.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from fedrf import storage
from fedrf.data.rows import Batch, Rows
from fedrf.errors import InputError

SMALL_ROWS = 1 << 16
"""Up to this many rows stay in their order, and batches are drawn from them row by row."""

SHUFFLE_BYTES = 32 << 20
_PREFETCH_BYTES = 16 << 20
_INDEX, _SAMPLES, _LABELS = "index.safetensors", "samples.bin", "labels.bin"
_FORMAT = storage.Format("store")


def _read(file: BinaryIO, start: int, rows: np.ndarray) -> np.ndarray:
    file.seek(start * rows[:1].nbytes)
    if file.readinto(rows.data) != rows.nbytes:  # type: ignore[attr-defined]
        raise InputError(f"{file.name} was cut short while in use.")
    return rows


def _shuffle(path: Path, length: int, group: int) -> None:
    """Shuffle a file's rows in place, holding about ``group`` of them. Files of one length get one order.

    With the file laid out as a grid of ``group`` rows a line, this shuffles each band of columns, then each line.
    """
    random = np.random.default_rng(0)
    lines = [(start, min(start + group, length)) for start in range(0, length, group)]
    band = -(-group // len(lines))
    bands = ([(start + at, min(start + at + band, stop)) for start, stop in lines] for at in range(0, group, band))
    row = np.dtype((np.void, path.stat().st_size // length))
    with path.open("r+b") as file:
        for spans in (*(bands if len(lines) > 1 else ()), *([line] for line in lines)):
            spans = [(start, stop) for start, stop in spans if start < stop]
            rows = np.concatenate([_read(file, start, np.empty(stop - start, row)) for start, stop in spans])
            rows = rows[random.permutation(len(rows))]
            for start, stop in spans:
                file.seek(start * row.itemsize)
                file.write(rows[: stop - start].data)
                rows = rows[stop - start :]


def write_store(folder: Path, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    """Store samples with their class numbers, or rows of other labels. The index comes last, and marks it as whole."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _INDEX).unlink(missing_ok=True)
    storage.clear_partials(folder, idle_seconds=0)  # The caller holds the folder's lock.
    length = 0
    with storage.replacing(folder / _SAMPLES) as samples, storage.replacing(folder / _LABELS) as labels:
        with samples.open("wb") as sample_file, labels.open("wb") as label_file:
            for x, y in parts:
                sample_file.write(np.ascontiguousarray(x).data)
                label_file.write(np.ascontiguousarray(y, np.int64 if y.ndim == 1 else None).data)
                length += len(x)
        if length > SMALL_ROWS:
            for path in (samples, labels):
                _shuffle(path, length, max(1, SHUFFLE_BYTES * length // samples.stat().st_size))
    index = {"length": length, "shape": list(x.shape[1:]), "dtype": x.dtype.name}
    if y.ndim > 1:
        index |= {"label_shape": list(y.shape[1:]), "label_dtype": y.dtype.name}
    files = {name: storage.fingerprint(folder / name) for name in (_SAMPLES, _LABELS)}
    _FORMAT.save(folder / _INDEX, index | {"files": files})


def is_stored(folder: Path) -> bool:
    """Whether the store is there and undamaged."""
    return storage.all_intact(folder / _INDEX, _FORMAT)


class StoredRows(Rows):
    """The ``Rows`` in a store. ``expand`` turns stored rows into the model's input. No file is kept open."""

    def __init__(self, folder: Path, expand: Callable[[Tensor], Tensor]) -> None:
        index = _FORMAT.load(folder / _INDEX)
        self._folder, self._expand = folder, expand
        self._length, self._shape, self._dtype = index["length"], index["shape"], np.dtype(index["dtype"])
        self._row_bytes = math.prod(self._shape) * self._dtype.itemsize
        self._x = self._map(_SAMPLES, self._row_bytes).view(getattr(torch, index["dtype"])).view(-1, *self._shape)
        self._label_shape, self._label_dtype = index.get("label_shape", []), np.dtype(index.get("label_dtype", "int64"))
        self._label_bytes = math.prod(self._label_shape) * self._label_dtype.itemsize
        labels = self._map(_LABELS, self._label_bytes).view(getattr(torch, self._label_dtype.name))
        self._y = labels.view(-1, *self._label_shape)

    def _map(self, name: str, row_bytes: int) -> Tensor:
        # A shared mapping, since a private one counts against the process's limit on data.
        return torch.from_file(str(self._folder / name), True, self._length * row_bytes, dtype=torch.uint8)

    def __len__(self) -> int:
        return self._length

    def labels(self) -> Tensor:
        return self._y

    def take(self, index: Tensor) -> Batch:
        return Batch(self._expand(self._x.index_select(0, index)), self._y[index], index)

    def _stretch(self, start: int, size: int) -> Batch:
        """``size`` rows from ``start``, wrapping round at the end."""
        x = np.empty((size, *self._shape), self._dtype)
        y = np.empty((size, *self._label_shape), self._label_dtype)
        before_end = min(size, self._length - start)
        for name, rows in ((_SAMPLES, x), (_LABELS, y)):
            with (self._folder / name).open("rb") as file:
                _read(file, start, rows[:before_end])
                if before_end < size:
                    _read(file, 0, rows[before_end:])
        index = torch.arange(start, start + size)
        index[before_end:] -= self._length
        return Batch(self._expand(torch.from_numpy(x)), torch.from_numpy(y), index)

    def _prefetch(self, starts: Iterable[int], size: int) -> None:
        """Have the operating system read these stretches in the background, while the model trains."""
        if hasattr(os, "posix_fadvise"):
            with (self._folder / _SAMPLES).open("rb") as samples, (self._folder / _LABELS).open("rb") as labels:
                for start in starts:
                    for file, row_bytes in ((samples, self._row_bytes), (labels, self._label_bytes)):
                        os.posix_fadvise(file.fileno(), start * row_bytes, size * row_bytes, os.POSIX_FADV_WILLNEED)

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        if self._length <= SMALL_ROWS:
            return super().stream(batch_size, seed, position)
        return self._stretches(min(batch_size, self._length), seed, position)

    def _stretches(self, size: int, seed: int, position: int) -> Iterator[Batch]:
        """Each pass cuts the store at other places, and visits the pieces with a stride of its own."""
        per_pass = self._length // size
        ahead = max(1, min(8, _PREFETCH_BYTES // (size * self._row_bytes)))
        first_pass, first = divmod(position, per_pass)
        for epoch in count(first_pass):
            random = np.random.default_rng([seed, epoch])
            shift = int(random.integers(self._length))
            # A stride with no factor in common with the number of pieces reaches each of them once.
            stride = next(
                step for step in count(int(random.integers(1, per_pass + 1))) if math.gcd(step, per_pass) == 1
            )
            for group in range(first, per_pass, ahead):
                starts = [
                    (shift + i * stride % per_pass * size) % self._length for i in range(group, group + 2 * ahead)
                ]
                self._prefetch(starts[ahead:], size)
                yield from (self._stretch(start, size) for start in starts[: min(ahead, per_pass - group)])
            first = 0

    def scan(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, self._length, batch_size):
            yield self._stretch(start, min(batch_size, self._length - start))
