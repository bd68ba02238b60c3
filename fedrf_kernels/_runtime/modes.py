"""What PyTorch is doing around a call: compiling, transforming, capturing a graph or casting.

Torch has no public way to ask some of this. No other file may use its private names, and a test tries each use here.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., object])

BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # The base of every batch normalisation, and of no other layer.


def constant_when_compiled(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the seconds that importing the compiler costs everyone."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def transforming() -> bool:
    """Whether the call is inside ``torch.func.grad``, ``vmap`` or their like."""
    return torch._C._are_functorch_transforms_active()


def recomputing() -> bool:
    """Whether the call is inside a backward pass, as when a checkpoint repeats its forward pass."""
    return torch._C._current_graph_task_id() != -1


def needs_gradient(tensor: Tensor) -> bool:
    while (
        not tensor.requires_grad and not torch.compiler.is_compiling() and torch._C._functorch.is_batchedtensor(tensor)
    ):
        tensor = torch._C._functorch.get_unwrapped(tensor)  # Under vmap, only the tensor inside tells.
    return tensor.requires_grad and torch.is_grad_enabled()


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def eager(device: torch.device) -> bool:
    """Whether tensors hold real values, and Python side effects happen once per call."""
    return not (torch.compiler.is_compiling() or transforming() or capturing(device) or device.type == "meta")


def readable(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values without waiting for a device."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or transforming())


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """Make ordinary tensors, which can be cached whatever mode the first caller was in."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        yield


@contextmanager
def no_saved_tensors_hooks() -> Iterator[None]:
    """``torch.func`` refuses to run under a checkpoint's hooks. They are not meant for a graph that ends in here."""
    hooks = []
    while top := torch._C._autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pack, unpack in reversed(hooks):
            torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the CPU that does not wait for the device's earlier work. On CUDA that takes pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
