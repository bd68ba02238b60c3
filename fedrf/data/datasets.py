"""The data sets that a user hands to ``fit``: their items as rows, which are checked as a file's are."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset, default_collate

from fedrf.data.formats.blocks import Block, DataFile, Names, Numbers, Selection
from fedrf.data.labels import Use
from fedrf.data.layout import Placed
from fedrf.data.options import MAX_COLUMNS, ReadOptions
from fedrf.data.reader import Shards
from fedrf.data.rows import Batch, Rows, TensorRows, rows_per_batch
from fedrf.data.schema import Schema
from fedrf.data.site_data import SiteData
from fedrf.data.survey import Survey, survey
from fedrf.errors import InputError, listing

_LABEL_KEYS = ("label", "labels", "y", "target", "class")
_SAMPLE_KEYS = ("x", "features", "image", "img", "pixel_values", "input", "inputs", "input_ids", "data")

_COUNTED_ROWS = 1024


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


@dataclass(frozen=True)
class Samples:
    """What ``fit`` was given for one client."""

    rows: Rows
    extractor: nn.Module | None = None
    num_classes: int | None = None


class _DatasetFile(DataFile):
    """A user's rows, as a stream reads them. Rows of numbers are columns, and all other samples are passed on whole.

    Args:
        batches: How many to read, if not all.
    """

    by_place = numbers_classes = True
    gap_advice = "Fill it in, or leave the row out"

    def __init__(self, name: str, samples: Samples, batches: int | None = None) -> None:
        self.path, self.ignored = name, set()
        self._rows, self._batches = samples.rows, batches
        x, y, _ = samples.rows.take(torch.zeros(1, dtype=torch.int64))
        self.label = "" if y is None else "label"
        are_tokens = samples.extractor is not None and not x.is_floating_point()
        are_columns = x.ndim == 2 and not are_tokens and not x.is_complex() and x.shape[1] <= MAX_COLUMNS
        self.columns = [str(place) for place in range(x.shape[1])] if are_columns else None

    def missing_labels(self, wanted: str) -> str:
        return "its items have none. Give pairs of a sample and its label."

    def blocks(self, selection: Selection) -> Iterator[Block]:
        for x, y, index in islice(self._rows.scan(rows_per_batch(self._rows.shape)), self._batches):

            def where(row: int, start: int = int(index[0])) -> str:
                return f"{self.path}, row {start + row}"

            labels = self._labels(y, selection.task) if y is not None and selection.task else None
            yield Block(self._values(x.detach(), where), [], labels, None, where)

    def _values(self, x: Tensor, where: Callable[[int], str]) -> np.ndarray | Tensor:
        if self.columns is not None:
            return (x if x.dtype == torch.float64 else x.float()).cpu().numpy()
        if x.is_floating_point() and len(bad := (~x.isfinite().reshape(len(x), -1).all(1)).cpu().nonzero()):
            raise InputError(f"{where(int(bad[0]))}: it holds NaN or infinity. {self.gap_advice}.")
        return x

    def _labels(self, y: Tensor, task: str) -> Names | Numbers:
        if y.is_complex() or y.ndim > (2 if task == "multilabel" else 1):
            raise InputError(
                f"{self.path} has labels of {y.dtype} and of shape {tuple(y.shape[1:])}. Give one number for each "
                "row, or set the task."
            )
        values = y.detach().double().reshape(len(y), -1).numpy()
        if task != "classification":
            return Numbers(["label"] if task == "regression" else list(map(str, range(values.shape[1]))), values)
        if len(fractions := values[np.nan_to_num(values, posinf=0.5, neginf=0.5) % 1 != 0]):
            raise InputError(f"Each label of {self.path} must be one whole number, not {fractions[0]}.")
        return Names.of(np.where(values[:, 0] >= 0, values[:, 0], np.nan))  # A negative number is no label.


class DatasetData(SiteData):
    """The rows stay where the user keeps them, and are never copied."""

    def __init__(self, name: str, samples: Samples, use: Use) -> None:
        self.shards, self.use = Shards(_DatasetFile(name, samples), ReadOptions()), use
        self.extractor, self.outputs = samples.extractor, samples.num_classes or 0
        self._name, self._samples = name, samples

    @cached_property
    def survey(self) -> Survey:
        """With ``num_classes``, only a source's first batch is checked, and its classes are counted in a sample."""
        rows, is_brief = self._samples.rows, self.use is Use.TRAIN and bool(self.outputs)
        shards = Shards(_DatasetFile(self._name, self._samples, 1), ReadOptions()) if is_brief else self.shards
        found = survey(shards, self.use)
        description = replace(found.description, rows=len(rows), shape=rows.shape, outputs=self.outputs)
        if is_brief:
            counts = {str(int(label)): count for label, count in _sampled_counts(rows).items() if label >= 0}
            description = replace(description, classes=list(counts), counts=list(counts.values()))
        return replace(found, description=description)

    def schema(self, agreed: dict[str, Any]) -> Schema:
        return Placed.from_state(agreed)

    def rows(self, schema: Schema) -> Rows:
        return self._samples.rows


def _sampled_counts(rows: Rows) -> dict[int, int]:
    y = rows.y if isinstance(rows, TensorRows) else None
    if y is None:
        size = min(rows_per_batch(rows.shape), _COUNTED_ROWS)
        batches = rows.scan(size) if len(rows) <= _COUNTED_ROWS else islice(rows.stream(size, 0), _COUNTED_ROWS // size)
        y = torch.cat([batch.y for batch in batches if batch.y is not None])
    return {label: round(count * len(rows) / len(y)) for label, count in Counter(y.tolist()).items()}
