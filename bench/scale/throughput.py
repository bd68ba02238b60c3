"""Rows per second of the whole loop, with the fused op and with the plain formula in its place."""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf.config import Config
from fedrf.data.discovery import find_clients
from fedrf.data.feed import Feed
from fedrf.federation.server import Server
from fedrf.federation.task import Task
from fedrf.methods import method_of
from fedrf.run.coordinator import Job
from fedrf.run.engine import LocalEngine
from fedrf.run.handshake import Handshake
from fedrf.train import train

BATCH, WIDTH, STEPS = 16_384, 64, 5
ROWS = 2_500_000  # Enough that no row is read twice.
PHASES = ("loading", "sketch_forward", "backward", "other")


def plain_sketch(features: fk.RandomFeatures, x: Tensor, weights: Tensor | None = None) -> Tensor:
    """The formula in eager PyTorch, with the scale folded into Ω and no concatenation of the large matrices."""
    z = x @ (features.omega.float() * features.scale[:, None]).T
    sums = [part.mean(0) if weights is None else weights.t() @ part for part in (z.cos(), z.sin())]
    return torch.cat(sums, -1) / math.sqrt(features.num_frequencies)


def _rounds(data: Path, out: Path, config: Config) -> Iterator[dict[str, Any]]:
    job = Job(clients=find_clients(data)[0], target="target", out=out, config=config)
    sites = Handshake(LocalEngine(job.sites()))
    sites.reach(list(job.clients), job.target, config)
    return train(Server(Task(**sites.agreed["task"]), method_of(config)), sites)


def _evict(folder: Path) -> None:
    """Drop the stored rows from the page cache, so that they come from the disk, as they do when they are many."""
    for path in folder.rglob("*.bin"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _timed_round(rounds: Iterator[dict[str, Any]], sketch: Callable[..., Tensor]) -> dict[str, float]:
    """One round's seconds by phase, and its number of rows."""
    found: dict[str, float] = defaultdict(float)

    def timed(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            found[phase] += time.perf_counter() - start
            found["rows"] += len(result.x) if phase == "loading" else 0
            return result

        return wrapper

    with ExitStack() as stack:
        stack.enter_context(patch.object(Feed, "next", timed("loading", Feed.next)))
        stack.enter_context(patch.object(fk.RandomFeatures, "sketch", timed("sketch_forward", sketch)))
        for name in ("backward", "grad"):
            stack.enter_context(patch.object(torch.autograd, name, timed("backward", getattr(torch.autograd, name))))
        timed("total", next)(rounds)
    return {**found, "other": found["total"] - sum(found[phase] for phase in PHASES)}


def measure(data: Path, out: Path, method: str, repeats: int) -> Iterator[dict[str, Any]]:
    """The two loops alternate round by round, so that both meet the same machine. The first round is not counted."""
    config = Config(
        method=method,
        rounds=repeats + 1,
        local_steps=STEPS,
        batch_size=BATCH,
        feature_dim=WIDTH,
        warmup=0.0,
        wide_columns=1 if method == "fedrf-plus" else Config.wide_columns,  # On a table it takes no sketch's gradient.
        device="cpu",
    )
    sketches = {"fused": fk.RandomFeatures.sketch, "plain": plain_sketch}
    loops = {name: _rounds(data, out, config) for name in sketches}
    _evict(out)  # The fused loop goes first, and so is the one that waits for the disk.
    pairs = [{name: _timed_round(loops[name], sketches[name]) for name in loops} for _ in range(repeats + 1)][1:]
    for name in loops:
        rounds = [pair[name] for pair in pairs]
        rates = [each["rows"] / each["total"] for each in rounds]
        total = sum(each["total"] for each in rounds)
        yield {
            "method": method,
            "sketch": name,
            "batch": BATCH,
            "width": WIDTH,
            "num_frequencies": config.num_frequencies,
            "rows_per_s": round(statistics.median(rates)),
            "slowest": round(min(rates)),
            "fastest": round(max(rates)),
            **{f"{phase}_share": round(sum(each.get(phase, 0) for each in rounds) / total, 3) for phase in PHASES},
            "backend": fk.backend_info("cpu").name,
        }
