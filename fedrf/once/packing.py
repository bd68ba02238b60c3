"""Sums in few bytes, and the checks that they pass when they are read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 0.02  # Rounding moves a sum by less than this share of its bound.
NOISE_DEVIATIONS = 40  # The chance that privacy noise goes further is below the least float64, so none is refused.


def pack_rows(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Whole numbers, and the unit of each row."""
    units = (matrix.abs().amax(1) / torch.iinfo(dtype).max).float().clamp(min=1e-30)
    return (matrix / units[:, None]).round().to(dtype), units


def tensor_in(state: Mapping[str, Any], name: str, *shape: int) -> Tensor:
    """A stored tensor as float64, if it is finite and has this shape."""
    return checked_tensor(state[name], name, *shape).double()


def checked_tensor(value: Tensor, name: str, *shape: int) -> Tensor:
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, not {shape}")
    if not value.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return value


def rows_in(state: Mapping[str, Any], name: str, rows: int, columns: int) -> Tensor:
    """What ``pack_rows`` made of a matrix, stored as ``name`` and ``name_units``, in float32."""
    units = checked_tensor(state[f"{name}_units"], f"{name}_units", rows)
    return checked_tensor(state[name], name, rows, columns).float() * units.float()[:, None]


def require(holds: Tensor | bool, problem: str) -> None:
    if not torch.as_tensor(holds).all():
        raise ValueError(f"no rows could have these sums: {problem}")


def pick(values: Tensor, places: Tensor, dim: int = 0) -> Tensor:
    """The entries at these places along ``dim``, with zeros wherever a place is -1."""
    if places.equal(torch.arange(values.shape[dim])):
        return values
    shape = list(values.shape)
    shape[dim] = 1
    return torch.cat([values, values.new_zeros(shape)], dim).index_select(dim, places % (values.shape[dim] + 1))
