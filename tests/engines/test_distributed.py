import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from bench.federation.processes import Process
from fedrf.engines import distributed, ranks
from fedrf.errors import InputError
from tests.engines.sites import assert_same_model, result_of, rounds_of, train_in_one_process

TORCHRUN = "exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node"
FLAGS = "--target clinic --out out --device cpu --local-steps 5"
LONG = 120  # Rounds: enough that a signal finds the run under way.


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As torchrun's ranks have: over many steps, rounding differences would grow.
    out = train_in_one_process(data, tmp_path_factory.mktemp("unbroken"), rounds=LONG, local_steps=5, device="cpu")
    torch.set_num_threads(threads)
    return out


def rank_of(launch, number):
    (found,) = (child for child in launch.family()[1:] if child.environ().get("RANK") == str(number))
    return found


def launch_on_own_files(tmp_path, files, rounds):
    """Two ranks, each with a data folder in which only the given files can be read."""
    for rank, own in enumerate(files):
        (folder := tmp_path / f"data{rank}").mkdir()
        for name in ("clinic", "north", "south"):
            (folder / f"{name}.csv").write_bytes(b"\0\xff")
        for path in own:
            shutil.copy(path, folder)
    command = f"exec python -m fedrf train data$RANK {FLAGS} --rounds {rounds}"
    return Process(f"{TORCHRUN} 2 --no-python bash -c '{command}'", tmp_path / "log")


@pytest.mark.ci
def test_two_ranks_read_only_their_own_files_and_match_one_process(data, unbroken, tmp_path):
    files = [data / "clinic.csv", data / "south.csv"], [data / "north.csv"]
    output = launch_on_own_files(tmp_path, files, LONG).check()
    assert_same_model(tmp_path / "out", unbroken)
    assert result_of(tmp_path / "out")["traffic"] == result_of(unbroken)["traffic"]
    assert output.count("report.html") == 1


@pytest.mark.ci
def test_one_round_on_two_ranks_matches_one_process(data, tmp_path):
    Process(f"{TORCHRUN} 2 -m fedrf train {data} {FLAGS} --method fedrf-once", tmp_path / "log").check()
    alone = train_in_one_process(data, tmp_path / "alone", method="fedrf-once", local_steps=5, device="cpu")
    assert_same_model(tmp_path / "out", alone, tolerance=1e-2)
    assert result_of(tmp_path / "out")["traffic"] == result_of(alone)["traffic"]


@pytest.mark.parametrize("victim", [1, 0])
@pytest.mark.ci
def test_a_killed_rank_is_restarted_from_the_checkpoint(data, unbroken, tmp_path, victim):
    command = f"{TORCHRUN} 2 --max-restarts 1 -m fedrf train {data} {FLAGS} --rounds {LONG} --checkpoint-seconds 0"
    with Process(command, tmp_path / "log") as launch:
        launch.wait_for(lambda: len(rounds_of(tmp_path / "out")) >= 5, "round 5")
        rank_of(launch, victim).kill()
        assert not (tmp_path / "out/result.json").exists()
        output = launch.check()
    starts = re.findall(rf"(\d+)/{LONG} \[00:00<\?", output)  # Where each attempt's progress bar began.
    assert int(starts[-1]) >= 4
    assert [record["round"] for record in rounds_of(tmp_path / "out")] == list(range(1, LONG + 1))
    assert_same_model(tmp_path / "out", unbroken)


@pytest.mark.ci
def test_ctrl_c_saves_and_the_run_resumes_on_more_ranks_than_clients(data, unbroken, tmp_path):
    command = f"-m fedrf train {data} {FLAGS} --rounds {LONG} --checkpoint-seconds 1000"
    with Process(f"{TORCHRUN} 2 {command}", tmp_path / "log") as launch:
        launch.wait_for(lambda: len(rounds_of(tmp_path / "out")) >= 5, "round 5")
        launch.family()[0].send_signal(signal.SIGINT)
        launch.wait()
    assert f"Stopped after round {len(rounds_of(tmp_path / 'out'))} of {LONG}" in launch.output
    Process(f"{TORCHRUN} 4 {command} --resume", tmp_path / "log").check()
    assert_same_model(tmp_path / "out", unbroken)


@pytest.mark.ci
def test_a_bad_file_on_another_rank_is_named(data, tmp_path):
    with launch_on_own_files(tmp_path, ([data / "clinic.csv", data / "south.csv"], []), 2) as launch:
        assert launch.wait() != 0
    assert "error: data1/north.csv" in launch.output


def test_a_restart_resumes_only_a_checkpoint_of_its_own_launch(tmp_path, monkeypatch):
    store, checkpoint = dist.HashStore(), tmp_path / distributed.CHECKPOINT
    checkpoint.write_text("of an older run")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    assert not distributed._has_own_checkpoint(store, tmp_path)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert not distributed._has_own_checkpoint(store, tmp_path)
    os.utime(checkpoint, (0, 0))
    assert distributed._has_own_checkpoint(store, tmp_path)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")  # As when another machine was replaced.
    assert distributed._has_own_checkpoint(store, tmp_path)


def test_each_attempt_agrees_on_a_fresh_prefix_in_a_used_store():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        first, second = (set(pool.map(lambda rank: ranks._agree_on_prefix(store, rank, 3), range(3))) for _ in range(2))
    assert len(first) == len(second) == 1
    assert first != second


def test_ranks_may_not_share_a_gpu(monkeypatch):
    monkeypatch.setattr(distributed, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert distributed.own_device("cuda") == torch.device("cuda", 1)
    with pytest.raises(InputError, match="needs its own GPU"):
        distributed.own_device("cuda:0")
