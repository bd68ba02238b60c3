import re

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch

from fedrf.data.formats import arrays
from fedrf.errors import InputError
from tests.support import patients, read

X = np.random.default_rng(0).integers(0, 100, (25, 12)).astype(np.float32)
Y = np.arange(25) % 3 + 1


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that every file here is read in several pieces, with a last one of a single row."""
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 8 * 12 * 8)


def npy_pair(path, labels, x=X, y=Y):
    np.save(path, x)
    np.save(path.with_name(labels), y)


WRITERS = {
    "a.npz": lambda path: np.savez(path, x=X, y=Y),
    "compressed.npz": lambda path: np.savez_compressed(path, features=X.astype(np.float16), labels=Y.astype(float)),
    "by-column.npz": lambda path: np.savez_compressed(path, X=np.asfortranarray(X), y=Y[:, None]),
    "big-endian.npz": lambda path: np.savez(path, x=X.astype(">f8"), y=Y.astype(">i4")),
    "extras.npz": lambda path: np.savez(path, codes=X, label=Y.astype(str), paths=Y.astype(object), version=1),
    "padded.npz": lambda path: np.savez(path, x=X[:, :, None, None], y=Y.astype("S")),
    "a.npy": lambda path: npy_pair(path, "a_labels.npy"),
    "X_train.npy": lambda path: npy_pair(path, "y_train.npy", np.asfortranarray(X)),
    # As the SURF features of Office-Caltech10 are published.
    "surf.mat": lambda path: scipy.io.savemat(path, {"fts": X.astype(np.uint8), "labels": Y[:, None].astype(np.uint8)}),
    "sparse.mat": lambda path: scipy.io.savemat(path, {"X": scipy.sparse.csc_array(X), "y": Y}, do_compression=True),
    "cells.mat": lambda path: scipy.io.savemat(path, {"X": X, "y": Y.astype(str).astype(object)[:, None]}),
    "a.safetensors": lambda path: safetensors.torch.save_file(
        {"x": torch.tensor(X).bfloat16(), "y": torch.tensor(Y)}, path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_the_same_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    for path in (tmp_path / name, tmp_path):
        found = read(path)
        assert np.array_equal(found.x, X)
        assert found.labels == list(map(str, Y))


def test_labels_may_be_one_hot_or_a_column(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.eye(3)[Y - 1])
    assert read(tmp_path / "a.npz").labels == list(map(str, Y - 1))
    np.save(tmp_path / "b.npy", np.column_stack([Y, X]))
    found = read(tmp_path / "b.npy", label="0", ignore=("1",))
    assert np.array_equal(found.x, X[:, 1:])
    assert found.labels == list(map(str, Y))


def with_value(value):
    x = X.astype(float)
    x[17, 3] = value
    return x


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": with_value(np.nan), "y": Y}, 'row 17, column "3": the value is missing (NaN)'),
        ({"x": with_value(-np.inf), "y": Y}, 'row 17, column "3": -inf is not finite'),
        ({"x": with_value(1e300), "y": Y}, "too large for float32"),
        ({"x": X, "y": np.where(np.arange(25) == 20, np.nan, Y)}, 'row 20, column "y": the label is missing'),
        ({"x": X, "y": Y[:-1]}, "not one value for each of 25 samples"),
        ({"x": X.T, "y": Y}, "transpose"),
        ({"x": X, "y": X[:, :3]}, "not one-hot"),
        ({"x": X.astype(object), "y": Y}, "holds Python objects"),
        ({"x": X.astype(complex), "y": Y}, "not real numbers"),
        ({"x": X[:0], "y": Y[:0]}, "has no rows"),
        ({"x": X[:, :0], "y": Y}, "hold no values"),
        ({"x": X}, "needs labels"),
        ({"y": Y}, "no matrix of samples"),
        ({"train": X, "test": X, "y": Y}, 'any of "train", "test" could hold the samples'),
        ({"x": np.zeros((25, 5, 6, 7)), "y": Y}, "neither rows of numbers nor images"),
        ({"x": np.zeros((1, 100_001), np.uint8), "y": Y[:1]}, "the limit is 100,000"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=rf"a\.npz.*{re.escape(message)}"):
        read(tmp_path / "a.npz")


def test_the_flag_fills_in_an_array(tmp_path):
    np.savez(tmp_path / "a.npz", x=with_value(np.inf), y=Y)
    assert read(tmp_path / "a.npz", missing="mean").x[17, 3].item() == pytest.approx(np.delete(X[:, 3], 17).mean())


@pytest.mark.parametrize("name", ["a.npz", "compressed.npz", "a.npy", "surf.mat", "a.safetensors", "a.parquet"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.8])
def test_a_file_that_was_cut_short_is_named(tmp_path, name, kept):
    WRITERS.get(name, patients().to_parquet)(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read(path)


def test_a_flipped_bit_in_an_archive_is_noticed(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X, y=Y)
    content = bytearray(path.read_bytes())
    content[600] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="CRC"):
        read(path)
