from itertools import islice

import numpy as np
import pytest
import torch

from fedrf.data import store
from fedrf.data.rows import TensorRows

LENGTH = 10_007
X = np.arange(2 * LENGTH, dtype=np.float32).reshape(-1, 2)
Y = np.arange(LENGTH) * 4 // LENGTH  # Sorted by label.


def stored(folder, pieces=7):
    store.write_store(folder, zip(np.array_split(X, pieces), np.array_split(Y, pieces), strict=True))
    return store.StoredRows(folder, lambda x: x)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A store that counts as large, and as twenty times the memory that shuffling may use."""
    monkeypatch.setattr(store, "SMALL_ROWS", 100)
    monkeypatch.setattr(store, "SHUFFLE_BYTES", 4000)
    return stored(tmp_path)


def test_shuffling_keeps_every_row_with_its_label(large):
    x, y, index = map(torch.cat, zip(*large.scan(999), strict=True))
    order = x[:, 0].argsort()
    assert np.array_equal(x[order], X)
    assert np.array_equal(y[order], Y)
    assert index.tolist() == list(range(LENGTH))


def test_every_batch_of_a_file_sorted_by_label_is_a_fair_sample(large):
    counts = torch.stack([batch.y.bincount(minlength=4) for batch in islice(large.stream(200, 0), 50)])
    assert (counts - 50).abs().max() < 4 * (200 * 0.25 * 0.75) ** 0.5


def test_a_pass_repeats_no_row_and_the_next_has_other_batches(large):
    batches = list(islice(large.stream(100, 3), 200))
    for one_pass in (batches[:100], batches[100:]):
        assert len(torch.cat([batch.index for batch in one_pass]).unique()) == 10_000
    assert len({tuple(batch.index.tolist()) for batch in batches}) == 200
    assert all(torch.equal(batch.x, large.take(batch.index).x) for batch in batches)


@pytest.mark.parametrize("position", [1, 13, 99, 100, 257])
def test_a_stream_resumes_at_any_position(large, position):
    unbroken = islice(large.stream(100, 3), position, position + 20)
    for resumed, expected in zip(large.stream(100, 3, position), unbroken, strict=False):
        assert torch.equal(resumed.x, expected.x)


def test_the_order_does_not_depend_on_how_the_files_were_cut(large, tmp_path):
    assert torch.equal(next(large.scan(LENGTH)).x, next(stored(tmp_path / "other", 31).scan(LENGTH)).x)


def test_a_small_store_gives_the_batches_of_rows_in_memory(tmp_path):
    streams = (rows.stream(64, 5) for rows in (stored(tmp_path), TensorRows(torch.tensor(X), torch.tensor(Y))))
    for ours, theirs in islice(zip(*streams, strict=True), 200):
        assert torch.equal(ours.x, theirs.x)
