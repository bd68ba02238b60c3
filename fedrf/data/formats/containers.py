"""The arrays in .npy, .npz, .mat, .pt and safetensors files, read a few rows at a time."""

import math
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from fedrf.data.discovery import labels_beside
from fedrf.data.formats.arrays import ArrayFile
from fedrf.data.formats.hdf5 import Hdf5File
from fedrf.data.formats.samples import Array, slices, sparse_array
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, quote, reading

_OF_SPARSE_MATRIX = {"format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets", "_is_array"}


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _npy_array(origin: str, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> Array:
    """``np.load`` can neither stream nor map a member of an archive, so this reads the bytes after the header."""

    def chunks(rows: int) -> Iterator[np.ndarray]:
        with opener() as stream:
            shape, by_column, dtype = _npy_header(stream)
            if dtype.hasobject:
                raise InputError(
                    f"{origin} holds Python objects, which are not safe to load. "
                    "Save it after .astype(float), or .astype(str) for labels."
                )
            if by_column:
                # A data frame's values are saved column by column, so that no row is whole until the end.
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy)
                    copy.flush()
                    mapped = np.memmap(copy, dtype, "r", shape=shape, order="F")
                    yield from map(np.ascontiguousarray, slices(mapped, shape[0], rows))
                return
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            for start in range(0, shape[0], rows):
                count = min(rows, shape[0] - start)
                content = stream.read(count * row_bytes)
                if len(content) < count * row_bytes:
                    raise InputError(f"{origin} is cut short at row {start + len(content) // row_bytes}.")
                yield np.frombuffer(content, dtype).reshape(count, *shape[1:])

    with opener() as stream:
        return Array(_npy_header(stream)[0], chunks)


def _labels_beside(path: Path) -> dict[str, Array]:
    if (labels := labels_beside(path)) is None:
        return {}
    with reading(labels, ".npy"):
        return {"y": _npy_array(str(labels), lambda: labels.open("rb"))}


def _no_labels_beside(path: Path) -> str:
    return f"none are beside it. Save NAME{path.suffix} with NAME_labels.npy, or give --label a column's number."


class NpyFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        return {"x": _npy_array(str(path), lambda: path.open("rb")), **_labels_beside(path)}

    def missing_labels(self, wanted: str) -> str:
        return _no_labels_beside(self.path)


class NpzFile(ArrayFile):
    """NumPy's archive of arrays, or SciPy's of one sparse matrix, which is read whole."""

    def arrays(self, path: Path) -> dict[str, Array]:
        @contextmanager
        def member(name: str) -> Iterator[IO[bytes]]:
            with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
                yield stream

        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        arrays = {name: _npy_array(f"{path}, array {quote(name)},", partial(member, f"{name}.npy")) for name in names}
        self._is_sparse = {"format", "shape", "data"} <= arrays.keys() and arrays["shape"].shape == (2,)
        if not self._is_sparse:
            return arrays
        import scipy.sparse

        others = {name: array for name, array in arrays.items() if name not in _OF_SPARSE_MATRIX}
        return {"x": sparse_array(scipy.sparse.load_npz(path)), **_labels_beside(path), **others}

    def missing_labels(self, wanted: str) -> str:
        return _no_labels_beside(self.path) if self._is_sparse else super().missing_labels(wanted)


def _as_numpy(tensor: Any) -> np.ndarray:
    """NumPy has no bfloat16."""
    tensor = tensor.detach().to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.clone()).numpy()


class TorchFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        """A tensor, a pair of samples and labels, a list of samples or of such pairs, or a dict."""
        import torch

        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is damaged, or holds Python objects, which are not safe to load. "
                'Save tensors alone, as with torch.save({"x": x, "y": y}, path).'
            ) from None
        if isinstance(content, list) and len(content) > 2 and isinstance(content[0], list | tuple):
            content = tuple(map(list, zip(*content, strict=True)))
        if not isinstance(content, dict):
            is_pair = isinstance(content, list | tuple) and len(content) <= 2
            content = dict(zip("xy", content if is_pair else [content], strict=False))

        def array(value: Any) -> Array:
            if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
                value = torch.stack(list(value))
            if isinstance(value, torch.Tensor):
                dense = value.to_dense()
                return Array(tuple(dense.shape), lambda rows: map(_as_numpy, slices(dense, len(dense), rows)))
            plain = np.array(value if isinstance(value, list | tuple) else 0)
            return Array(plain.shape, lambda rows: slices(plain, len(plain), rows))

        return {str(name): array(value) for name, value in content.items()}


class SafetensorsFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        def chunks(name: str, rows: int) -> Iterator[np.ndarray]:
            with safetensors.safe_open(path, "pt") as file:
                tensor = file.get_slice(name)
                yield from map(_as_numpy, slices(tensor, tensor.get_shape()[0], rows))

        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: Array(tuple(file.get_slice(name).get_shape()), partial(chunks, name)) for name in names}


def mat_file(path: Path, options: ReadOptions) -> ArrayFile:
    """MATLAB's version 7.3 is HDF5."""
    import scipy.io

    with reading(path, ".mat"):
        version, _ = scipy.io.matlab.matfile_version(str(path))
    return (Hdf5File if version == 2 else MatFile)(path, options)


class MatFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        """SciPy reads a variable whole. The format holds at most 2 GiB in one."""
        import scipy.io
        import scipy.sparse

        def value_of(cell: np.ndarray) -> Any:
            return "" if not cell.size or (self._public and cell.size > 1) else cell.item()

        def chunks(name: str, rows: int) -> Iterator[np.ndarray]:
            # MATLAB stores an array in the narrowest type that its values allow, which one row can change.
            array = scipy.io.loadmat(str(path), variable_names=[name], mat_dtype=bool(self._public))[name]
            if scipy.sparse.issparse(array):
                yield from sparse_array(array).chunks(rows)
                return
            if array.dtype == object:
                array = np.array(list(map(value_of, array.ravel()))).reshape(array.shape)
            yield from slices(array, len(array), rows)

        variables = scipy.io.whosmat(path)
        return {name: Array(shape, partial(chunks, name)) for name, shape, kind in variables if kind != "struct"}
