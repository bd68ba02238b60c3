"""Compile the Triton kernels for cards that need not be present, and read the machine code.

    python -m bench.kernels.compiled [--arch 80 86 89 90 100 120] [--all]

The package's own launch code runs on CPU tensors, with each launch turned into a compilation, so these are the
binaries that a card would get. It fails if one does not fit the card's shared or tensor memory, lacks tensor-core
instructions, reads an accumulator too early, has atomics, or is compiled anew for another batch size.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fedrf_kernels._runtime import backends, proofs
from fedrf_kernels._triton import configs, launch

from .variants import Variant, variants

KIB = 2**10
CARDS = {
    arch: configs.Card(shared * KIB, arch == 100)
    for arch, shared in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
_TENSOR_MEMORY_COLUMNS = 512
_MULTIPLYING = ("sketch_kernel", "fused_kernel", "slopes_kernel", "weights_kernel", "form_kernel")


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    def configuration(self) -> tuple[object, ...]:
        """Its tiles and the planes that they hold."""
        named = dict(zip(self.kernel.arg_names, self.args, strict=False))
        kinds = [named.get(name) for name in ("X_SPLIT", "OMEGA_SPLIT", "KERNEL", "UNBIASED")]
        whole_rows = named.get("WIDTH") if self.kernel.__name__ == "fused_kernel" else None
        tiles = [value for name, value in self.options.items() if name != "DIM"]
        return self.kernel.__name__, *tiles, *kinds, whole_rows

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


def launches(variant: Variant, rows: int, arch: int) -> list[Launch]:
    seen: list[Launch] = []
    inputs = variant.inputs(rows, 128, "cpu")
    with (
        mock.patch.object(
            launch, "run", lambda kernel, _, *args, **options: seen.append(Launch(kernel, args, options))
        ),
        mock.patch.object(configs, "card", return_value=CARDS[arch]),
        mock.patch.object(backends, "_interpreting", return_value=True),
        proofs.unguarded(),
    ):
        variant.value(inputs, "triton").sum().backward()
    return seen


def reads_too_early(ttgir: str) -> bool:
    """Whether straight-line code loads an accumulator from tensor memory before it has waited for its product."""
    barriers: dict[str, str] = {}
    for line in ttgir.splitlines():
        names = re.findall(r"%[\w#]+", line.partition(" = ")[2] or line)
        if "ttng.tc_gen5_mma " in line and (barrier := re.findall(r"(%[\w#]+)\[%", line)):
            barriers[names[2]] = barrier[-1]
        elif "ttng.wait_barrier" in line:
            barriers = {accumulator: each for accumulator, each in barriers.items() if each != names[0]}
        elif "scf.for" in line or "scf.yield" in line:
            barriers.clear()
        elif "ttng.tmem_load" in line and names[0] in barriers:
            return True
    return False


def _inspect(binary: Any) -> tuple[int, int, str]:
    """Registers per thread, bytes spilled to the stack, and the tensor-core instruction in use."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    matrix = next((name for name in ("tcgen05.mma", "wgmma", "mma.sync") if name in binary.asm["ptx"]), "none")
    return int(registers), int(stack), matrix


def check(arch: int, chosen: Iterable[Variant], everything: bool = False) -> list[str]:
    """Print a row for each binary, and return the faults."""
    triton.runtime.driver.set_active(AbsentCard(arch))
    torch.manual_seed(0)
    faults, done = [], set()
    # Largest first, so that the variant that stands for a configuration is its most demanding.
    for variant in sorted(chosen, key=lambda each: (-each.dim, -getattr(each, "groups", 0))):
        other_size = launches(variant, 512, arch)
        for each in launches(variant, 403, arch):
            name = each.kernel.__name__
            if not everything and each.configuration() in done:
                continue
            done.add(each.configuration())
            binary = each.compile()
            if binary.hash in done:
                continue
            done.add(binary.hash)
            registers, spilled, matrix = _inspect(binary)
            shared, columns = binary.metadata.shared, getattr(binary.metadata, "tmem_size", 0) or 0
            row = f"sm_{arch} {name:<18} {variant!s:<64} {'x'.join(map(str, list(each.options.values())[:5])):<18}"
            print(row, f"shared {shared // KIB:>3} KiB, {registers:>3} registers, {spilled:>4} B spilled, {matrix}")
            alike = (other.compile().hash for other in other_size if other.kernel is each.kernel)
            found = {
                "does not fit shared memory": shared > CARDS[arch].shared_memory,
                "does not fit tensor memory": columns > _TENSOR_MEMORY_COLUMNS,
                "reads an accumulator too early": reads_too_early(binary.asm["ttgir"]),
                "does not use tensor cores": matrix == "none" and name in _MULTIPLYING,
                "uses atomics": re.search(r"\b(atom|red)\.", binary.asm["ptx"]),
                "is compiled anew for another batch size": name != "split_kernel" and binary.hash not in alike,
            }
            faults += [f"{row} {fault}" for fault, holds in found.items() if holds]
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, nargs="+", default=list(CARDS), choices=CARDS)
    parser.add_argument("--all", action="store_true", help="every variant, not one for each tile configuration")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET, under which nothing is compiled")
    faults = [fault for arch in args.arch for fault in check(arch, variants(), args.all)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
