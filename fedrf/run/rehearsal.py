"""A rehearsal: each source in turn hides its labels and plays the target, in an ordinary run among the sources."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import mean, stdev
from typing import Any, NamedTuple

from torch import nn
from tqdm import tqdm

from fedrf import storage
from fedrf.config import NO_ADAPTATION, ONE_ROUND, REHEARSED, Config
from fedrf.errors import InputError
from fedrf.methods import method_of
from fedrf.once.privacy import Budget
from fedrf.report.facts import bytes_text
from fedrf.run.coordinator import Job, run_for_score
from fedrf.run.engine import Engine, LocalEngine

DELTA = 1e-6  # Every private summary of a rehearsal has this δ.
MOST_TURNS = 8  # With more sources, this many play the target.
_FORMAT = storage.Format("rehearsal")
# For each task, the score by which methods are compared, and the difference that is too small to pay for more bytes.
_MEASURES = {"classification": ("accuracy", 0.25), "regression": ("r2", 0.0025), "multilabel": ("micro_f1", 0.0025)}
_MEASURE_NAMES = {"accuracy": "Accuracy", "r2": "R²", "micro_f1": "F1"}


class Wishes(NamedTuple):
    """What to rehearse. Without ``methods``, those of ``REHEARSED`` that suit the data."""

    methods: Sequence[str] = ()
    epsilons: Sequence[float | str] = ()
    label_range: Sequence[float] | None = None


class Candidate(NamedTuple):
    """A way to train. With an ``epsilon``, every summary is private."""

    config: Config
    epsilon: float | None = None

    def unadapted(self) -> "Candidate":
        """Without adaptation, all methods in rounds that add no layer give one model."""
        if self.config.method != ONE_ROUND and isinstance(method_of(self.config).projection(), nn.Identity):
            return Candidate(replace(self.config, method=NO_ADAPTATION))
        return self._replace(config=replace(self.config, adapt="never"))


def players(sources: Sequence[str]) -> list[str]:
    """The sources that play the target."""
    if len(sources) < 2:
        raise InputError("A rehearsal needs two sources or more: one plays the target, and the others train for it.")
    names = sorted(sources)
    turns = min(len(names), MOST_TURNS)
    return [names[turn * len(names) // turns] for turn in range(turns)]


def _candidates(config: Config, wishes: Wishes) -> list[Candidate]:
    try:
        epsilons = sorted({float(each) for each in wishes.epsilons}, reverse=True)
    except ValueError as error:
        raise InputError(f"--epsilon takes numbers: {error}.") from None
    if not all(0 < epsilon <= 100 for epsilon in epsilons):
        raise InputError("Each --epsilon must be above 0, and at most 100.")
    if epsilons and config.task == "regression" and not wishes.label_range:
        raise InputError("A private summary of a regression needs public bounds on its label: pass --label-range.")
    methods = list(dict.fromkeys([*(wishes.methods or REHEARSED), *([ONE_ROUND] if epsilons else [])]))
    exact = [Candidate(replace(config, method=method)) for method in methods]
    return exact + [Candidate(exact[methods.index(ONE_ROUND)].config, epsilon) for epsilon in epsilons]


def rehearse(job: Job, engine: Engine | None = None, *, wishes: Wishes) -> dict[str, Any]:
    """The forecast as JSON values; docs/methods.md lists the keys. The ``job``'s clients are the sources."""
    names = players(list(job.clients))
    candidates = _candidates(job.config, wishes)
    engine = engine or LocalEngine(job.sites())
    results: dict[tuple[Candidate, str], Mapping[str, Any]] = {}
    skipped = {}

    def run(candidate: Candidate, name: str) -> Mapping[str, Any]:
        budget = None
        if candidate.epsilon is not None:
            # A real summary would be told the classes too. The exact run has named them.
            exact = results[Candidate(candidate.config), name]
            bounds = None if wishes.label_range is None else (wishes.label_range[0], wishes.label_range[1])
            budget = Budget(candidate.epsilon, DELTA, tuple(exact["classes"]), bounds)
        order = replace(job, target=name, config=candidate.config, on_round=None, progress=False)
        return run_for_score(order, list(job.clients), engine, budget)

    with (
        _without_warnings(),
        tqdm(desc="rehearsal", total=len(candidates) * len(names), disable=not job.progress) as bar,
    ):
        for candidate in candidates:
            try:
                for name in names:
                    for each in (candidate, candidate.unadapted()):
                        if (each, name) not in results:
                            results[each, name] = run(each, name)
                    bar.update()
            except InputError as error:
                # The data has passed under the other methods, so it is this one that does not suit it.
                if candidate.config.method != ONE_ROUND or wishes.methods or wishes.epsilons:
                    raise
                skipped[ONE_ROUND] = str(error)
    done = [candidate for candidate in candidates if candidate.config.method not in skipped]
    return forecast(done, names, results) | {"skipped": skipped}


@contextmanager
def _without_warnings() -> Iterator[None]:
    """They would be about a target that is none, dozens of times."""
    logger = logging.getLogger("fedrf")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def forecast(
    candidates: Sequence[Candidate], names: Sequence[str], results: Mapping[tuple[Candidate, str], Mapping[str, Any]]
) -> dict[str, Any]:
    """From the ``results`` of each candidate, and of its unadapted form, with each of ``names`` as the target."""
    measure, negligible = _MEASURES[candidates[0].config.task]

    def scores_of(candidate: Candidate) -> list[float]:
        found = [results[candidate, name]["scores"].get(measure) for name in names]
        if None in found:
            raise InputError(f"{names[found.index(None)]} cannot be scored on its labels. Leave it out with --clients.")
        return found

    lines = []
    for candidate in candidates:
        scores = scores_of(candidate)
        gains = [own - plain for own, plain in zip(scores, scores_of(candidate.unadapted()), strict=True)]
        line: dict[str, Any] = {"method": candidate.config.method, "epsilon": candidate.epsilon}
        line |= {"score": mean(scores), "spread": stdev(scores), "gain": mean(gains), "least_gain": min(gains)}
        line["bytes"] = round(mean(results[candidate, name]["bytes"] for name in names))
        lines.append(line | {"scores": dict(zip(names, scores, strict=True))})
    exact = [line for line in lines if line["epsilon"] is None]
    for line in lines:
        if line["epsilon"] is not None:
            line["cost"] = next(each["score"] for each in exact if each["method"] == ONE_ROUND) - line["score"]
    about = {"format_version": _FORMAT.version, "measure": measure, "turns": list(names)}
    return about | {"methods": lines, "recommended": _recommended(exact, negligible)}


def _recommended(lines: Sequence[Mapping[str, Any]], negligible: float) -> str:
    """The method that sends least, of those that the best one does not surely beat.

    Some sources are hard for every method, so the lead is taken source by source. It counts less its standard error.
    """
    best = max(lines, key=lambda line: line["score"])

    def is_beaten(line: Mapping[str, Any]) -> bool:
        leads = [best["scores"][name] - score for name, score in line["scores"].items()]
        return mean(leads) - stdev(leads) / len(leads) ** 0.5 > negligible

    return min((line for line in lines if not is_beaten(line)), key=lambda line: line["bytes"])["method"]


def lines_of(outcome: Mapping[str, Any]) -> list[str]:
    """The forecast as a table, and the recommendation."""
    digits = 1 if outcome["measure"] == "accuracy" else 3
    table = [["Method", _MEASURE_NAMES[outcome["measure"]], "Gain", "Least gain", "Bytes", ""]]
    for line in outcome["methods"]:
        is_private = line["epsilon"] is not None
        table.append(
            [
                line["method"] + (f", ε = {line['epsilon']:g}" if is_private else ""),
                f"{line['score']:.{digits}f} ± {line['spread']:.{digits}f}",
                f"{line['gain']:+z.{digits}f}",
                f"{line['least_gain']:+z.{digits}f}",
                bytes_text(line["bytes"]),
                f"privacy costs {line['cost']:z.{digits}f}" if is_private else "",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += [f"Left out {method}: {cause}" for method, cause in outcome["skipped"].items()]
    return [
        *lines,
        "",
        f"{len(outcome['turns'])} sources played the target in turn. ± is the deviation between them, and a gain is "
        "over --adapt never.",
        f"Recommended: --method {outcome['recommended']}",
    ]
