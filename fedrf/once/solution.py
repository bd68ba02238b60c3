"""The target's last step: from summaries, in any order, to a model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedrf.data.classes import merge_classes, places_in
from fedrf.errors import InputError, gather, listing, reading
from fedrf.evaluation.warnings import change_notes
from fedrf.once import beside_exact, discriminant, least_squares, with_noise
from fedrf.once.basis import PrivateBasis
from fedrf.once.duplicates import check_duplicates
from fedrf.once.features import TableFeatures
from fedrf.once.findings import Source, TargetSample, column_findings, distances, model_findings
from fedrf.once.fitting import NEIGHBOUR_ROWS, Fit, Linear
from fedrf.once.invitation import Invitation
from fedrf.once.noisy_sums import NoisySums
from fedrf.once.packing import pick
from fedrf.once.private_findings import noise_notes, skipped_checks, weakest_promise
from fedrf.once.summary import Summary
from fedrf.once.table_sums import TableSums


class Solution(NamedTuple):
    """``findings`` are JSON values, under the keys of result.json. ``first_warnings`` go before any other."""

    model: Linear
    classes: list[str]
    findings: dict[str, Any]
    first_warnings: list[str]


class _Group(NamedTuple):
    """The sources that have recorded the same labels, the places of those among all, and the model of them."""

    sources: dict[str, Source]
    places: Tensor
    fit: Fit
    losses: Tensor | None


def other_invitation(origin: str, summary: Summary, digest: str) -> str:
    return f"{origin} answers another invitation ({summary.invitation[:8]}, not {digest[:8]})."


def _unpacked(invitation: Invitation, origin: str, summary: Summary, classes: list[str]) -> Source:
    with reading(origin, "a fedrf summary"):
        sums = summary.unpacked(invitation)
    source = Source(sums, summary.losses, [summary.privacy], summary.column_moments())
    return _relabelled(source, torch.tensor(places_in(classes, summary.classes)))


def _relabelled(source: Source, places: Tensor) -> Source:
    losses = source.losses
    if losses is not None and isinstance(source.sums, TableSums):  # A table's are by label.
        losses = pick(losses, places, 2)
    return source._replace(sums=source.sums.relabelled(places), losses=losses)


def _by_source(
    invitation: Invitation, summaries: Mapping[str, Summary], parts: Mapping[str, Source]
) -> dict[str, Source]:
    """These parts with each source's shards merged, in an order that only the sums decide."""
    names = [summary.shard_of or summary.name for summary in summaries.values()]
    basis = PrivateBasis(invitation.features) if any(summaries[origin].noise for origin in parts) else None
    keeps_old_rules = basis and all(with_noise.keeps_old_rules(part.sums, basis) for part in parts.values())
    shards = defaultdict(list)
    for origin in sorted(parts, key=lambda origin: summaries[origin].digest):
        summary = summaries[origin]
        shards[summary.shard_of or (summary.name if names.count(summary.name) == 1 else origin)].append(parts[origin])
    for name, own in shards.items():
        if basis and not keeps_old_rules and any(part.sums.noise for part in own):
            shards[name] = [part._replace(sums=NoisySums.of(part.sums, basis), losses=None) for part in own]
    return {name: reduce(Source.merge, own) for name, own in shards.items()}


def _recorded_by(summaries: Mapping[str, Summary], classes: Sequence[str]) -> dict[tuple[str, ...], list[int]]:
    """The places of the labels, by the summaries that have recorded them. The most widely recorded come first."""
    recorded = {origin: set(each.classes) if each.label_columns else None for origin, each in summaries.items()}
    groups = defaultdict(list)
    for place, name in enumerate(classes):
        groups[tuple(origin for origin, own in recorded.items() if own is None or name in own)].append(place)
    return dict(sorted(groups.items(), key=lambda item: (-len(item[0]), item[1])))


def _fit(
    invitation: Invitation, sources: dict[str, Source], places: Tensor, rows: Tensor, *, alone: bool, adapts: bool
) -> _Group:
    """A source's own folds choose the penalties only if it is ``alone``, since otherwise it need not send them."""
    features, sums = invitation.features, [source.sums for source in sources.values()]
    if any(isinstance(each, NoisySums) for each in sums):
        return _fit_with_noise(invitation, sources, places, rows, adapts)
    losses = next(iter(sources.values())).losses if alone else None
    if isinstance(features, TableFeatures):
        losses = least_squares.held_out_losses(sums, features) if len(sums) > 1 else losses
        fit = least_squares.fit(sums, losses, features, rows, invitation.task, adapts=adapts)
        return _Group(sources, places, fit, losses)
    losses = discriminant.held_out_losses(sums) if len(sums) > 1 else losses
    x = features(rows[:NEIGHBOUR_ROWS])
    return _Group(sources, places, discriminant.fit(sums, losses, x, adapts=adapts), losses)


def _fit_with_noise(
    invitation: Invitation, sources: dict[str, Source], places: Tensor, rows: Tensor, adapts: bool
) -> _Group:
    features, task, sums = invitation.features, invitation.task, [source.sums for source in sources.values()]
    exact = {name: source for name, source in sources.items() if not source.sums.noise}
    if not exact:
        return _Group(sources, places, with_noise.fit(sums, features, rows, task, adapts=adapts), None)
    if isinstance(features, TableFeatures):
        own = _fit(invitation, exact, places, rows, alone=len(exact) == 1, adapts=adapts)
        fit = beside_exact.fit_table(sums, own.fit, own.losses, features, rows, task)
        return _Group(sources, places, fit, own.losses)

    def fit_of(kept: dict[str, Any]) -> Fit:
        chosen = {name: sources[name]._replace(sums=each) for name, each in kept.items()}
        return _fit(invitation, chosen, places, rows, alone=len(chosen) == 1, adapts=adapts).fit

    fit = beside_exact.fit_vectors(dict(zip(sources, sums, strict=True)), fit_of, features, rows)
    return _Group(sources, places, fit, None)


@torch.no_grad()
def solve(
    invitation: Invitation,
    summaries: Mapping[str, Summary],
    target: TargetSample,
    outputs: int | None = None,
    *,
    adapts: bool = True,
) -> Solution:
    """``summaries`` are keyed by what errors should call them. For ``outputs``, see ``merge_classes``."""
    features, task = invitation.features, invitation.task
    for origin, summary in summaries.items():
        if summary.invitation != invitation.digest:
            raise InputError(other_invitation(origin, summary, invitation.digest) + " Have it made anew.")
    by_origin = {origin: summary.classes for origin, summary in sorted(summaries.items())}
    classes, warnings = merge_classes(
        by_origin, task, outputs, is_private=any(each.noise for each in summaries.values())
    )
    parts = {origin: _unpacked(invitation, origin, summary, classes) for origin, summary in summaries.items()}
    warnings += check_duplicates(summaries, {origin: part.sums for origin, part in parts.items()}, task)
    warnings += _label_notes(summaries, classes) if task == "multilabel" else []
    sources = _by_source(invitation, summaries, parts)

    groups = []
    for origins, chosen in _recorded_by(summaries, classes).items():
        places, theirs = torch.tensor(chosen), sources
        if len(chosen) < len(classes):
            theirs = _by_source(
                invitation, summaries, {origin: _relabelled(parts[origin], places) for origin in origins}
            )
        groups.append(_fit(invitation, theirs, places, target.rows, alone=len(sources) == 1, adapts=adapts))
    main = groups[0]
    model, shares = main.fit.model, main.fit.weights.tolist()
    mix = torch.cat([_mix(group.sources, task) for group in groups])
    if len(groups) > 1:
        order = torch.cat([group.places for group in groups]).argsort()
        model, mix = Linear.side_by_side(group.fit.model for group in groups).outputs(order), mix[order]
        shares = [each.sums.rows / sum(other.sums.rows for other in sources.values()) for each in sources.values()]

    target = target._replace(name=f"{target.name} (the target)" if target.name in sources else target.name)
    shifts, column_notes = column_findings(invitation, sources, target)
    left_out, model_notes = model_findings(invitation, main.sources, main.fit, main.losses, parts)
    checked = sum(not isinstance(source.sums, NoisySums) for source in main.sources.values())
    chosen_by = "leaving sources out" if checked > 1 else "folds of the source"
    used = sorted((summary.name, summary.sha256) for summary in summaries.values())
    findings = {
        "rounds": 1,
        "rows": {name: round(sources[name].sums.rows) for name in sorted(sources)} | {target.name: target.count},
        **distances(features, sources, target),
        "distances": {},
        "source_mix": None if task == "regression" else mix.tolist(),
        "target_mix": None,
        "changed_predictions": main.fit.changed if task == "classification" else None,
        "holdout": None,
        "shifted_columns": shifts,
        "left_out": left_out,
        "one_round": {
            "task": task,
            "features": _width(invitation, main),
            "penalties": main.fit.penalties,
            "chosen_by": "the sums alone" if main.losses is None else chosen_by,
            "adaptation": main.fit.step,
            "source_weights": dict(sorted(zip(sources, shares, strict=True))),
            "privacy": {name: weakest_promise(sources[name].privacy) for name in sorted(sources)},
            "summaries": [{"name": name, "sha256": digest} for name, digest in used],
        },
        "skipped_checks": skipped_checks(invitation, sources),
        "warnings": warnings + change_notes(main.fit.changed) + column_notes + model_notes,
    }
    return Solution(model, classes, findings, noise_notes(min(group.fit.kept for group in groups), classes, task))


def _width(invitation: Invitation, group: _Group) -> int:
    """How many features the model uses. A table's has fewer if all its sources are private."""
    features = invitation.features
    is_private = all(source.sums.noise for source in group.sources.values())
    return features.additive if is_private and isinstance(features, TableFeatures) else features.width


def _mix(sources: Mapping[str, Source], task: str) -> Tensor:
    """Each class's or label's share of the sources' rows. Noisy counts may be negative, or exceed the rows."""
    counts = torch.stack([source.sums.counts for source in sources.values()]).sum(0)
    rows = sum(source.sums.rows for source in sources.values())
    if not any(source.sums.noise for source in sources.values()):
        return counts / rows
    counts = counts.clamp(min=0.5)
    return counts / counts.sum() if task == "classification" else (counts / rows).clamp(max=1)


def _label_notes(summaries: Mapping[str, Summary], classes: Sequence[str]) -> list[str]:
    notes = []
    for origin, summary in sorted(summaries.items()):
        lacking = [name for name, place in zip(classes, places_in(classes, summary.classes), strict=True) if place < 0]
        if lacking and summary.label_columns:
            notes.append(f"{origin}: the label {listing(lacking)} is learned from the other sources alone.")
        elif lacking:
            notes.append(f"{origin}: it never has the label {listing(lacking)}, so its rows count as being without.")
    return gather(notes)
