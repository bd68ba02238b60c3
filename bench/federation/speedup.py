"""Two one-thread ranks against one."""

import shlex
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.federation.growth import made_up
from bench.federation.processes import Process

CLIENTS, ROWS, ROUNDS = 16, 20_000, 8
FLAGS = f"--target 0 --rounds {ROUNDS} --local-steps 100 --batch-size 512 --device cpu"


def measure() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "data")).mkdir()
        for client in range(CLIENTS):
            rows = made_up(ROWS, client)
            np.savez(data / f"{client}.npz", x=rows.x.numpy(), y=np.asarray(rows.y))
        for ranks in (1, 2):
            yield {"ranks": ranks, "clients": CLIENTS} | _time(data, Path(scratch, f"out{ranks}"), ranks)


def _time(data: Path, out: Path, ranks: int) -> dict[str, float]:
    """Seconds for the rounds, checkpoints included, and for the whole command."""
    metrics = out / "metrics.jsonl"
    launch = f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    command = f"{launch} -m fedrf train {shlex.quote(str(data))} --out {shlex.quote(str(out))} {FLAGS}"
    start = time.time()
    with Process(command, out.with_suffix(".log")) as run:
        run.wait_for(metrics.exists, "training starts")
        training = time.time()
        run.check()
    return {"rounds_s": round(metrics.stat().st_mtime - training, 2), "command_s": round(time.time() - start, 2)}
