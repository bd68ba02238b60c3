"""The arrays in .npy, .npz, .mat and safetensors files, read a few rows at a time."""

import math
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
from fedrf.data.formats.arrays import Array, ArrayFile
from fedrf.errors import InputError, quote, reading


def _slices(array: Any, length: int, rows: int) -> Iterator[Any]:
    return (array[start : min(start + rows, length)] for start in range(0, length, rows))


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
                    yield from map(np.ascontiguousarray, _slices(mapped, shape[0], rows))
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


class NpyFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        arrays = {"x": _npy_array(str(path), lambda: path.open("rb"))}
        if labels := labels_beside(path):
            with reading(labels, ".npy"):
                arrays["y"] = _npy_array(str(labels), lambda: labels.open("rb"))
        return arrays


class NpzFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        @contextmanager
        def member(name: str) -> Iterator[IO[bytes]]:
            with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
                yield stream

        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return {name: _npy_array(f"{path}, array {quote(name)},", partial(member, f"{name}.npy")) for name in names}


class SafetensorsFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        def chunks(name: str, rows: int) -> Iterator[np.ndarray]:
            # Through torch, since NumPy has no bfloat16.
            with safetensors.safe_open(path, "pt") as file:
                tensor = file.get_slice(name)
                for part in _slices(tensor, tensor.get_shape()[0], rows):
                    yield (part.float() if part.is_floating_point() and part.itemsize < 4 else part.clone()).numpy()

        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: Array(tuple(file.get_slice(name).get_shape()), partial(chunks, name)) for name in names}


class MatFile(ArrayFile):
    def arrays(self, path: Path) -> dict[str, Array]:
        """SciPy reads a variable whole. The format holds at most 2 GiB in one."""
        import scipy.io
        import scipy.sparse

        def chunks(name: str, rows: int) -> Iterator[np.ndarray]:
            array = scipy.io.loadmat(path, variable_names=[name])[name]
            if scipy.sparse.issparse(array):
                yield from (part.toarray() for part in _slices(array.tocsr(), array.shape[0], rows))
                return
            if array.dtype == object:
                array = np.array([cell.item() if cell.size else "" for cell in array.ravel()]).reshape(array.shape)
            yield from _slices(array, len(array), rows)

        if scipy.io.matlab.matfile_version(str(path))[0] == 2:
            raise InputError(
                f"{path} is a MATLAB 7.3 (HDF5) file. Save it with save(…, '-v7'), in shards if it is large."
            )
        variables = scipy.io.whosmat(path)
        return {name: Array(shape, partial(chunks, name)) for name, shape, kind in variables if kind != "struct"}
