"""Launches that are recorded once and then replayed, which spares Python's work and Triton's search for each binary.

A replay allocates all scratch memory at once, and gives the same binaries the new addresses. That is right as long as
the key decides all else: sizes, dtypes and alignments, and which tensors are absent. What is recorded may allocate,
and take views of what it allocated. Every other operation must be a launch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import launch

Tensors: TypeAlias = Sequence[Tensor | None]
_ALIGNMENT = 256
_MOST_TAPES = 1024


class _Step(NamedTuple):
    start: Callable[..., object]
    arguments: list[object]
    addresses: list[tuple[int, int, int]]
    """For each tensor among the arguments: its position, the number of its buffer, and its offset in bytes."""
    numbers: list[int]
    """The positions of tuples. Each stands for the call's own numbers, which the key need not hold."""


class _Tape(NamedTuple):
    """Its buffers are the inputs, then the outputs, and last the scratch memory."""

    steps: list[_Step]
    outputs: list[tuple[torch.Size, torch.dtype] | None]
    scratch_bytes: int

    def replay(self, inputs: Tensors, numbers: tuple[float, ...]) -> list[Tensor | None]:
        like = inputs[0]
        assert like is not None
        outputs = [None if each is None else like.new_empty(each[0], dtype=each[1]) for each in self.outputs]
        scratch = like.new_empty(self.scratch_bytes, dtype=torch.uint8)
        bases = [0 if each is None else each.data_ptr() for each in (*inputs, *outputs, scratch)]
        for start, recorded, addresses, positions in self.steps:
            arguments = recorded.copy()
            for position, buffer, offset in addresses:
                arguments[position] = bases[buffer] + offset
            for position in positions:
                arguments[position] = numbers
            start(*arguments)
        return outputs


class Recorder:
    """Launches as ``launch.run`` does. It keeps every tensor alive, so that no two share an address."""

    def __init__(self) -> None:
        self._launches: list[tuple[Callable[..., object], list[Any]]] | None = []

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        binary = launch.run(kernel, grid, *args, **options)
        if binary is None:  # The interpreter has no binaries.
            self.give_up()
        elif self._launches is not None:
            arguments = [*args, *(options[name] for name in kernel.arg_names[len(args) :])]
            self._launches.append((binary[(*grid, 1, 1)[:3]], arguments))

    def give_up(self) -> None:
        """For work that has other operations too, or must free memory as it goes."""
        self._launches = None

    def tape(self, inputs: Tensors, outputs: Tensors) -> _Tape | None:
        if self._launches is None:
            return None
        layout, steps = _Placement(inputs, outputs), []
        for start, arguments in self._launches:
            addresses = [(at, *layout.find(each)) for at, each in enumerate(arguments) if isinstance(each, Tensor)]
            numbers = [at for at, each in enumerate(arguments) if isinstance(each, tuple)]
            others = [None if isinstance(each, Tensor) else each for each in arguments]
            steps.append(_Step(start, others, addresses, numbers))
        return _Tape(steps, [None if each is None else (each.shape, each.dtype) for each in outputs], layout.scratch)


def _base(tensor: Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


class _Placement:
    """Inputs are told apart as objects, since this call's may share memory and the next one's may not."""

    def __init__(self, inputs: Tensors, outputs: Tensors) -> None:
        self._inputs = {id(each): number for number, each in enumerate(inputs) if each is not None}
        self._foreign = {_base(each) for each in inputs if each is not None and each.numel()}
        self._places = {_base(each): (at, 0) for at, each in enumerate(outputs, len(inputs)) if each is not None}
        self._last = len(inputs) + len(outputs)
        self.scratch = 0

    def find(self, tensor: Tensor) -> tuple[int, int]:
        if id(tensor) in self._inputs:
            return self._inputs[id(tensor)], 0
        base = _base(tensor)
        assert base not in self._foreign, "A view of an input was launched."
        if base not in self._places:
            self._places[base] = self._last, self.scratch
            self.scratch += launch.cdiv(tensor.untyped_storage().nbytes(), _ALIGNMENT) * _ALIGNMENT
        buffer, offset = self._places[base]
        return buffer, offset + tensor.data_ptr() - base


_Work: TypeAlias = Callable[[Tensors, Recorder], list[Tensor | None]]
_tapes: dict[Hashable, _Tape] = {}


def play(key: Hashable, inputs: Tensors, numbers: tuple[float, ...], work: _Work) -> list[Any]:
    """The outputs of ``work``, each of which it must have allocated whole. The first input is never absent."""
    if tape := _tapes.get(key):
        return tape.replay(inputs, numbers)
    recorder, distinct = Recorder(), [None if each is None else each.detach() for each in inputs]
    outputs = work(distinct, recorder)
    if tape := recorder.tape(distinct, outputs):
        if len(_tapes) >= _MOST_TAPES:
            _tapes.clear()
        _tapes[key] = tape
    return outputs
