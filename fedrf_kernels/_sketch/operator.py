"""The sketch's operators: their schemas, their shapes, and the route to each back end.

They trust their arguments, which ``function`` has checked:

- ``x`` (n, dim), of any float dtype and strides; ``center`` (dim,), subtracted from each row;
- ``weights`` (n, groups), or None for 1/n, and ``scale`` (N,), both in the result's dtype;
- ``omega`` (N, dim), in that dtype or bfloat16; or, for the "cpp" back end, a plan (see ``hadamard``);
- ``kept_rows``, a multiple of ``ROW_ALIGNMENT``: for so many leading rows the forward pass hands
  its phases to the backward pass, in a layout of the back end's own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._extension import native
from .._runtime.library import define
from .._runtime.modes import no_autocast
from .._runtime.scratch import ROW_ALIGNMENT, working_bytes
from . import reference
from .hadamard import dense


def phase_dtype(dtype: torch.dtype, backend: str) -> torch.dtype:
    """A fraction of a turn in float16 is finer than the gradient of bfloat16 samples."""
    return torch.float16 if backend == "triton" and dtype == torch.bfloat16 else torch.float32


def _new_phases(x: Tensor, scale: Tensor, kept_rows: int, backend: str) -> Tensor:
    rows = torch.sym_min((x.shape[0] + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT, kept_rows)
    return x.new_empty((rows, scale.shape[0]), dtype=phase_dtype(x.dtype, backend))


def _forward(
    x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None, kept_rows: int, backend: str
) -> tuple[Tensor, Tensor]:
    phases = _new_phases(x, scale, kept_rows, backend)
    with no_autocast(x.device):
        if backend == "cpp" and len(x):
            return native().cpu_forward(x, omega, weights, scale, center, phases, working_bytes()), phases
        if backend == "triton" and len(x):
            from . import proven

            if (result := proven.forward(proven.SketchInputs(x, omega, weights, scale, center), phases)) is not None:
                return result, phases
        return reference.forward(x, dense(omega, len(scale), x.shape[1]), weights, scale, center), phases


def _fake_forward(
    x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None, kept_rows: int, backend: str
) -> tuple[Tensor, Tensor]:
    groups = 1 if weights is None else weights.shape[1]
    return scale.new_empty(groups, 2 * scale.shape[0]), _new_phases(x, scale, kept_rows, backend)


def _backward(
    grad: Tensor,
    x: Tensor,
    omega: Tensor,
    weights: Tensor | None,
    scale: Tensor,
    center: Tensor | None,
    phases: Tensor,
    needs: Sequence[bool],
    backend: str,
) -> tuple[Tensor, ...]:
    grads = None
    with no_autocast(x.device):
        if backend == "cpp" and len(x):
            grads = native().cpu_backward(grad, x, omega, weights, scale, center, phases, needs, working_bytes(), None)
        elif backend == "triton" and len(x):
            from . import proven

            grads = proven.backward(grad, proven.SketchInputs(x, omega, weights, scale, center), phases, needs)
        if grads is None:
            grads = reference.backward(grad, x, dense(omega, len(scale), x.shape[1]), weights, scale, center, needs)
    likes = (x, omega, scale, scale)
    return tuple(scale.new_empty(0) if g is None else g.to(like.dtype) for g, like in zip(grads, likes, strict=True))


def _fake_backward(
    grad: Tensor,
    x: Tensor,
    omega: Tensor,
    weights: Tensor | None,
    scale: Tensor,
    center: Tensor | None,
    phases: Tensor,
    needs: Sequence[bool],
    backend: str,
) -> tuple[Tensor, ...]:
    return tuple(
        like.new_empty(like.shape) if need and like is not None else scale.new_empty(0)
        for like, need in zip((x, omega, weights, scale), needs, strict=True)
    )


_INPUTS = "Tensor x, Tensor omega, Tensor? weights, Tensor scale, Tensor? center"

sketch_forward = define(
    f"sketch_forward({_INPUTS}, int kept_rows, str backend) -> (Tensor, Tensor)", _forward, _fake_forward
)
# Returns the gradients of x, omega, weights and scale; one that ``needs`` does not ask for is empty.
sketch_backward = define(
    f"sketch_backward(Tensor grad, {_INPUTS}, Tensor phases, bool[4] needs, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
# csrc/autograd.cpp gives this one its gradient.
sketch = define(
    f"sketch({_INPUTS}, int kept_rows, str backend) -> Tensor",
    lambda *args: _forward(*args)[0],
    lambda *args: _fake_forward(*args)[0],
)
