"""The data sets that a user hands to ``fit``: their items as rows, and the checks that precede training."""

import logging
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from fedrf.data.moments import Fences
from fedrf.data.rows import Batch, Rows, TensorRows, rows_per_batch
from fedrf.errors import gather, listing

_LABEL_KEYS = ("label", "labels", "y", "target", "class")
_SAMPLE_KEYS = ("x", "features", "image", "img", "pixel_values", "input", "inputs", "input_ids", "data")

_COUNTED_ROWS = 1024

logger = logging.getLogger("fedrf")


def _flat(labels: Tensor) -> Tensor:
    return labels.reshape(-1) if labels.numel() == len(labels) else labels


class DatasetRows(Rows):
    """Rows of a map-style torch ``Dataset`` whose items are ``x``, ``(x,)``, ``(x, y)`` or dicts."""

    def __init__(self, dataset: Dataset[Any], name: str = "The data set") -> None:
        self.dataset: Any = dataset
        self._name = name

    def __len__(self) -> int:
        return len(self.dataset)

    def _parts(self, item: Any) -> tuple[Any, ...]:
        if not isinstance(item, Mapping):
            return tuple(item[:2]) if isinstance(item, tuple | list) and len(item) else (item,)
        label = [key for key in _LABEL_KEYS if key in item][:1]
        others = [key for key in item if key not in label]
        sample = [key for key in others if key in _SAMPLE_KEYS] or others
        if len(sample) != 1:
            raise TypeError(
                f"The items of {self._name} are dicts with the keys {listing(item)}, and which is the sample is not "
                'clear. Name it "x" and the label "label", or give pairs (x, y).'
            )
        return tuple(item[key] for key in sample + label)

    def _stack(self, values: list[Any], what: str) -> Tensor:
        try:
            stacked = default_collate([torch.tensor(each) if isinstance(each, list) else each for each in values])
        except (TypeError, RuntimeError, ValueError):
            stacked = None
        if not isinstance(stacked, Tensor):
            kinds = sorted({f"{type(each).__name__}{list(getattr(each, 'shape', ())) or ''}" for each in values})
            raise ValueError(
                f"The {what} of {self._name} must be numbers or tensors of one shape, not {listing(kinds)}."
            )
        return stacked

    def take(self, index: Tensor) -> Batch:
        items = [self._parts(self.dataset[row]) for row in index.tolist()]
        labels = [item[1] if len(item) > 1 else None for item in items]
        y = None if all(each is None for each in labels) else _flat(self._stack(labels, "labels")).cpu()
        return Batch(self._stack([item[0] for item in items], "samples"), y, index)


def rows_of(name: str, dataset: Any, *, several_labels: bool = False) -> Rows:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"{name} must be a Dataset with a length and indexing, not a {type(dataset).__name__}.")
    if isinstance(dataset, Mapping) or hasattr(dataset, "iloc"):
        raise TypeError(f"{name} is a {type(dataset).__name__}, which has no rows by number. Give a TensorDataset.")
    if len(dataset) == 0:
        raise ValueError(f"{name} has no rows.")
    if type(dataset) is not TensorDataset:
        return DatasetRows(dataset, name)
    x, *labels = dataset.tensors[:2]  # Whole batches can be taken from tensors at once.
    if labels and several_labels:
        return DatasetRows(dataset, name)
    if labels and _flat(labels[0]).ndim != 1:
        raise ValueError(f"{name} has labels of shape {tuple(labels[0].shape)}. Give one class number for each row.")
    return TensorRows(x.detach(), *map(_flat, labels))


def _largest_label(name: str, y: Tensor | None, *, is_source: bool) -> int:
    if y is None:
        if is_source:
            raise ValueError(f"{name} is a source, so its items must be pairs of a sample and a class number.")
        return 0
    if y.ndim != 1 or y.is_complex() or (y.is_floating_point() and (y.nan_to_num(-1) % 1 != 0).any()):
        raise ValueError(f"Each label of {name} must be one whole number, not {y.dtype} such as {y[0].tolist()}.")
    return int(y.nan_to_num(-1).max())


def count_classes(rows: Mapping[str, Rows], target: str, given: int | None) -> list[list[int]]:
    """Each source's rows in each class. It refuses what would spoil training or the final score.

    With ``given``, only a source's first batch is checked, and its classes are counted in a sample.
    """
    largest, notes, counts = {}, [], {name: Counter[int]() for name in rows if name != target}
    for name, own in rows.items():
        largest[name] = 0
        for batch in islice(own.scan(rows_per_batch(own.shape)), None if given is None or name == target else 1):
            if len(bad := batch.index[~batch.x.isfinite().reshape(len(batch.x), -1).all(1).cpu()]):
                way_out = "Fill it in, or leave the row out"
                raise ValueError(f"{name}, row {int(bad[0])}: it holds NaN or infinity. {way_out}.")
            if batch.x.ndim == 2 and batch.x.is_floating_point():
                values = batch.x.detach().cpu().double().numpy()
                for row, place in torch.from_numpy(Fences.of(values).wild(values)).nonzero()[:1].tolist():
                    cell = f"{values[row, place]:g}, in column {place}"
                    notes.append(f"{name}, row {int(batch.index[row])}: far from the rest of its column lies {cell}.")
            largest[name] = max(largest[name], _largest_label(name, batch.y, is_source=name != target))
            if name != target and given is None and batch.y is not None:
                counts[name].update(batch.y.tolist())
        if name != target and given is not None:
            counts[name].update(_sampled_counts(own))
    for note in gather(notes):
        logger.warning("%s", note)
    count = 1 + max((largest[name] for name in rows if name != target), default=0) if given is None else given
    if count > 1 and largest[target] >= count:
        raise ValueError(f"The target has label {largest[target]}, but the sources have {count} classes.")
    return [[own[number] for number in range(count)] for own in counts.values()]


def _sampled_counts(rows: Rows) -> dict[int, int]:
    y = rows.y if isinstance(rows, TensorRows) else None
    if y is None:
        size = min(rows_per_batch(rows.shape), _COUNTED_ROWS)
        batches = rows.scan(size) if len(rows) <= _COUNTED_ROWS else islice(rows.stream(size, 0), _COUNTED_ROWS // size)
        y = torch.cat([batch.y for batch in batches if batch.y is not None])
    return {label: round(count * len(rows) / len(y)) for label, count in Counter(y.tolist()).items()}
