"""``fedrf sketch`` and ``fedrf mmd``."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fedrf_kernels as fk
from fedrf.compare import space
from tests.support import patients, refusal, succeed

PRIVATE = ("--epsilon", 1, "--delta", 1e-6)
FEW = ("--num-frequencies", 64)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients(300, 0).to_csv("a.csv")
    patients(200, 1).iloc[:, ::-1].to_parquet("same.parquet")
    patients(200, 2, shift=3).to_csv("shifted.csv")
    random = np.random.default_rng(0)
    np.save("x.npy", random.normal(size=(400, 3)))
    np.save("z.npy", random.normal(size=(300, 3)) + 1)


def mmd(*arguments):
    return json.loads(succeed("mmd", *arguments, "--json").out)


def test_the_p_value_tells_a_shift_from_chance():
    assert mmd("a.csv", "shifted.csv")["p_value"] == 0.001
    assert mmd("a.csv", "same.parquet")["p_value"] > 0.05
    assert mmd("a.csv", "a.csv")["mmd"] == 0
    assert "p-value  0.01, from 99 permutations\n" in succeed("mmd", "a.csv", "shifted.csv", "--permutations", 99).out


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_given_bandwidth_is_in_the_datas_units_wherever_the_data_lies(offset):
    x, z = np.load("x.npy"), np.load("z.npy")
    expected = fk.rf_mmd(torch.tensor(x), torch.tensor(z), bandwidth=2.0).item()
    np.save("x.npy", x + offset)
    np.save("z.npy", z + offset)
    assert mmd("x.npy", "z.npy", "--bandwidth", 2)["mmd"] == pytest.approx(expected, rel=1e-3)
    for name in "xz":
        succeed("sketch", f"{name}.npy", "--bandwidth", 2, "--out", name)
    assert mmd("x", "z")["mmd"] == pytest.approx(expected, rel=1e-3)


def test_a_bandwidth_far_from_the_datas_scale_is_warned_about():
    assert "Rows lie about 2.7" in succeed("mmd", "x.npy", "z.npy", "--bandwidth", 2000, *FEW).err
    assert not succeed("mmd", "x.npy", "z.npy", "--bandwidth", 2, *FEW).err


def test_large_data_is_tested_on_a_fair_sample_and_measured_whole(monkeypatch):
    whole = mmd("x.npy", "z.npy", "--bandwidth", 2)
    monkeypatch.setattr(space, "TESTED_ROWS", 100)
    sampled = mmd("x.npy", "z.npy", "--bandwidth", 2)
    assert (sampled["mmd"], sampled["tested_rows"]) == (whole["mmd"], [100, 100])
    np.save("sorted.npy", sorted(np.load("x.npy").tolist()))
    assert mmd("x.npy", "sorted.npy")["p_value"] > 0.05


def test_two_organisations_measure_their_distance_from_sketches():
    succeed("sketch", "a.csv", "--out", "a.safetensors")
    for name in ("same.parquet", "shifted.csv"):
        succeed("sketch", name, "--like", "a.safetensors", "--out", f"{name}.sketch")
    near, far = mmd("a.safetensors", "same.parquet.sketch"), mmd("a.safetensors", "shifted.csv.sketch")
    assert far["mmd"] > 10 * near["mmd"]
    assert (far["p_value"], far["rows"]) == (None, [300, 200])
    assert mmd("shifted.csv", "a.safetensors")["mmd"] == pytest.approx(far["mmd"])


def test_sketches_made_in_other_ways_are_not_compared():
    for name, data, *flags in [
        ("a", "a.csv"),
        ("b", "shifted.csv"),
        ("scaled-x", "x.npy", "--bandwidth", 2, "--scaling", "standard"),
        ("scaled-z", "z.npy", "--bandwidth", 2, "--scaling", "standard"),
        ("x", "x.npy", "--bandwidth", 2),
        ("named", "a.csv", "--bandwidth", 2, "--ignore", "ward"),
    ]:
        succeed("sketch", data, "--out", name, *flags)
    assert "different frequencies or bandwidths. Make one of them with --like" in refusal("mmd", "a", "b")
    assert "different scaling" in refusal("mmd", "scaled-x", "scaled-z")
    assert "does not have the columns" in refusal("mmd", "x", "named")
    assert "does not have the columns" in refusal("sketch", "x.npy", "--like", "a", "--out", "new")
    assert "leave out --seed" in refusal("sketch", "a.csv", "--like", "a", "--seed", 1, "--out", "new")
    assert "a exists" in refusal("sketch", "a.csv", "--out", "a")


def test_a_sketch_saved_from_python_is_understood():
    features = fk.RandomFeatures(3, bandwidth=2.0)
    fk.Sketch(features).update(torch.tensor(np.load("x.npy"))).save("python.sketch")
    assert mmd("python.sketch", "z.npy")["mmd"] == pytest.approx(mmd("x.npy", "z.npy", "--bandwidth", 2)["mmd"], 1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_infinity_is_refused_by_row(value):
    x = np.load("x.npy")
    x[123, 1] = value
    np.save("x.npy", x)
    assert 'x.npy, row 123, column "1"' in refusal("mmd", "z.npy", "x.npy")
    assert 'x.npy, row 123, column "1"' in refusal("sketch", "x.npy", "--out", "new")


def test_a_private_sketch_has_fresh_noise_and_carries_nothing_fitted():
    pytest.importorskip("opendp")
    for name in ("one", "two"):
        succeed("sketch", "x.npy", "--bandwidth", 2, *FEW, *PRIVATE, "--out", name)
    one, two = fk.Sketch.load("one"), fk.Sketch.load("two")
    assert not torch.equal(one.mean, two.mean)
    carried = json.loads(one.metadata["fedrf.space"])
    assert carried["mean"] is carried["variance"] is carried["fitted_to"] is None
    found = mmd("one", "z.npy")
    assert found["private"]
    # The noise moves the distance by about 0.03.
    assert found["mmd"] == pytest.approx(mmd("x.npy", "z.npy", "--bandwidth", 2, *FEW)["mmd"], abs=0.2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "a bandwidth taken from the data"),
        (("--bandwidth", 2, "--scaling", "standard"), "scaling taken from the data"),
        (("--bandwidth", 2), 'the list of categories in "ward"'),
        (("--bandwidth", 2, "--ignore", "ward", "--missing", "mean"), "the data's own means"),
    ],
)
def test_a_private_sketch_takes_nothing_from_its_data(flags, cause):
    line = refusal("sketch", "a.csv", *PRIVATE, *flags, "--out", "new")
    assert f"{cause} would void the guarantee" in line


def test_like_cannot_bring_back_what_was_fitted_to_the_private_data():
    pytest.importorskip("opendp")
    succeed("sketch", "a.csv", *FEW, "--out", "a")
    succeed("sketch", "shifted.csv", "--like", "a", *PRIVATE, "--out", "b")
    patients(300, 0)[::-1].to_parquet("a-again.parquet")
    for like in ("a", "b"):
        assert "this same data" in refusal("sketch", "a-again.parquet", "--like", like, *PRIVATE, "--out", "new")
    assert "needs both" in refusal("sketch", "a.csv", "--like", "b", "--epsilon", 1, "--out", "new")


def test_orthogonal_sampling_reaches_the_test_and_the_sketches():
    random = np.random.default_rng(0)
    x, z = random.normal(size=(100, 64)), random.normal(size=(100, 64)) + 1
    np.save("x.npy", x)
    np.save("z.npy", z)
    kernel = ("--bandwidth", 9, "--sampling", "orthogonal")
    expected = fk.rf_mmd(torch.tensor(x), torch.tensor(z), bandwidth=9.0, sampling="orthogonal").item()
    found = mmd("x.npy", "z.npy", *kernel)
    assert (found["sampling"], found["p_value"], found["mmd"]) == ("orthogonal", 0.001, pytest.approx(expected, 1e-4))
    assert "orthogonal" in succeed("sketch", "x.npy", *kernel, "--out", "x").out
    succeed("sketch", "z.npy", "--like", "x", "--out", "z")
    assert mmd("x", "z")["mmd"] == pytest.approx(expected, 1e-4)
    succeed("sketch", "z.npy", "--bandwidth", 9, "--out", "plain")
    assert "x has orthogonal sampling, and plain independent" in refusal("mmd", "x", "plain")
    assert Path("x").stat().st_size < 64 * 1024 < Path("plain").stat().st_size, "only the plain one carries Ω"
    pytest.importorskip("opendp")
    succeed("sketch", "z.npy", *kernel, *FEW, *PRIVATE, "--out", "private")
    assert mmd("private", "x.npy").items() >= {"private": True, "sampling": "orthogonal"}.items()
