"""The data sets that a user hands to ``fit``: checked as a file's rows are."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrf.config import Config
from fedrf.data.batches import Keywords
from fedrf.data.dataset_rows import DatasetRows, first_batches
from fedrf.data.formats.blocks import Block, DataFile, Names, Numbers, Selection
from fedrf.data.labels import Use
from fedrf.data.layout import Placed
from fedrf.data.loaders import COUNTED_ROWS, LoaderRows
from fedrf.data.options import MAX_COLUMNS, ReadOptions
from fedrf.data.reader import Shards
from fedrf.data.rows import Batch, Rows, TensorRows, rows_per_batch
from fedrf.data.schema import Schema
from fedrf.data.site_data import SiteData
from fedrf.data.survey import Survey, survey
from fedrf.errors import InputError

_SAMPLED_ROWS, _CHECKED_ROWS = 1024, 256


@dataclass(frozen=True)
class Samples:
    """What ``fit`` was given for one client.

    Attributes:
        num_classes: As the user gave it, to spare a pass.
        outputs: The number of the model's outputs, if the user's head or loss settles it.
        free_labels: Whether only the loss reads the labels.
        varies: Whether batches or clients may differ in the shape of their samples.
    """

    rows: Rows
    extractor: nn.Module | None = None
    num_classes: int | None = None
    outputs: int = 0
    free_labels: bool = False
    varies: bool = False


def _tensors_of(x: Tensor | Keywords) -> list[Tensor]:
    return x.tensors if isinstance(x, Keywords) else [x]


class _DatasetFile(DataFile):
    """A user's rows, as a stream reads them. Rows of numbers are columns, and all other samples are passed on whole.

    Args:
        batches: What to read, if not all the rows.
    """

    by_place = numbers_classes = True
    gap_advice = "Fill it in, or leave the row out"

    def __init__(self, name: str, samples: Samples, batches: list[Batch] | None = None) -> None:
        self.path, self.ignored = name, set()
        self._rows, self._batches = samples.rows, batches
        x, y, _ = first_batches(samples.rows)[0]
        self.label = "" if y is None else "label"
        self.columns = None
        if isinstance(x, Tensor) and x.ndim == 2 and not (samples.varies or x.is_complex()):
            are_tokens = samples.extractor is not None and not x.is_floating_point()
            if not are_tokens and x.shape[1] <= MAX_COLUMNS:
                self.columns = [str(place) for place in range(x.shape[1])]

    def missing_labels(self, wanted: str) -> str:
        return 'its items have none. Give pairs of a sample and its label, or dicts with the key "label".'

    def blocks(self, selection: Selection) -> Iterator[Block]:
        for x, y, index in self._batches or self._rows.scan(rows_per_batch(self._rows.shape)):

            def where(row: int, start: int = int(index[0])) -> str:
                return f"{self.path}, row {start + row}"

            labels = self._labels(y, selection.task) if y is not None and selection.task else None
            yield Block(self._values(_tensors_of(x)[0].detach(), where), [], labels, None, where)

    def _values(self, x: Tensor, where: Callable[[int], str]) -> np.ndarray | Tensor:
        if self.columns is not None:
            return (x if x.dtype == torch.float64 else x.float()).cpu().numpy()
        if x.is_floating_point() and len(bad := (~x.isfinite().reshape(len(x), -1).all(1)).cpu().nonzero()):
            raise InputError(f"{where(int(bad[0]))}: it holds NaN or infinity. {self.gap_advice}.")
        return x

    def _labels(self, y: Tensor, task: str) -> Names | Numbers:
        if y.is_complex() or y.ndim > 2 or (task != "multilabel" and y.numel() != len(y)):
            raise InputError(
                f"{self.path} has labels of {y.dtype} and of shape {tuple(y.shape[1:])}. Give one class number for "
                "each row, or set the task, or give a head and a loss of your own."
            )
        values = y.detach().double().reshape(len(y), -1).numpy()
        if task != "classification":
            return Numbers(["label"] if task == "regression" else list(map(str, range(values.shape[1]))), values)
        if len(fractions := values[np.nan_to_num(values, posinf=0.5, neginf=0.5) % 1 != 0]):
            raise InputError(
                f"Each label of {self.path} must be one whole number, not {fractions[0]}. For other numbers, set the "
                "task to regression, or give a loss of your own."
            )
        return Names.of(np.where(values[:, 0] >= 0, values[:, 0], np.nan))  # A negative number is no label.


class DatasetData(SiteData):
    """The rows stay where the user keeps them, and are never copied."""

    def __init__(self, name: str, samples: Samples, use: Use, task: str = Config.task) -> None:
        self.shards, self.use = Shards(_DatasetFile(name, samples), ReadOptions()), use
        self.extractor, self.outputs = samples.extractor, samples.num_classes or samples.outputs
        self._name, self._samples, self._task = name, samples, task

    @cached_property
    def survey(self) -> Survey:
        """Every row passes all checks, unless the user has a network or a loader, or has given the classes."""
        samples, rows = self._samples, self._samples.rows
        is_loader = isinstance(rows, LoaderRows)
        skips_pass = self.use is Use.TRAIN and bool(samples.num_classes)
        if samples.extractor is None and not (is_loader or skips_pass):
            found = self._checked(None)
        elif skips_pass or (is_loader and (self.use is Use.SCORE or self.outputs or self._task != Config.task)):
            found = self._recounted(self._checked(self._first_block()), _sampled_counts(rows, self._counts_classes))
        elif (counts := self._counts_if_sound()) is None:
            found = self._checked(None)
        else:
            found = self._recounted(self._checked(self._first_block()), counts)
        description = replace(found.description, rows=len(rows), shape=rows.shape, outputs=self.outputs)
        if self.use is Use.TRAIN and not self._counts_classes:
            description = replace(description, classes=self._output_names(), counts=None)
        return replace(found, description=description, notes=found.notes + self._notes())

    @property
    def _counts_classes(self) -> bool:
        return self._task == Config.task and not self._samples.free_labels

    def _output_names(self) -> list[str]:
        if self._task == "regression" and not self._samples.free_labels:
            return ["prediction"]
        y = first_batches(self._samples.rows)[0].y
        assert y is not None
        return [str(place) for place in range(self._samples.outputs or y[0].numel())]

    def _first_block(self) -> list[Batch]:
        rows = self._samples.rows
        if isinstance(rows, LoaderRows):
            return rows.sample(_CHECKED_ROWS)
        return [next(rows.scan(min(_CHECKED_ROWS, rows_per_batch(rows.shape))))]

    def _checked(self, batches: list[Batch] | None) -> Survey:
        file = _DatasetFile(self._name, self._samples, batches)
        if self.use is Use.TRAIN and not file.label:
            raise InputError(f"{self._name} is a source, and needs labels, but {file.missing_labels('')}")
        # A few rows may well have none of several labels, which is no fault of the source.
        is_judged = not self._samples.free_labels and not (batches and self._task == "multilabel")
        return survey(Shards(file, ReadOptions()), self.use if is_judged else Use.NONE, self._task)

    def _counts_if_sound(self) -> Counter[int] | None:
        """One quick pass that counts the classes. None if it meets anything that the checks would name."""
        rows, counts = self._samples.rows, Counter[int]()
        batches: Iterable[Batch] = rows.scan(rows_per_batch(rows.shape))
        if isinstance(rows, LoaderRows) and rows.is_stream:
            batches = islice(batches, max(1, COUNTED_ROWS // rows.batch_size))
        for x, y, _ in batches:
            first = _tensors_of(x)[0]
            if first.is_floating_point() and not first.sum(dtype=torch.float32).isfinite():
                return None
            if y is None or self._samples.free_labels:
                continue
            if self._counts_classes:
                if y.ndim != 1 or y.is_floating_point() or y.is_complex() or y.min() < 0:
                    return None
                counts.update(_counts(y))
            elif not (((y == 0) | (y == 1)) if self._task == "multilabel" else y.isfinite()).all():
                return None
        return counts

    def _recounted(self, found: Survey, counts: Mapping[int, int]) -> Survey:
        named = {str(label): count for label, count in counts.items() if label >= 0}
        if self.use is Use.TRAIN:
            description = replace(found.description, classes=list(named), counts=list(named.values()))
            found = replace(found, description=description)
        return replace(found, labels=named)

    def _notes(self) -> list[str]:
        rows = self._samples.rows
        notes = rows.unpack.notes if isinstance(rows, LoaderRows | DatasetRows) else []
        if isinstance(rows, LoaderRows) and rows.is_cut_short:
            effect = "set the default number of steps" if self.use is Use.TRAIN else "are scored"
            notes.append(f"{self._name}: it has no length, so only its first {len(rows):,} rows {effect}. Give it one.")
        return notes

    @cached_property
    def digest(self) -> str:
        """A digest of its size, and of a sample of its rows if they are tensors. Other rows may be random by design."""
        rows = self._samples.rows
        digest = hashlib.sha256(repr(len(rows)).encode())
        if isinstance(rows, TensorRows):
            batch = rows.take(torch.arange(0, len(rows), max(1, len(rows) // 64)))
            for tensor in (batch.x, batch.y if self.use is Use.TRAIN else None):
                if tensor is not None:
                    digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def schema(self, agreed: dict[str, Any]) -> Schema:
        return Placed.from_state(agreed)

    def rows(self, schema: Schema) -> Rows:
        return self._samples.rows


def _counts(y: Tensor) -> dict[int, int]:
    labels, counts = np.unique(y.long().numpy(), return_counts=True)
    return dict(zip(labels.tolist(), counts.tolist(), strict=True))


def _sampled_counts(rows: Rows, has_classes: bool) -> dict[int, int]:
    if not has_classes or first_batches(rows)[0].y is None:
        return {}
    y = rows.y if isinstance(rows, TensorRows) else None
    if y is None:
        size = min(rows_per_batch(rows.shape), _SAMPLED_ROWS)
        batches: Iterable[Batch]
        if isinstance(rows, LoaderRows):
            batches = rows.sample(_SAMPLED_ROWS)
        elif len(rows) <= _SAMPLED_ROWS:
            batches = rows.scan(size)
        else:
            batches = islice(rows.stream(size, 0), _SAMPLED_ROWS // size)
        y = torch.cat([batch.y for batch in batches if batch.y is not None])
    return {label: max(1, round(count * len(rows) / len(y))) for label, count in _counts(y).items()}
