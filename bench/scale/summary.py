"""How fast a source makes its summary, beside how fast the same file can merely be read, in CPU seconds."""

import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from fedrf.config import ONE_ROUND, Config
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.once.invitation import InvitationSettings
from fedrf.run.once_steps import Target, summarize_files

# Columns and their type. The first is summed as a table, and the second as wide rows.
KINDS = {"table": (16, np.float32), "wide": (256, np.uint8)}
CLASSES, _BLOCK = 10, 100_000


def _write(path: Path, rows: int, kind: str) -> Path:
    """Noisy classes. One block of rows is repeated, which makes no pass faster."""
    if not path.exists():
        (columns, dtype), random = KINDS[kind], np.random.default_rng(0)
        labels = random.integers(CLASSES, size=_BLOCK)
        block = (random.uniform(60, 80, (CLASSES, columns))[labels] + random.normal(0, 10, (_BLOCK, columns))).astype(
            dtype
        )
        np.save(path.with_name(f"{path.stem}_labels.npy"), np.resize(labels, rows))
        x = np.lib.format.open_memmap(path, "w+", dtype, (rows, columns))
        for start in range(0, rows, _BLOCK):
            x[start : start + _BLOCK] = block[: rows - start]
        x.flush()
    return path


def _timed(target: Path, source: Path) -> dict[str, Any]:
    recipe = InvitationSettings(Config(method=ONE_ROUND), ReadOptions())
    invitation = Target("target", Reader(target, recipe.options), recipe, "cpu").invitation
    files = Reader(source, recipe.options)
    start = time.process_time()
    rows = sum(len(block.values) for block in files.first.blocks(invitation.layout.selection()))
    read = time.process_time()
    summary, _ = summarize_files(invitation, files, "source", "cpu")
    done = time.process_time()
    return {
        "rows": summary.rows,
        "features": invitation.features.width,
        "read_s": round(read - start, 2),
        "summarize_s": round(done - read, 2),
        "read_rows_per_s": round(rows / (read - start)),
        "summarize_rows_per_s": round(rows / (done - read)),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        "summary_bytes": len(summary.encode()),
    }


def measure(folder: Path, rows: int, kind: str) -> Iterator[dict[str, Any]]:
    """At a hundredth of the rows too, to show that memory does not grow. Each step has a process of its own."""
    context = multiprocessing.get_context("spawn")
    for size in (rows // 100, rows):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            target, source = (folder / f"{kind}-{count}.npy" for count in (5000, size))
            if not (target.exists() and source.exists()):
                list(pool.map(_write, (target, source), (5000, size), (kind, kind)))
            yield {"kind": kind, "columns": KINDS[kind][0]} | pool.submit(_timed, target, source).result()
