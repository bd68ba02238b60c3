"""A private sketch of a data set on the disk. Its space is public, and its rows are read under ``PublicOptions``."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

import fedrf_kernels as fk
from fedrf.compare.distances import Made, load_sketch, signature
from fedrf.compare.space import Kernel, Space
from fedrf.data.columns import check_columns
from fedrf.data.formats.cells import natural
from fedrf.data.formats.tables import TableFile
from fedrf.data.moments import Moments
from fedrf.data.options import NO_LABEL, PublicOptions
from fedrf.data.reader import Reader
from fedrf.data.stream import Stream
from fedrf.errors import InputError, quote
from fedrf_kernels._statistics.privacy import noisy_count

_PUBLIC_DATA = "or --like with a sketch of public data"
# Half the rows are this many scales of the noise on a count of text cells, so the check errs once in two million.
_SCALES_IN_HALF = 14
_MOST_CHECKING_SHARE = 0.1  # Of ε. With too few rows for that, a column of text only gets a warning.

logger = logging.getLogger("fedrf")


def _voids(what: str, way_out: str) -> InputError:
    return InputError(f"In a private sketch, {what} would void the guarantee. {way_out}.")


def private_sketch(path: Path, options: PublicOptions, kernel: Kernel | Path, epsilon: float, delta: float) -> Made:
    """``kernel`` may be another sketch's file."""
    if isinstance(kernel, Path):
        reader, space, features = _space_like(path, options, kernel)
    else:
        reader, space, features = _new_space(path, options, kernel)
    if options.fills and space.mean is None:
        raise _voids("filling gaps with the data's own means", f"Leave out --missing to take 0, {_PUBLIC_DATA}")

    stream = Stream(reader, space.layout, "the other data", pads=False)
    sketch = fk.Sketch(features)
    for points in space.points(stream, Moments(*np.zeros((3, len(space.numbers or ()))))):
        sketch.update(points)
    if not sketch.count:
        raise InputError(f"{path} has no rows.")
    for note in stream.notes:
        logger.warning("%s", note)
    if space.fitted_to and np.allclose(space.fitted_to, signature(sketch), rtol=0, atol=2e-5):
        way_out = "Use a sketch of other data for --like, or pass --bandwidth instead"
        raise _voids(f"{kernel}, whose bandwidth, scaling or categories come from this same data,", way_out)
    if delta >= 1 / sketch.count:
        logger.warning("δ is not below 1 / %s rows, and so promises little.", f"{sketch.count:,}")
    if isinstance(reader.first, TableFile) and reader.columns:
        epsilon -= _check_for_text(stream, epsilon)
    space.attach(sketch)
    read = f"{path}: {sketch.count:,} rows, {reader.summary()}"
    return Made(sketch.privatize(epsilon=epsilon, delta=delta), read)


def _check_for_text(stream: Stream, epsilon: float) -> float:
    """Refuse a column that is mostly text, and return the ε that this took: a refusal is a release too."""
    needed = 2 * _SCALES_IN_HALF / stream.rows
    if needed > _MOST_CHECKING_SHARE * epsilon:
        return 0.0
    column, count = max(stream.gaps.word_counts.items(), key=lambda item: item[1], default=("", 0))
    if noisy_count(count, needed) > stream.rows / 2:
        way_out = f"Pass --ignore, {_PUBLIC_DATA}. If they are numbers, see --decimal"
        raise _voids(f"the list of categories in {quote(column)}", way_out)
    return needed


def _own_space(reader: Reader) -> Space:
    if reader.columns == []:
        raise InputError(f"{reader.path} has no columns besides the label and those ignored.")
    return Space(None if reader.columns is None else sorted(reader.columns, key=natural), {})


def _new_space(path: Path, options: PublicOptions, kernel: Kernel) -> tuple[Reader, Space, fk.RandomFeatures]:
    if kernel.bandwidth is None:
        raise _voids("a bandwidth taken from the data", f"Pass a --bandwidth chosen without it, {_PUBLIC_DATA}")
    if kernel.standardises:
        raise _voids("scaling taken from the data", f"Pass --scaling none, {_PUBLIC_DATA}")
    if options.categorical:
        raise _voids(f"the list of categories in {quote(options.categorical[0])}", f"Pass --ignore, {_PUBLIC_DATA}")
    reader = Reader(path, options)
    if unknown := sorted({*options.ignore} - reader.first.ignored):
        raise InputError(f"--ignore names {quote(unknown[0])}, but {path} has no such column.")
    space = _own_space(reader)
    kernel.check_size(space.dim)
    return reader, space, kernel.features(space.dim, kernel.bandwidth)


def _space_like(path: Path, options: PublicOptions, like: Path) -> tuple[Reader, Space, fk.RandomFeatures]:
    model = load_sketch(like).sketch
    space, features = Space.of(model, like), model.features
    if space is None:  # It was saved from Python, and names no columns.
        reader = Reader(path, options)
        space = _own_space(reader)
        if space.dim != features.dim:
            raise InputError(f"{like} is a sketch of {features.dim:,} columns of numbers, and {path} is not.")
        return reader, space, features
    options = options.expecting(space.columns)
    reader = Reader(path, options)
    if not options.label and reader.first.label in (space.columns or ()):
        reader = Reader(path, replace(options, label=NO_LABEL))
    check_columns(path, reader.columns, like, space.columns)
    if space.fitted_to and isinstance(features.bandwidth, Tensor):
        # A tensor marks a bandwidth as taken from some data. With ``fitted_to`` we can tell whether it was this data.
        features.bandwidth = features.bandwidth.item()
    return reader, space, features
