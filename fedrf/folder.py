"""A run's folder: the name and format of each file in it, and who may write to it."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedrf import storage
from fedrf.errors import InputError

MODEL, RESULT, REPORT, METRICS = "model.safetensors", "result.json", "report.html", "metrics.jsonl"
CHECKPOINT, CACHE, _LOCK = "checkpoint.safetensors", ".fedrf-cache", ".lock"
FIT_CHECKPOINT = "fit-checkpoint.safetensors"  # Its name lets a folder hold the saved model too.
TRAINED_ROWS = "trained-rows.safetensors"  # It is no part of the model, since it can confirm a guess at a row.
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
_RESULTS = (RESULT, REPORT, METRICS, MODEL)
_OWN = (*_RESULTS, CHECKPOINT, TRAINED_ROWS)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep any other writer out of the folder. One that is new, and has stayed empty, is removed again."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {out}.") from None
    try:
        yield
    finally:
        if is_new and not (out / CHECKPOINT).exists():
            with suppress(OSError):
                (out / _LOCK).unlink(missing_ok=True)
                out.rmdir()
        lock.release()


@contextmanager
def claim(
    out: Path, inputs: Iterable[Path] = (), *, resume: bool, overwrite: bool, resumable: bool = True
) -> Iterator[dict[str, Any] | None]:
    """Hold ``out`` for one run, and give the checkpoint to resume from, if any. Nothing in it is removed yet."""
    _check_inputs(out, inputs)
    # The folder is judged under the lock, or another run could finish in between.
    with locked(out):
        resumes = resume and (out / CHECKPOINT).exists()
        overwrite = overwrite or (resume and (out / _RESTARTED).exists())
        if _visible(out) and not (resumes or overwrite):
            if not resumable:
                raise InputError(f"{out} is not empty. Pass --overwrite or another --out.")
            if (out / CHECKPOINT).exists():
                raise InputError(f"{out} already holds a run. Pass --resume, --overwrite or another --out.")
            raise InputError(f"{out} is not empty, and has no checkpoint to resume. Pass --overwrite or another --out.")
        try:
            storage.clear_partials(out, idle_seconds=60)
            yield CHECKPOINT_FORMAT.load(out / CHECKPOINT) if resumes else None
            if not resumable:
                (out / CHECKPOINT).unlink(missing_ok=True)  # That of the run which this one has replaced.
        finally:
            # The stored rows are as large as the data, and only an unfinished run has use for them.
            if (out / RESULT).exists() or not (out / CHECKPOINT).exists():
                shutil.rmtree(out / CACHE, ignore_errors=True)


def _visible(out: Path) -> list[Path]:
    """Hidden files are all that a run leaves if it ends before its first checkpoint."""
    return [path for path in out.iterdir() if not path.name.startswith(".")] if out.is_dir() else []


def files_of_run(out: Path) -> list[Path]:
    return [out / name for name in _OWN]


def _check_inputs(out: Path, inputs: Iterable[Path]) -> None:
    """A run must not replace its own input. Nor may it share a folder with shards, which would then be passed over."""
    inputs = list(inputs)
    for path in files_of_run(out):
        storage.refuse_input_as_output(path, inputs)
    holds_data = any(path.name not in _OWN for path in _visible(out))
    for path in inputs:
        if path.is_dir() and holds_data and out.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{out} holds data of the input {path}. Pass another --out.")


@contextmanager
def replacing_results(out: Path) -> Iterator[dict[str, Path]]:
    """Give a path for the model, and for each file that describes it. They take their places once all are whole.

    The old result goes first and the new one comes last, so a result.json always belongs to the model beside it.
    """
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        yield {name: stack.enter_context(storage.replacing(out / name)) for name in _RESULTS}
        for name in (RESULT, REPORT, METRICS):
            (out / name).unlink(missing_ok=True)


def restart(out: Path) -> None:
    """Make way for a new run's checkpoint. An earlier run's model stays until a new one takes its place."""
    if _visible(out):
        (out / _RESTARTED).touch()
    (out / CHECKPOINT).unlink(missing_ok=True)


def clear_results(out: Path) -> None:
    """Once a run that replaces another has a checkpoint, the other's result must not mark it as finished."""
    if (out / _RESTARTED).exists():
        for name in (RESULT, REPORT, METRICS, _RESTARTED):
            (out / name).unlink(missing_ok=True)


def metric_lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps({"format_version": METRICS_FORMAT.version} | record) + "\n" for record in records)
