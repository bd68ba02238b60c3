"""Damaged files, a full disk and runaway numbers end in a message or a repair, never in a wrong answer."""

import csv
import json
import os
import shutil

import pytest
import torch

import fedrf_kernels as fk
from fedrf import storage
from fedrf.errors import InputError
from tests.support import QUICK, patients, refusal, succeed


def test_any_changed_byte_of_a_stored_file_is_noticed_and_one_without_a_checksum_opens(tmp_path):
    kind, path = storage.Format("test"), tmp_path / "file"
    kind.save(path, {"x": torch.ones(3)})
    content = path.read_bytes()
    for place in range(len(content)):
        with pytest.raises(InputError):
            kind.decode(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :], "here")
    for sound in (content, kind.encode({"x": torch.ones(3)})):
        assert kind.decode(sound, "here")["x"].tolist() == [1, 1, 1]


def test_a_damaged_cache_is_made_anew(tmp_path, data):
    command = ("train", data, "--target", "c", *QUICK, "--cache", tmp_path / "cache", "--out")
    succeed(*command, tmp_path / "first")
    cut, zeroed, _ = tmp_path.glob("cache/*/samples.bin")
    os.truncate(cut, 100)
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    os.truncate(next(tmp_path.glob("cache/survey-*.safetensors")), 100)
    assert "is damaged, and is made anew" in succeed(*command, tmp_path / "second").err
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("first", "second")}) == 1


def test_overwrite_on_a_full_disk_keeps_the_model_and_can_be_resumed(tmp_path, data, trained):
    resource = pytest.importorskip("resource")
    out, limits = shutil.copytree(trained, tmp_path / "run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    command = ("train", data, "--target", "c", "--out", out, *QUICK, "--seed", 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        assert "--resume" in refusal(*command, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (out / "model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()
    succeed(*command, "--resume")
    assert json.loads((out / "result.json").read_text())["settings"]["seed"] == 1


def test_diverged_training_names_the_learning_rate(tmp_path, data):
    flags = ("--method", "source-only", "--learning-rate", 1e30)
    assert "smaller learning rate" in refusal("train", data, "--target", "c", "--out", tmp_path, *QUICK, *flags)


def test_a_carriage_return_in_an_id_starts_no_row(tmp_path, trained):
    patients(2).assign(id=["a\r=1+1", "b"]).to_parquet(tmp_path / "a.parquet")
    succeed("predict", trained, tmp_path / "a.parquet", "--id", "id", "--out", tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["id", "a\\r=1+1", "b"]


def test_an_edited_sketch_and_numbers_out_of_range_are_refused(tmp_path, data):
    path, rows = tmp_path / "a.sketch", data / "a.csv"
    succeed("sketch", rows, "--out", path, "--num-frequencies", 8)
    sketch = fk.Sketch.load(path)
    sketch.metadata["fedrf.space"] = json.dumps(json.loads(sketch.metadata["fedrf.space"]) | {"variance": None})
    sketch.save(path)
    assert "cannot be read as a fedrf sketch" in refusal("mmd", path, rows)
    assert "1e30" in refusal("mmd", rows, rows, "--bandwidth", 1e300)
    assert "100,000" in refusal("mmd", rows, rows, "--permutations", 100_001)
