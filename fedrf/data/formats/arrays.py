"""Files of arrays: their rows as numbers or images, and their labels."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedrf.data.formats import suffix_of
from fedrf.data.formats.blocks import (
    LABEL_NAMES,
    Block,
    DataFile,
    Names,
    Numbers,
    Selection,
    check_width,
    find_label,
    several_labels,
)
from fedrf.data.formats.cells import value_name
from fedrf.data.formats.samples import CHANNELS, Array, check_orientation, find_samples, is_symmetric, samples_first
from fedrf.data.options import BLOCK_BYTES, MAX_COLUMNS, MAX_PIXELS, PublicOptions, ReadOptions
from fedrf.errors import InputError, listing, quote, reading

_OBLONG = 1.5  # From this ratio of its sides, the middle square of a sample would miss a third of it.


def white_for(brightest: float) -> int:
    """A 16-bit file may come from a camera with 8, 10, 12 or 14, and does not say so."""
    return next((2**bits - 1 for bits in (8, 10, 12, 14) if brightest <= 2**bits - 0.99), 65535)


def white_of_type(dtype: np.dtype) -> int:
    """The default under ``PublicOptions``, where no pixel may tell."""
    return 1 if dtype.kind in "bf" else 65535 if dtype.itemsize == 2 else 255


class ArrayFile(DataFile):
    """A file of named arrays. A matrix's columns are named 0, 1, 2, …, unless the file names them.

    Attributes:
        is_series: Whether each sample is an oblong matrix, which is taken as one row.
    """

    path: Path

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._options, self._kind = path, options, suffix_of(path) or options.format
        self._public = options if isinstance(options, PublicOptions) else None
        with reading(path, self._kind):
            self._arrays = self.arrays(path)
            self._find_roles()
            self._count, *shape = self._samples.shape
            if 0 in shape:
                raise InputError(f"{path}: samples of shape {tuple(shape)} hold no values.")
            self.is_series = self._is_series(shape)
            if sum(length > 1 for length in shape) <= 1 or self.is_series:
                self._name_columns(shape)
            else:
                self._check_images(shape)

    @abstractmethod
    def arrays(self, path: Path) -> dict[str, Array]:
        """The file's arrays by name. Their values are not read yet."""

    def _find_roles(self) -> None:
        """Which array holds the labels, and which the samples."""
        options, names = self._options, list(self._arrays)
        # Beside a matrix X, as in AnnData, x and y are coordinates.
        coordinates = ["y"] if {"X", "x"} <= set(names) and not options.label else []
        self.label = find_label(self.path, [name for name in names if name not in coordinates], options)
        self.ignored = set(options.ignore) & set(names)
        kept = {name: array for name, array in self._arrays.items() if name not in self.ignored}
        taken = {self.label, *several_labels(options)}
        candidates = {name: array for name, array in kept.items() if name not in taken and name not in LABEL_NAMES}
        samples = find_samples(self.path, candidates, list(kept), public=bool(self._public))
        self._samples = samples_first(kept.pop(samples), self._arrays.get(self.label), public=bool(self._public))
        self.others = self.unused = [name for name in kept if name not in taken]
        if not self._public:
            self._check_samples(samples, kept)

    def _check_samples(self, samples: str, others: dict[str, Array]) -> None:
        check_orientation(self.path, self._samples, others, self.label)
        if is_symmetric(self._samples):
            what = f"{self.path}: {quote(samples)} is symmetric, like a covariance or a matrix of distances"
            if not self.label:
                raise InputError(f"{what}, and so holds no samples. Save those, one a row.")
            self.notes = [f"{what}. Its rows are taken as samples."]

    def _is_series(self, shape: list[int]) -> bool:
        """Oblong samples without colours are signals or tables, unless they are bytes and as large as a picture."""
        sides = sorted(length for length in shape if length > 1)
        if len(sides) != 2 or sides[1] < _OBLONG * sides[0]:
            return False
        return sides[0] < 16 or next(self._samples.chunks(1), np.empty(0)).dtype.kind != "u"

    def _name_columns(self, shape: list[int]) -> None:
        options = self._options
        if math.prod(shape) > 2 * MAX_COLUMNS:  # No label or --ignore will bring it within the limit.
            check_width(self.path, math.prod(shape))
        self.by_place = not self._samples.columns
        self.sample_shape = tuple(shape)
        names = self._samples.columns or [str(place) for place in range(math.prod(shape))]
        if twice := [name for name, count in Counter(names).items() if count > 1 and name not in options.ignore]:
            raise InputError(f"{self.path} has more than one column named {listing(twice)}. Rename them.")
        self._places = {name: place for place, name in enumerate(names)}
        if not self.label and options.label in self._places:
            self.label = options.label
        elif not self.label:
            self.label_columns = [name for name in several_labels(options) if name in {*self._arrays, *names}]
            self.label = ",".join(self.label_columns)
        self.ignored |= set(options.ignore) & set(names)
        taken = {self.label, *self.label_columns, *self.ignored}
        self.columns = [name for name in names if name not in taken]
        check_width(self.path, len(self.columns))
        if self.is_series:
            self.remarks = [f"each sample of shape {tuple(shape)} taken as one row (see --backbone series-cnn)"]

    def read_as_series(self) -> None:
        shape = list(self._samples.shape[1:])
        if self.columns is None and sum(length > 1 for length in shape) == 2:
            self._name_columns(shape)
            self.notes = []
        self.remarks = [f"samples of shape {tuple(shape)}"] if self.columns and len(shape) > 1 else []

    def _check_images(self, shape: list[int]) -> None:
        self.columns = None
        height, width = sorted(shape)[-2:]
        if len(shape) > 3 or (len(shape) == 3 and shape[0] not in CHANNELS and shape[2] not in CHANNELS):
            raise InputError(
                f"{self.path}: samples of shape {tuple(shape)} are neither rows of numbers nor images with 1, 3 or 4 "
                "channels. Save them as (n, columns), (n, height, width) or (n, height, width, channels)."
            )
        if height * width > MAX_PIXELS:
            raise InputError(
                f"{self.path}: images of shape {tuple(shape)} are over the limit of {MAX_PIXELS:,} pixels."
            )
        if height != width:
            self.notes = [
                f"{self.path}: samples of shape {tuple(shape)} are taken as images, and cut to their middle square. "
                "If they are not images, save them as (n, columns)."
            ]

    def _per_row(self, name: str, rows: int) -> Iterator[np.ndarray]:
        """An array with a value, or several, for each sample, as matrices ``(n, values)``."""
        array = self._arrays[name]
        if array.shape == (1, self._count) and self._count > 1:
            whole = next(array.chunks(1)).T
            return (whole[start : start + rows] for start in range(0, self._count, rows))
        if array.shape[:1] != (self._count,) or len(array.shape) > 2:
            raise InputError(
                f"{self.path}: {quote(name)} has shape {array.shape}, which is not one value for each of "
                f"{self._count:,} samples."
            )
        return (chunk.reshape(len(chunk), -1) for chunk in array.chunks(rows))

    def _labels(self, values: np.ndarray, task: str) -> Names | Numbers:
        count = values.shape[1]
        if self.label_columns or (task == "multilabel" and count > 1):
            return Numbers.of(self.label_columns or [str(place) for place in range(count)], values)
        if count == 1 and task == "regression":
            return Numbers.of([self.label], values)
        if count == 1:
            return Names.of(values[:, 0], verbatim=task == "multilabel")
        if task == "classification" and values.dtype.kind in "biuf":
            is_one_hot = np.isin(values, (0, 1)).all(axis=1) & (values.sum(axis=1) == 1)
            if self._public or is_one_hot.all():
                return Names.of(np.where(is_one_hot, values.argmax(axis=1), np.nan))
        raise InputError(f"{self.path}: {quote(self.label)} has several values a row, and is not one-hot. See --task.")

    def blocks(self, selection: Selection) -> Iterator[Block]:
        if selection.id and selection.id not in self._arrays:
            raise InputError(f"{self.path} has no array {quote(selection.id)}. It has {listing(self._arrays)}.")
        label_names = list(self.label_columns or [self.label]) if self.label and selection.task else []
        beside = [name for name in (*label_names, selection.id) if name in self._arrays]
        widths = [math.prod(self._arrays[name].shape) // max(self._count, 1) for name in beside]
        size = max(math.prod(self._samples.shape[1:]), selection.image_size**2, *widths)
        rows = max(1, min(65536, BLOCK_BYTES // (8 * size)))
        numbers = np.array([self._places[name] for name in selection.numbers], dtype=np.int64)
        with reading(self.path, self._kind):
            white = self._white(rows) if self.columns is None and selection.decode and not self._public else 0
            per_row = {name: self._per_row(name, rows) for name in beside}
            for number, chunk in enumerate(self._chunks(rows)):

                def where(row: int, start: int = number * rows) -> str:
                    return f"{self.path}, row {start + row}"

                flat = chunk.reshape(len(chunk), -1)
                found = {name: next(chunks) for name, chunks in per_row.items()}
                parts = [found[name] if name in found else flat[:, [self._places[name]]] for name in label_names]
                labels = self._labels(np.hstack(parts), selection.task) if parts else None
                ids = _as_ids(found[selection.id][:, 0]) if selection.id else None
                texts = [Names.of(flat[:, self._places[name]]) for name in selection.texts]
                if self.columns is not None:
                    values = flat if np.array_equal(numbers, np.arange(flat.shape[1])) else flat[:, numbers]
                    values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
                elif selection.decode:
                    from fedrf.data.images import fit_arrays  # torchvision takes seconds to import.

                    if self._public:
                        white = self._public.white or white_of_type(chunk.dtype)
                        chunk = self._clipped(chunk, white)
                    values = fit_arrays(chunk, white, selection.image_size)
                else:
                    values = np.empty((len(chunk), 0))
                yield Block(values, texts, labels, ids, where)

    def _chunks(self, rows: int) -> Iterator[np.ndarray]:
        for chunk in self._samples.chunks(rows):
            if chunk.dtype.kind not in "biuf":
                raise InputError(f"{self.path}: the samples are of type {chunk.dtype}, not real numbers.")
            yield chunk

    def _clipped(self, pixels: np.ndarray, white: float) -> np.ndarray:
        note = f"{self.path}: pixels outside 0 to {white:g} are clipped. If white has another value, pass --white."
        if not ((pixels >= -0.01) & (pixels <= white + 0.01)).all() and note not in self.notes:
            self.notes = [*self.notes, note]
        self.remarks = [f"white taken as {white:g}"]
        return np.nan_to_num(pixels.astype(np.float64)).clip(0, white)

    def _white(self, rows: int) -> float:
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


def _as_ids(values: np.ndarray) -> list[str]:
    return [value if isinstance(value, str) else value_name(value) for value in values.tolist()]
