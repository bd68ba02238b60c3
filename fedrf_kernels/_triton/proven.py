"""The operators' way to the kernels: each call's configuration is first proven on a small ragged input.

Each function returns None where the kernels have failed, and the reference must run.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._exact import tiles
from .._runtime import proofs
from .._sketch import reference
from . import configs, exact, sketch


def _configuration(x: Tensor, omega: Tensor, weights: Tensor | None, center: Tensor | None, phases: Tensor) -> tuple:
    """All that decides which binaries run."""
    groups = 0 if weights is None else configs.group_tile(weights.shape[1])
    switches = (groups, x.is_contiguous(), center is not None, len(phases) > 0, configs.pinned_tiles())
    return *omega.shape, x.dtype, omega.dtype, sketch.shape_of(x, omega, weights), *switches


def _small(x: Tensor, omega: Tensor, weights: Tensor | None, center: Tensor | None, phases: Tensor) -> list:
    samples, (count, dim) = proofs.Samples(), omega.shape
    rows = configs.FEW_ROWS + (-125 if sketch.shape_of(x, omega, weights).few_rows else 77)
    return [
        samples.like(x, rows, dim) if x.is_contiguous() else samples.like(x, dim, rows).T,
        samples.like(omega),
        None if weights is None else samples.like(weights, rows, min(weights.shape[1], 35)),
        ((1 + samples.normal(count) / 8) / math.sqrt(dim)).to(x.device),
        None if center is None else samples.like(center),
        phases.new_empty((64 if len(phases) else 0, count)),  # Some rows are kept, and the others recomputed.
    ]


def fill_phases(
    x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None, phases: Tensor
) -> None:
    """Keep phases as the forward kernel does, since the backward kernels may run where it has not."""
    phases[len(x) :].zero_()
    omega, x = omega.to(scale.dtype), x[: len(phases)]
    for rows in reference.chunks(x, omega):
        turns = reference.clean_rows(x[rows], None, center, scale.dtype) @ omega.T * (scale / math.tau)
        phases[: len(x)][rows] = turns - turns.round()


def sketch_forward(
    x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None, phases: Tensor
) -> Tensor | None:
    def prove() -> None:
        *inputs, kept = _small(x, omega, weights, center, phases)
        wide, wide_kept = (
            list(map(proofs.in_float64, inputs)),
            torch.empty(kept.shape, dtype=torch.float64, device="cpu"),
        )
        fill_phases(*wide, wide_kept)  # type: ignore[call-arg, arg-type]
        actual = [sketch.forward(*inputs, kept), (kept * math.tau).sin()]  # type: ignore[call-arg]
        proofs.compare(actual, [reference.forward(*wide), (wide_kept * math.tau).sin()], x.dtype)  # type: ignore[arg-type]

    configuration = ("sketch", *_configuration(x, omega, weights, center, phases))
    result = proofs.guarded(
        x.device, configuration, prove, lambda: sketch.forward(x, omega, weights, scale, center, phases)
    )
    if result is None:
        fill_phases(x, omega, weights, scale, center, phases)
    return result


def sketch_backward(
    grad: Tensor,
    x: Tensor,
    omega: Tensor,
    weights: Tensor | None,
    scale: Tensor,
    center: Tensor | None,
    phases: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None] | None:
    def prove() -> None:
        *inputs, kept = _small(x, omega, weights, center, phases)
        upstream = proofs.Samples().like(grad, 1 if weights is None else inputs[2].shape[1], grad.shape[1])
        wide, wide_kept = (
            list(map(proofs.in_float64, inputs)),
            torch.empty(kept.shape, dtype=torch.float64, device="cpu"),
        )
        fill_phases(*wide, wide_kept)  # type: ignore[call-arg, arg-type]
        actual = sketch.backward(upstream, *inputs, kept.copy_(wide_kept), needs)  # type: ignore[call-arg]
        proofs.compare(actual, reference.backward(proofs.in_float64(upstream), *wide, needs), x.dtype)  # type: ignore[call-arg, arg-type]

    configuration = ("sketch's gradient", *_configuration(x, omega, weights, center, phases), *needs)
    return proofs.guarded(
        x.device, configuration, prove, lambda: sketch.backward(grad, x, omega, weights, scale, center, phases, needs)
    )


def exact_form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool
) -> tuple[Tensor, Tensor, Tensor] | None:
    def prove() -> None:
        samples, dim = proofs.Samples(), z.shape[1]
        rows, half = samples.like(z, 131, dim), samples.like(mix, 18, 18)
        rows[129] = rows[130] + 1e-3  # This pair's tile takes direct differences, where the kernel or σ calls for them.
        inputs = (rows, samples.like(v, 131, 18), half + half.T, (1 + samples.like(gammas).abs()) / dim)
        actual = exact.form(*inputs, kernel, need_z, need_gammas)
        expected = tiles.form(*(tensor.cpu().double() for tensor in inputs), kernel, True, True, cpp=False)
        proofs.compare(
            [actual[0], actual[1] if need_z else None, actual[2] if need_gammas else None], expected, z.dtype
        )

    configuration = ("exact", z.shape[1], len(gammas), kernel, need_z, need_gammas)
    return proofs.guarded(
        z.device, configuration, prove, lambda: exact.form(z, v, mix, gammas, kernel, need_z, need_gammas)
    )
