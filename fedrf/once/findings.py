"""What the sums say besides the model: what differs between sites, and how the model does on unseen sources."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrf.data.checks.columns import unseen_notes
from fedrf.data.moments import Moments
from fedrf.errors import listing
from fedrf.evaluation.shifts import MOST_SITES, comparable, label_unit_notes, shifted_columns
from fedrf.evaluation.warnings import MOST_CLIENTS_COMPARED, chance_note
from fedrf.once.features import Features, TableFeatures
from fedrf.once.fitting import NEIGHBOUR_ROWS, Fit
from fedrf.once.invitation import Invitation, category_counts
from fedrf.once.least_squares import left_out_scores
from fedrf.once.table_sums import TableSums


class TargetSample(NamedTuple):
    """A sample of the target's ``count`` rows, and the ``moments`` of the columns in all of them."""

    name: str
    rows: Tensor
    count: int  # type: ignore[assignment]  # It hides tuple.count, which nothing needs.
    moments: Moments


class Source(NamedTuple):
    """A summary as the target works with it, or several shards of one source merged."""

    sums: Any
    losses: Tensor | None
    privacy: list[dict[str, float] | None]
    moments: Moments | None

    def merge(self, other: "Source") -> "Source":
        share = other.sums.rows / (self.sums.rows + other.sums.rows)
        losses = None if self.losses is None or other.losses is None else self.losses.lerp(other.losses, share)
        moments = None if self.moments is None or other.moments is None else self.moments.merge(other.moments)
        return Source(self.sums.merge(other.sums), losses, self.privacy + other.privacy, moments)


def _largest_exact(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Privacy noise would swamp these checks."""
    names = [name for name, source in sources.items() if not source.sums.noise]
    names.sort(key=lambda name: (-sources[name].sums.rows, name))
    return {name: sources[name] for name in names[:MOST_SITES]}


def column_findings(
    invitation: Invitation, sources: Mapping[str, Source], target: TargetSample
) -> tuple[list[dict[str, Any]], list[str]]:
    """The columns that shifted most, and warnings about units and categories."""
    layout, features = invitation.layout, invitation.features
    if not layout.columns:
        return [], []
    exact = _largest_exact(sources)
    moments = {target.name: target.moments} | {name: each.moments for name, each in exact.items() if each.moments}
    sites, notes = comparable(moments), []
    if old := sorted(exact.keys() - moments.keys()):
        notes.append(f"The summary of {listing(old)} is of an earlier release, so its units could not be checked.")
    if isinstance(features, TableFeatures) and layout.categories:
        shares, unseen = _category_shares(invitation, features, sources, target)
        notes += [f"{note} No source has them." for note in unseen_notes(target.name, unseen)]
        for name, each in sites.items():
            sites[name] = np.hstack([each, [shares[name], shares[name] * (1 - shares[name])]])
    elif not isinstance(features, TableFeatures) and features.root and not features.signed:
        negative = np.flatnonzero(np.min([each.mean for each in moments.values()], axis=0) < 0)
        if names := listing(layout.numbers[place] for place in negative):
            notes.append(f"The invitation is of an earlier release, and reads the negative {names} as 0. Invite anew.")
    rows = {name: round(each.sums.rows) for name, each in exact.items()} | {target.name: target.count}
    shifts, unit_notes = shifted_columns(sites, rows, layout.numbers, layout.categories)
    return shifts, notes + unit_notes


def _category_shares(
    invitation: Invitation, features: TableFeatures, sources: Mapping[str, Source], target: TargetSample
) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """Each site's share of each category, and by column those of the target that no source has."""
    categories = invitation.layout.categories
    keys = [(column, code) for column, names in categories.items() for code in range(len(names))]
    counts = category_counts(invitation.layout, target.rows.numpy())
    own = np.array([counts.get(key, 0) for key in keys]) / len(target.rows)
    exact = {name: each for name, each in sources.items() if not each.sums.noise}
    shares = {name: features.category_shares(each.sums.x).numpy() for name, each in exact.items()}
    unseen = defaultdict(list)
    if len(exact) == len(sources):
        for place in np.flatnonzero((own > 0) & ~np.any(list(shares.values()), axis=0)):
            column, code = keys[place]
            unseen[column].append(categories[column][code])
    return shares | {target.name: own}, unseen


def model_findings(
    invitation: Invitation, sources: Mapping[str, Source], fit: Fit, losses: Tensor | None, parts: Mapping[str, Source]
) -> tuple[dict[str, float], list[str]]:
    """A table's ``left_out_scores``, and warnings. ``parts`` are the summaries before any shards were merged."""
    if not isinstance(invitation.features, TableFeatures):
        return {}, []
    notes = []
    if invitation.task == "regression":
        each = {origin: part.sums for origin, part in _largest_exact(parts).items()}
        notes += label_unit_notes({origin: (float(s.y[0]), float(s.yy[0]) / s.rows) for origin, s in each.items()})
    exact = {name: source.sums for name, source in _largest_exact(sources).items()}
    scores = left_out_scores(exact, invitation.features, fit.penalties)
    can_tell = bool(scores) or len(exact) == len(sources) == 1
    if can_tell and _is_no_better_than_chance(scores, exact, losses):
        notes.append(chance_note("source rows that it has not seen"))
    return scores, notes


def _is_no_better_than_chance(
    scores: Mapping[str, float], sources: Mapping[str, TableSums], losses: Tensor | None
) -> bool:
    """A lone source has no ``scores``, and is judged by the ``losses`` on its folds."""
    if not scores:
        (own,) = sources.values()
        return losses is not None and bool(losses.sum(2).min() >= own.yy.sum() / own.rows * (1 - 4 / own.rows))
    # Each correlation has a standard error of 1 / √rows. With two sources, both rest on the same coincidence.
    rows = np.array([sources[name].rows for name in scores])
    signed = np.array(list(scores.values()))
    return bool(rows @ (np.sign(signed) * np.sqrt(np.abs(signed))) <= 2 * np.sqrt(2 * rows.sum()))


def distances(features: Features, sources: Mapping[str, Source], target: TargetSample) -> dict[str, Any]:
    """RF-MMD between the clients, from the sketches among their sums."""
    sums = {name: sources[name].sums for name in sorted(sources) if not sources[name].sums.noise}
    x = features(target.rows[:NEIGHBOUR_ROWS])
    if isinstance(features, TableFeatures):
        means = {target.name: x.mean(0).double()} | {name: each.x for name, each in sums.items()}
        sketches = {name: features.sketch(mean) for name, mean in means.items() if len(mean) == features.width}
    else:
        sketches = {target.name: features.random_features().sketch(x).double()}
        sketches |= {name: each.counts @ each.sketches / each.rows for name, each in sums.items()}
    names, stacked = list(sketches), torch.stack(list(sketches.values()))
    shown = stacked[:MOST_CLIENTS_COMPARED]
    pairs = {"clients": names[: len(shown)], "mmd": (shown - shown[:, None]).square().sum(2).tolist()}
    to_target = (stacked[1:] - stacked[0]).square().sum(1).tolist()
    return {"distances_before": dict(zip(names[1:], to_target, strict=True)), "pairwise_distances": pairs}
