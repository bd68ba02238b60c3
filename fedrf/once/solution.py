"""The target's last step: from summaries, in any order, to a model."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedrf.data.formats.cells import natural
from fedrf.data.options import MAX_CLASSES
from fedrf.data.schema import class_notes
from fedrf.errors import InputError, gather, listing, quote, reading
from fedrf.evaluation.priors import Priors
from fedrf.federation.findings import LARGE_CHANGE, MOST_CLIENTS_COMPARED
from fedrf.once import discriminant, least_squares
from fedrf.once.checks import chance_notes, left_out_scores, shifts_of
from fedrf.once.features import Features, TableFeatures
from fedrf.once.fitting import NEIGHBOUR_ROWS, Fit
from fedrf.once.invitation import Invitation
from fedrf.once.packing import NOISE_DEVIATIONS, pick
from fedrf.once.summary import Summary
from fedrf.once.vector_sums import SIDE_WEIGHT


class Solution(NamedTuple):
    """``findings`` are JSON values, under the keys of result.json."""

    fit: Fit
    classes: list[str]
    findings: dict[str, Any]


class _Source(NamedTuple):
    sums: Any
    losses: Tensor | None
    privacy: list[dict[str, float] | None]


def other_invitation(origin: str, summary: Summary, digest: str) -> str:
    return f"{origin} answers another invitation ({summary.invitation[:8]}, not {digest[:8]})."


def _refuse_duplicates(summaries: Mapping[str, Summary], sums: Mapping[str, Any]) -> None:
    for (first, a), (second, b) in combinations(summaries.items(), 2):
        doubt = NOISE_DEVIATIONS / SIDE_WEIGHT * ((a.noise + b.noise) * len(a.classes)) ** 0.5
        if a.classes == b.classes and a.rows == b.rows and a.noise == b.noise and sums[first].resembles(sums[second]):
            raise InputError(f"{second} is a duplicate of {first}: they sum the same rows. Leave one out.")
        if doubt and (a.name, a.shard_of) == (b.name, b.shard_of) and abs(a.rows - b.rows) <= doubt:
            raise InputError(
                f"{second} seems to be a duplicate of {first}: both are of {quote(a.name)}, with about as many rows. "
                "Leave one out, or have one source pass another --name."
            )


def _sources(
    invitation: Invitation, summaries: Mapping[str, Summary], also: Sequence[str]
) -> tuple[dict[str, _Source], list[str]]:
    """Each source's sums over the classes of all, in an order that only the sums decide."""
    sums: dict[str, Any] = {}
    for origin, summary in summaries.items():
        if summary.invitation != invitation.digest:
            raise InputError(other_invitation(origin, summary, invitation.digest) + " Have it made anew.")
        with reading(origin, "a fedrf summary"):
            sums[origin] = summary.unpacked(invitation)
    _refuse_duplicates(summaries, sums)
    classes = sorted({name for summary in summaries.values() for name in summary.classes}, key=natural)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"The sources have {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
    if len(classes) == 1 and invitation.task == "classification":
        raise InputError(f"The sources have only the class {listing(classes)}. Training needs two or more.")
    classes = sorted({*classes, *also}, key=natural)

    names = [summary.shard_of or summary.name for summary in summaries.values()]
    features, noisy = invitation.features, any(summary.noise for summary in summaries.values())
    parts: dict[str, list[_Source]] = {}
    for origin, summary in sorted(summaries.items(), key=lambda item: item[1].digest):
        own = {name: place for place, name in enumerate(summary.classes)}
        places = torch.tensor([own.get(name, -1) for name in classes])
        part, losses = sums.pop(origin).relabelled(places), None if noisy else summary.losses
        if isinstance(features, TableFeatures):
            part, losses = (
                part.leading(features.additive if noisy else features.width),
                losses if losses is None else pick(losses, places, 2),
            )
        name = summary.shard_of or (summary.name if names.count(summary.name) == 1 else origin)
        parts.setdefault(name, []).append(_Source(part, losses, [summary.privacy]))
    return {name: reduce(_merged, shards) for name, shards in parts.items()}, classes


def _merged(a: _Source, b: _Source) -> _Source:
    share = b.sums.rows / (a.sums.rows + b.sums.rows)
    losses = None if a.losses is None or b.losses is None else a.losses.lerp(b.losses, share)
    return _Source(a.sums.merge(b.sums), losses, a.privacy + b.privacy)


@torch.no_grad()
def solve(
    invitation: Invitation,
    summaries: Mapping[str, Summary],
    rows: Tensor,
    target: str,
    count: int,
    also: Sequence[str] = (),
) -> Solution:
    """``rows`` is a sample of the target's ``count``. The model has an output for the classes ``also`` too.

    ``summaries`` are keyed by what errors should call them.
    """
    sources, classes = _sources(invitation, summaries, also)
    features, task, sums = invitation.features, invitation.task, [source.sums for source in sources.values()]
    losses, x = next(iter(sources.values())).losses, features(rows[:NEIGHBOUR_ROWS])
    chosen_by = (
        "leaving sources out" if len(sums) > 1 else "the sums alone" if losses is None else "folds of the source"
    )
    if isinstance(features, TableFeatures):
        losses = least_squares.held_out_losses(sums, features) if len(sums) > 1 else losses
        fit = least_squares.fit(sums, losses, features, rows, task)
    else:
        fit = discriminant.fit(sums, discriminant.held_out_losses(sums) if len(sums) > 1 else losses, x)

    by_source = {origin: set(summary.classes) for origin, summary in sorted(summaries.items())}
    warnings = gather(class_notes(by_source)) if task != "regression" else []
    if task == "multilabel":
        warnings += gather(
            f"{origin}: it never has the label {listing(lacking)}, so its rows count as being without."
            for origin, own in by_source.items()
            if (lacking := [name for name in classes if name not in own])
        )
    changed = float((fit.before(x).argmax(1) != fit.after(x).argmax(1)).float().mean())
    if changed > LARGE_CHANGE:
        warnings.append(
            f"Adaptation changed {changed:.0%} of the target's predictions. That may be a large gain or a large "
            "loss: label a few rows."
        )
    counts, total = torch.stack([each.counts for each in sums]).sum(0).clamp(min=0), sum(each.rows for each in sums)
    weights = dict(zip(sources, fit.weights.tolist(), strict=True))
    target += " (the target)" * (target in sources)
    checks = dict[str, Any](shifted_columns=[], left_out={})
    if isinstance(features, TableFeatures):
        tables = {name: source.sums for name, source in sources.items()}
        checks["shifted_columns"], notes = shifts_of(invitation.layout, features, tables, target, rows)
        checks["left_out"] = left_out_scores(tables, features, fit.penalties)
        warnings += notes + chance_notes(checks["left_out"], tables, losses)
    findings = {
        "rounds": 1,
        "rows": {name: round(sources[name].sums.rows) for name in sorted(sources)} | {target: count},
        **_distances(features, sources, target, x),
        "distances": {},
        "source_mix": None if task == "regression" else (counts / total).tolist(),
        "target_mix": None,
        "changed_predictions": changed if task == "classification" else None,
        "holdout": None,
        **checks,
        "one_round": {
            "task": task,
            "features": len(sums[0].x) if isinstance(features, TableFeatures) else features.width,
            "penalties": fit.penalties,
            "chosen_by": chosen_by,
            "adaptation": fit.step,
            "source_weights": dict(sorted(weights.items())),
            "privacy": {name: _weakest(sources[name].privacy) for name in sorted(sources)},
        },
        "warnings": warnings,
    }
    return Solution(fit, classes, findings)


def priors_of(found: Mapping[str, Any], task: str) -> Priors | None:
    return Priors("sources", found["source_mix"], found["target_mix"]) if task == "classification" else None


def history_of(found: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The record of the only round, with the keys that other methods' rounds have."""
    distances = list(found["distances_before"].values())
    record = {"round": 1, "phase": "adapt", "answered": len(found["rows"]), "source_loss": None, "target_loss": None}
    return [record | {"mmd": sum(distances) / len(distances) if distances else None, "traffic": found["traffic"]}]


def _weakest(promises: list[dict[str, float] | None]) -> dict[str, float] | None:
    """Shards share no row, so a source has the weakest of their guarantees."""
    kept = [promise for promise in promises if promise]
    return {key: max(each[key] for each in kept) for key in ("epsilon", "delta")} if kept == promises else None


def _distances(features: Features, sources: Mapping[str, _Source], target: str, x: Tensor) -> dict[str, Any]:
    """RF-MMD between the clients, from the sketches among their sums."""
    sums = {name: sources[name].sums for name in sorted(sources) if not sources[name].sums.noise}
    if isinstance(features, TableFeatures):
        means = {target: x.mean(0).double()} | {name: each.x for name, each in sums.items()}
        sketches = {name: features.sketch(mean) for name, mean in means.items() if len(mean) == features.width}
    else:
        sketches = {target: features.random_features().sketch(x).double()}
        sketches |= {name: each.counts @ each.sketches / each.rows for name, each in sums.items()}
    names, stacked = list(sketches), torch.stack(list(sketches.values()))
    shown = stacked[:MOST_CLIENTS_COMPARED]
    pairs = {"clients": names[: len(shown)], "mmd": (shown - shown[:, None]).square().sum(2).tolist()}
    to_target = (stacked[1:] - stacked[0]).square().sum(1).tolist()
    return {"distances_before": dict(zip(names[1:], to_target, strict=True)), "pairwise_distances": pairs}
