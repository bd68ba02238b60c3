"""Compile the Triton kernels for cards that need not be present, and read the machine code.

    python -m bench.kernels.compiled [--arch 80 86 90] [--all]

The package's own launch code runs on CPU tensors, with each launch turned into a compilation, so
these are the binaries that a card would get. It fails if one does not fit the card's shared memory,
lacks tensor-core instructions, has atomics, or is compiled anew for another batch size.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fedrf_kernels._sketch.operator import phase_dtype
from fedrf_kernels._triton import configs, exact, launch

from .variants import Variant, exact_variants, sketch_variants

SHARED_MEMORY = {80: 163 * 2**10, 86: 99 * 2**10, 89: 99 * 2**10, 90: 227 * 2**10}


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    def configuration(self) -> tuple[object, ...]:
        """Its tiles and the planes that they hold."""
        named = dict(zip(self.kernel.arg_names, self.args, strict=False))
        kinds = (named.get("X_SPLIT"), named.get("GROUPS", 1) > 1, named.get("KERNEL"))
        whole_rows = named.get("WIDTH") if self.kernel.__name__ == "fused_kernel" else None
        return self.kernel.__name__, *self.options.values(), *kinds, whole_rows

    def compile(self) -> Any:
        return self.kernel.warmup(*self.args, grid=(1,), **self.options)


class AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps one cache for each device.

    def get_current_stream(self, device: int) -> int:
        return 0


def _sketch(variant: Variant, rows: int) -> None:
    x, omega, weights, scale = (None if t is None else t.detach() for t in variant.inputs(rows, 1024, "cpu"))
    assert x is not None
    assert omega is not None
    assert scale is not None
    center = x[0] if x.dtype == torch.float32 and variant.groups else None
    phases = torch.empty(128 * (variant.dim > configs.FUSED_WIDTH), 1024, dtype=phase_dtype(x.dtype, "triton"))
    grad = launch.forward(x, omega, weights, scale, center, phases)
    launch.backward(grad, x, omega, weights, scale, center, phases, [True, *[variant.all_gradients] * 3])


def _exact(kernel: str, dim: int, rows: int) -> None:
    weights, gammas = torch.ones(rows, 2).double(), torch.ones(2).double()
    exact.form(torch.randn(rows, dim), weights, torch.eye(2).double(), gammas, kernel, True, kernel == "gaussian")


def _calls() -> Iterator[tuple[str, Callable[[int], None]]]:
    # Largest first, so that the one that stands for a configuration is its most demanding.
    for variant in sorted(
        sketch_variants(), key=lambda variant: (-variant.dim, -variant.groups, -variant.omega_dtype.itemsize)
    ):
        yield str(variant), partial(_sketch, variant)
    for kernel, dim in exact_variants():
        yield f"dim {dim} {kernel}", partial(_exact, kernel, dim)


def _launches(call: Callable[[int], None], rows: int, arch: int) -> list[Launch]:
    seen: list[Launch] = []
    with (
        mock.patch.object(
            launch, "run", lambda kernel, grid, *args, **options: seen.append(Launch(kernel, args, options))
        ),
        mock.patch.object(configs, "shared_memory", return_value=SHARED_MEMORY[arch]),
    ):
        call(rows)
    return seen


def _inspect(binary: Any) -> tuple[int, int, str]:
    """Registers per thread, bytes spilled to the stack, and the tensor-core instruction in use."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    matrix = next((name for name in ("wgmma", "mma.sync") if name in binary.asm["ptx"]), "none")
    return int(registers), int(stack), matrix


def check(arch: int, everything: bool) -> list[str]:
    """Print a row for each binary, and return the faults."""
    triton.runtime.driver.set_active(AbsentCard(arch))
    faults, done = [], set()
    for label, call in _calls():
        other_sizes = [other for rows in (1, 256) for other in _launches(call, rows, arch)]
        for each in _launches(call, 203, arch):
            name = each.kernel.__name__
            if not everything and each.configuration() in done:
                continue
            done.add(each.configuration())
            binary = each.compile()
            if binary.hash in done:
                continue
            done.add(binary.hash)
            registers, spilled, matrix = _inspect(binary)
            row = f"sm_{arch} {name:<14} {label:<52} {'x'.join(map(str, each.options.values())):<16}"
            print(
                row,
                f"shared {binary.metadata.shared // 1024:>3} KiB, {registers:>3} registers, {spilled:>4} B spilled,",
                matrix,
            )
            if binary.metadata.shared > SHARED_MEMORY[arch]:
                faults.append(f"{row} does not fit shared memory")
            if matrix == "none" and name != "split_kernel":
                faults.append(f"{row} does not use tensor cores")
            if re.search(r"\b(atom|red)\.", binary.asm["ptx"]):
                faults.append(f"{row} uses atomics")
            alike = (other for other in other_sizes if other.kernel is each.kernel)
            if name != "split_kernel" and binary.hash not in (other.compile().hash for other in alike):
                faults.append(f"{row} is compiled anew for another batch size")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 86, 90], choices=SHARED_MEMORY)
    parser.add_argument("--all", action="store_true", help="every variant, not one for each tile configuration")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET, under which nothing is compiled")
    faults = [fault for arch in args.arch for fault in check(arch, args.all)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
