"""FedAvg."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fedrf.federation.messages import Reply, part_of

FULL_WEIGHT = 200  # More rows add no weight: each source is a domain, and the target may resemble a small one.


class Update(NamedTuple):
    weights: Mapping[str, Tensor]
    rows: int


def updates_of(part: str, replies: Mapping[str, Reply]) -> dict[str, Update]:
    """What each client sent of one part of the model. The order is by name, so that arrival changes no bit."""
    return {
        name: Update(weights, int(reply.rows))
        for name, reply in sorted(replies.items())
        if reply.rows > 0 and (weights := {key: each for key, each in reply.weights.items() if part_of(key) == part})
    }


def average(updates: Collection[Update]) -> dict[str, Tensor]:
    """The weighted mean, running statistics included. Integer counters take their largest value."""
    votes = [min(update.rows, FULL_WEIGHT) for update in updates]
    result = {}
    for key, first in next(iter(updates)).weights.items():
        if first.is_floating_point():
            total = torch.zeros_like(first, dtype=torch.float64)
            for update, vote in zip(updates, votes, strict=True):
                total.add_(update.weights[key], alpha=vote)
            result[key] = total.div_(sum(votes)).to(first.dtype)
        else:
            result[key] = torch.stack([update.weights[key] for update in updates]).amax(0)
    return result
