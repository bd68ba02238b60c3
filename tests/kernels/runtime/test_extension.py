"""Building and loading the C++ extension, and its code for processors other than this one."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils import cpp_extension

import fedrf_kernels as fk
from fedrf_kernels import _extension

from ..formulas import ROOT, finish, run_python, start_python

X86 = platform.machine() == "x86_64"


def test_the_extension_says_how_it_was_built():
    info, built = fk.backend_info(), _extension.native().build_info()
    assert info.name == "cpp"
    assert built["instruction_set"] in info.reason
    assert built["openmp"]
    assert torch.__version__.startswith(built["torch"])


def test_importing_builds_nothing_and_a_loss_needs_no_extras(tmp_path):
    code = f"""
        import os, sys, torch, fedrf_kernels as fk
        assert not os.listdir({str(tmp_path)!r})
        del os.environ["FEDRF_CACHE_DIR"]
        os.environ.update({ {k: v for k, v in os.environ.items() if k == "FEDRF_CACHE_DIR"}!r})
        fk.RFMMDLoss()(torch.randn(9, 2, requires_grad=True), torch.randn(9, 2)).backward()
        print(*sys.modules)
    """
    loaded = set(run_python(code, FEDRF_CACHE_DIR=str(tmp_path))[0].split())
    assert not loaded & {"fedrf", "torchvision", "sklearn", "pandas", "pyarrow", "scipy", "triton", "torch._dynamo"}


@pytest.mark.parametrize("fault", ["missing", "failing"])
@pytest.mark.ci
def test_without_a_working_compiler_there_is_one_warning_and_right_results(tmp_path, fault):
    compiler = tmp_path / "g++"
    if fault == "failing":
        compiler.write_text(
            '#!/bin/sh\ncase "$1" in -v|--version|-dump*) exec g++ "$@";; esac\necho "error: no luck"; exit 1\n'
        )
        compiler.chmod(0o755)
    code = """
        import warnings, torch, fedrf_kernels as fk
        x, y = torch.randn(50, 3, requires_grad=True), torch.randn(60, 3) + 1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            grads = [torch.autograd.grad(fk.rf_mmd(x.to(t), y), x)[0] for t in (torch.float32, torch.float64) * 2]
        torch.testing.assert_close(grads[0], grads[1], rtol=1e-3, atol=1e-7)
        print(fk.backend_info().name, *(w.message for w in caught if "fedrf:" in str(w.message)), sep="\\n")
    """
    name, warning = run_python(code, CXX=str(compiler), FEDRF_CACHE_DIR=str(tmp_path))[0].splitlines()
    assert name == "reference"
    assert ("no C++ compiler" if fault == "missing" else "error: no luck") in warning
    if fault == "failing":
        out, err = run_python(code, CXX=str(compiler), FEDRF_CACHE_DIR=str(tmp_path))
        assert ("building" in err, "no luck" in out, "to build again" in out) == (False, True, True)


def test_a_cached_binary_needs_no_compiler(monkeypatch):
    path = _extension._find_or_build()[1]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert _extension._find_or_build()[1] == path


def test_a_failed_build_is_tried_again_the_next_day(monkeypatch, tmp_path):
    attempts = []

    def fail(path):
        attempts.append(path)
        raise RuntimeError("error: no luck")

    monkeypatch.setattr(_extension, "build", fail)
    for hours in (0, 23, 25):
        for note in tmp_path.glob("*.failed"):
            os.utime(note, (0, time.time() - 3600 * hours))
        with pytest.raises(RuntimeError, match="no luck"):
            _extension._build_unless_it_failed(tmp_path / "binary.so")
    assert len(attempts) == 2


STAND_IN = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fedrf_native"};
PyMODINIT_FUNC PyInit_fedrf_native() { return PyModule_Create(&definition); }
"""


@pytest.mark.ci
def test_a_killed_build_and_simultaneous_first_calls_succeed(tmp_path):
    """The real loader, on a source that compiles quickly, from an environment that was not activated."""
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/module.cpp").write_text(STAND_IN)
    compiler, started = tmp_path / "g++", tmp_path / "started"
    compiler.write_text(f'#!/bin/sh\ncase "$HANG$*" in yes*" -c "*) touch {started}; sleep 600;; esac\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    code = f"""
        from pathlib import Path
        from fedrf_kernels import _extension
        _extension.SOURCES = Path({str(tmp_path / "csrc")!r})
        print(_extension._find_or_build()[0].__name__)
    """
    environment = {"CXX": str(compiler), "FEDRF_CACHE_DIR": str(tmp_path / "cache"), "PATH": os.defpath}
    with start_python(code, HANG="yes", **environment) as doomed:
        while not started.exists():
            assert doomed.poll() is None, doomed.communicate()
            time.sleep(0.05)
        for process in [doomed, *psutil.Process(doomed.pid).children(recursive=True)]:
            os.kill(process.pid, signal.SIGKILL)
    outputs = [finish(process) for process in [start_python(code, **environment) for _ in range(2)]]
    assert [out for out, _ in outputs] == ["fedrf_native\n"] * 2
    assert sorted(len(err.splitlines()) for _, err in outputs) == [0, 1]
    assert not list((tmp_path / "cache").rglob("*.build-*"))


CHECKS = {
    "sketch": [Path(__file__).with_name("sketch_check.cpp")],
    "loss": [Path(__file__).with_name("loss_check.cpp")]
    + [path for path in (ROOT / "csrc/cpu/loss").glob("*.cpp") if path.name != "operator.cpp"],
}


def compile_check(compiler, check, program, *flags):
    includes = [f"-I{path}" for path in (ROOT / "csrc", *cpp_extension.include_paths())]
    options = ["-std=c++20", "-O1", "-ffp-contract=fast", "-Wno-psabi", *flags, *includes]
    subprocess.run([compiler, *options, *CHECKS[check], "-o", program], check=True)


OTHER_SETS = [[], ["-DFEDRF_EMULATE_AVX512"], _extension.INSTRUCTION_SETS["AVX512"]]


@pytest.mark.parametrize(
    "flags",
    [_extension.INSTRUCTION_SETS["AVX2"], *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_SETS)]
    if X86
    else [[]],
    ids=lambda flags: flags[0] if flags else "portable",
)
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.ci
def test_each_instruction_set_under_address_sanitizer(flags, check, tmp_path):
    compile_check(os.environ.get("CXX", "c++"), check, tmp_path / "check", "-fsanitize=address", *flags)
    needs = next((name for name, known in _extension.INSTRUCTION_SETS.items() if known == flags), None)
    if needs and torch.backends.cpu.get_cpu_capability() not in (needs, "AVX512"):
        pytest.skip(f"it compiles, but this processor has no {needs}")
    result = subprocess.run(
        [tmp_path / "check"], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not X86 or sys.platform != "linux", reason="cross-compiles from x86-64 Linux")
@pytest.mark.parametrize("check", CHECKS)
def test_neon_under_emulation(tmp_path, check):
    tools = ("aarch64-linux-gnu-g++", "qemu-aarch64")
    assert all(map(shutil.which, tools)), "Install Debian's g++-aarch64-linux-gnu and qemu-user."
    compile_check(tools[0], check, tmp_path / "check", "-O3", "-static")
    result = subprocess.run([tools[1], tmp_path / "check"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "NEON\n"), result.stderr
