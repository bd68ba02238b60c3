"""Which of a file's arrays holds the samples, and whether it can: not every matrix is one sample to a row."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedrf.data.formats.blocks import NO_CLIENT
from fedrf.errors import InputError, listing, quote

SAMPLE_NAMES = ("x", "fts", "fea", "features", "feature", "data", "images", "embeddings", "samples")
CHANNELS = (1, 3, 4)
_SPARSE_PARTS = ({"indices", "indptr"}, {"row", "col"}, {"ir", "jc"}, {"coords", "shape"})
_COVARIANCES, _MEANS = {"sigma", "cov", "covariance"}, {"mu", "mean"}
_CORNER = 64  # Symmetry is judged on this many rows and columns.


class Array(NamedTuple):
    """An array on the disk. ``chunks(rows)`` reads it along its first axis. Few name their ``columns``."""

    shape: tuple[int, ...]
    chunks: Callable[[int], Iterator[np.ndarray]]
    columns: Sequence[str] = ()

    @property
    def sides(self) -> list[int]:
        """Its lengths other than 1."""
        return [length for length in self.shape if length != 1]


def slices(array: Any, length: int, rows: int) -> Iterator[Any]:
    return (array[start : min(start + rows, length)] for start in range(0, length, rows))


def sparse_array(matrix: Any) -> Array:
    """One of SciPy's matrices, which is made dense a few rows at a time."""
    by_row = checked(matrix).tocsr()
    return Array(by_row.shape, lambda rows: (part.toarray() for part in slices(by_row, by_row.shape[0], rows)))


def checked(matrix: Any) -> Any:
    if hasattr(matrix, "check_format"):
        matrix.check_format()  # SciPy trusts the indices, and would write past its buffer.
    return matrix


def find_samples(path: Path, candidates: Mapping[str, Array], held: Sequence[str], *, public: bool = False) -> str:
    """The array that is named like samples, or else the only matrix. ``held`` are all the file's arrays.

    With ``public``, the number of rows plays no part.
    """
    if public:
        candidates = {
            name: array._replace(shape=(2, *array.shape[1:])) for name, array in candidates.items() if array.shape
        }
    own_names = {name.rpartition("/")[2].lower() for name in held}
    if own_names & _COVARIANCES and own_names & _MEANS and not own_names & set(SAMPLE_NAMES):
        raise InputError(
            f"{path} holds the statistics {listing(held)}, a mean and a covariance as for FID, and no samples. "
            "Save the features that they were taken from, one sample a row."
        )
    named = [name for name, array in candidates.items() if name.lower() in SAMPLE_NAMES and array.shape]
    matrices = [name for name, array in candidates.items() if len(array.sides) > 1]
    columns = [name for name, array in candidates.items() if len(array.shape) > 1]
    found = [name for name in named if name in matrices] or named or matrices or columns
    if len(found) > 1:
        raise InputError(f"{path}: any of {listing(found)} could hold the samples. --ignore the others.")
    is_sparse = any(parts <= own_names for parts in _SPARSE_PARTS)
    if is_sparse and (not found or len(candidates[found[0]].sides) < 2 or found[0] == "coords"):
        raise InputError(
            f"{path} holds the parts of a sparse matrix, {listing(held)}, in a layout that does not say which way "
            "round it is. Save it with scipy.sparse.save_npz, or dense, one sample a row."
        )
    if not found:
        raise InputError(
            f"{path} has no matrix of samples, one a row: it holds {listing(held) or 'nothing'}. {NO_CLIENT}"
        )
    return found[0]


def samples_first(array: Array, labels: Array | None, *, public: bool = False) -> Array:
    """MATLAB's users put images last, as in SVHN's (32, 32, 3, n). Such an array is read whole.

    With ``public``, only the middle axes tell, since either of the outer ones may be the number of rows.
    """
    shape = array.shape
    if len(shape) not in (3, 4):
        return array
    colours_third = shape[2] in CHANNELS and not {*shape[1::2]} & {*CHANNELS}
    if public:
        is_last = len(shape) == 4 and shape[2] in CHANNELS and shape[1] not in CHANNELS
    elif labels is None:
        is_last = len(shape) == 4 and colours_third
    else:
        is_last = shape[-1] in labels.shape and (shape[0] not in labels.shape or colours_third)
    if not is_last:
        return array
    return Array(
        (shape[-1], *shape[:-1]),
        lambda rows: slices(np.moveaxis(next(array.chunks(shape[0])), -1, 0), shape[-1], rows),
    )


def check_orientation(path: Path, samples: Array, others: Mapping[str, Array], label: str) -> None:
    """Refuse a matrix whose columns have labels, or something like them, where its rows have none."""
    if len(samples.shape) != 2 or samples.columns:
        return
    rows, columns = samples.shape
    if label in others:
        suspects = [label] if columns in others[label].sides and rows not in others[label].shape else []
    elif columns > rows and not any(array.sides == [rows] for array in others.values()):
        suspects = [name for name, array in others.items() if array.sides == [columns] and _is_like_labels(array)]
    else:
        return
    if suspects:
        raise InputError(
            f"{path}: {quote(suspects[0])} has a value for each of the {columns:,} columns, and not for each of the "
            f"{rows:,} rows. Samples must be rows: transpose them. If they are, --ignore that array."
        )


def _is_like_labels(array: Array) -> bool:
    """The names or wavelengths of columns all differ, but labels repeat."""
    with suppress(InputError):  # An array of Python objects is not read.
        values = next(array.chunks(array.shape[0]))
        return 1 < len(np.unique(values)) <= math.prod(array.shape) / 4
    return False


def is_symmetric(samples: Array) -> bool:
    """Whether the matrix is one of pairs, such as covariances or distances. Rows of samples never mirror columns."""
    if len(samples.shape) != 2 or not 4 <= samples.shape[0] == samples.shape[1]:
        return False
    corner = next(samples.chunks(_CORNER))[:, :_CORNER]
    if corner.dtype.kind != "f":
        return False
    pairs = corner[np.triu_indices(len(corner), 1)]
    return len(np.unique(pairs)) > 2 and np.allclose(corner, corner.T, rtol=1e-4, atol=1e-6 * np.abs(pairs).max())
