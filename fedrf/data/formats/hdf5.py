"""HDF5 files, read a few rows at a time: plain ones, those of MATLAB 7.3, and AnnData."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedrf.data.formats.arrays import Array, ArrayFile, slices
from fedrf.errors import InputError, optional

Rows = Callable[[Any, int], Iterator[np.ndarray]]


def _plain(dataset: Any, rows: int) -> Iterator[np.ndarray]:
    return slices(dataset.asstr() if dataset.dtype == object else dataset, len(dataset), rows)


def _sparse(group: Any, rows: int) -> Iterator[np.ndarray]:
    """A matrix as AnnData or MATLAB stores it. One that is stored by columns has to be read whole."""
    import scipy.sparse

    if group.attrs.get("encoding-type") == "csr_matrix":
        (count, width), starts = group.attrs["shape"], group["indptr"][:]
        for start in range(0, count, rows):
            ends = starts[start : start + rows + 1]
            parts = group["data"][ends[0] : ends[-1]], group["indices"][ends[0] : ends[-1]], ends - ends[0]
            yield _checked(scipy.sparse.csr_array(parts, shape=(len(ends) - 1, width))).toarray()
        return
    names = ("data", "ir", "jc") if "jc" in group else ("data", "indices", "indptr")
    whole = _checked(scipy.sparse.csc_array(tuple(group[name][:] for name in names), shape=_shape(group))).tocsr()
    yield from (part.toarray() for part in slices(whole, whole.shape[0], rows))


def _checked(matrix: Any) -> Any:
    matrix.check_format()  # SciPy trusts the indices, and would write past its buffer.
    return matrix


def _shape(group: Any) -> tuple[int, ...]:
    shape = (group.attrs["MATLAB_sparse"], len(group["jc"]) - 1) if "jc" in group else group.attrs["shape"]
    return tuple(map(int, shape))


def _categories(group: Any, rows: int) -> Iterator[np.ndarray]:
    names = np.append(_whole(group["categories"]).astype(str), "")  # The code -1 is a gap.
    return (names[codes] for codes in _plain(group["codes"], rows))


def _masked(group: Any, rows: int) -> Iterator[np.ndarray]:
    pairs = zip(_plain(group["values"], rows), _plain(group["mask"], rows), strict=True)
    return (np.where(mask, "", values.astype(str)) for values, mask in pairs)


def _matlab(dataset: Any, rows: int) -> Iterator[np.ndarray]:
    """MATLAB stores the axes in reverse, text as UTF-16 codes, and the cells of a cell array elsewhere in the file."""

    def value(cell: Any) -> Any:
        if cell.attrs.get("MATLAB_empty"):
            return ""
        codes = cell[:].ravel()
        return "".join(map(chr, codes)) if cell.attrs.get("MATLAB_class") == b"char" else codes.item()

    for start in range(0, dataset.shape[-1], rows):
        part = dataset[..., start : start + rows].T
        if dataset.attrs.get("MATLAB_class") == b"char":
            part = np.array(["".join(map(chr, codes)) for codes in part])
        elif part.dtype == object:
            part = np.array([value(dataset.file[each]) for each in part.ravel()]).reshape(part.shape)
        yield part


def _kind(node: Any) -> tuple[tuple[int, ...], Rows] | None:
    """The shape of a data set or group that stands for one array, and how to read it."""
    if hasattr(node, "dtype"):
        if "MATLAB_class" not in node.attrs:
            return node.shape or (), _plain
        return node.shape[-1:] if node.attrs["MATLAB_class"] == b"char" else node.shape[::-1], _matlab
    if "MATLAB_sparse" in node.attrs or node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix"):
        return _shape(node), _sparse
    if node.attrs.get("encoding-type") == "categorical":
        return node["codes"].shape, _categories
    return (node["values"].shape, _masked) if str(node.attrs.get("encoding-type")).startswith("nullable") else None


def _whole(node: Any) -> np.ndarray:
    kind = _kind(node)
    assert kind is not None
    return np.concatenate(list(kind[1](node, 1 << 20)))


class Hdf5File(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        """An array is known by its own name, or by its whole path where two share a name."""
        h5py = optional("h5py", path)

        def chunks(name: str, read: Rows, rows: int) -> Iterator[np.ndarray]:
            with h5py.File(path, "r") as file:
                yield from read(file[name], rows)

        def visit(name: str, node: Any) -> None:
            if "pandas_type" in node.attrs:
                raise InputError(f"{path} is a pandas store, which may hold pickles. Save the frame with to_parquet.")
            wanted = not is_anndata or name == "X" or name.startswith(("obs/", "obsm/"))
            if wanted and not name.startswith(("#", *(f"{each}/" for each in found))) and (kind := _kind(node)):
                found[name] = Array(kind[0], partial(chunks, name, kind[1]))

        found: dict[str, Array] = {}
        with h5py.File(path, "r") as file:
            is_anndata = "obs" in file and "var" in file and "_index" in file["var"].attrs
            file.visititems(visit)
            if is_anndata and "X" in found:
                genes = _whole(file["var"][file["var"].attrs["_index"]])
                found["X"] = found["X"]._replace(columns=[str(name) for name in genes])
        uses = Counter(name.rpartition("/")[2] for name in found)
        return {name if uses[own := name.rpartition("/")[2]] > 1 else own: array for name, array in found.items()}
