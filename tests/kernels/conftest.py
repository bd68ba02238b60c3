import importlib.util

import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._runtime import proofs

from .formulas import GPU


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Fresh tensors are filled with NaN, so that output which no kernel wrote shows."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    with proofs.unguarded():  # The kernels themselves are under test.
        yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(params=["reference", "cpp", "triton"])
def backend(request):
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton exists on Linux only")
    if request.param == "cpp":
        pytest.importorskip("ninja")
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend == "triton" and GPU else "cpu"


@pytest.fixture
def small_scratch():
    previous = fk.set_scratch_limit(2**20)
    yield
    fk.set_scratch_limit(previous)


@pytest.fixture(params=["rf_mmd", "mmd"])
def loss(request):
    return getattr(fk, request.param)
