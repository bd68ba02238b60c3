"""Choosing a device, and moving tensors to and from it."""

from typing import Any

import torch
from torch import Tensor


def choose_device(name: str) -> torch.device:
    """The device that a setting names, if this machine has it."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or number.isdecimal())):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but this machine has {torch.cuda.device_count()} CUDA devices.")
    return torch.device(name)


def to_device(tensor: Any, device: torch.device) -> Tensor:
    """It takes ``Keywords`` too. From pinned memory, a copy to a GPU runs while Python queues the next step."""
    if not isinstance(tensor, Tensor):
        return tensor.map(lambda each: to_device(each, device))
    if tensor.device == device:
        return tensor
    pinned = tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor
    return pinned.to(device, non_blocking=tensor.is_cpu)
