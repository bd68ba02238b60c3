"""The MMD from Gram matrices, as a careful user would write it. Which form is fastest depends on the size."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .measure import Entry

Kernel = Callable[[Tensor, Tensor], Tensor]
Loss = Callable[..., Tensor]


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """The squared distances between the rows of two matrices, or of two batches of them."""
    a_norms = a.square().sum(-1, keepdim=True)
    b_norms = a_norms if b is a else b.square().sum(-1, keepdim=True)
    add_product = torch.addmm if a.ndim == 2 else torch.baddbmm
    return add_product(a_norms + b_norms.mT, a, b.mT, alpha=-2)


def _distances(squares: Tensor) -> Tensor:
    return squares.clamp_min(1e-12).sqrt()


def _matern32(squares: Tensor, sigma: float) -> Tensor:
    r = _distances(squares) * (3**0.5 / sigma)
    return (1 + r) * torch.exp(-r)


def _matern52(squares: Tensor, sigma: float) -> Tensor:
    r = _distances(squares) * (5**0.5 / sigma)
    return (1 + r * (1 + r / 3)) * torch.exp(-r)


_PROFILES: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "gaussian": lambda squares, sigma: torch.exp(squares * (-0.5 / sigma**2)),
    "laplacian": lambda squares, sigma: torch.exp(_distances(squares) * (-1 / sigma)),
    "matern32": _matern32,
    "matern52": _matern52,
    "rational_quadratic": lambda squares, sigma: (1 + squares * (0.5 / sigma**2)).reciprocal(),
    "inverse_multiquadric": lambda squares, sigma: (1 + squares * sigma**-2).rsqrt(),
    "energy": lambda squares, sigma: _distances(squares) * (-1 / sigma),
}


def kernel_matrix(name: str, sigmas: Sequence[Any], a: Tensor, b: Tensor) -> Tensor:
    if name == "polynomial":
        return (a @ b.mT * (sigmas[0] ** -2 / a.shape[-1]) + 1) ** 3
    squares = squared_distances(a, b)
    matrices = [_PROFILES[name](squares, sigma) for sigma in sigmas]
    return matrices[0] if len(matrices) == 1 else sum(matrices[1:], matrices[0]) / len(matrices)


def gaussian_at_median(z: Tensor, _: Tensor) -> Tensor:
    """The median is taken from at most 256 rows, as ours is."""
    squares, step = squared_distances(z, z), -(-len(z) // 256)
    return torch.exp(squares / (-2 * squares.detach()[::step, ::step].median()))


def pooled_mmd(kernel: Kernel, x: Tensor, y: Tensor, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
    """One matrix for all rows, which takes the fewest operations. ``a`` and ``b`` are weights that sum to 1."""
    z, n, m = torch.cat([x, y], -2), x.shape[-2], y.shape[-2]
    if a is None or b is None:
        a, b = x.new_full((n,), 1 / n), x.new_full((m,), 1 / m)
    signed = torch.cat([a, -b])
    if signed.ndim == 1:
        return kernel(z, z) @ signed @ signed
    return ((signed @ signed.T) * kernel(z, z)).sum() / signed.shape[1]


def block_mmd(kernel: Kernel, x: Tensor, y: Tensor, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
    """Three of its four blocks, which takes the least arithmetic."""

    def mean(first: Tensor, u: Tensor | None, second: Tensor, v: Tensor | None) -> Tensor:
        if u is None or v is None:
            return kernel(first, second).mean((-2, -1))
        return u @ kernel(first, second) @ v if u.ndim == 1 else ((u @ v.T) * kernel(first, second)).sum() / u.shape[1]

    return mean(x, a, x, a) + mean(y, b, y, b) - 2 * mean(x, a, y, b)


def weighted(form: Loss, kernel: Kernel, x: Tensor, y: Tensor, *, a: Tensor, b: Tensor) -> Tensor:
    """``a`` and ``b`` are weights ``(n,)``, or class probabilities ``(n, classes)``."""
    return form(kernel, x, y, a / a.sum(0), b / b.sum(0))


def one_hot_mmd(form: Loss, kernel: Kernel, x: Tensor, y: Tensor, *, labels: Sequence[Tensor], classes: int) -> Tensor:
    a, b = (torch.nn.functional.one_hot(each, classes).to(x.dtype) for each in labels)
    return weighted(form, kernel, x, y, a=a, b=b)


def class_by_class_mmd(kernel: Kernel, x: Tensor, y: Tensor, *, labels: Sequence[Tensor], classes: int) -> Tensor:
    """Sorted by class and stacked, so only pairs within classes are computed. All classes must be equally common."""
    x, y = (
        rows.index_select(0, own.argsort()).view(classes, -1, rows.shape[1])
        for rows, own in zip((x, y), labels, strict=True)
    )
    return block_mmd(kernel, x, y).mean()


def between_mmd(kernel: Kernel, x: Tensor, *, groups: Tensor, count: int) -> Tensor:
    member = torch.nn.functional.one_hot(groups, count).to(x.dtype)
    member = member / member.sum(0)
    means = member.T @ kernel(x, x) @ member
    return 2 * (count * means.trace() - means.sum()) / (count * (count - 1))


def _compiled(formula: Loss) -> Loss:
    torch.compiler.reset()  # Otherwise the ninth formula would pass the limit of recompilations, and run eagerly.
    return torch.compile(formula, dynamic=False)


def eager_and_compiled(formulas: dict[str, Loss]) -> Iterator[Entry]:
    """Each formula as two peers. They are compiled together, so that none resets another."""
    for name, formula in formulas.items():
        yield Entry(f"eager, {name}", partial(partial, formula))
    for index, (name, formula) in enumerate(formulas.items()):
        build = partial(torch.compile, formula, dynamic=False) if index else partial(_compiled, formula)
        yield Entry(f"compile, {name}", build)
