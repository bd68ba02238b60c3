"""A user's data set, stream or loader as ``Rows``."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from fedrf.data.batches import Keywords, Unpacker
from fedrf.data.loaders import FIRST_ROWS, LoaderRows
from fedrf.data.rows import Batch, Rows, TensorRows
from fedrf.devices import to_device
from fedrf.errors import listing


class DatasetRows(Rows):
    """Rows of a map-style torch ``Dataset`` whose items are ``x``, ``(x,)``, ``(x, y)`` or dicts."""

    def __init__(self, dataset: Dataset[Any], unpack: Unpacker) -> None:
        self.dataset: Any = dataset
        self.unpack = unpack

    def __len__(self) -> int:
        return len(self.dataset)

    def _stack(self, values: list[Any], what: str) -> Tensor:
        try:
            stacked = default_collate([torch.tensor(each) if isinstance(each, list) else each for each in values])
        except (TypeError, RuntimeError, ValueError):
            stacked = None
        if not isinstance(stacked, Tensor):
            kinds = sorted({f"{type(each).__name__}{list(getattr(each, 'shape', ())) or ''}" for each in values})
            raise ValueError(
                f"The {what} of {self.unpack.name} must be numbers or tensors of one shape, not {listing(kinds)}. "
                "For others, give a DataLoader with a collate_fn."
            )
        return stacked

    def take(self, index: Tensor) -> Batch:
        samples, labels = zip(*(self.unpack(self.dataset[row]) for row in index.tolist()), strict=True)
        y = None if all(each is None for each in labels) else self.unpack.labels(self._stack([*labels], "labels"))
        x: Any
        if isinstance(samples[0], dict):
            x = Keywords({key: self._stack([each[key] for each in samples], key) for key in samples[0]})
        else:
            x = self._stack([*samples], "samples")
        return Batch(x, y, index)


class _Tensors(TensorRows):
    """The rows of a ``TensorDataset``, from which whole batches are taken at once. Its labels may have any shape."""

    def __init__(self, x: Tensor, y: Tensor | None = None) -> None:
        super().__init__(x.detach())
        self.y = y

    def take(self, index: Tensor) -> Batch:
        x = self.x.index_select(0, index if self.x.is_cpu else to_device(index, self.x.device))
        return Batch(x, None if self.y is None else self.y.index_select(0, index), index)

    def scan(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self), batch_size):
            rows = slice(start, min(start + batch_size, len(self)))
            yield Batch(self.x[rows], None if self.y is None else self.y[rows], torch.arange(start, rows.stop))


class Shaped(Rows):
    """A file's rows, in the shape that its array's samples have. The store holds even tokens as float32."""

    def __init__(self, rows: Rows, shape: tuple[int, ...], *, are_tokens: bool = False) -> None:
        self._rows, self._shape = rows, shape
        self._dtype = torch.int64 if are_tokens else torch.float32

    def __len__(self) -> int:
        return len(self._rows)

    def _reshape(self, batch: Batch) -> Batch:
        return batch._replace(x=batch.x.unflatten(1, self._shape).to(self._dtype))

    def take(self, index: Tensor) -> Batch:
        return self._reshape(self._rows.take(index))

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        return map(self._reshape, self._rows.stream(batch_size, seed, position))

    def scan(self, batch_size: int) -> Iterator[Batch]:
        return map(self._reshape, self._rows.scan(batch_size))


def rows_of(dataset: Any, unpack: Unpacker, batch_size: int, **loading: bool) -> Rows:
    """``loading`` has the options of ``LoaderRows``."""
    name, kind = unpack.name, type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        dataset = DataLoader(dataset, batch_size)
    if isinstance(dataset, DataLoader):
        return LoaderRows(dataset, unpack, **loading)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{name} must be a Dataset with a length and indexing, an IterableDataset or a DataLoader, not a {kind}."
        )
    if isinstance(dataset, Mapping) or hasattr(dataset, "iloc"):
        raise TypeError(f"{name} is a {kind}, which has no rows by number. Give a TensorDataset.")
    if len(dataset) == 0:
        raise ValueError(f"{name} has no rows.")
    if type(dataset) is not TensorDataset:
        return DatasetRows(dataset, unpack)
    return _Tensors(dataset.tensors[0], *map(unpack.labels, dataset.tensors[1:2]))


def first_batches(rows: Rows) -> list[Batch]:
    """A few rows to try a network on. Only a loader's batches can differ in shape, so only it gives several."""
    if isinstance(rows, LoaderRows):
        return rows.sample(FIRST_ROWS)
    return [next(rows.scan(2))]
