"""A problem as the fused back ends take it: a row of tensors and a row of integers."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._features.frequencies import Draw
from .._features.kernels import NAMES
from .._runtime.modes import no_saved_tensors_hooks, result_dtype
from .._runtime.scratch import kept_bytes, working_bytes
from .composed import composed_loss
from .problem import ESTIMATORS, MIXES, LossSettings, Problem

DIFFERENTIABLE = 7  # So many of the inputs, from the first on, may have a gradient.
Results: TypeAlias = tuple[Tensor, Tensor, list[Tensor | None]]
"""The value, the median if that is the bandwidth, and a gradient for each input that needs one."""


class Inputs(NamedTuple):
    """A problem's tensors, in the order that the back ends take."""

    x: Tensor
    y: Tensor
    x_weights: Tensor | None
    y_weights: Tensor | None
    x_labels: Tensor | None
    y_labels: Tensor | None
    sigmas: Tensor | None
    """``(bands,)``, or ``(sets, bands)``. None stands for the median."""
    key: Tensor | None
    omega: Tensor | None
    tail: Tensor | None
    y_within: Tensor | None


class Options(NamedTuple):
    """The rest of a problem and its settings, as the integers that the back ends take."""

    classes: int
    kernel: int
    estimator: int
    mix: int
    unbiased: int
    scale_free: int
    working_bytes: int
    kept_bytes: int


def pack(problem: Problem, sigmas: Tensor | None, settings: LossSettings, scale_free: bool) -> tuple[Inputs, Options]:
    x, y, x_weights, y_weights, x_labels, y_labels, classes, mix, y_within = problem
    omega, tail = settings.draw or (None, None)
    inputs = Inputs(x, y, x_weights, y_weights, x_labels, y_labels, sigmas, settings.key, omega, tail, y_within)
    kernel, estimator = NAMES.index(settings.kernel), ESTIMATORS.index(settings.estimator)
    flags = (int(settings.unbiased), int(scale_free))
    return inputs, Options(classes, kernel, estimator, MIXES.index(mix), *flags, working_bytes(), kept_bytes())


def _unpack(inputs: Inputs, options: Options, backend: str) -> tuple[Problem, LossSettings]:
    problem = Problem(*inputs[:6], options.classes, MIXES[options.mix], inputs.y_within)
    draw = None if inputs.omega is None or inputs.tail is None else Draw(inputs.omega, inputs.tail)
    estimator = ESTIMATORS[options.estimator]
    return problem, LossSettings(
        NAMES[options.kernel], bool(options.unbiased), estimator, draw, inputs.key, None, backend
    )


def composed_results(inputs: Inputs, options: Options, needs: Sequence[bool], backend: str = "auto") -> Results:
    """What a fused back end returns, by the composed loss. The gradients are differentiable."""

    def total(moving: dict[int, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        own = Inputs._make(moving.get(index, each) for index, each in enumerate(widened))
        problem, settings = _unpack(own, options, backend)
        value, median = composed_loss(problem, own.sigmas, settings, bool(options.scale_free))
        return value.sum(), (value, median)

    # Half precision is widened first, since only the scaled gradient may be rounded to it.
    widened = list(inputs)
    for index, each in enumerate(inputs[:DIFFERENTIABLE]):
        if each is not None and each.is_floating_point():
            widened[index] = each.to(result_dtype(each.dtype))
    moving = {index: each for index, each in enumerate(widened[:DIFFERENTIABLE]) if needs[index] and each is not None}
    if not moving:
        value, median = total({})[1]
        return value, median, [None] * len(needs)
    with no_saved_tensors_hooks():
        found, (value, median) = torch.func.grad(total, has_aux=True)(moving)
    return value, median, [found.get(index) for index in range(len(needs))]
