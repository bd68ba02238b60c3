"""Peak memory, in a process of its own."""

import sys

import pytest

from ..formulas import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def extra_mebibytes(setup, *calls):
    code = f"""
        import torch, fedrf_kernels as fk
        from bench.kernels.measure import peak_memory
        fk.backend_info()
        {setup}
        for call in {calls!r}:
            print(peak_memory(lambda: torch.autograd.grad(eval(call).sum(), x), torch.device("cpu")))
    """
    return [float(line) for line in run_python(code)[0].split()]


def test_scratch_does_not_grow_with_the_rows():
    setup = "x, w = torch.randn(2**17, 128, requires_grad=True), torch.randn(256, 128); fk.set_scratch_limit(2**25)"
    calls = ["fk.sketch(x, w)", "fk.sketch(x, w, backend='reference')", "fk.rf_mmd(x, x.detach(), num_frequencies=256)"]
    assert max(extra_mebibytes(setup, *calls)) < 32 + 8  # The phases alone would take 128; the 8 are for torch's start.


@pytest.mark.parametrize("rows", [9_307, 93_070])
@pytest.mark.slow
def test_unequal_large_samples_fit(rows):
    setup = f"x, y = torch.randn(7207, 79, requires_grad=True), torch.randn({rows}, 79)"
    assert max(extra_mebibytes(setup, "fk.mmd(x, y)", "fk.rf_mmd(x, y)")) < 256  # Leaves torch most of 1 GiB.
