"""Invitations as version 1 of their format made them.

A target need not keep its invitation, since ``fedrf adapt`` makes it again from the same rows. So these rules stay, to
the bit, for the summaries that answer one of that version.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedrf.data.layout import Layout
from fedrf.once.features import MOST_CATEGORIES, VectorFeatures
from fedrf.once.invitation import EVERY_COLUMN, Invitation, category_counts, fewest_rows, invite_to_table


def as_version_1(invitation: Invitation, layout: Layout, rows: Tensor | None) -> Invitation:
    """``layout`` and ``rows`` are what the ``invitation`` was made from. One from public ranges needs no rows."""
    recipe, config = invitation.recipe, invitation.recipe.config
    if isinstance(invitation.features, VectorFeatures):
        if rows is None:
            ranges = recipe.ranges or {}
            ends = np.array([ranges.get(name) or ranges[EVERY_COLUMN] for name in layout.numbers], dtype=float)
            centre, gain, root = _between(*ends.T)
        else:
            centre, gain, root = _of_rows(rows.numpy())
        scaling = torch.from_numpy(centre).float(), torch.from_numpy(gain).float()
        return replace(
            invitation, features=VectorFeatures(*scaling, root, config.num_frequencies, config.seed), weights=""
        )
    if rows is None:
        return invitation
    counts = category_counts(layout, rows.numpy())
    beyond = sorted(counts.values(), reverse=True)[MOST_CATEGORIES:]
    fewest = max(fewest_rows(len(rows)), beyond[0] + 1 if beyond else 0)
    return invite_to_table(recipe, layout, rows.numpy(), {key for key, count in counts.items() if count >= fewest})


def _of_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    root = bool((x < 0).mean() < 1e-3)
    masked = np.ma.masked_invalid(np.sqrt(x.clip(min=0)) if root else x)
    ordered = np.sort(masked.filled(masked.mean(0).filled(0)), axis=0)
    outer = min(1 + len(x) // 1000, (len(x) - 1) // 4)
    ordered = ordered.clip(ordered[outer], ordered[-1 - outer])
    deviation = ordered.std(0)
    return ordered.mean(0), 1 / (deviation + (deviation.mean() or 1)), root


def _between(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    if (low >= 0).all():
        return np.sqrt(low), 4 / (np.sqrt(high) - np.sqrt(low)), True
    return (low + high) / 2, 4 / (high - low), False
