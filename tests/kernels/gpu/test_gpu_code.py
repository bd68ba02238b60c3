"""The Triton kernels as a card would get them."""

import json
import sys

import pytest
import torch

from tests.simulated_device import run_isolated

from ..formulas import GPU, ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists on Linux only")
nvidia = pytest.mark.skipif(bool(torch.version.hip), reason="ROCm's Triton cannot compile for NVIDIA's cards")
IMPORTS = "from bench.kernels.compiled import *; from bench.kernels.variants import *; "
KERNELS = ("split", "sketch", "fused", "slopes", "weights", "form", "columns", "median", "planes", "potentials")


@nvidia
@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_each_configuration_compiles_fits_and_uses_tensor_cores(arch):
    code = f"faults = check({arch}, variants()); assert not faults, faults"
    report, _ = run_python(IMPORTS + code, TRITON_INTERPRET=None)
    assert all(f"{kernel}_kernel" in report for kernel in KERNELS)


@nvidia
@pytest.mark.ci
def test_the_hardest_configurations_compile_for_blackwell_and_the_check_can_fail():
    code = """
        from unittest import mock
        hard = [SketchVariant(100, FP32, FP32), SketchVariant(100, FP32), LossVariant(600, None)]
        assert not (faults := check(100, hard)), faults
        with mock.patch.dict(CARDS, {100: CARDS[90]}):  # With Hopper's tiles and stages.
            faults = " ".join(check(100, hard[:2]))
        assert all(each in faults for each in ("shared memory", "tensor memory", "too early")), faults
    """
    run_python(f"        {IMPORTS}" + code, TRITON_INTERPRET=None)


@nvidia
def test_the_number_of_classes_compiles_nothing():
    code = """
        def constants(classes):
            for each in launches(SketchVariant(20, FP32, groups=classes, all_gradients=True), 300, 90):
                given = dict(zip(each.kernel.arg_names, each.args)) | each.options
                for parameter in each.kernel.params:
                    assert parameter.name != "groups" or parameter.do_not_specialize
                yield tuple(given[parameter.name] for parameter in each.kernel.params if parameter.is_constexpr)
        print(len({tuple(constants(classes)) for classes in range(2, 50)}))
    """
    assert run_python(f"        {IMPORTS}" + code, TRITON_INTERPRET=None)[0] == "2\n"


@pytest.mark.ci
def test_the_losses_on_a_second_device():
    run_isolated(ROOT / "tests/kernels/gpu/simulated_losses.py")


@pytest.mark.ci
def test_the_check_for_users_runs_with_few_packages_and_reports_a_fault(tmp_path):
    code = f"""
        import sys
        sys.modules.update(dict.fromkeys(["safetensors", "psutil", "pandas", "matplotlib", "scipy", "fedrf"]))
        from bench.kernels import gpu_check
        from fedrf_kernels._triton import launch
        def status(*arguments):
            try:
                gpu_check.main(["--short", "--workers", "1", *arguments])
            except SystemExit as exit:
                return exit.code
        assert status("--out", {str(tmp_path / "right.json")!r}) == 0
        launch.Operands.x_grad = lambda self, grad, out: out.fill_(1)
        stages = gpu_check._stages
        gpu_check._stages = lambda *arguments: [next(stages(*arguments))]
        assert status("--out", {str(tmp_path / "wrong.json")!r}) == 1
    """
    if not GPU:  # On a CPU, the benchmark bounds its memory with psutil.
        code = code.replace('"psutil", ', "")
    run_python(code)
    right, wrong = (json.loads((tmp_path / f"{name}.json").read_text())["stages"] for name in ("right", "wrong"))
    assert [stage["passed"] for stage in right.values()] == [3, 3, 3, 6 * GPU, 1, 1]
    assert wrong["float64"]["failed"] == 2


@pytest.mark.slow
def test_each_configuration_matches_float64():
    from bench.kernels import gpu_check, variants

    sizes = (40_003, 1000, "cuda") if GPU else (263, 70, "cpu")
    results = {str(each): gpu_check._against_float64(each, *sizes) for each in variants.variants()}
    assert len(results) > 100
    assert {name: result for name, result in results.items() if not result["passed"]} == {}
