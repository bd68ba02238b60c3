"""What the machine is, and how fast it can be."""

import functools
import importlib.metadata
import math
import os
import platform
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from fedrf_kernels import _extension, backend_info

from .measure import BOTH, Row, device_ms

_SINE_COST = 8  # Multiply-adds of a CPU sine or cosine in float32: seven for the polynomial, one to use it.


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def describe(device: torch.device) -> Row:
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    processor = f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE", "0"),
        "python": platform.python_version(),
        **{package: _version(package) for package in ("torch", "triton", "pykeops", "geomloss", "scikit-learn")},
    }


@functools.cache
def rates(device: torch.device) -> tuple[float, float]:
    """Measured multiply-adds and sines per second; on a GPU, the multiply-adds are bfloat16's."""
    if device.type == "cuda" and backend_info(device).name != "triton":
        return math.nan, math.nan  # The probes are for the cards that the kernels run on.
    if device.type == "cuda":
        from .sine_rate import sine_rate

        matrix = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
        return 1e3 * 8192**3 / device_ms(lambda: matrix @ matrix), sine_rate(device)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("limits.cpp"), Path(folder, "limits")
        command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *_extension.compiler_flags()]
        threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        try:
            subprocess.run([*command, f"-I{_extension.SOURCES}", str(source), "-o", str(program)], check=True)
            products = float(subprocess.run([program], capture_output=True, check=True, env=threads).stdout)
        except (OSError, subprocess.CalledProcessError):
            products = math.nan
    return products, products / _SINE_COST


def floor_ms(device: torch.device, dtype: torch.dtype, n: int, dim: int, count: int, direction: str) -> float:
    """The least time for a sketch: one product and two sines a phase; backward, one more of each."""
    product_rate, sine_rate = rates(device)
    backward, planes = direction == BOTH, 2 if device.type == "cuda" and dtype != torch.bfloat16 else 1
    products, sines = n * count * dim * planes * (1 + backward) / product_rate, n * count * (2 + backward) / sine_rate
    # A GPU has separate units for the two; a CPU does both on the same ones.
    return 1e3 * (max(products, sines) if device.type == "cuda" else products + sines)
