"""Drawing frequencies so that one seed gives the same ones on every machine."""

import functools
import operator
import uuid
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import check_count, check_seed
from .._runtime.modes import capturing, constant_when_compiled, lasting_tensors
from .kernels import KERNELS, check_kernel


class Draw(NamedTuple):
    """Frequency j of the kernel with σ = 1 is ``tail[j] * omega[j]``."""

    omega: Tensor
    """``(N, dim)`` standard normal values, rounded to bfloat16 so that tensor cores hold them exactly."""
    tail: Tensor
    """``(N,)`` float32."""


def _draw(count: int, dim: int, kernel: str, seed: int, resamples: int, device: torch.device) -> Draw:
    if capturing(device):
        raise RuntimeError("Frequencies cannot be drawn while a CUDA graph is captured. Call the loss once before.")
    # NumPy has frozen RandomState's stream; seeded torch.randn differs between processors.
    random = np.random.RandomState([seed, resamples] if resamples else seed)
    with lasting_tensors():
        omega = torch.from_numpy(random.standard_normal((count, dim))).float().bfloat16()
        tail = torch.from_numpy(KERNELS[kernel].tail(random, count)).float()
        return Draw(omega.to(device), tail.to(device))


_recent_draw = functools.lru_cache(maxsize=8)(_draw)


class _Pinned:
    """Draws that a compiled or captured graph reads, and that must so outlive the cache."""


_pinned = _Pinned()


@constant_when_compiled
def _pin(count: int, dim: int, kernel: str, seed: int, device: torch.device) -> str:
    name = f"{kernel}_{count}_{dim}_{seed}_{device.type}_{device.index}"
    if not hasattr(_pinned, name):
        setattr(_pinned, name, _recent_draw(count, dim, kernel, seed, 0, device))
    return name


def check_recipe(count: int, kernel: str, seed: int) -> None:
    check_count("num_frequencies", count)
    check_kernel(kernel)
    check_seed(seed)


def shared_draw(count: int, dim: int, kernel: str, seed: int, device: torch.device) -> Draw:
    """A cached draw for the functions that have no module to keep one in. Read-only."""
    # operator.index makes torch.compile treat a symbolic size as a constant.
    count, dim, seed = operator.index(count), operator.index(dim), operator.index(seed)
    if torch.compiler.is_compiling() or capturing(device):
        return getattr(_pinned, _pin(count, dim, kernel, seed, device))
    return _recent_draw(count, dim, kernel, seed, 0, device)


class Frequencies:
    """A module's draws: one for each width of sample that it has met.

    They are no buffers, because DDP would broadcast those on every step and dtype casts would round
    them. Each is an attribute of its own, which torch.compile reads only after ``_prepare`` has run.
    """

    def __init__(self, count: int, kernel: str, seed: int) -> None:
        check_recipe(count, kernel, seed)
        self.count, self.kernel, self.seed = int(count), kernel, int(seed)
        self.resamples = 0
        self.dims: list[int] = []
        self.in_cuda_graph = False
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, dims=list(state["dims"]), in_cuda_graph=False)
        self._register()

    def _register(self) -> None:
        """Torch 2.11 passes only constants to ``_prepare``, so it finds this object by a name."""
        self.name = uuid.uuid4().hex
        _by_name[self.name] = self

    def __getitem__(self, dim: int) -> Draw:
        return Draw(getattr(self, f"omega_{dim}"), getattr(self, f"tail_{dim}"))

    def store(self, dim: int, draw: Draw) -> None:
        if dim not in self.dims:
            self.dims.append(dim)
        elif self.in_cuda_graph and self[dim].omega.device == draw.omega.device:
            # The graph holds their addresses. Elsewhere new tensors leave a pending backward pass intact.
            draw = Draw(*(old.copy_(new) for old, new in zip(self[dim], draw, strict=True)))
        setattr(self, f"omega_{dim}", draw.omega)
        setattr(self, f"tail_{dim}", draw.tail)

    def move(self, dim: int, device: torch.device) -> None:
        with lasting_tensors():
            self.store(dim, Draw(*(tensor.to(device) for tensor in self[dim])))

    def get(self, dim: int, device: torch.device) -> Draw:
        dim = operator.index(dim)
        _prepare(self.name, dim, device)
        return self[dim]

    def redraw(self, dim: int, device: torch.device) -> None:
        self.store(dim, _draw(self.count, dim, self.kernel, self.seed, self.resamples, device))

    def resample(self) -> None:
        self.resamples += 1
        for dim in self.dims:
            self.redraw(dim, self[dim].omega.device)


_by_name: weakref.WeakValueDictionary[str, Frequencies] = weakref.WeakValueDictionary()


@constant_when_compiled
def _prepare(name: str, dim: int, device: torch.device) -> bool:
    """Draw on first use. torch.compile runs this while it traces, so the graph itself has no side effect."""
    frequencies = _by_name[name]
    if dim not in frequencies.dims or frequencies[dim].omega.is_meta != (device.type == "meta"):
        frequencies.redraw(dim, device)
    elif frequencies[dim].omega.device != device:
        frequencies.move(dim, device)
    frequencies.in_cuda_graph |= capturing(device)
    return True
