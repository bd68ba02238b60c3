"""Installed outside the checkout, the package finds its C++ sources and the demo runs on them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **environment):
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(requirement, folder, **environment):
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-index")
    run(*pip, "--target", folder / "site", requirement, cwd=folder, **environment)


def installed(folder, *arguments, **environment):
    return run(sys.executable, *arguments, cwd=folder, PYTHONPATH=str(folder / "site"), **environment)


@pytest.fixture
def sources(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "runs", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "sources", ignore=ignored)


@pytest.mark.ci
def test_a_wheel_built_from_the_sdist_holds_all_that_runs(sources, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=sources)
    install(next((sources / "dist").glob("*-py3-none-any.whl")), tmp_path)
    code = "import fedrf_kernels as fk; print(fk._extension.SOURCES, fk.backend_info().name)"
    assert installed(tmp_path, "-c", code).split() == [str(tmp_path / "site/fedrf_kernels/csrc"), "cpp"]
    shipped = [path for package in ("fedrf", "fedrf_kernels") for path in (sources / package).rglob("*.*")]
    assert [path for path in shipped if not (tmp_path / "site" / path.relative_to(sources)).exists()] == []


@pytest.mark.slow
def test_the_demo_runs_from_a_git_url(tmp_path):
    install(f"git+{ROOT.as_uri()}", tmp_path)
    assert "cpp" in installed(tmp_path, "-m", "fedrf", "demo", FEDRF_CACHE_DIR=str(tmp_path / "cache"))


@pytest.mark.slow
def test_an_ahead_of_time_build_needs_no_compiler_later(sources, tmp_path):
    install(sources, tmp_path, FEDRF_BUILD="1")
    assert "_prebuilt" in installed(tmp_path, "-m", "fedrf", "info", CXX="none")
