"""The one way to standardise a column: for the networks, for the fixed features and for distances alike.

    z = (x − mean) / deviation

Mean and deviation are taken without the column's wild cells. In wide rows of counts or activations, whose few large
entries would otherwise decide every distance, x is first replaced by sign(x)·√|x|.
"""

import numpy as np
import torch
from torch import Tensor

from fedrf.data.moments import Moments, tamed

LARGEST_SCORE = 8.0  # Models clip a value at this many deviations, so that none drowns the rest of its row.
_SIGNED_COLUMNS = 0.1  # Rows are still counts if this share of their columns is something else.
_MOST_DAMPING = 3


def signed_root(x: Tensor) -> Tensor:
    # Counts are mostly 0, and on 0 the CPU's vector square root takes a path that is far slower.
    root = x.abs().clamp_(min=1e-30).sqrt_()
    return torch.where(x < 0, -root, root) if torch.compiler.is_exporting() else root.copysign_(x)


def column_statistics(values: np.ndarray) -> tuple[Moments, Moments, np.ndarray]:
    """The moments of each column and of its root, and its share of negative values."""
    values = tamed(values)
    negative_shares = (values < 0).mean(axis=0)
    # The roots of rows that are no counts have no use. Version 1 of the messages has them without negative values.
    roots = signed_root(torch.from_numpy(values if are_counts(negative_shares) else values.clip(min=0))).numpy()
    return Moments.of(values), Moments.of(roots), negative_shares


def are_counts(negative_shares: np.ndarray) -> bool:
    """Whether wide rows are to have their roots taken. No single column decides that."""
    return bool((negative_shares > 0).mean() <= _SIGNED_COLUMNS)


def gains(moments: Moments, *, constant: float, damped: bool = False) -> np.ndarray:
    """One over each column's deviation, or ``constant`` for a column that has none.

    With ``damped``, the median deviation is added to each, so that a column that is nearly silent in these rows is
    not blown up in others. One that varies gets at most three times its own, or its unit would decide its weight.
    """
    deviations = np.sqrt(moments.variance)
    varies = deviations > 1e-12 * np.abs(moments.mean)
    if damped and varies.any():
        typical = np.median(deviations[varies])
        deviations, constant = deviations + np.minimum(typical, _MOST_DAMPING * deviations), 1 / typical
    return np.where(varies, 1 / np.where(varies, deviations, 1), constant)


def standardised(x: Tensor, mean: Tensor, gain: Tensor, root: bool | Tensor = False) -> Tensor:
    """The columns' scores, in float64 if ``x`` is, and else in float32."""
    x = x if x.dtype == torch.float64 else x.float()
    # Reading a flag that is a tensor would stall every step on a GPU, and an exported graph cannot branch on it.
    if isinstance(root, Tensor) and (x.device.type != "cpu" or torch.compiler.is_exporting()):
        x = torch.where(root, signed_root(x), x)
    elif root:
        x = signed_root(x)
    return (x - mean.to(x.dtype)).mul_(gain.to(x.dtype))
