"""Files of arrays: which one holds the samples and which the labels, and their rows as numbers or images."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedrf.data.discovery import SAMPLE_NAMES
from fedrf.data.formats.blocks import (
    LABEL_NAMES,
    NO_CLIENT,
    Block,
    DataFile,
    Names,
    Selection,
    check_width,
    find_label,
    number_problem,
    refuse_cell,
    refuse_gaps,
    unusable,
)
from fedrf.data.formats.cells import value_name
from fedrf.data.options import BLOCK_BYTES, MAX_COLUMNS, MAX_PIXELS, ReadOptions
from fedrf.errors import InputError, listing, quote, reading

_CHANNELS = (1, 3, 4)
_OBLONG = 1.5  # From this ratio of its sides, the middle square of a sample would miss a third of it.


def slices(array: Any, length: int, rows: int) -> Iterator[Any]:
    return (array[start : min(start + rows, length)] for start in range(0, length, rows))


def white_for(brightest: float) -> int:
    """A 16-bit file may come from a camera with 8, 10, 12 or 14, and does not say so."""
    return next((2**bits - 1 for bits in (8, 10, 12, 14) if brightest <= 2**bits - 0.99), 65535)


class Array(NamedTuple):
    """An array on the disk. ``chunks(rows)`` reads it along its first axis. Few name their ``columns``."""

    shape: tuple[int, ...]
    chunks: Callable[[int], Iterator[np.ndarray]]
    columns: Sequence[str] = ()


class ArrayFile(DataFile):
    """A file of named arrays. A matrix's columns are named 0, 1, 2, …"""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._options, self._kind = path, options, path.suffix.lower()
        with reading(path, self._kind):
            self._arrays = self.arrays(path)
        self.label = find_label(path, list(self._arrays), options)
        samples = self._find_samples()
        self._samples = self._samples_first(self._arrays[samples])
        self.others = [name for name in self._arrays if name not in (samples, self.label, *options.ignore)]
        self.unused = self.others
        self._count, *shape = self._samples.shape
        if 0 in shape:
            raise InputError(f"{path}: samples of shape {tuple(shape)} hold no values.")
        self.ignored = set(options.ignore) & set(self._arrays)
        self.columns = None
        sides = sorted(length for length in shape if length > 1)
        self.is_series = self._is_series(sides)
        if len(sides) <= 1 or self.is_series:
            if math.prod(shape) > 2 * MAX_COLUMNS:  # No label or --ignore will bring it within the limit.
                check_width(path, math.prod(shape))
            names = self._samples.columns or [str(place) for place in range(math.prod(shape))]
            if twice := [name for name, count in Counter(names).items() if count > 1 and name not in options.ignore]:
                raise InputError(f"{path} has more than one column named {listing(twice)}. Rename them.")
            self._places = {name: place for place, name in enumerate(names)}
            self.label = self.label or (options.label if options.label in names else "")
            self.ignored |= set(options.ignore) & set(names)
            self.columns = [name for name in names if name != self.label and name not in self.ignored]
            check_width(path, len(self.columns))
            self.remarks = [f"each sample of shape {tuple(shape)} taken as one row"] * self.is_series
        elif len(shape) > 3 or (len(shape) == 3 and shape[0] not in _CHANNELS and shape[2] not in _CHANNELS):
            raise InputError(
                f"{path}: samples of shape {tuple(shape)} are neither rows of numbers nor images with 1, 3 or 4 "
                "channels. Save them as (n, columns), (n, height, width) or (n, height, width, channels)."
            )
        elif math.prod(sorted(shape)[-2:]) > MAX_PIXELS:
            raise InputError(f"{path}: images of shape {tuple(shape)} are over the limit of {MAX_PIXELS:,} pixels.")
        elif sides[-1] != sides[-2]:
            self.notes = [
                f"{path}: samples of shape {tuple(shape)} are taken as images, and cut to their middle square. "
                "If they are not images, save them as (n, columns)."
            ]

    @abstractmethod
    def arrays(self, path: Path) -> dict[str, Array]:
        """The file's arrays by name. Their values are not read yet."""

    def _is_series(self, sides: list[int]) -> bool:
        """Oblong samples without colours are signals or tables, unless they are bytes and as large as a picture."""
        if len(sides) != 2 or sides[1] < _OBLONG * sides[0]:
            return False
        with reading(self.path, self._kind):
            return sides[0] < 16 or next(self._samples.chunks(1), np.empty(0)).dtype.kind != "u"

    def _samples_first(self, array: Array) -> Array:
        """MATLAB's users put the samples last, as in SVHN's (32, 32, 3, n). Such an array is read whole."""
        shape, labels = array.shape, self._arrays.get(self.label)
        if len(shape) not in (3, 4):
            return array
        if labels is not None:
            last = shape[-1] in labels.shape and shape[0] not in labels.shape
            last |= shape[-1] in labels.shape and shape[2] in _CHANNELS and not {*shape[1::2]} & {*_CHANNELS}
        else:
            last = len(shape) == 4 and shape[2] in _CHANNELS and not {*shape[1::2]} & {*_CHANNELS}
        if not last:
            return array
        return Array(
            (shape[-1], *shape[:-1]),
            lambda rows: slices(np.moveaxis(next(array.chunks(shape[0])), -1, 0), shape[-1], rows),
        )

    def _find_samples(self) -> str:
        taken = {self.label, *LABEL_NAMES, *self._options.ignore}
        others = {name: array for name, array in self._arrays.items() if name not in taken}
        named = [name for name, array in others.items() if name.lower() in SAMPLE_NAMES and array.shape]
        matrices = [name for name, array in others.items() if sum(length > 1 for length in array.shape) > 1]
        found = named or matrices or [name for name, array in others.items() if len(array.shape) > 1]
        if len(found) > 1:
            raise InputError(f"{self.path}: any of {listing(found)} could hold the samples. --ignore the others.")
        if not found:
            held = listing(self._arrays) or "nothing"
            raise InputError(f"{self.path} has no matrix of samples, one a row: it holds {held}. {NO_CLIENT}")
        return found[0]

    def _per_row(self, name: str, rows: int, several: bool = False) -> Iterator[np.ndarray]:
        """An array with one value for each sample, however it is laid out."""
        array = self._arrays[name]
        if array.shape == (1, self._count) and self._count > 1:
            whole = next(array.chunks(1))[0]
            yield from (whole[start : start + rows] for start in range(0, self._count, rows))
            return
        if array.shape[:1] != (self._count,) or len(array.shape) > 2:
            hint = " Samples must be rows: transpose them." if self._samples.shape[-1] in array.shape else ""
            raise InputError(
                f"{self.path}: {quote(name)} has shape {array.shape}, which is not one value for each of "
                f"{self._count:,} samples.{hint}"
            )
        for chunk in array.chunks(rows):
            if several and chunk.size > len(chunk) and np.isin(chunk, (0, 1)).all():
                kinds, codes = np.unique(chunk, axis=0, return_inverse=True)
                yield np.array([";".join(map(str, np.flatnonzero(kind))) for kind in kinds])[codes.reshape(-1)]
            elif chunk.size == len(chunk):
                yield chunk.reshape(-1)
            elif np.isin(chunk, (0, 1)).all() and (chunk.sum(axis=1) == 1).all():
                yield chunk.argmax(axis=1)
            else:
                raise InputError(
                    f"{self.path}: {quote(name)} has several values a row, and is not one-hot. See --task."
                )

    def blocks(self, selection: Selection) -> Iterator[Block]:
        if selection.id and selection.id not in self._arrays:
            raise InputError(f"{self.path} has no array {quote(selection.id)}. It has {listing(self._arrays)}.")
        size = max(math.prod(self._samples.shape[1:]), selection.image_size**2)
        rows = max(1, min(65536, BLOCK_BYTES // (8 * size)))
        numbers = np.array([self._places[name] for name in selection.numbers], dtype=np.int64)
        with reading(self.path, self._kind):
            white = self._white(rows) if self.columns is None and selection.decode else 0
            labels = (
                self._per_row(self.label, rows, selection.several_labels)
                if self.label in self._arrays
                else repeat(None)
            )
            ids = self._per_row(selection.id, rows) if selection.id else repeat(None)
            for number, (label, id, chunk) in enumerate(zip(labels, ids, self._chunks(rows), strict=False)):

                def where(row: int, start: int = number * rows) -> str:
                    return f"{self.path}, row {start + row}"

                texts = []
                if self.columns is None and not selection.decode:
                    values = np.empty((len(chunk), 0))
                elif self.columns is None:
                    from fedrf.data.images import fit_arrays  # torchvision takes seconds to import.

                    values = fit_arrays(chunk, white, selection.image_size)
                else:
                    chunk = chunk.reshape(len(chunk), -1)
                    label = chunk[:, self._places[self.label]] if self.label and label is None else label
                    texts = [Names.of(chunk[:, self._places[name]]) for name in selection.texts]
                    if not self._options.fills:
                        refuse_gaps(selection.texts, texts, where)
                    values = self._numbers(chunk, numbers, where)
                names = None if id is None else [v if isinstance(v, str) else value_name(v) for v in id.tolist()]
                yield Block(values, texts, None if label is None else Names.of(label), names, where)

    def _numbers(self, chunk: np.ndarray, columns: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
        values = chunk if np.array_equal(columns, np.arange(chunk.shape[1])) else chunk[:, columns]
        values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        if (bad := unusable(values)) is None:
            return values
        if not self._options.fills:
            row, place = divmod(int(bad.argmax()), len(columns))
            refuse_cell(
                where(row),
                str((self._samples.columns or range(chunk.shape[1]))[columns[place]]),
                number_problem(values[row, place]),
            )
        return np.where(bad, np.nan, values)

    def _chunks(self, rows: int) -> Iterator[np.ndarray]:
        for chunk in self._samples.chunks(rows):
            if chunk.dtype.kind not in "biuf":
                raise InputError(f"{self.path}: the samples are of type {chunk.dtype}, not real numbers.")
            yield chunk

    def _white(self, rows: int) -> int:
        """The value of a white pixel in this file."""
        highest = 0.0
        for number, chunk in enumerate(self._chunks(rows)):
            if chunk.dtype == np.uint8 and chunk.max() > 1:
                return 255
            limit = 65535 if chunk.dtype == np.uint16 else 255.01
            # The slack is for resampled floats, which overshoot a little.
            bad = ~((chunk >= -0.01) & (chunk <= limit))
            if bad.any():
                raise InputError(
                    f"{self.path}, row {number * rows + bad.reshape(len(bad), -1).any(axis=1).argmax()}: a pixel is "
                    f"{chunk[bad][0]}. Images run from 0 to 1 or from 0 to 255; save other samples as (n, columns)."
                )
            highest = max(highest, float(chunk.max()))
        return 1 if highest <= 1.01 else white_for(highest)
