"""The sketch Σℓ: its arguments, and the choice of back end and autograd Function."""

from numbers import Real

import torch
from torch import Tensor

from .._extension import native
from .._runtime.backends import choose_backend, has_native_autograd
from .._runtime.checks import check_device, check_matrix, check_tensor
from .._runtime.modes import result_dtype, transforming, widest_dtype
from .._runtime.scratch import ROW_ALIGNMENT, kept_bytes
from . import operator
from .autograd import SketchFunction
from .hadamard import dense, is_plan, project

# From this dim up, reading a phase back from memory is cheaper than computing it again.
_KEEP_FROM_DIM = {"cpp": 128, "triton": 257}


def sketch(
    x: Tensor, omega: Tensor, weights: Tensor | None = None, *, scale: float | Tensor = 1.0, backend: str = "auto"
) -> Tensor:
    """Weighted sum of random Fourier features, Σℓ, without storing Σ.

    With z = scale · x Ωᵀ, the result is [ℓᵀ cos z, ℓᵀ sin z] / √N. It is differentiable, twice and
    more, in ``x``, ``omega``, ``weights`` and ``scale``. Forward-mode derivatives raise.

    Args:
        x: Samples, ``(n, dim)``.
        omega: Frequencies Ω, ``(num_frequencies, dim)``. Any dtype is right; bfloat16 is fastest.
        weights: ℓ, ``(n,)``, or ``(n, groups)`` for one sketch per group. Defaults to ``1/n``. They may
            be negative and are not normalised. A row of weight 0 adds nothing, whatever it holds.
        scale: A number, a 0-d tensor or ``(num_frequencies,)``. For a Gaussian kernel, 1/σ.
        backend: ``"auto"``, ``"triton"``, ``"cpp"`` or ``"reference"``.

    Returns:
        ``(2 * num_frequencies,)`` or ``(groups, 2 * num_frequencies)``, cosines first, in float32
        (float64 for float64 ``x``).

    Raises:
        ValueError: If shapes or devices do not fit, or ``x`` is empty and has no weights.

    Examples:
        >>> sketch(torch.zeros(5, 3), torch.randn(4, 3))
        tensor([0.5000, 0.5000, 0.5000, 0.5000, 0.0000, 0.0000, 0.0000, 0.0000])
    """
    check_matrix("x", x)
    check_matrix("omega", omega)
    check_device("omega", omega, "x", x)
    if x.shape[1] != omega.shape[1] or omega.shape[0] == 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and omega {tuple(omega.shape)}; "
            "they must be (n, dim) and (num_frequencies, dim), with at least one frequency."
        )
    return weighted_sketch(x, omega, weights, _scales(scale, x, omega), backend)


def weighted_sketch(x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, backend: str = "auto") -> Tensor:
    """``sketch`` once all but the weights are checked. ``omega`` may be a plan."""
    if weights is None:
        if x.shape[0] == 0:
            raise ValueError("x has 0 rows, so the default weights 1/n do not exist. Pass weights to get zeros.")
        return centered_sketch(x, omega, None, scale, None, backend=backend).squeeze(0)
    check_tensor("weights", weights)
    check_device("weights", weights, "x", x)
    if weights.ndim not in (1, 2) or weights.shape[0] != x.shape[0] or 0 in weights.shape[1:]:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}; for x of shape {tuple(x.shape)} "
            f"it must be ({x.shape[0]},) or ({x.shape[0]}, groups), with at least one group."
        )
    columns = weights if weights.ndim == 2 else weights[:, None]
    result = centered_sketch(x, omega, columns, scale, None, backend=backend)
    return result if weights.ndim == 2 else result.squeeze(0)


def _scales(scale: float | Tensor, x: Tensor, omega: Tensor) -> Tensor:
    count = omega.shape[0]
    if not isinstance(scale, Tensor):
        if not isinstance(scale, Real):
            raise TypeError(f"scale must be a number or a tensor, not {type(scale).__name__}.")
        return torch.full((count,), float(scale), dtype=result_dtype(x.dtype), device=x.device)
    check_tensor("scale", scale)
    if scale.ndim == 0:
        return scale.to(x.device, result_dtype(x.dtype)).expand(count)
    check_device("scale", scale, "x", x)
    if scale.shape != (count,):
        raise ValueError(f"scale has shape {tuple(scale.shape)}; it must be () or ({count},), one per frequency.")
    return scale


def centered_sketch(
    x: Tensor,
    omega: Tensor,
    weights: Tensor | None,
    scale: Tensor,
    center: Tensor | None,
    *,
    backend: str = "auto",
    sharers: int = 1,
) -> Tensor:
    """The ``(groups, 2N)`` sketch of x − center, for checked arguments. ``sharers`` calls share one scratch cap."""
    dtype = result_dtype(x.dtype)
    backend = choose_backend(backend, x.device, x.dtype)
    if backend != "cpp":
        omega = dense(omega, scale.shape[0], x.shape[1])
    omega = omega if omega.dtype in (torch.bfloat16, torch.int32) else omega.to(dtype)
    weights = None if weights is None else weights.to(dtype)
    kept_rows = 0
    multiplies = backend != "reference" and not is_plan(omega)
    if x.requires_grad and torch.is_grad_enabled() and multiplies and x.shape[1] >= _KEEP_FROM_DIM[backend]:
        row_bytes = omega.shape[0] * operator.phase_dtype(x.dtype, backend).itemsize
        kept_rows = kept_bytes() // (sharers * row_bytes * ROW_ALIGNMENT) * ROW_ALIGNMENT
    args = (x, omega, weights, scale.to(dtype), center, kept_rows, backend)
    if backend == "reference" or transforming() or not has_native_autograd():
        return SketchFunction.apply(*args)[0]
    return operator.sketch(*args) if torch.compiler.is_compiling() else native().sketch(*args)


def to_origin(sketches: Tensor, omega: Tensor, scale: Tensor, center: Tensor | None) -> Tensor:
    """Turn sketches of x − center into sketches of x: a rotation through Ω·center, in float64."""
    wide = widest_dtype(sketches.device)
    sketches = sketches.to(wide)
    if center is None:
        return sketches
    angle = scale.to(wide) * project(omega, center.to(wide), scale.shape[0])
    cos, sin = angle.cos(), angle.sin()
    real, imaginary = sketches.chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
