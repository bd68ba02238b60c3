"""The Triton kernels as a card would get them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.simulated_device import run_isolated

from ..formulas import GPU, ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists on Linux only")
nvidia = pytest.mark.skipif(bool(torch.version.hip), reason="ROCm's Triton cannot compile for NVIDIA's cards")
IMPORTS = "from bench.kernels.compiled import *; from bench.kernels.variants import *; "
FEW_PACKAGES = """
        import sys
        others = "safetensors pandas matplotlib scipy sklearn hypothesis geomloss torchvision ninja pybind11 fedrf"
        sys.modules.update(dict.fromkeys(others.split()))
"""


@nvidia
@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_each_configuration_compiles_fits_and_neither_spills_nor_races(arch):
    code = f"faults = check({arch}, variants()); assert not faults, faults"
    report, _ = run_python(IMPORTS + code, TRITON_INTERPRET=None)
    sources = " ".join(path.read_text() for path in (ROOT / "fedrf_kernels/_triton").rglob("*.py"))
    assert set(re.findall(r"def (\w+_kernel)\(", sources)) == set(re.findall(r"\w+_kernel", report))


@nvidia
@pytest.mark.parametrize("unfinished", [0, 1])
def test_the_scan_for_hoppers_register_hazard_flags_a_kernel_that_has_it(tmp_path, unfinished):
    import triton

    from bench.kernels import machine_code

    source, binary = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
    source.write_text(Path(__file__).with_name("hazard.ptx").read_text().replace("UNFINISHED", str(unfinished)))
    subprocess.run([triton.knobs.nvidia.ptxas.path, "-arch=sm_90a", source, "-o", binary], check=True)
    faults = machine_code.overwritten_operands(machine_code.instructions(binary.read_bytes()))
    assert any(each.name.startswith("LDG") for each in faults) == bool(faults) == bool(unfinished)


@nvidia
@pytest.mark.ci
def test_splitting_into_planes_takes_no_conversion_from_the_unit_of_the_sines():
    report, _ = run_python(IMPORTS + "assert not check(90, [SketchVariant(13, FP32)])", TRITON_INTERPRET=None)
    assert re.search(r"fused_kernel.* [1-9]\d* sines, 0 conversions", report), report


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
        from bench.kernels import gpu_check
        from fedrf_kernels._triton import launch
        def status(*arguments):
            try:
                gpu_check.main(["--short", "--workers", "1", *arguments])
            except SystemExit as exit:
                return exit.code
        assert status("--out", {str(tmp_path / "right.json")!r}) == 0
        assert status("--out", {str(tmp_path / "none.json")!r}, "--seconds", "0") == 2
        launch.Operands.x_grad = launch.Operands.product = lambda self, given, out: out.fill_(1)
        stages = gpu_check._stages
        gpu_check._stages = lambda *arguments: [next(stages(*arguments))]
        assert status("--out", {str(tmp_path / "wrong.json")!r}) == 1
    """
    run_python(FEW_PACKAGES + code)
    right, wrong = (json.loads((tmp_path / f"{name}.json").read_text())["stages"] for name in ("right", "wrong"))
    assert [stage["passed"] for stage in right.values()] == [6, 3, 7 + 8 * GPU, 1, 1]
    assert (right["as users call"]["skipped"], wrong["float64"]["failed"]) == (1, 6)


def test_the_checks_rounds_of_fit_learn():
    pytest.importorskip("safetensors")
    from bench.kernels import gpu_checks

    assert gpu_checks.federation("cuda" if GPU else "cpu", 4)["passed"]


@pytest.mark.ci
def test_the_kernels_tests_need_only_torch_numpy_and_pytest(tmp_path):
    """As ``make gpu-test`` runs them, and with no extension."""
    code = """
        import pytest
        folders = [f"tests/kernels/{name}" for name in ("gpu", "sketch", "losses")]
        sys.exit(pytest.main([*folders, "-q", "-k", "triton and (replay or double_sums and 1)"]))
    """
    assert (
        " passed"
        in run_python(FEW_PACKAGES + code, FEDRF_CACHE_DIR=str(tmp_path), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")[0]
    )


@pytest.mark.slow
def test_each_configuration_matches_float64():
    from bench.kernels import gpu_checks, variants

    sizes = (40_003, 1000, "cuda") if GPU else (263, 70, "cpu")
    results = {str(each): gpu_checks.against_float64(each, *sizes) for each in variants.variants()}
    assert len(results) > 100
    assert {name: result for name, result in results.items() if not result["passed"]} == {}
