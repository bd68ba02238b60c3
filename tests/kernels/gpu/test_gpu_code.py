"""The Triton kernels as a card would get them."""

import sys

import pytest

from ..formulas import GPU, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists on Linux only")


@pytest.mark.parametrize("arch", [80, 90, pytest.param(86, marks=pytest.mark.slow)])
def test_each_configuration_compiles_fits_and_uses_tensor_cores(arch):
    code = f"from bench.kernels.compiled import check; faults = check({arch}, False); assert not faults, faults"
    report, _ = run_python(code, TRITON_INTERPRET=None)
    assert all(f"{kernel}_kernel" in report for kernel in ("split", "sketch", "fused", "slopes", "weights", "form"))


@pytest.mark.slow
def test_each_configuration_matches_float64():
    arguments = [] if GPU else ["--runs", "1", "--rows", "131", "--frequencies", "70"]
    report, _ = run_python(f"import sys; sys.argv[1:] = {arguments}; from bench.kernels.verify import main; main()")
    assert report.count("ok  ") > 80
