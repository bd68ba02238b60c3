"""Tensor cores truncate as they accumulate, where the interpreter rounds. Here it is made to truncate too."""

from functools import partial

import numpy as np
import pytest
import torch

import fedrf_kernels as fk

from ..formulas import GPU, error, in_float64, value_and_gradients

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = [pytest.mark.ci, pytest.mark.parametrize("backend", ["triton"], indirect=True)]


@pytest.fixture(autouse=True)
def truncating(monkeypatch):
    """Each 16 products are added exactly, and then cut towards 0 as they join the accumulator."""

    def dot(builder, a, b, total, *options):
        result = total.data
        for start in range(0, a.data.shape[1], 16):
            exact = result + a.data[:, start : start + 16].astype(np.float64) @ b.data[start : start + 16]
            near = exact.astype(np.float32)
            result = np.where(np.abs(near) > np.abs(exact), np.nextafter(near, np.float32(0)), near)
        return interpreter.TensorHandle(result, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.mark.parametrize(("dim", "count"), [(16, 16_384), (257, 16_384), (16_384, 64)])
def test_the_sketch_keeps_its_bound(backend, device, monkeypatch, dim, count):
    from fedrf_kernels._triton import backward, configs, planes

    if not GPU:  # The interpreter's time goes with the number of tiles.
        wide = configs.Tiles(min(count, 1024), 16, 1024, 4, 1)
        monkeypatch.setattr(configs, "_pinned", dict.fromkeys(["sketch", "fused", "slopes", "product"], wide))

    x, omega = torch.randn(8, dim), torch.randn(count, dim).bfloat16()

    def worst():
        sketch = partial(fk.sketch, omega=omega.to(device), scale=dim**-0.5, backend=backend)
        expected = in_float64(partial(fk.sketch, omega=omega, scale=dim**-0.5), x)
        return max(map(error, value_and_gradients(sketch, x.to(device)), expected))

    assert worst() < 2e-5
    if not GPU:
        for module in (planes, backward, configs):
            monkeypatch.setattr(module, "LONGEST_SUM", planes.tl.constexpr(2**20))
        assert worst() > 2e-5
