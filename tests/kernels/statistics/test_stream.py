import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedrf_kernels as fk

from ..formulas import error


@pytest.fixture
def features():
    return fk.RandomFeatures(3, bandwidth=[1.5, 3.0], num_frequencies=64, kernel="matern52", seed=2)


def test_batches_and_merges_equal_one_pass(features):
    x, weights = torch.randn(100, 3), torch.rand(100)
    first, second = fk.Sketch(features).update(x[:30], weights[:30]), fk.Sketch(features).update(x[:0])
    for rows in torch.arange(30, 100).split(9):
        second.update(x[rows], weights[rows])
    merged = first.merge(second)
    assert (first.count, merged.count) == (30, 100)
    assert error(merged.mean, features.sketch(x.double(), weights.double() / weights.sum())) < 1e-6


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("offset", [0, 1e5])
def test_distance_is_the_loss(features, unbiased, offset):
    x, y = torch.randn(50, 3) + offset, torch.randn(70, 3) + offset + 1
    options = {"bandwidth": [1.5, 3.0], "num_frequencies": 64, "kernel": "matern52", "seed": 2, "unbiased": unbiased}
    distance = fk.Sketch(features).update(x).distance(fk.Sketch(features).update(y), unbiased=unbiased)
    assert distance == pytest.approx(float(fk.rf_mmd(x.double(), y.double(), **options)), rel=1e-5)


def test_a_hundred_million_rows_lose_no_accuracy():
    features, x = fk.RandomFeatures(1, bandwidth=1.0, num_frequencies=2), torch.randn(100_000, 1)
    sketch = fk.Sketch(features)
    for _ in range(1000):
        sketch.update(x)
    assert sketch.count == 10**8
    assert error(sketch.mean, features.sketch(x.double())) < 2e-7


def test_a_file_holds_everything(features, tmp_path):
    x = torch.randn(20, 3)
    features.resample()
    sketch = fk.Sketch(features).update(x)
    sketch.metadata["columns"] = "a,b,ü"
    sketch.save(tmp_path / "a.sketch")
    loaded = fk.Sketch.load(tmp_path / "a.sketch")
    assert (loaded.fingerprint, loaded.count, loaded.metadata) == (features.fingerprint, 20, sketch.metadata)
    assert torch.equal(loaded.update(x + 1).mean, sketch.update(x + 1).mean)
    assert [path.name for path in tmp_path.iterdir()] == ["a.sketch"]


def test_a_file_of_format_version_1_opens():
    loaded = fk.Sketch.load(Path(__file__).parents[1] / "release/small.sketch")
    expected = fk.Sketch(fk.RandomFeatures(2, bandwidth=1.5, num_frequencies=4)).update(torch.arange(6.0).view(3, 2))
    assert (loaded.count, loaded.metadata) == (3, {"note": "kept"})
    assert loaded.distance(expected) < 1e-12


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: header.update(format_version="3"), "format version 3"),
        (lambda tensors, header: header.pop("format"), "other tensors"),
        (lambda tensors, header: tensors["features.omega_3"].mul_(2), "fingerprint"),
        (lambda tensors, header: tensors["sum"].fill_(math.nan), "damaged"),
        (lambda tensors, header: tensors.pop("totals"), "totals"),
    ],
)
def test_a_damaged_file_is_refused(features, tmp_path, damage, message):
    path = tmp_path / "a.sketch"
    fk.Sketch(features).update(torch.randn(5, 3)).save(path)
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    damage(tensors, header)
    del header["checksum"]  # As in the first release's files, which must be checked without one.
    path.write_bytes(safetensors.torch.save(tensors, header))
    with pytest.raises(ValueError, match=rf"a\.sketch.*{message}"):
        fk.Sketch.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"a\.sketch"):
        fk.Sketch.load(path)


def test_any_changed_byte_is_refused(tmp_path):
    path = tmp_path / "a.sketch"
    fk.Sketch(fk.RandomFeatures(2, bandwidth=1.0, num_frequencies=2)).update(torch.randn(25, 2)).save(path)
    content, expected = path.read_bytes(), fk.Sketch.load(path)
    for place in range(0, len(content), 3):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        try:
            loaded = fk.Sketch.load(path)
        except ValueError:
            continue
        assert b"checksum" in content[place - 8 : place + 8]  # Only its own name was hit.
        assert loaded.distance(expected) == 0


def test_threads_lose_no_update(features):
    x, sketch, interval = torch.randn(3, 3), fk.Sketch(features), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(sketch.update, [x] * 800))
    finally:
        sys.setswitchinterval(interval)
    assert sketch.count == 2400
    assert error(sketch.mean, fk.Sketch(features).update(x).mean) < 1e-9


@pytest.mark.parametrize("row", [0, 12, 25, 37, 49])
@pytest.mark.parametrize("weighted", [False, True])
def test_one_wild_row_leaves_the_others_their_precision(features, row, weighted):
    x, weights = torch.randn(50, 3), torch.ones(50) if weighted else None
    wild = x.index_fill(0, torch.tensor([row]), 1e12)
    apart = fk.Sketch(features).update(wild, weights).distance(fk.Sketch(features).update(x))
    assert apart <= (2 / 50) ** 2  # No more than replacing one row can do.


def test_different_frequencies_are_refused(features):
    x = torch.randn(5, 3)
    before = fk.Sketch(features).update(x)
    features.resample()
    for method in (before.merge, before.distance):
        with pytest.raises(ValueError, match="different frequencies"):
            method(fk.Sketch(features).update(x))


def test_a_refused_batch_loses_nothing(features):
    x = torch.randn(5, 3)
    sketch = fk.Sketch(features).update(x)
    before = sketch.mean
    x[3, 0] = math.inf
    with pytest.raises(ValueError, match="row 3"):
        sketch.update(x)
    assert torch.equal(sketch.mean, before)
    with pytest.raises(ValueError, match="empty"):
        sketch.distance(fk.Sketch(features))


def gaussian_delta(epsilon, deviation):
    """The least δ of the Gaussian mechanism at sensitivity 1 (Balle and Wang, 2018)."""
    tail = [math.erfc((epsilon * deviation + half / deviation) / 2**0.5) / 2 for half in (-0.5, 0.5)]
    return tail[0] - math.exp(epsilon) * tail[1]


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-9), (1, 1e-6), (20, 1e-3)])
def test_private_noise_is_enough_and_not_much_more(features, epsilon, delta):
    private = fk.Sketch(features).update(torch.randn(400, 3)).privatize(epsilon=epsilon, delta=delta)
    deviation = private.noise_variance**0.5 / (2 / 400)
    assert gaussian_delta(epsilon, deviation) <= delta < gaussian_delta(epsilon, 0.8 * deviation)


def test_private_noise_is_fresh_and_the_distance_is_corrected_for_it(tmp_path):
    features = fk.RandomFeatures(3, bandwidth=2.0, num_frequencies=2048)
    a, b = (fk.Sketch(features).update(torch.randn(300, 3) + shift) for shift in (0, 2))
    releases = []
    for _ in range(2):
        torch.manual_seed(0)
        releases.append(a.privatize(epsilon=1, delta=1e-6))
    releases[0].save(tmp_path / "private")
    private = fk.Sketch.load(tmp_path / "private")
    added = 4096 * private.noise_variance
    assert not torch.equal(private.mean, releases[1].mean)
    # The noise is not seeded; both margins are over six standard deviations.
    assert float((private.mean - a.mean).square().sum()) == pytest.approx(added, rel=0.15)
    assert private.distance(b) == pytest.approx(a.distance(b), abs=0.16 * added)


def test_what_would_void_the_guarantee_is_refused(features, tmp_path):
    x, budget = torch.randn(50, 3), {"epsilon": 1.0, "delta": 1e-6}
    fk.Sketch(fk.RandomFeatures(3, bandwidth=fk.median_bandwidth(x))).update(x).save(tmp_path / "median")
    plain = fk.Sketch(features).update(x)
    private = plain.privatize(**budget)
    for call, message in [
        (lambda: fk.Sketch.load(tmp_path / "median").privatize(**budget), "private data"),
        (lambda: fk.Sketch(features).update(x, torch.rand(50)).privatize(**budget), "equal weights"),
        (lambda: private.update(x), "private"),
        (lambda: private.merge(plain), "plain"),
        (lambda: plain.privatize(epsilon=0, delta=1e-6), "epsilon"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
