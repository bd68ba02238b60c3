"""The fused losses: one call of a back end gives the value and every gradient.

In eager mode the call gets the C++ autograd node of ``csrc/loss_autograd.cpp``. Under ``torch.compile`` and
``torch.func`` it is the operator ``fedrf::fused_loss``, with that node's Python twin. Second derivatives come from the
composed loss.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._extension import native
from .._features.bandwidth import Given, as_vector
from .._runtime.backends import has_native_autograd
from .._runtime.finished import Tensors, curvature_of, gradient_needs, with_curvature, with_gradients
from .._runtime.library import LIBRARY, define
from .._runtime.modes import no_autocast, result_dtype, transforming, widest_dtype
from .groups import make_groups, make_mix
from .packed import DIFFERENTIABLE, Inputs, Options, composed_results, pack
from .problem import LossSettings, Problem

_ORDINARY = (Tensor, torch.nn.Parameter)  # A subclass may have no memory of its own.


def fused_loss(
    problem: Problem, bandwidth: Given | str, settings: LossSettings, scale_free: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """The loss and its first bandwidth, by the "cpp" or the "triton" back end."""
    eager = not (torch.compiler.is_compiling() or transforming() or settings.wide)
    sigmas = None
    numbers: tuple[float, ...] = ()
    if eager and not isinstance(bandwidth, Tensor | str):
        numbers = bandwidth if isinstance(bandwidth, tuple) else (bandwidth,)
    elif not isinstance(bandwidth, str):
        sigmas = _as_sigmas(problem, bandwidth)
    inputs, options = pack(problem, sigmas, settings, scale_free)

    if eager and backend == "cpp" and type(problem.x) in _ORDINARY and type(problem.y) in _ORDINARY:
        value, median, valid = native().cpu_loss_with_autograd(inputs, numbers, options)
        if not valid:
            _name_the_fault(problem, settings)
        return value, median
    if eager and backend == "triton" and not hasattr(problem.x, "fake_mode") and has_native_autograd():
        from . import on_gpu

        needs = gradient_needs(inputs[:DIFFERENTIABLE])
        value, median, gradients = on_gpu.compute(inputs, numbers, options, needs, torch.float32)
        return native().attach_gradients(inputs, numbers, options, value, gradients), median

    if numbers:
        inputs = inputs._replace(sigmas=_as_sigmas(problem, numbers))
    needs = gradient_needs(inputs[:DIFFERENTIABLE])
    listed = list(options)

    def compute(*tensors: Tensor | None) -> Sequence[Tensor]:
        return _operator(*tensors, listed, needs, backend)

    value, *_, median = with_gradients(compute, partial(_curvature, listed), needs, *inputs)
    return value if settings.wide else value.to(result_dtype(problem.x.dtype)), median


def _as_sigmas(problem: Problem, bandwidth: Given) -> Tensor:
    sigmas = as_vector(bandwidth, widest_dtype(problem.x.device), problem.x.device)
    return sigmas.expand(problem.x.shape[0], -1) if problem.has_sets else sigmas


def _name_the_fault(problem: Problem, settings: LossSettings) -> None:
    """The C++ code only says that a weight or label is not allowed. These checks raise with the cause."""
    batch = problem if problem.has_sets else problem.select(None)
    make_mix(batch, make_groups(batch).sums(batch), settings.unbiased)


def _curvature(options: Sequence[int], inputs: Tensors, cotangents: dict[int, Tensor]) -> dict[int, Tensor]:
    needs = [index in cotangents for index in range(DIFFERENTIABLE)]

    def gradients(tensors: Tensors) -> Sequence[Tensor | None]:
        return composed_results(Inputs._make(tensors), Options._make(options), needs)[2]

    return curvature_of(gradients)(inputs, cotangents)


def _with_second_derivatives(inputs: Tensors, options: Sequence[int], gradients: Tensors) -> list[Tensor]:
    finished = {index: each for index, each in enumerate(gradients) if each is not None}
    return list(with_curvature(partial(_curvature, options), inputs, finished))


# The C++ node calls this when its backward pass is itself differentiated.
LIBRARY.define("with_second_derivatives(Tensor?[] inputs, int[] options, Tensor?[] gradients) -> Tensor[]")
LIBRARY.impl("with_second_derivatives", _with_second_derivatives, "CompositeImplicitAutograd")


def _run_operator(*arguments: Tensor | Sequence[int] | str | None) -> tuple[Tensor, ...]:
    *tensors, listed, needs, backend = arguments
    inputs, options = Inputs._make(tensors), Options._make(listed)  # type: ignore[arg-type]
    with no_autocast(inputs.x.device):
        if backend == "cpp":
            value, median, gradients = native().cpu_loss(inputs, options, needs)
        else:
            from . import on_gpu

            value, median, gradients = on_gpu.compute_apart(inputs, options, needs)  # type: ignore[arg-type]
    return value, *(median.new_empty(0) if each is None else each for each in gradients), median


def _fake_operator(*arguments: Tensor) -> tuple[Tensor, ...]:
    x, needs = arguments[0], arguments[-2]
    dtypes = [torch.float32] * (DIFFERENTIABLE - 1) + [torch.float64]
    gradients = [
        x.new_empty(each.shape, dtype=dtype) if need else x.new_empty(0, dtype=torch.float32)
        for each, need, dtype in zip(arguments, needs, dtypes, strict=False)
    ]
    return x.new_empty(x.shape[:-2], dtype=torch.float64), *gradients, x.new_empty(x.shape[:-2], dtype=torch.float32)


_operator = define(
    f"fused_loss(Tensor x, Tensor y, {', '.join(f'Tensor? {name}' for name in Inputs._fields[2:])},"
    f" SymInt[] options, bool[] needs, str backend) -> ({', '.join(['Tensor'] * (DIFFERENTIABLE + 2))})",
    _run_operator,
    _fake_operator,
)
