"""What a user could write in place of our estimates. Each takes a Gaussian kernel's bandwidths, and draws afresh."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .. import gram


def subsample(sigmas: Sequence[float], rows: int, x: Tensor, y: Tensor) -> Tensor:
    """All rows against so many random rows of each side. That gives every row an unbiased gradient."""
    kernel, z = partial(gram.kernel_matrix, "gaussian", sigmas), torch.cat([x, y])
    signs = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
    x_some, y_some = (side.detach()[torch.randperm(len(side))[:rows]] for side in (x, y))
    half = signs @ (kernel(z, x_some).mean(1) - kernel(z, y_some).mean(1))
    return 2 * half - half.detach()


def blocks(sigmas: Sequence[float], rows: int, x: Tensor, y: Tensor) -> Tensor:
    """The mean loss of random blocks of about so many rows a side (Zaremba, Gretton and Blaschko, 2013)."""
    count = max(1, min(len(x), len(y)) // rows)
    x, y = (side[torch.randperm(len(side))[: len(side) // count * count]].unflatten(0, (count, -1)) for side in (x, y))
    kernel = partial(gram.kernel_matrix, "gaussian", sigmas)

    def within(side: Tensor) -> Tensor:
        size = side.shape[1]
        return (kernel(side, side).mean() * size - 1) / (size - 1)

    return within(x) + within(y) - 2 * kernel(x, y).mean()


def nystrom(sigmas: Sequence[float], count: int, x: Tensor, y: Tensor) -> Tensor:
    """The kernel itself on random landmarks (Chatalic, Schreuder, Rosasco and Rudi, 2022)."""
    kernel, z = partial(gram.kernel_matrix, "gaussian", sigmas), torch.cat([x, y]).detach()
    landmarks = z[torch.randperm(len(z))[:count]]
    difference = (kernel(x, landmarks).mean(0) - kernel(y, landmarks).mean(0)).double()
    inner = kernel(landmarks, landmarks).double() + 1e-5 * torch.eye(count)
    return (difference @ torch.linalg.solve(inner, difference)).float()


def first_order(sigmas: Sequence[float], _: int, x: Tensor, y: Tensor) -> Tensor:
    """About the mean, k(a, b) = g(a) g(b) exp(a·b/σ²), and the last factor is taken as 1 + a·b/σ²."""
    center = (x.detach().sum(0) + y.detach().sum(0)) / (len(x) + len(y))
    x, y = x - center, y - center
    x_norms, y_norms = x.square().sum(1), y.square().sum(1)
    losses = []
    for sigma in sigmas:
        a, b = (torch.exp(norms / (-2 * sigma**2)) / len(norms) for norms in (x_norms, y_norms))
        losses.append((a.sum() - b.sum()).square() + (a @ x - b @ y).square().sum() / sigma**2)
    return torch.stack(losses).mean()
