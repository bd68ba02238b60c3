"""Refusals of bad arguments, worded once for all public functions."""

from numbers import Integral

import torch
from torch import Tensor

from .modes import readable

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}. Convert it with torch.as_tensor.")
    if value.layout != torch.strided or value.is_complex():
        raise TypeError(f"{name} must be dense and real; got {value.dtype} with layout {value.layout}.")


def is_plain_rows(value: object) -> bool:
    """Whether ``check_matrix`` would pass, in the few operations that a small loss can afford."""
    return (
        isinstance(value, Tensor)
        and value.dtype in _FLOATS
        and value.layout == torch.strided
        and value.ndim == 2
        and value.shape[1] > 0
    )


def check_matrix(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be float16, bfloat16, float32 or float64.")
    if value.ndim != 2 or value.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (rows, dim) with dim ≥ 1; got {tuple(value.shape)}.{rank_hint(value)}"
        )


def rank_hint(*tensors: Tensor) -> str:
    if any(tensor.ndim > 2 for tensor in tensors):
        return " For feature maps, pass x.flatten(1)."
    return " For a single column, pass x[:, None]." if any(tensor.ndim == 1 for tensor in tensors) else ""


def check_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{other_name} is on {other.device} but {name} is on {value.device}. Move them to one device.")


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")


def check_seed(seed: object) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise ValueError(f"seed must be an integer from 0 to 2**32 - 1; got {seed!r}.")


def check_finite(name: str, x: Tensor, columns: list[str] | None = None) -> None:
    """Refuse NaN and infinity by row. Waits for the device, so it is no part of a loss."""
    step = max(1, 2**22 // x.shape[1])
    for start in range(0, len(x), step):
        bad = ~x[start : start + step].isfinite()
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            where = f", column {columns[column]!r}" if columns else ""
            raise ValueError(f"{name} has a NaN or an infinity in row {start + row} (counting from 0){where}.")


def refuse_if(bad: Tensor, message: str) -> Tensor:
    """Raise where values can be read for free. Elsewhere, return a term that turns the loss into NaN."""
    bad = bad.any()
    if readable(bad) and bad:
        raise ValueError(message)
    return torch.where(bad, torch.nan, 0.0).float()
