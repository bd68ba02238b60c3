"""Sketches of data sets on the disk, and distances between them."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf import storage
from fedrf.compare.space import DataSet, Kernel, Space
from fedrf.config import SMALLEST_GROUP
from fedrf.data.checks.columns import unseen_notes
from fedrf.data.columns import check_columns, check_first_index
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, listing
from fedrf.evaluation.shifts import SHOWN
from fedrf_kernels._drift.columns import column_distances, quantiles

_FORMAT = storage.Format("distance")
_FAR = 1e4  # In bandwidths.

logger = logging.getLogger("fedrf")


def is_sketch(path: Path) -> bool:
    """By content, since a sketch may have any name, even that of a safetensors file of data."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == "fedrf-sketch"
    except (OSError, safetensors.SafetensorError):
        return path.suffix == ".sketch" and path.is_file()


class Made(NamedTuple):
    """A sketch, and a line on what it was made from."""

    sketch: fk.Sketch
    read: str


def load_sketch(path: Path) -> Made:
    sketch = fk.Sketch.load(path)
    # A mean of unit vectors is no longer than 1. Noise ten times its usual length does not happen.
    if sketch.mean.norm() > 1.01 + 10 * math.sqrt(len(sketch.mean) * sketch.noise_variance):
        raise InputError(f"{path} is damaged: no rows can give its sums.")
    return Made(sketch, f"{path}: a sketch of {sketch.count:,} rows")


def _sketch_like(path: Path, options: ReadOptions, like: Path) -> Made:
    model = load_sketch(like).sketch
    space = Space.of(model, like)
    options = replace(options, categorical=(*options.categorical, *(space.categories if space else ())))
    data = DataSet(path, options, space.columns if space else [])
    if space is None:
        space = Space.fit([data], Kernel(scaling="none", num_frequencies=1))
        if space.categories or space.dim != model.features.dim:
            raise InputError(f"{like} is a sketch of {model.features.dim:,} columns of numbers, and {path} is not.")
    check_columns(path, data.description.columns, like, space.columns)
    for note in check_first_index(path, data.description.columns or [], like, space.columns or []):
        logger.warning("%s", note)
    if texts := data.description.categories.keys() - space.categories.keys():
        raise InputError(f"{path} has text in {listing(sorted(texts))}, where {like} has numbers.")
    for note in unseen_notes(path, data.description.unseen(space.categories)):
        logger.warning("%s", note)
    return Made(data.sketch(space, model.features), data.summary)


def signature(sketch: fk.Sketch) -> list[float]:
    """The first entries of a sketch, by which a data set is recognised in any format and order."""
    return (sketch.mean[:16] * math.sqrt(len(sketch.mean) / 2)).tolist()


def sketch_file(path: Path, options: ReadOptions, kernel: Kernel | Path) -> Made:
    """The sketch of a data set, without privacy noise. ``kernel`` may be another sketch's file."""
    made = _sketch_like(path, options, kernel) if isinstance(kernel, Path) else _sketch_anew(path, options, kernel)
    if made.sketch.count < SMALLEST_GROUP:
        logger.warning("A sketch of fewer than %d rows can give them away. Do not share it.", SMALLEST_GROUP)
    return made


def _sketch_anew(path: Path, options: ReadOptions, kernel: Kernel) -> Made:
    data = DataSet(path, options)
    space = Space.fit([data], kernel)
    bandwidth = kernel.bandwidth or fk.median_bandwidth(data.sample(space, kernel.seed))
    sketch = data.sketch(space, kernel.features(space.dim, bandwidth))
    if kernel.bandwidth is None or space.mean is not None or space.categories:
        replace(space, fitted_to=signature(sketch)).attach(sketch)
    return Made(sketch, data.summary)


def _distance(a: fk.Sketch, b: fk.Sketch, space: Space | None) -> dict[str, Any]:
    bandwidth = a.features.bandwidth
    return {
        "format_version": _FORMAT.version,
        "mmd": a.distance(b),
        "unbiased_mmd": a.distance(b, unbiased=True) if min(a.count, b.count) > 1 else None,
        "p_value": None,
        "rows": [a.count, b.count],
        "bandwidth": bandwidth.tolist() if isinstance(bandwidth, Tensor) else bandwidth,
        "scaling": "standard" if space and space.mean is not None else "none",
        "num_frequencies": a.features.num_frequencies,
        "sampling": a.features.sampling,
        "private": bool(a.noise_variance or b.noise_variance),
    }


def compare_sketches(a: Path, b: Path, options: ReadOptions) -> dict[str, Any]:
    """The distance between two sketches, or between a sketch and a data set."""
    made = [
        load_sketch(path) if is_sketch(path) else _sketch_like(path, options, other) for path, other in ((a, b), (b, a))
    ]
    first, second = (each.sketch for each in made)
    spaces = [Space.of(first, a), Space.of(second, b)]
    way_out = "Make one of them with --like the other"
    if first.features.sampling != second.features.sampling:
        raise InputError(f"{a} has {first.features.sampling} sampling, and {b} {second.features.sampling}. {way_out}.")
    if first.fingerprint != second.fingerprint:
        raise InputError(f"{a} and {b} were made with different frequencies or bandwidths. {way_out}.")
    if spaces[0] and spaces[1]:
        check_columns(b, spaces[1].columns, a, spaces[0].columns)
    encodings = [(space.categories, space.mean, space.variance) if space else ({}, None, None) for space in spaces]
    if encodings[0] != encodings[1]:
        raise InputError(f"{a} and {b} were made with different scaling or categories. {way_out}.")
    return _distance(first, second, spaces[0]) | {"read": [each.read for each in made]}


def compare_data(a: Path, b: Path, options: ReadOptions, kernel: Kernel, permutations: int = 999) -> dict[str, Any]:
    """The distance between two data sets, from all their rows, and a p-value from a bounded sample of them."""
    data = [DataSet(a, options), DataSet(b, options)]
    space = Space.fit(data, kernel)
    x, y = (each.sample(space, kernel.seed + side) for side, each in enumerate(data))
    columns = _differing_columns(x, y, space)
    pooled = torch.cat([x, y])
    pooled -= pooled.median(0).values
    # The kernel sees nothing this far away, and one wild cell beyond would take the others' precision in float32.
    far = _FAR * (kernel.bandwidth or float(fk.median_bandwidth(pooled)))
    x, y = pooled.clamp_(-far, far).float().split([len(x), len(y)])
    test = fk.two_sample_test(
        x,
        y,
        permutations=permutations,
        bandwidth=kernel.bandwidth or "median",
        **kernel.draw,
    )
    assert isinstance(test.bandwidth, float)
    first, second = (each.sketch(space, kernel.features(space.dim, test.bandwidth)) for each in data)
    tested = {"p_value": test.p_value, "permutations": permutations, "tested_rows": [len(x), len(y)]}
    return _distance(first, second, space) | tested | {"columns": columns, "read": [each.summary for each in data]}


def _differing_columns(x: Tensor, y: Tensor, space: Space) -> list[dict[str, Any]]:
    """Those that differ most, each by a distance from 0 to 1. A text column has that of its most changed value."""
    if space.numbers is None:
        return []
    names = [*space.numbers, *(name for name, values in space.categories.items() for _ in values)]
    distances = column_distances(x, quantiles(x), y, []).tolist()
    largest: dict[str, float] = {}
    for distance, name in sorted(zip(distances, names, strict=True), key=lambda pair: -pair[0]):
        largest.setdefault(name, distance)
    return [{"column": name, "distance": distance} for name, distance in largest.items() if distance > 1e-9][:SHOWN]
