"""Reading a compiled kernel's machine code.

Hopper's matrix products run asynchronously, and may take their left operand from registers. Triton 3.6 could let a
loop's next turn overwrite those before the product had read them (triton-lang/triton 9433). That gives a wrong number
now and then, which no proof on a small input finds. So ``overwritten_operands`` looks for it in the code.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import triton

_InFlight: TypeAlias = tuple[frozenset[int], ...]
"""The registers that each group of unfinished products reads, the oldest first. The last group is still open."""


class Instruction(NamedTuple):
    address: int
    condition: str
    name: str
    operands: tuple[str, ...]


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, option, str(path)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """For each thread: its registers, and the bytes of its stack."""
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "--dump-resource-usage"))[0]
    return int(registers), int(stack)


def instructions(cubin: bytes) -> list[Instruction]:
    code = []
    for address, text in re.findall(r"^\s*/\*([0-9a-f]+)\*/([^;]+);", _dump(cubin, "--dump-sass"), re.MULTILINE):
        words = text.replace(",", " ").split()
        condition = words.pop(0) if words[0].startswith("@") else ""
        code.append(Instruction(int(address, 16), condition, words[0], tuple(words[1:])))
    return code


def _registers(operand: str, count: int) -> frozenset[int]:
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(match[1]), int(match[1]) + count) if match else ())


def _results(instruction: Instruction) -> frozenset[int]:
    """The first operand that is no predicate gets the result. A store begins with its address, which is no register."""
    family, *modifiers = instruction.name.split(".")
    if family.endswith("SETP") or family in ("BAR", "BRA", "R2P", "WARPSYNC"):
        return frozenset()
    count = 1
    if family == "HGMMA":
        count = int(modifiers[0].split("x")[1]) // 2
    elif "128" in modifiers or (family == "LDSM" and modifiers[-1] == "4"):
        count = 4
    elif {"64", "WIDE", "2"} & set(modifiers) or modifiers[:1] == ["F64"] or family in ("DADD", "DMUL", "DFMA"):
        count = 2
    elif family == "CS2R":
        count = 1 if "32" in modifiers else 2
    first = next((each for each in instruction.operands if not re.fullmatch(r"!?P[T\d]", each)), "")
    return _registers(first, count)


def _after(instruction: Instruction, groups: _InFlight) -> _InFlight:
    if instruction.name.startswith("HGMMA"):
        groups = (*groups[:-1], groups[-1] | _registers(instruction.operands[1], 4))
        if instruction.operands[-1] == "gsb0":  # It closes its group.
            groups = (*groups[-7:], frozenset())
    elif instruction.name.startswith("WARPGROUP.DEPBAR"):  # It waits until only so many groups are unfinished.
        groups = groups[-1 - int(instruction.operands[-1], 16) :]
    return groups


def _successors(code: list[Instruction], index: int, indices: dict[int, int]) -> Iterator[int]:
    _, condition, name, operands = code[index]
    if name.startswith("BRA"):
        yield indices[int(operands[-1], 16)]
    if (condition or len(operands) > 1 or not name.startswith(("BRA", "EXIT", "RET"))) and index + 1 < len(code):
        yield index + 1


def overwritten_operands(code: list[Instruction]) -> list[Instruction]:
    """The instructions that, on some path, write a register which an unfinished product reads."""
    indices = {each.address: index for index, each in enumerate(code)}
    waiting: list[tuple[int, _InFlight]] = [(0, (frozenset(),))]
    reached, faults = set(waiting), set()
    while waiting:
        index, groups = waiting.pop()
        if any(groups) and any(_results(code[index]) & group for group in groups):
            faults.add(code[index])
        following = {(each, _after(code[index], groups)) for each in _successors(code, index, indices)} - reached
        reached |= following
        waiting += following
    return sorted(faults)
