"""Compile the Triton kernels for cards that need not be present, and read the machine code.

    python -m bench.kernels.compiled [--arch 80 86 89 90 100 120] [--all]

The package's own launch code runs on CPU tensors, with each launch turned into a compilation, so these are the
binaries that a card would get. It fails if one does not fit the card's shared or tensor memory, spills registers,
lacks tensor-core instructions, races with an unfinished product, has atomics, or is compiled anew for another batch
size.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton

from fedrf_kernels._runtime import proofs

from .absent import CARDS, KIB, AbsentCard, absent_card
from .machine_code import Instruction, instructions, overwritten_operands, registers_and_spills
from .variants import Variant, variants

_TENSOR_MEMORY_COLUMNS = 512
_FREQUENCIES = 2048  # Enough for sums in several parts.
_MULTIPLYING = [f"{name}_kernel" for name in ("sketch", "fused", "slopes", "product", "weights", "pairs", "pulls")]
_SINES = ("MUFU.SIN", "MUFU.COS")


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    def named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.options

    def configuration(self) -> tuple[object, ...]:
        """Its tiles and the planes that they hold; or for a kernel of a loss, all that it is compiled for."""
        named = self.named()
        if "X_SPLIT" not in named:
            return self.kernel.__name__, self.compile().hash
        whole_rows = named["WIDTH"] if self.kernel.__name__ == "fused_kernel" else None
        tiles = [value for name, value in self.options.items() if name != "DIM"]
        return self.kernel.__name__, *tiles, named["X_SPLIT"], named["OMEGA_SPLIT"], whole_rows

    def compile(self) -> Any:
        return self.kernel.warmup(*self.args, grid=(1,), **self.options)


def launches(variant: Variant, rows: int, arch: int) -> list[Launch]:
    seen: list[Launch] = []
    inputs = variant.inputs(rows, _FREQUENCIES, "cpu")

    def record(kernel: Any, grid: object, *args: Any, **options: Any) -> None:
        seen.append(Launch(kernel, args, options))

    with absent_card(arch, record), proofs.unguarded():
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


def _faults(each: Launch, binary: Any, arch: int, code: list[Instruction], spilled: int) -> Iterator[str]:
    name, ptx = each.kernel.__name__, binary.asm["ptx"]
    found = {
        "does not fit shared memory": binary.metadata.shared > CARDS[arch].shared_memory,
        "does not fit tensor memory": (getattr(binary.metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS,
        "spills registers": spilled > 0,
        "reads an accumulator too early": reads_too_early(binary.asm["ttgir"]),
        "overwrites an operand of an unfinished product": arch == 90 and overwritten_operands(code),
        "does not use tensor cores": name in _MULTIPLYING and not each.named().get("DIRECT") and "mma" not in ptx,
        "uses atomics": re.search(r"\b(atom|red)\.", ptx),
    }
    return (fault for fault, holds in found.items() if holds)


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
            registers, spilled = registers_and_spills(binary.asm["cubin"])
            code = instructions(binary.asm["cubin"])
            # Sines and conversions share one unit, which bounds the kernels at small widths.
            sines, conversions = (sum(one.name.startswith(kind) for one in code) for kind in (_SINES, "F2F."))
            row = f"sm_{arch} {name:<18} {variant!s:<72}"
            resources = f"shared {binary.metadata.shared // KIB:>3} KiB, {registers:>3} registers"
            print(row, f"{resources}, {spilled} B spilled, {sines} sines, {conversions} conversions")
            faults += [f"{row} {fault}" for fault in _faults(each, binary, arch, code, spilled)]
            alike = (other.compile().hash for other in other_size if other.kernel is each.kernel)
            if name != "split_kernel" and binary.hash not in alike:
                faults.append(f"{row} is compiled anew for another batch size")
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
