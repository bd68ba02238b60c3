"""Time, memory and error of the entries of one case, measured side by side."""

import ctypes
import gc
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Row = dict[str, Any]
FORWARD, BOTH = "forward", "forward+backward"


class NotMeasured(Exception):
    """The entry's row gets this label instead of figures."""


@dataclass
class Entry:
    name: str
    build: Callable[[], Callable[..., Tensor]]
    """Imports and prepares; returns the function of the case's inputs."""
    passes: Sequence[str] = (FORWARD, BOTH)
    same_result: bool = True
    """Whether it computes the case's truth, so that it has an error."""
    capturable: bool = True
    settings: Callable[[], AbstractContextManager[object]] = nullcontext
    facts: Row = field(default_factory=dict)


@dataclass
class Case:
    name: str
    inputs: Sequence[Tensor]
    """Gradients are taken for all of them."""
    entries: Sequence[Entry]
    """The first is ours: ``ratio`` is each entry's time over its time."""
    facts: Row
    truth: Callable[..., Tensor] | None = None
    """Called on the inputs in float64."""
    passes: Sequence[str] = (BOTH,)
    floor_ms: Callable[[str], float] | None = None
    floor_column: str = "limit_share"


def step(function: Callable[..., Tensor], inputs: Sequence[Tensor], direction: str) -> list[Tensor]:
    if direction == FORWARD:
        with torch.no_grad():
            return [function(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    value = function(*leaves)
    return [value.detach(), *torch.autograd.grad(value if value.ndim == 0 else value.square().sum(), leaves)]


def _status_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(call: Callable[[], Sequence[Tensor]], device: torch.device) -> float:
    """MiB in use at the call's peak, beyond what was before and what it returns."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, results = torch.cuda.memory_allocated(device), call()
        peak = torch.cuda.max_memory_allocated(device)
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that stays resident would hide new use.
        Path("/proc/self/clear_refs").write_text("5")
        before, results = _status_bytes("VmRSS"), call()
        peak = _status_bytes("VmHWM")
    else:
        return math.nan
    return max(0, peak - before - sum(result.nbytes for result in results)) / 2**20


@contextmanager
def _failing_allocations(device: torch.device) -> Iterator[None]:
    """Linux kills a process that outgrows memory. Under this limit the allocation fails instead."""
    if sys.platform != "linux" or device.type != "cpu":
        yield
        return
    import resource

    import psutil

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    allowed = _status_bytes("VmData") + int(0.7 * psutil.virtual_memory().available)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed if limits[0] < 0 else min(allowed, limits[0]), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def wall_ms(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1e3 * (time.perf_counter() - start)


def device_ms(call: Callable[[], object]) -> float:
    """The GPU's own time: the call replayed as a CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        call()
    flush, times = torch.empty(2**28, dtype=torch.int8, device="cuda"), []
    for _ in range(25):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()  # Empties the cache, and keeps the card busy while the graph is launched.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times[5:]))


def _label(error: Exception) -> str:
    if isinstance(error, NotMeasured):
        return str(error)
    if isinstance(error, ImportError):
        return f"not installed: {error.name}"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return "out of memory"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:120]}"


def _error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(float((ours.double() - exact).norm() / exact.norm()) for ours, exact in pairs)


def _prepare(case: Case, entry: Entry, direction: str, truth: Sequence[Tensor], row: Row) -> Callable[[], object]:
    """Warm the entry up, and fill in all of its row but the wall time."""
    function, device = entry.build(), case.inputs[0].device

    def call() -> list[Tensor]:
        with entry.settings():
            return step(function, case.inputs, direction)

    start = time.perf_counter()
    results = call()
    row["first_call_s"] = time.perf_counter() - start
    if truth and entry.same_result:
        row["value_error"] = _error(results[:1], truth[:1])
        row["gradient_error"] = _error(results[1:], truth[1:]) if direction == BOTH else None
    del results
    row["peak_mib"] = peak_memory(call, device)
    if device.type == "cuda" and entry.capturable:
        row["device_ms"] = device_ms(call)
    return call


def measure(case: Case, seconds: float) -> Iterator[Row]:
    """A row per entry and pass. Entries take turns, each at least three times, and for about ``seconds``."""
    device = case.inputs[0].device
    truth = step(case.truth, [tensor.double() for tensor in case.inputs], BOTH) if case.truth else []
    for direction in case.passes:
        entries = [entry for entry in case.entries if direction in entry.passes]
        rows = [{"case": case.name, "pass": direction, "entry": e.name, **case.facts, **e.facts} for e in entries]
        calls, times = {}, [list[float]() for _ in entries]
        for index, (entry, row) in enumerate(zip(entries, rows, strict=True)):
            try:
                with _failing_allocations(device):
                    calls[index], row["status"] = _prepare(case, entry, direction, truth, row), "ok"
            except Exception as error:  # A peer may fail in any way; the others still count.
                row["status"] = _label(error)
        for turn in range(2000):
            for index, call in calls.items():
                if turn < 3 or sum(times[index]) < 1e3 * seconds:
                    times[index].append(wall_ms(call, device))
        for index in calls:
            row, (low, median, high) = rows[index], statistics.quantiles(times[index], n=4, method="inclusive")
            row |= {"wall_ms": median, "wall_q1_ms": low, "wall_q3_ms": high, "repeats": len(times[index])}
            if 0 in calls and row["n"] == rows[0]["n"]:
                row["ratio"] = median / rows[0]["wall_ms"]
                if "device_ms" in row and "device_ms" in rows[0]:
                    row["device_ratio"] = row["device_ms"] / rows[0]["device_ms"]
                if case.floor_ms:
                    row[case.floor_column] = case.floor_ms(direction) / row.get("device_ms", median)
        yield from rows
