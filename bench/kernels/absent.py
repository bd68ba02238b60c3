"""The package's GPU path on CPU tensors, for a card that is not there. No kernel runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from fedrf_kernels._runtime import backends, proofs
from fedrf_kernels._triton import configs, launch, tape

KIB = 2**10
CARDS = {
    arch: configs.Card(shared * KIB, arch == 100, arch not in (90, 100))
    for arch, shared in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}


class AbsentCard:
    """As much of a Triton driver as compiling and dispatching need."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps one cache for each device.

    def get_current_stream(self, device: int) -> int:
        return 0


def _backend(device: torch.device, dtype: torch.dtype) -> backends.BackendInfo:
    return backends.BackendInfo("reference" if dtype == torch.float64 else "triton", "absent")


def _no_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32) if out is None else out


@contextmanager
def absent_card(arch: int, run: Callable[..., Any] = launch.run) -> Iterator[None]:
    """CPU tensors take the Triton back end, with that card's tiles. Each launch goes to ``run``."""
    triton.runtime.driver.set_active(AbsentCard(arch))
    # Plain functions stand in, since a mock's own time would count in ``host_time``.
    with (
        mock.patch.object(launch, "run", run),
        mock.patch.object(launch, "mm", _no_product),
        mock.patch.object(configs, "card", lambda device: CARDS[arch]),  # noqa: PT008
        mock.patch.object(backends, "_backend", _backend),
        mock.patch.object(backends, "_interpreting", lambda: True),  # noqa: PT008
        mock.patch.object(proofs, "_read", lambda path: "passed"),  # noqa: PT008
        mock.patch.object(proofs, "_write", lambda *record: None),  # noqa: PT008
        mock.patch.dict(proofs._verdicts),
        mock.patch.dict(tape._tapes, clear=True),
    ):
        yield
