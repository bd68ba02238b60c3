"""A data set on the disk as points in a space, where a kernel can compare them."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf import storage
from fedrf.data.checks.labels import are_measurements
from fedrf.data.formats.blocks import Names
from fedrf.data.formats.cells import natural
from fedrf.data.formats.tables import TableFile
from fedrf.data.labels import Use
from fedrf.data.layout import Layout
from fedrf.data.moments import Moments
from fedrf.data.options import NO_LABEL, ReadOptions
from fedrf.data.reader import Reader
from fedrf.data.schema import Schema, merge
from fedrf.data.standard import gains, standardised
from fedrf.data.stream import Stream
from fedrf.data.survey import survey
from fedrf.errors import InputError, quote, reading

IMAGE_SIZE = 32
TESTED_ROWS = 10_000
_HELD_NUMBERS = 1 << 23
_LARGEST_DRAW = 1 << 28

_FORMAT = storage.Format("space")

logger = logging.getLogger("fedrf")


@dataclass(frozen=True)
class Kernel:
    """The user's choices. A bandwidth that is given is in the data's own units, unless scaling is asked for too."""

    bandwidth: float | None = None
    scaling: str | None = None
    num_frequencies: int = 1024
    seed: int = 0
    sampling: str = "independent"

    def __post_init__(self) -> None:
        if self.bandwidth is not None and not 1e-30 <= self.bandwidth <= 1e30:
            raise InputError(f"--bandwidth must be a positive number from 1e-30 to 1e30, not {self.bandwidth}.")
        if not 1 <= self.num_frequencies <= 2**20:
            raise InputError(f"--num-frequencies must be from 1 to {2**20:,}, not {self.num_frequencies}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to 2**32 - 1, not {self.seed}.")

    @property
    def standardises(self) -> bool:
        return self.scaling == "standard" or (self.scaling is None and self.bandwidth is None)

    @property
    def draw(self) -> dict[str, Any]:
        """The arguments that decide the frequencies."""
        return {"num_frequencies": self.num_frequencies, "seed": self.seed, "sampling": self.sampling}

    def check_size(self, dim: int) -> None:
        if dim * self.num_frequencies > _LARGEST_DRAW:
            raise InputError(f"With {dim:,} columns, --num-frequencies is at most {_LARGEST_DRAW // dim:,}.")

    def features(self, dim: int, bandwidth: float | Tensor) -> fk.RandomFeatures:
        return fk.RandomFeatures(dim, bandwidth=bandwidth, **self.draw)


@dataclass(frozen=True)
class Space:
    """How a row becomes a point. A sketch's file carries it, since sketches compare only within one space.

    Attributes:
        numbers: The columns of numbers; None for images.
        categories: The values of each text column.
        mean: Of each column of numbers, if they are standardised.
        variance: Likewise.
        fitted_to: The first entries of the sketch of the data that any of this, or the bandwidth, was taken from.
    """

    KEY: ClassVar[str] = "fedrf.space"  # In a sketch's metadata.

    numbers: list[str] | None
    categories: dict[str, list[str]]
    mean: list[float] | None = None
    variance: list[float] | None = None
    fitted_to: list[float] | None = None

    @property
    def columns(self) -> list[str] | None:
        return None if self.numbers is None else [*self.numbers, *self.categories]

    @property
    def dim(self) -> int:
        return (
            3 * IMAGE_SIZE**2 if self.numbers is None else len(self.numbers) + sum(map(len, self.categories.values()))
        )

    @property
    def layout(self) -> Layout:
        return Layout.of([], {}, IMAGE_SIZE) if self.columns is None else Layout.of(self.columns, self.categories)

    def points(self, stream: Stream, moments: Moments) -> Iterator[Tensor]:
        """Every row of a stream under ``layout``, in float64. A gap gets the space's mean, or that in ``moments``."""
        rows_at_once = max(1, _HELD_NUMBERS // 4 // self.dim)
        if self.columns is None:
            for chunk in stream:
                yield from (part.flatten(1).double() / 255 for part in chunk.x.split(rows_at_once))
            return
        if self.mean is not None:
            moments = Moments(np.ones(len(self.mean)), np.array(self.mean), np.array(self.variance))
        schema = Schema(classes=[], columns=self.columns, categories=self.categories, moments=moments)
        width, mean = len(schema.numbers), torch.from_numpy(moments.mean)
        # A constant column keeps its unit, so that another data set's other value still shows.
        gain = torch.from_numpy(gains(moments, constant=1))
        for chunk in stream:
            numbers = chunk.x[:, :width].double()
            numbers = numbers.where(~numbers.isnan(), mean)
            if self.mean is not None:
                numbers = standardised(numbers, mean, gain)
            rows = torch.cat([numbers, chunk.x[:, width:]], 1)
            yield from map(schema.expand, rows.split(rows_at_once))

    @classmethod
    def fit(cls, data: Sequence["DataSet"], kernel: Kernel) -> "Space":
        schema, notes = merge({str(each.path): each.description for each in data}, IMAGE_SIZE)
        for note in notes:
            logger.warning("%s", note)
        space = cls(schema.numbers if schema.columns else None, schema.categories)
        kernel.check_size(space.dim)
        variance = schema.moments.variance
        # The root mean square of the distances between rows, by their columns of numbers.
        typical = math.sqrt(2 * np.sum(variance > 0 if kernel.standardises else variance))
        if kernel.bandwidth and typical and not 0.01 < kernel.bandwidth / typical < 100:
            logger.warning("Rows lie about %.3g apart, so a bandwidth of %g shows little.", typical, kernel.bandwidth)
        if not (kernel.standardises and schema.columns):
            return space
        return replace(space, mean=schema.moments.mean.tolist(), variance=schema.moments.variance.tolist())

    @classmethod
    def of(cls, sketch: fk.Sketch, path: Path) -> "Space | None":
        """None for a sketch that was saved from Python."""
        if Space.KEY not in sketch.metadata:
            return None
        with reading(path, "a fedrf sketch"):
            fields = json.loads(sketch.metadata[Space.KEY])
            version = fields.pop("format_version")
            space = cls(**_FORMAT.upgrade(fields, version, path))
            names = [*(space.columns or ()), *(value for values in space.categories.values() for value in values)]
            sound = space.dim == sketch.features.dim and all(isinstance(name, str) for name in names)
            if space.mean is not None or space.variance is not None:
                scaling = np.array([space.mean, space.variance], float)
                sound &= scaling.shape == (2, len(space.numbers or ())) and bool(np.isfinite(scaling).all())
                sound &= bool((scaling[1] >= 0).all())
            if not sound or not np.isfinite(np.array(space.fitted_to or [], float)).all():
                raise ValueError("its columns or scaling are damaged")
            return space

    def attach(self, sketch: fk.Sketch) -> None:
        sketch.metadata[Space.KEY] = json.dumps({"format_version": _FORMAT.version} | asdict(self))


class DataSet:
    """A data set whose every value has been checked. Its labels play no part.

    Args:
        wanted: The columns of a sketch that it is to be compared with.
    """

    def __init__(self, path: Path, options: ReadOptions, wanted: Sequence[str] | None = None) -> None:
        self.path, self._reader = path, Reader(path, options)
        first = self._reader.first
        if isinstance(first, TableFile) and first.label and not options.label:
            # A column that is merely called y or target is compared if it holds measurements.
            head = first.head_of(first.label)
            if are_measurements(Names.of(head).distinct, len(head)) if wanted is None else first.label in wanted:
                self._reader = Reader(path, replace(options, label=NO_LABEL))
        found = survey(self._reader, Use.NONE)
        self.summary = f"{path}: {found.description.rows:,} rows, {found.summary}"
        self.description = found.description
        for note in found.notes:
            logger.warning("%s", note)

    def points(self, space: Space) -> Iterator[Tensor]:
        """Every row, in float64. A gap is filled with the space's mean, or else with this data's own."""
        own = dict(zip(self.description.numbers, np.stack(self.description.moments).T, strict=True))
        moments = Moments(*np.array([own.get(name, np.zeros(3)) for name in space.numbers or ()]).reshape(-1, 3).T)
        if space.mean is None:
            for name in sorted(set(self.description.empty) & set(space.numbers or ()), key=natural)[:1]:
                raise InputError(f"{self.path}, column {quote(name)}: it is empty. Pass --ignore.")
        return space.points(Stream(self._reader, space.layout, "the other data", repeats=True), moments)

    def sample(self, space: Space, seed: int) -> Tensor:
        """All the points, or a random choice of them if they are many."""
        rows = self.description.rows
        size = min(rows, TESTED_ROWS, max(128, _HELD_NUMBERS // space.dim))
        chosen = torch.from_numpy(np.sort(np.random.default_rng(seed).choice(rows, size, replace=False)))
        parts, start = [], 0
        for points in self.points(space):
            parts.append(points[chosen[(chosen >= start) & (chosen < start + len(points))] - start])
            start += len(points)
        return torch.cat(parts)

    def sketch(self, space: Space, features: fk.RandomFeatures) -> fk.Sketch:
        sketch = fk.Sketch(features)
        # The fused kernel takes float32, whose rounding matters only far from the origin.
        near = 1000 / float(features.scale.max())
        for points in self.points(space):
            sketch.update(points if points.abs().max() > near else points.float())
        space.attach(sketch)
        return sketch
