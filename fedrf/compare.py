"""Sketches of data sets on the disk, and distances between them."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf import storage
from fedrf.data.client_data import unseen_notes
from fedrf.data.description import Moments
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader, check_columns
from fedrf.data.schema import Schema, merge
from fedrf.data.survey import survey
from fedrf.errors import InputError, listing, reading
from fedrf.messages import SMALLEST_GROUP

IMAGE_SIZE = 32
TESTED_ROWS = 10_000
_HELD_NUMBERS = 1 << 23
_LARGEST_DRAW = 1 << 28
_METADATA_KEY = "fedrf.space"

logger = logging.getLogger("fedrf")


@dataclass(frozen=True)
class Kernel:
    """The user's choices. A bandwidth that is given is in the data's own units, unless scaling is asked for too."""

    bandwidth: float | None = None
    scaling: str | None = None
    num_frequencies: int = 1024
    seed: int = 0

    def __post_init__(self) -> None:
        if self.bandwidth is not None and not 0 < self.bandwidth < math.inf:
            raise InputError(f"--bandwidth must be a positive number, not {self.bandwidth}.")
        if not 1 <= self.num_frequencies <= 2**20:
            raise InputError(f"--num-frequencies must be from 1 to {2**20:,}, not {self.num_frequencies}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to 2**32 - 1, not {self.seed}.")

    @property
    def standardises(self) -> bool:
        return self.scaling == "standard" or (self.scaling is None and self.bandwidth is None)

    def features(self, dim: int, bandwidth: float | Tensor) -> fk.RandomFeatures:
        return fk.RandomFeatures(dim, bandwidth=bandwidth, num_frequencies=self.num_frequencies, seed=self.seed)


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

    @classmethod
    def fit(cls, data: Sequence["DataSet"], kernel: Kernel) -> "Space":
        schema, notes = merge({str(each.path): each.description for each in data}, IMAGE_SIZE)
        for note in notes:
            logger.warning("%s", note)
        space = cls(schema.numbers if schema.columns else None, schema.categories)
        if space.dim * kernel.num_frequencies > _LARGEST_DRAW:
            raise InputError(
                f"With {space.dim:,} columns, --num-frequencies is at most {_LARGEST_DRAW // space.dim:,}."
            )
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
        if _METADATA_KEY not in sketch.metadata:
            return None
        with reading(path, "a fedrf sketch"):
            fields = json.loads(sketch.metadata[_METADATA_KEY])
            storage.check_version(fields.pop("format_version"), path)
            return cls(**fields)

    def attach(self, sketch: fk.Sketch) -> None:
        sketch.metadata[_METADATA_KEY] = json.dumps({"format_version": storage.FORMAT_VERSION} | asdict(self))


class DataSet:
    """A data set whose every value has been checked. Its labels play no part."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._reader = path, Reader(path, options)
        found = survey(self._reader, labels="unused")
        self.description = found.description
        for note in found.notes:
            logger.warning("%s", note)

    def points(self, space: Space) -> Iterator[Tensor]:
        """Every row, in float64. A gap is filled with the space's mean, or else with this data's own."""
        own = dict(zip(self.description.numbers, np.stack(self.description.moments).T, strict=True))
        moments = Moments(*np.array([own.get(name, np.zeros(3)) for name in space.numbers or ()]).reshape(-1, 3).T)
        if space.mean is not None:
            moments = Moments(np.ones(len(space.mean)), np.array(space.mean), np.array(space.variance))
        size = IMAGE_SIZE if space.columns is None else 0
        schema = Schema(
            classes=[], columns=space.columns or [], categories=space.categories, moments=moments, image_size=size
        )
        # A constant column keeps its unit, so that another data set's other value still shows.
        deviation = np.where(moments.variance > (1e-12 * moments.mean) ** 2, np.sqrt(moments.variance), 1)
        for _, block in self._reader.blocks(schema.selection(), owner="the other data"):
            rows = schema.encode(block, exact=True)
            if space.mean is not None:
                rows[:, : len(deviation)] = (rows[:, : len(deviation)] - moments.mean) / deviation
            for part in torch.from_numpy(rows).split(max(1, _HELD_NUMBERS // 4 // space.dim)):
                yield part.flatten(1).double() / 255 if size else schema.expand(part)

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

    def sketch(self, space: Space, features: fk.RandomFeatures, *, exact: bool = False) -> fk.Sketch:
        sketch = fk.Sketch(features)
        # The fused kernel takes float32, whose rounding matters only far from the origin.
        near = 1000 / float(features.scale.max())
        for points in self.points(space):
            sketch.update(points if exact or points.abs().max() > near else points.float())
        space.attach(sketch)
        return sketch


def is_sketch(path: Path) -> bool:
    """By content, since a sketch may have any name, even that of a safetensors file of data."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == "fedrf-sketch"
    except (OSError, safetensors.SafetensorError):
        return path.suffix == ".sketch" and path.is_file()


def _sketch_like(path: Path, options: ReadOptions, like: Path, *, private: bool = False) -> fk.Sketch:
    model = fk.Sketch.load(like)
    space = Space.of(model, like)
    data = DataSet(path, replace(options, categorical=(*options.categorical, *(space.categories if space else ()))))
    if space is None:
        space = Space.fit([data], Kernel(scaling="none", num_frequencies=1))
        if space.categories or space.dim != model.features.dim:
            raise InputError(f"{like} is a sketch of {model.features.dim:,} columns of numbers, and {path} is not.")
    check_columns(path, data.description.columns, like, space.columns)
    if texts := data.description.categories.keys() - space.categories.keys():
        raise InputError(f"{path} has text in {listing(sorted(texts))}, where {like} has numbers.")
    if private and options.fills and space.mean is None:
        raise _voids("filling gaps with the data's own means", "Fill them in beforehand")
    own = data.description.categories
    for note in unseen_notes(path, {name: set(own[name]) - set(space.categories[name]) for name in own}):
        logger.warning("%s", note)
    if private and space.fitted_to and isinstance(model.features.bandwidth, Tensor):
        # A tensor marks a bandwidth as taken from some data. Here we can tell whether it was this data.
        model.features.bandwidth = model.features.bandwidth.item()
    sketch = data.sketch(space, model.features, exact=private)
    if private and space.fitted_to and np.allclose(space.fitted_to, _mark(sketch), rtol=0, atol=2e-5):
        way_out = "Use a sketch of other data for --like, or pass --bandwidth instead"
        raise _voids(f"{like}, whose bandwidth, scaling or categories come from this same data,", way_out)
    return sketch


def _mark(sketch: fk.Sketch) -> list[float]:
    """Recognises a data set in any format and order."""
    return (sketch.mean[:16] * math.sqrt(len(sketch.mean) / 2)).tolist()


def _voids(what: str, way_out: str) -> InputError:
    return InputError(f"In a private sketch, {what} would void the guarantee. {way_out}.")


def sketch_file(
    path: Path, options: ReadOptions, kernel: Kernel | Path, privacy: tuple[float, float] | None = None
) -> fk.Sketch:
    """The sketch of a data set. ``kernel`` may be another sketch's file, and ``privacy`` is (ε, δ)."""
    if isinstance(kernel, Path):
        sketch = _sketch_like(path, options, kernel, private=privacy is not None)
    else:
        sketch = _sketch_anew(path, options, kernel, private=privacy is not None)
    if privacy is not None:
        if privacy[1] >= 1 / sketch.count:
            logger.warning("δ is not below 1 / %s rows, and so promises little.", f"{sketch.count:,}")
        return sketch.privatize(epsilon=privacy[0], delta=privacy[1])
    if sketch.count < SMALLEST_GROUP:
        logger.warning("A sketch of fewer than %d rows can give them away. Do not share it.", SMALLEST_GROUP)
    return sketch


def _sketch_anew(path: Path, options: ReadOptions, kernel: Kernel, *, private: bool) -> fk.Sketch:
    public = "or --like with a sketch of public data"
    if private and kernel.bandwidth is None:
        raise _voids("a bandwidth taken from the data", f"Pass a --bandwidth chosen without it, {public}")
    if private and kernel.standardises:
        raise _voids("scaling taken from the data", f"Pass --scaling none, {public}")
    if private and options.fills:
        raise _voids("filling gaps with the data's own means", f"Fill them in beforehand, {public}")
    data = DataSet(path, options)
    space = Space.fit([data], kernel)
    if private and space.categories:
        raise _voids(f"the list of categories in {listing(space.categories)}", f"Pass --ignore, {public}")
    bandwidth = kernel.bandwidth or fk.median_bandwidth(data.sample(space, kernel.seed))
    sketch = data.sketch(space, kernel.features(space.dim, bandwidth), exact=private)
    if kernel.bandwidth is None or space.mean is not None or space.categories:
        replace(space, fitted_to=_mark(sketch)).attach(sketch)
    return sketch


def _distance(a: fk.Sketch, b: fk.Sketch, space: Space | None) -> dict[str, Any]:
    bandwidth = a.features.bandwidth
    return {
        "format_version": storage.FORMAT_VERSION,
        "mmd": a.distance(b),
        "unbiased_mmd": a.distance(b, unbiased=True) if min(a.count, b.count) > 1 else None,
        "p_value": None,
        "rows": [a.count, b.count],
        "bandwidth": bandwidth.tolist() if isinstance(bandwidth, Tensor) else bandwidth,
        "scaling": "standard" if space and space.mean is not None else "none",
        "num_frequencies": a.features.num_frequencies,
        "private": bool(a.noise_variance or b.noise_variance),
    }


def compare_sketches(a: Path, b: Path, options: ReadOptions) -> dict[str, Any]:
    """The distance between two sketches, or between a sketch and a data set."""
    sides = [
        (fk.Sketch.load(path) if is_sketch(path) else _sketch_like(path, options, other), path)
        for path, other in ((a, b), (b, a))
    ]
    (first, _), (second, _) = sides
    spaces = [Space.of(*side) for side in sides]
    way_out = "Make one of them with --like the other"
    if first.fingerprint != second.fingerprint:
        raise InputError(f"{a} and {b} were made with different frequencies or bandwidths. {way_out}.")
    if spaces[0] and spaces[1]:
        check_columns(b, spaces[1].columns, a, spaces[0].columns)
    encodings = [(space.categories, space.mean, space.variance) if space else ({}, None, None) for space in spaces]
    if encodings[0] != encodings[1]:
        raise InputError(f"{a} and {b} were made with different scaling or categories. {way_out}.")
    return _distance(first, second, spaces[0])


def compare_data(a: Path, b: Path, options: ReadOptions, kernel: Kernel, permutations: int = 999) -> dict[str, Any]:
    """The distance between two data sets, from all their rows, and a p-value from a bounded sample of them."""
    data = [DataSet(a, options), DataSet(b, options)]
    space = Space.fit(data, kernel)
    x, y = (each.sample(space, kernel.seed + side) for side, each in enumerate(data))
    centre = torch.cat([x, y]).mean(0)
    test = fk.two_sample_test(
        (x - centre).float(),
        (y - centre).float(),
        permutations=permutations,
        seed=kernel.seed,
        num_frequencies=kernel.num_frequencies,
        bandwidth=kernel.bandwidth or "median",
    )
    assert isinstance(test.bandwidth, float)
    first, second = (each.sketch(space, kernel.features(space.dim, test.bandwidth)) for each in data)
    tested = {"p_value": test.p_value, "permutations": permutations, "tested_rows": [len(x), len(y)]}
    return _distance(first, second, space) | tested
