"""Puts the C++ sources into the wheel, where they are built on first use.

To build them ahead of time, against the torch that is installed:

    FEDRF_BUILD=1 pip install --no-build-isolation .
"""

import os
import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
AHEAD_OF_TIME = os.environ.get("FEDRF_BUILD") == "1"


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        package = (ROOT if self.editable_mode else Path(self.build_lib).resolve()) / "fedrf_kernels"
        if not self.editable_mode:
            for stale in ("csrc", "_prebuilt"):
                shutil.rmtree(package / stale, ignore_errors=True)
            shutil.copytree(ROOT / "csrc", package / "csrc")
        if AHEAD_OF_TIME:
            try:
                extension = runpy.run_path(str(ROOT / "fedrf_kernels" / "_extension.py"))
            except ImportError as error:
                raise SystemExit(
                    f"FEDRF_BUILD=1 needs {error.name} installed, and pip's --no-build-isolation."
                ) from error
            (package / "_prebuilt").mkdir(exist_ok=True)
            extension["build"](package / "_prebuilt" / extension["prebuilt_name"]())


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return AHEAD_OF_TIME  # Tags the wheel with its platform.


setup(cmdclass={"build_py": BuildWithSources}, distclass=MaybeBinary)
