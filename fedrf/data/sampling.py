"""A random sample of a stream's rows, in bounded memory."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_MOST_ROWS, _MOST_NUMBERS = 1 << 16, 1 << 23


def sample_of(parts: Iterable[Tensor]) -> Tensor:
    """A bounded number of rows in a random order, which their grouping into parts does not change, as float64.

    Each row draws a key, and those with the smallest are kept. An invitation is made again from this sample, so its
    draws must stay the same in every release.
    """
    random = np.random.RandomState(0)
    held: list[Tensor] = []
    keys, threshold = np.empty(0), 1.0

    def thin(most: int) -> None:
        nonlocal held, keys
        order = keys.argsort(kind="stable")[:most]
        held, keys = [torch.cat(held)[order].double()], keys[order]

    for x in parts:
        most = min(_MOST_ROWS, max(256, _MOST_NUMBERS // x.shape[1]))
        own = random.rand(len(x))
        held.append(x[torch.from_numpy(own < threshold)])
        keys = np.concatenate([keys, own[own < threshold]])
        if len(keys) > 2 * most:
            thin(most)
            threshold = keys[-1]
    thin(most)
    return held[0]
