"""What a command writes destroys nothing and fits together, and what a user's names hold stays text."""

import json
import os
import re
import shutil
from itertools import count

import numpy as np
import pytest
from torch import nn

from fedrf import folder, storage
from fedrf.cli import summarize as summarize_command
from fedrf.model import network
from fedrf.model.backbones import Backbone, Pixels
from fedrf.once import network as once_network
from fedrf.run import handshake, once_steps
from tests.bad_data.sites import relabel, sign, sites
from tests.support import command, refusal, succeed, write_clients

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    write_clients(root / "data", sites(sign))
    for line in (
        "invite data/t.csv --num-frequencies 4 --out invitation",
        "summarize data/a.csv --invitation invitation --out a",
        "summarize data/b.csv --invitation invitation --out b",
        "adapt data/t.csv a --out run",
        "sketch data/a.csv --num-frequencies 4 --out sketch",
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(root)
            succeed(*line.split())
    (root / "flags.toml").write_text("")
    return root


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "here"))
    os.symlink("data/a.csv", "link.csv")
    return tmp_path / "here"


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    "line",
    [
        "invite data/t.csv --out data/t.csv",
        "invite data --out data/b.csv",
        "invite data/t.csv --config flags.toml --out flags.toml",
        "summarize data/a.csv --invitation invitation --out data/../data/a.csv",
        "summarize link.csv --invitation invitation --out data/a.csv",
        "summarize data/a.csv --invitation invitation --out invitation",
        "predict run data/t.csv --out data/t.csv",
        "predict run data/t.csv --out run/model.safetensors",
        "sketch data/a.csv --out data/a.csv",
        "sketch data/b.csv --like sketch --out sketch",
        "adapt data/t.csv run/result.json --out run",
        "adapt data a --out data",
    ],
)
def test_no_command_writes_over_its_input(here, line):
    if "result.json" in line:
        shutil.copy("a", "run/result.json")
    before = contents(here)
    assert re.search("is an input of this command|holds data of the input", refusal(*line.split(), "--overwrite"))
    assert contents(here) == before


def test_a_run_does_not_take_the_folder_of_a_client(train, data):
    frames = sites(sign)
    write_clients(data / "b", {"part": frames.pop("b")})
    assert "holds data of the input" in train(frames, "--out", data / "b").error


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
def test_two_commands_cannot_write_one_file(here, overwrite):
    with storage.output(here / "out", list, overwrite=False) as partial:
        line = refusal("summarize", "data/a.csv", "--invitation", "invitation", "--out", "out", *overwrite)
        partial.write_text("first")
    assert ("Another command is writing" in line, (here / "out").read_text()) == (True, "first")
    assert not list(here.glob(".*"))


def test_a_file_that_appears_meanwhile_is_not_replaced(here, monkeypatch):
    summarize = summarize_command.summarize_files

    def overtaken(*arguments, **options):
        (here / "out").write_text("first")
        return summarize(*arguments, **options)

    monkeypatch.setattr(summarize_command, "summarize_files", overtaken)
    assert "out exists" in refusal("summarize", "data/a.csv", "--invitation", "invitation", "--out", "out")
    assert (here / "out").read_text() == "first"


def test_a_run_that_finishes_just_before_another_takes_the_folder_is_not_replaced(here, monkeypatch):
    locked = folder.locked

    def overtaken(out):
        shutil.copytree("run", out)
        return locked(out)

    monkeypatch.setattr(folder, "locked", overtaken)
    assert "not empty" in refusal("adapt", "data/t.csv", "b", "--out", "other")


def test_a_full_disk_leaves_the_old_model_with_its_result(here):
    resource = pytest.importorskip("resource")
    before, limits = contents(here), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[here / "run/model.safetensors"]) + 500, limits[1]))
    try:
        line = refusal("adapt", "data/t.csv", "b", "--out", "run", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in line
    assert contents(here) == before


def test_at_no_moment_does_a_result_stand_beside_another_runs_model(train, data, monkeypatch):
    def pair():
        paths = [data.parent / "run" / name for name in ("result.json", "model.safetensors")]
        return tuple(path.read_bytes() for path in paths) if paths[0].exists() else None

    train(sites(sign))
    seen, old, replace = [], pair(), os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), seen.append(pair()))[0])
    train(sites(lambda frame: 1 - sign(frame)))
    assert set(seen) - {old, None} == {pair()}


def test_control_characters_reach_no_page_terminal_or_csv(train, data):
    odd = relabel({0: "a\x1b[2J", 1: "b\x07\u202e"})
    frames = {name: odd(frame).rename(columns={"v": "v\x1b]0;"}) for name, frame in sites(sign).items()}
    frames["b\x1b[31m"] = frames.pop("b")
    run, out = train(frames), data.parent / "run"
    frames["t"].assign(id="\x9b1m").to_csv(rows := data.parent / "\x1b.csv", index=False)
    texts = [run.said, (out / "report.html").read_text()]
    for line in (
        ["predict", out, rows, "--id", "id"],
        ["evaluate", out, rows],
        ["predict", out, rows, "--out", f"{rows}2"],
    ):
        texts += command(*line)[1:]
    assert not [found for text in texts for found in CONTROL.findall(text)]
    assert "a\\x1b[2J" in texts[1]
    assert "p_a\\x1b[2J" in texts[2]
    assert json.loads((out / "result.json").read_text())["classes"][0] == "a\x1b[2J"


def test_a_site_whose_backbone_has_other_weights_is_refused(train, data, monkeypatch):
    built = count()

    def backbone(config, pretrained=True):
        layer = nn.Linear(3, 3)
        nn.init.constant_(layer.weight, next(built))
        nn.init.zeros_(layer.bias)
        return Backbone(nn.Sequential(Pixels((0.5,) * 3, (1,) * 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer), None)

    for module in (network, once_network):
        monkeypatch.setattr(module, "build_backbone", backbone)
    for module in (handshake, once_steps):
        monkeypatch.setattr(module, "image_size", lambda name: 4)
    for seed, name in enumerate("at"):
        np.savez(data / name, x=np.random.default_rng(seed).integers(256, size=(24, 4, 4), dtype="u1"), y=[0, 1] * 12)
    assert re.search("other weights at a|are not those of the invitation", train(None, "--backbone", "resnet18").error)
