"""``python -m bench.scale PART``. Each part but ``plot`` writes bench/results/scale_PART.csv."""

import argparse
import csv
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench.scale import clients, one_pass, own_loop, stream, summary, throughput
from bench.scale.plot import plot

RESULTS = Path(__file__).parents[1] / "results"


def _data(arguments: argparse.Namespace, scratch: Path, rows: int, format: str) -> Path:
    folder = (arguments.keep or scratch) / f"{format}-{rows}"
    if not folder.exists():
        clients.write_clients(folder.with_suffix(".partial"), rows, format)
        folder.with_suffix(".partial").rename(folder)
    return folder


def _one_pass(arguments: argparse.Namespace, rows: int, format: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        data = _data(arguments, Path(scratch), rows, format)
        size = sum(path.stat().st_size for path in data.iterdir()) >> 20
        return {"format": format, "rows": rows, "files_mib": size} | one_pass.measure(data, Path(scratch, "run"), rows)


def memory(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for format in arguments.formats:
        found = _one_pass(arguments, arguments.rows, format)
        yield {key: value for key, value in found.items() if not key.endswith("_s")}


def passes(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for rows in (arguments.rows // 10, arguments.rows):
        yield _one_pass(arguments, rows, arguments.formats[0])


def loop(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        data = _data(arguments, Path(scratch), throughput.ROWS, arguments.formats[0])
        for method in ("fedrf-adapt", "fedrf-plus"):
            yield from throughput.measure(data, Path(scratch, "run"), method, repeats=5)


def summaries(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield from summary.measure(folder, arguments.rows, arguments.part.removeprefix("summary-"))


def _machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def main() -> None:
    parts: dict[str, Any] = {"memory": memory, "passes": passes, "throughput": loop}
    parts |= {"own-loop": lambda arguments: own_loop.measure(arguments.repeats)}
    parts |= {"stream": lambda arguments: stream.measure(arguments.rows)}
    parts |= {f"summary-{kind}": summaries for kind in summary.KINDS}
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("part", choices=[*parts, "plot"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="of all clients together (default: 10⁷)")
    parser.add_argument("--formats", nargs="+", choices=clients.FORMATS, default=clients.FORMATS)
    parser.add_argument("--keep", type=Path, help="keep the made-up clients in this folder, and use those it has")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing of own-loop (default: 3)")
    arguments = parser.parse_args()
    if arguments.part == "plot":
        plot(RESULTS, RESULTS.parents[1] / "docs/img/scale_loop.png")
        return
    if parts[arguments.part] is summaries:
        if arguments.rows < 10_000:
            parser.error("--rows must be 10,000 or more")
    elif arguments.rows < 1 or arguments.rows % (10 * one_pass.ROWS_PER_ROUND):
        parser.error(f"--rows must be a multiple of {10 * one_pass.ROWS_PER_ROUND:,}, so that a pass is whole rounds")
    if (
        arguments.part not in ("own-loop", "stream")
        and shutil.disk_usage(tempfile.gettempdir()).free < 800 * arguments.rows
    ):
        parser.error(f"{tempfile.gettempdir()} needs {800 * arguments.rows / 1e9:.0f} GB free; set TMPDIR")
    rows = []
    for row in parts[arguments.part](arguments):
        print(", ".join(f"{key} {value}" for key, value in row.items()), flush=True)
        rows.append(row | _machine())
    RESULTS.mkdir(exist_ok=True)
    # Huge pages spare the plain formula most of its page faults.
    allocator = "_huge_pages" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else ""
    with (RESULTS / f"scale_{arguments.part.replace('-', '_')}{allocator}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
