"""Nothing is lost: whatever ends a run, ``--resume`` ends with the model of an unbroken one."""

import os
import shutil
import signal
import subprocess
import sys
import time
from random import Random

import pytest

from fedrf import folder, storage
from fedrf.federation.server import Server
from tests.support import QUICK, command, patients, refusal, succeed, write_clients

FLAGS = (*QUICK, "--rounds", 6, "--protocol", "II", "--message-loss", 0.2, "--checkpoint-seconds", 0)


def arguments(data, out, *more):
    return ["train", data, "--target", "c", "--out", out, *FLAGS, *more]


def outputs(out):
    return [(out / name).read_bytes() for name in ("model.safetensors", "result.json", "metrics.jsonl")]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("unbroken")
    succeed(*arguments(data, out))
    return out


def interrupt(monkeypatch, data, out, number=signal.SIGINT):
    """Run with a signal in the middle of round 4."""
    close_round = Server.close_round

    def signalled(server, replies):
        if server.round == 3:
            signal.raise_signal(number)
        return close_round(server, replies)

    with monkeypatch.context() as patch:
        patch.setattr(Server, "close_round", signalled)
        return command(*arguments(data, out, "--checkpoint-seconds", 1000))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(tmp_path, data, unbroken, monkeypatch, number):
    outcome = interrupt(monkeypatch, data, tmp_path, number)
    assert outcome.status == 130
    assert "Stopped after round 4 of 6. Go on with --resume." in outcome.err
    assert folder.CHECKPOINT_FORMAT.load(tmp_path / "checkpoint.safetensors")["server"]["round"] == 4
    assert "unfinished" in refusal("predict", tmp_path, data / "c.csv")
    succeed(*arguments(data, tmp_path, "--resume"))
    assert outputs(tmp_path) == outputs(unbroken)


@pytest.mark.ci
def test_a_crash_at_any_write_loses_nothing(tmp_path, data, unbroken, monkeypatch):
    """The folder is copied just before files take their places, which is what a kill would leave at that moment."""
    replace, copies = os.replace, []

    def copying(source, destination):
        copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
        replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        succeed(*arguments(data, tmp_path / "run"))
    assert len(copies) > 20
    monkeypatch.setattr("fedrf.report.page.render", lambda *_: "")  # Drawing would take most of the time.
    for copy in copies:
        succeed(*arguments(data, copy, "--resume"))
        assert outputs(copy) == outputs(unbroken), copy


@pytest.mark.parametrize("room", [500, 10_000, 25_000])
def test_a_full_disk_ends_in_one_line_and_loses_nothing(tmp_path, data, unbroken, room):
    """A limit on the size of a file makes the stored rows, the first checkpoint or a later one fail half-written."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        line = refusal(*arguments(data, tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in line
    assert str(tmp_path) in line
    assert not list(tmp_path.rglob("*.partial"))
    succeed(*arguments(data, tmp_path, "--resume"))
    assert outputs(tmp_path) == outputs(unbroken)


@pytest.mark.ci
def test_a_killed_process_is_resumed(tmp_path, data):
    flags = ("--rounds", 60, "--local-steps", 1)
    killed = arguments(data, tmp_path / "killed", *flags)
    metrics = tmp_path / "killed/metrics.jsonl"
    with subprocess.Popen([sys.executable, "-m", "fedrf", *map(str, killed)]) as process:
        while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 33):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "killed/result.json").exists()
    succeed(*killed, "--resume")
    succeed(*arguments(data, tmp_path / "whole", *flags))
    assert outputs(tmp_path / "killed") == outputs(tmp_path / "whole")


def test_other_settings_or_data_are_refused_by_name(tmp_path, data, unbroken, monkeypatch):
    data, out = shutil.copytree(data, tmp_path / "data"), tmp_path / "run"
    interrupt(monkeypatch, data, out)
    resume = arguments(data, out, "--resume")
    assert "seed was 0 and is now 7" in refusal(*resume, "--seed", 7)
    assert "target was 'c' and is now 'a'" in refusal(*resume, "--target", "a")
    assert "missing was 'refuse' and is now 'mean'" in refusal(*resume, "--missing", "mean")
    content = (data / "b.csv").read_text()
    (data / "b.csv").write_text(content.replace("1", "2", 1))
    assert "the data of b" in refusal(*resume)
    (data / "b.csv").write_text(content)
    (data / "d.csv").write_text(content)
    assert 'new: "d"' in refusal(*resume)
    (data / "d.csv").unlink()
    # The same bytes in another place are the same data.
    succeed(*arguments(data.rename(tmp_path / "moved"), out, "--resume"))
    assert outputs(out) == outputs(unbroken)


def test_a_folder_is_never_overwritten_unasked(tmp_path, data, unbroken):
    out = shutil.copytree(unbroken, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    assert "already holds a run" in refusal(*arguments(data, out))
    bad = write_clients(tmp_path / "bad", {"a": patients().drop(columns="label"), "c": patients()})
    assert "needs labels" in refusal(*arguments(bad, out, "--overwrite"))
    succeed(*arguments(data, out, "--resume"))
    assert outputs(out) == outputs(unbroken)
    succeed(*arguments(data, out, "--overwrite", "--seed", 1))
    assert outputs(out) != outputs(unbroken)
    assert (out / "notes.txt").read_text() == "mine"
    (out / "checkpoint.safetensors").unlink()
    assert "no checkpoint to resume" in refusal(*arguments(data, out, "--resume"))


def test_two_runs_cannot_share_a_folder(tmp_path, data):
    with folder.claim(tmp_path, resume=False, overwrite=False):
        assert "Another run is writing" in refusal(*arguments(data, tmp_path))


def test_a_cache_spares_later_runs_the_reading(tmp_path, data, unbroken, monkeypatch):
    succeed(*arguments(data, tmp_path / "first", "--cache", tmp_path / "cache"))
    monkeypatch.delattr("fedrf.data.formats.tables.TableFile.blocks")
    succeed(*arguments(data, tmp_path / "second", "--cache", tmp_path / "cache"))
    assert outputs(tmp_path / "second") == outputs(unbroken)


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, data):
    newer = storage.Format("checkpoint", (*folder.CHECKPOINT_FORMAT.upgrades, dict))
    newer.save(tmp_path / "checkpoint.safetensors", {})
    line = refusal(*arguments(data, tmp_path, "--resume"))
    assert f"checkpoint.safetensors has format version {newer.version}" in line
    (tmp_path / "checkpoint.safetensors").write_bytes(b"not a checkpoint")
    assert "cannot be read as a fedrf checkpoint" in refusal(*arguments(data, tmp_path, "--resume"))


@pytest.mark.ci
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_model(tmp_path, data):
    flags, random = ("--rounds", 150, "--resume"), Random(0)
    killed = [sys.executable, "-m", "fedrf", *map(str, arguments(data, tmp_path / "killed", *flags))]
    metrics = tmp_path / "killed/metrics.jsonl"
    for _ in range(5):
        before = metrics.exists() and metrics.stat().st_mtime_ns
        with subprocess.Popen(killed) as process:
            while process.poll() is None and before == (metrics.exists() and metrics.stat().st_mtime_ns):
                time.sleep(0.005)
            time.sleep(random.uniform(0, 0.2))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    succeed(*arguments(data, tmp_path / "killed", *flags))
    succeed(*arguments(data, tmp_path / "whole", *flags))
    assert outputs(tmp_path / "killed") == outputs(tmp_path / "whole")
