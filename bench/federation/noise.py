"""What privacy noise costs the model of ``fedrf-once``, through the commands and with OpenDP's own noise."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bench.federation.leakage import DELTA
from fedrf.cli import main


class NoiseCase(NamedTuple):
    """``targets`` are places among the sorted files; one that is repeated gets fresh noise."""

    folder: str
    targets: tuple[int, ...]
    score: str
    reading: tuple[Any, ...] = ()
    public: tuple[Any, ...] = ()


CASES = [
    NoiseCase("tables/adult", (1, 1), "auroc", ("--label", "income", "--missing", "mean")),
    NoiseCase("activities/table", (0, 4), "accuracy", public=("--classes", *range(19))),
    NoiseCase("isolet", (0,), "accuracy", public=("--classes", *range(26))),
]


def _fedrf(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as told:
        if main([str(argument) for argument in arguments]):
            raise SystemExit(told.getvalue())


def _runs(data: NoiseCase, target: Path, sources: list[Path], scratch: Path) -> Iterator[dict[str, Any]]:
    invitation = scratch / "invitation"
    _fedrf("invite", target, *data.reading, "--out", invitation)
    files: dict[int, list[Path]] = {}
    for epsilon in (0, 8, 1):
        noise = ("--epsilon", epsilon, "--delta", DELTA, *data.public) if epsilon else ()
        files[epsilon] = [scratch / f"{source.stem}-{epsilon}" for source in sources]
        for source, out in zip(sources, files[epsilon], strict=True):
            _fedrf("summarize", source, "--invitation", invitation, *noise, "--out", out)
    choices = {
        "all exact": files[0],
        "all at 8": files[8],
        "all at 1": files[1],
        "two at 1": files[1][:2],
        "two exact": files[0][-2:],
        "two exact, one at 8": [*files[0][-2:], files[8][1]],
        "two exact, one at 1": [*files[0][-2:], files[1][1]],
    }
    for name, summaries in choices.items():
        _fedrf("adapt", target, *summaries, "--invitation", invitation, "--overwrite", "--out", scratch / "run")
        result = json.loads((scratch / "run/result.json").read_text())
        yield {
            "sources": name,
            "score": round(result["target_scores"][data.score], 4),
            "calibration_error": round(result["target_scores"]["calibration_error"], 3),
            "says_swamped": any("swamped" in warning for warning in result["warnings"]),
            "bytes_per_source": sum(path.stat().st_size for path in summaries) // len(summaries),
        }


def measure(root: Path) -> Iterator[dict[str, Any]]:
    for data in CASES:
        paths = sorted((root / data.folder).iterdir())
        for target in (paths[place] for place in data.targets):
            with tempfile.TemporaryDirectory() as scratch:
                for run in _runs(data, target, [path for path in paths if path != target], Path(scratch)):
                    yield {"data": data.folder, "target": target.stem, **run}
