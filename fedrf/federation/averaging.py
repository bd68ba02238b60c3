"""FedAvg."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedrf.config import Config
from fedrf.federation.messages import Reply, part_of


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


def average(updates: Collection[Update], cap: int = Config.weight_cap) -> dict[str, Tensor]:
    """The weighted mean, running statistics included. Integer counters take their largest value.

    Rows beyond ``cap`` add no weight: each source is a domain, and the target may resemble a small one.
    """
    votes = [min(update.rows, cap or update.rows) for update in updates]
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


def class_mixes(counts: Collection[Sequence[int]], cap: int) -> dict[str, list[float]]:
    """From each source's rows by class: the shares among all rows, and with the sources weighed as in averages."""
    rows = torch.tensor(list(counts), dtype=torch.float64)
    sizes = rows.sum(1, keepdim=True).clamp(min=1)
    weighed = (rows / sizes * sizes.clamp(max=cap or torch.inf)).sum(0)
    return {"source_mix": (rows.sum(0) / rows.sum()).tolist(), "weighed_mix": (weighed / weighed.sum()).tolist()}
