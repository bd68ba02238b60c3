"""The sketch's way to the Triton kernels: each configuration is first proven on a small ragged input.

Each function returns None where the kernels have failed, and the reference must run.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import proofs
from .._runtime.modes import to_device
from .._runtime.rows import clean_rows
from .._triton import configs, launch, sketch
from . import hadamard, reference


class SketchInputs(NamedTuple):
    x: Tensor
    omega: Tensor
    weights: Tensor | None
    scale: Tensor
    center: Tensor | None


def forward(inputs: SketchInputs, phases: Tensor) -> Tensor | None:
    def prove() -> None:
        small, wide, wide_phases = _small(inputs, phases)
        kept = phases.new_empty(wide_phases.shape)
        actual = [sketch.forward(*small, kept), (kept * math.tau).sin()]
        proofs.compare(actual, [reference.forward(*wide), (wide_phases * math.tau).sin()], small.x.dtype)

    configuration = ("sketch", *_configuration(inputs, phases))
    result = proofs.guarded(phases.device, configuration, prove, lambda: sketch.forward(*inputs, phases))
    if result is None:
        _fill_phases(inputs, phases)  # The backward kernels may run where this one has not.
    return result


def backward(grad: Tensor, inputs: SketchInputs, phases: Tensor, needs: Sequence[bool]) -> list[Tensor | None] | None:
    def prove() -> None:
        small, wide, wide_phases = _small(inputs, phases)
        upstream = proofs.RandomInputs().like(
            grad, 1 if small.weights is None else small.weights.shape[1], grad.shape[1]
        )
        actual = sketch.backward(upstream, *small, wide_phases.to(phases), needs)
        proofs.compare(actual, reference.backward(upstream.cpu().double(), *wide, needs), small.x.dtype)

    configuration = ("sketch's gradient", *_configuration(inputs, phases), *needs)
    return proofs.guarded(phases.device, configuration, prove, lambda: sketch.backward(grad, *inputs, phases, needs))


def expand(plan: Tensor, count: int, dim: int, device: torch.device) -> Tensor | None:
    """A plan's Ω. Its proof takes the plan itself, and asks for equal bits: all sides must share their frequencies."""
    sizes = (count, dim, len(plan) - 1 - 2 * hadamard.padded_count(count), int(plan[0]))

    def run() -> Tensor:
        return launch.expand(to_device(plan, device), *sizes)

    def prove() -> None:
        if not torch.equal(run().cpu(), hadamard.expand(plan, count, dim, plan.device)):
            raise proofs.WrongResult("its frequencies differ from the reference's")

    return proofs.guarded(device, ("frequencies", *sizes), prove, run)


def _configuration(inputs: SketchInputs, phases: Tensor) -> tuple[object, ...]:
    """All that decides which binaries run."""
    x, omega, weights, _, center = inputs
    groups = 0 if weights is None else configs.group_tile(weights.shape[1])
    switches = (groups, x.is_contiguous(), center is not None, len(phases) > 0, configs.pinned_tiles())
    return *omega.shape, x.dtype, omega.dtype, sketch.shape_of(x, omega, weights), *switches


def _small(inputs: SketchInputs, phases: Tensor) -> tuple[SketchInputs, SketchInputs, Tensor]:
    """SketchInputs of the same configuration, the same in float64, and the phases of their leading rows."""
    x, omega, weights, _, center = inputs
    samples, (count, dim) = proofs.RandomInputs(), omega.shape
    rows = proofs.FEWER_ROWS if len(x) <= configs.FEW_ROWS else proofs.MORE_ROWS
    small = SketchInputs(
        samples.like(x, rows, dim) if x.is_contiguous() else samples.like(x, dim, rows).T,
        samples.like(omega),
        None if weights is None else samples.like(weights, rows, weights.shape[1] if weights.shape[1] <= 16 else 35),
        ((1 + samples.normal(count) / 8) / math.sqrt(dim)).to(x.device),
        None if center is None else samples.like(center),
    )
    wide = SketchInputs._make(map(proofs.in_float64, small))
    wide_phases = wide.scale.new_empty((64 if len(phases) else 0, count))  # The other rows' are recomputed.
    _fill_phases(wide, wide_phases)
    return small, wide, wide_phases


def _fill_phases(inputs: SketchInputs, phases: Tensor) -> None:
    """As the forward kernel keeps them: in fractions of a turn."""
    x, omega, scale = inputs.x[: len(phases)], inputs.omega.to(inputs.scale.dtype), inputs.scale
    phases[len(x) :].zero_()
    for rows in reference.chunks(x, omega):
        turns = clean_rows(x[rows], None, inputs.center, scale.dtype) @ omega.T * (scale / math.tau)
        phases[: len(x)][rows] = turns - turns.round()
