"""A run's folder: the name and format of each file in it, and who may write to it."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedrf import storage
from fedrf.errors import InputError

MODEL, RESULT, REPORT, METRICS = "model.safetensors", "result.json", "report.html", "metrics.jsonl"
CHECKPOINT, CACHE, _LOCK = "checkpoint.safetensors", ".fedrf-cache", ".lock"
_RESTARTED = ".restarted"  # The checkpoint of the run before is gone, and the new run has none yet.
SITE, SITE_LOCK = "site.safetensors", ".site.lock"  # A Flower node keeps its state here between messages.


def _name_the_phase(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """In version 1, only the keys of the findings showed where a run stood."""
    server = checkpoint["server"]
    marks = {"warnings": "done", "distances_before": "adapt", "rows": "warm-up"}
    phase = next((phase for key, phase in marks.items() if key in server["findings"]), "start")
    server.update(phase=phase, due=server.pop("overdue"))
    return checkpoint


CHECKPOINT_FORMAT = storage.Format("checkpoint", (_name_the_phase,))
MODEL_FORMAT, SITE_FORMAT = storage.Format("model"), storage.Format("site")
RESULT_FORMAT, METRICS_FORMAT = storage.Format("result"), storage.Format("metrics")


@contextmanager
def claim(out: Path, *, resume: bool, overwrite: bool, resumable: bool = True) -> Iterator[dict[str, Any] | None]:
    """Hold ``out`` for one run, and give the checkpoint to resume from, if any. Nothing in it is removed yet."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    resumes = resume and (out / CHECKPOINT).exists()
    overwrite = overwrite or (resume and (out / _RESTARTED).exists())
    # Hidden files are all that a run leaves if it ends before its first checkpoint.
    if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()) and not (resumes or overwrite):
        if not resumable:
            raise InputError(f"{out} is not empty. Pass --overwrite or another --out.")
        if (out / CHECKPOINT).exists():
            raise InputError(f"{out} already holds a run. Pass --resume, --overwrite or another --out.")
        raise InputError(f"{out} is not empty, and has no checkpoint to resume. Pass --overwrite or another --out.")
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {out}.") from None
    try:
        storage.clear_partials(out, idle_seconds=60)
        yield CHECKPOINT_FORMAT.load(out / CHECKPOINT) if resumes else None
        if not resumable:
            (out / CHECKPOINT).unlink(missing_ok=True)  # That of the run which this one has replaced.
    finally:
        # The stored rows are as large as the data, and only an unfinished run has use for them.
        if (out / RESULT).exists() or not (out / CHECKPOINT).exists():
            shutil.rmtree(out / CACHE, ignore_errors=True)
        lock.release()
        if is_new and not (out / CHECKPOINT).exists():
            with suppress(OSError):
                (out / _LOCK).unlink(missing_ok=True)
                out.rmdir()


def restart(out: Path) -> None:
    """Make way for a new run's checkpoint. An earlier run's model stays until a new one takes its place."""
    if any(not path.name.startswith(".") for path in out.iterdir()):
        (out / _RESTARTED).touch()
    (out / CHECKPOINT).unlink(missing_ok=True)


def clear_results(out: Path) -> None:
    """Once a run that replaces another has a checkpoint, the other's result must not mark it as finished."""
    if (out / _RESTARTED).exists():
        for name in (RESULT, REPORT, METRICS, _RESTARTED):
            (out / name).unlink(missing_ok=True)


def metric_lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps({"format_version": METRICS_FORMAT.version} | record) + "\n" for record in records)
