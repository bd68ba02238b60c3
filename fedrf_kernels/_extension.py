"""Build the C++ extension on first use, cache it and load it.

A binary fits one release of torch only, so the package ships sources. ``setup.py`` runs this file
on its own to build ahead of time; it therefore imports nothing from the package.
"""

import functools
import hashlib
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

NAME = "fedrf_native"
_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the sources inside the package; a checkout holds them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
_DAY = 24 * 3600
INSTRUCTION_SETS = {"AVX512": ["-mavx512f", "-mavx512dq", "-mavx2", "-mfma"], "AVX2": ["-mavx2", "-mfma"]}


class Extension(NamedTuple):
    module: ModuleType | None
    reason: str


def compiler_flags() -> list[str]:
    vector = INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), [])
    # Without OpenMP, at::parallel_for runs on one thread. Apple's compiler takes it through the preprocessor.
    openmp = ["-Xpreprocessor", "-fopenmp"] if sys.platform == "darwin" else ["-fopenmp"]
    return ["-O3", "-ffp-contract=fast", "-Wno-psabi", *openmp, *vector]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def prebuilt_name() -> str:
    """A file name that changes with everything a binary depends on at run time."""
    sources = [path.read_bytes() for path in sorted(SOURCES.rglob("*")) if path.suffix in (".cpp", ".h")]
    return _digest(torch.__version__, sysconfig.get_config_var("EXT_SUFFIX"), compiler_flags(), sources) + ".so"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedrf")
    return Path(os.environ.get("FEDRF_CACHE_DIR") or default).absolute()


def _cached_path() -> Path:
    return cache_folder() / "kernels" / prebuilt_name()


def _compiler_identity() -> str:
    compiler = os.environ.get("CXX", "c++")
    try:
        version = subprocess.run([*shlex.split(compiler), "--version"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(f"no C++ compiler runs as {compiler!r}; install one, or name one in CXX") from error
    return _digest(compiler, version)


@contextmanager
def _ninja_on_path() -> Iterator[None]:
    """Torch looks for ninja on PATH, which lacks a virtual environment that was not activated."""
    import ninja

    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join(filter(None, [ninja.BIN_DIR, before]))
    try:
        yield
    finally:
        os.environ["PATH"] = before


def build(target: Path) -> ModuleType:
    """Compile into a fresh folder and move the binary to ``target``, which is so either whole or absent.

    The fresh folder also keeps clear of the lock file that torch leaves behind in a killed build.
    """
    import pybind11

    # On import it remarks on CUDA toolkits, which this build does not use.
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in record.getMessage()
    )
    from torch.utils import cpp_extension

    with (
        _ninja_on_path(),
        tempfile.TemporaryDirectory(prefix=f"{target.stem}.build-", dir=target.parent) as folder,
    ):
        module = cpp_extension.load(
            NAME,
            [str(path) for path in sorted(SOURCES.rglob("*.cpp"))],
            # The pybind11 that torch was built with comes first, where torch ships it.
            extra_cflags=[*compiler_flags(), "-idirafter", shlex.quote(pybind11.get_include())],
            extra_ldflags=[] if sys.platform == "darwin" else ["-fopenmp"],
            build_directory=folder,
        )
        os.replace(module.__file__, target)
    return module


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(NAME, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build_unless_it_failed(path: Path) -> ModuleType:
    """A failure is remembered for a day, or each process of a job would spend a minute on repeating it."""
    failure = path.with_suffix(f".{_compiler_identity()}.failed")
    if failure.exists() and time.time() - failure.stat().st_mtime < _DAY:
        raise RuntimeError(f"{failure.read_text(encoding='utf-8')} (to build again today, delete {failure})")
    for abandoned in path.parent.glob(f"{path.stem}.build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    print("fedrf: building the C++ extension, once; this takes a minute or two.", file=sys.stderr)
    try:
        return build(path)
    except RuntimeError as error:
        failure.write_text(_cause(error), encoding="utf-8")
        raise


def _find_or_build() -> tuple[ModuleType, Path]:
    from filelock import FileLock

    prebuilt = _PACKAGE / "_prebuilt" / prebuilt_name()
    if prebuilt.exists():
        return _import(prebuilt), prebuilt
    path = _cached_path()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # The system releases it when its holder dies.
            if not path.exists():
                return _build_unless_it_failed(path), path
    return _import(path), path


def _cause(error: Exception) -> str:
    """The compiler's first complaint, out of a whole build log."""
    lines = str(error).strip().splitlines() or [repr(error)]
    return next((line for line in lines if "error:" in line), lines[0])[:800]


@functools.cache
def extension() -> Extension:
    """The loaded extension or, after one warning, why there is none."""
    try:
        module, path = _find_or_build()
    except (OSError, RuntimeError, ImportError, subprocess.SubprocessError) as error:
        reason = f"the C++ extension is unavailable: {_cause(error)}"
        warnings.warn(f"fedrf: {reason}. CPU tensors take the slower PyTorch reference.", RuntimeWarning, stacklevel=2)
        return Extension(None, reason)
    built = module.build_info()
    return Extension(module, f"{built['instruction_set']} kernel built by {built['compiler']}, loaded from {path}")


def native() -> ModuleType:
    module, reason = extension()
    if module is None:
        raise RuntimeError(f'backend="cpp" cannot run: {reason}.')
    return module
