"""HDF5 files, read a few rows at a time: plain ones, those of MATLAB 7.3, AnnData, and 10x's matrices of counts.

h5py reads AnnData too. That format's own library would hold pandas to an older release.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedrf.data.formats.arrays import ArrayFile
from fedrf.data.formats.cells import value_name
from fedrf.data.formats.samples import Array, checked, slices, sparse_array
from fedrf.errors import InputError, optional

Read = Callable[[Any, int], Iterator[np.ndarray]]
_OF_10X = ("barcodes", "data", "indices", "indptr", "shape")


def _text(node: Any, attribute: str) -> str:
    """Python writes an attribute as a string, and R as an array of bytes."""
    return value_name(np.ravel(node.attrs.get(attribute, ""))[0])


def _plain(dataset: Any, rows: int) -> Iterator[np.ndarray]:
    return slices(dataset.asstr(errors="backslashreplace") if dataset.dtype == object else dataset, len(dataset), rows)


def _by_rows(shape: tuple[int, ...], group: Any, rows: int) -> Iterator[np.ndarray]:
    """A sparse matrix that is stored by rows."""
    import scipy.sparse

    count, width = shape
    starts = group["indptr"][:]
    for start in range(0, count, rows):
        ends = starts[start : start + rows + 1]
        parts = group["data"][ends[0] : ends[-1]], group["indices"][ends[0] : ends[-1]], ends - ends[0]
        yield checked(scipy.sparse.csr_array(parts, shape=(len(ends) - 1, width))).toarray()


def _by_columns(shape: tuple[int, ...], group: Any, rows: int) -> Iterator[np.ndarray]:
    """One that is stored by columns has to be read whole."""
    import scipy.sparse

    names = ("data", "ir", "jc") if "jc" in group else ("data", "indices", "indptr")
    return sparse_array(scipy.sparse.csc_array(tuple(group[name][:] for name in names), shape=shape)).chunks(rows)


def _categories(node: Any, rows: int) -> Iterator[np.ndarray]:
    """AnnData keeps the names beside the codes, and until 0.8 behind a reference."""
    if hasattr(node, "dtype"):
        codes, categories = node, node.file[node.attrs["categories"]]
    else:
        codes, categories = node["codes"], node["categories"]
    names = np.array([*map(value_name, _whole(categories)), ""])  # The code -1 is a gap.
    return (names[part] for part in _plain(codes, rows))


def _enumerated(dataset: Any, rows: int) -> Iterator[np.ndarray]:
    names = {code: name for name, code in dataset.dtype.metadata["enum"].items()}
    return (np.vectorize(names.get, otypes=[object])(part, "") for part in _plain(dataset, rows))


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


def _dataset_kind(node: Any) -> tuple[tuple[int, ...], Read]:
    if "MATLAB_class" in node.attrs:
        return node.shape[-1:] if node.attrs["MATLAB_class"] == b"char" else node.shape[::-1], _matlab
    if type(node.attrs.get("categories")).__name__ == "Reference":
        return node.shape, _categories
    if "enum" in (node.dtype.metadata or ()) and len(node.shape) == 1:
        return node.shape, _enumerated
    return node.shape or (), _plain


def _kind(node: Any) -> tuple[tuple[int, ...], Read] | None:
    """The shape of a data set or group that stands for one array, and how to read it."""
    if hasattr(node, "dtype"):
        return _dataset_kind(node)
    encoding = _text(node, "encoding-type") or _text(node, "h5sparse_format")
    if encoding == "categorical":
        return node["codes"].shape, _categories
    if encoding.startswith("nullable"):
        return node["values"].shape, _masked
    if encoding.startswith(("csr", "csc")):
        shape = tuple(map(int, node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]))
        return shape, partial(_by_rows if encoding.startswith("csr") else _by_columns, shape)
    if "MATLAB_sparse" in node.attrs:
        shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        return shape, partial(_by_columns, shape)
    if _is_10x(node):
        # It is genes by cells, stored by columns, which is the same as cells by genes, stored by rows.
        shape = tuple(map(int, node["shape"][:][::-1]))
        return shape, partial(_by_rows, shape)
    return None


def _is_10x(node: Any) -> bool:
    return not hasattr(node, "dtype") and all(part in node for part in _OF_10X)


def _whole(node: Any) -> np.ndarray:
    kind = _kind(node)
    assert kind is not None
    return np.concatenate(list(kind[1](node, 1 << 20)))


def _genes(node: Any) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in _whole(node)]


def _is_anndata(path: Path, file: Any) -> bool:
    if "obs" not in file or "var" not in file:
        return False
    if "_index" in file["var"].attrs:
        return True
    is_table = not hasattr(file["var"], "dtype") or file["var"].dtype.names is not None
    if is_table and "X" in file:
        raise InputError(
            f"{path} is in the layout of AnnData before 0.7, whose names fedrf does not read. "
            "Save it anew, with anndata.read_h5ad(path).write_h5ad(new_path)."
        )
    return False


class Hdf5File(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        """An array is known by its own name, or by its whole path where two share a name."""
        h5py = optional("h5py", path)

        def chunks(name: str, read: Read, rows: int) -> Iterator[np.ndarray]:
            with h5py.File(path, "r") as file:
                yield from read(file[name], rows)

        def visit(name: str, node: Any) -> None:
            if "pandas_type" in node.attrs:
                raise InputError(f"{path} is a pandas store, which may hold pickles. Save the frame with to_parquet.")
            if is_anndata and name != "X" and not name.startswith(("obs/", "obsm/")):
                return
            if name.startswith(("#", "obs/__categories", *(f"{each}/" for each in found))):
                return
            if kind := _kind(node):
                shape, read = kind
                found[name] = Array(shape, partial(chunks, name, read), columns_of(name, node))
            elif is_anndata and name == "X":
                raise InputError(f"{path}: X is stored in a way that fedrf does not read. Save it anew with anndata.")

        def columns_of(name: str, node: Any) -> list[str]:
            if is_anndata and name == "X":
                return _genes(file["var"][_text(file["var"], "_index")])
            if _is_10x(node):
                return _genes(node["features/id" if "features" in node else "genes"])
            return []

        found: dict[str, Array] = {}
        with h5py.File(path, "r") as file:
            is_anndata = _is_anndata(path, file)
            if "row_attrs" in file and "col_attrs" in file:
                raise InputError(f"{path} is a loom file, whose samples are columns. Convert it to .h5ad.")
            file.visititems(visit)
        uses = Counter(name.rpartition("/")[2] for name in found)
        return {name if uses[own := name.rpartition("/")[2]] > 1 else own: array for name, array in found.items()}
