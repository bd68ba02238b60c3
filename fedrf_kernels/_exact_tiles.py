"""The exact quadratic form Σᵢⱼ Cᵢⱼ (k(zᵢ, zⱼ) − 1) and its gradients, in tiles over BLAS.

C = v M vᵀ for weights v (n, columns) and a small symmetric M. The kernel is the mean over
``gammas`` = 1/σ². Subtracting 1 changes no MMD, whose coefficients sum to 0, and removes the
diagonal, which is all that sets the unbiased estimate apart.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ._kernels import KERNELS
from ._modes import no_autocast, widest_dtype
from ._scratch import working_bytes

TILE = 512  # A few such tiles fit a processor's cache.
_GPU_TILE = 4096
# A Gram distance errs by eps·(|a|² + |b|²). Below this share of that sum, it is taken from differences instead.
_NEAR = {torch.float32: 1e-2, torch.float64: 1e-6}


def _tiles(z: Tensor) -> list[slice]:
    size = min(TILE if z.is_cpu else _GPU_TILE, int((working_bytes() / 64) ** 0.5))
    return [slice(start, start + size) for start in range(0, len(z), size)]


def _float32_suffices(centered: Tensor, gammas: Tensor, kernel: str) -> bool:
    """Whether the kernel is smooth, and σ near enough to the data's radius that rounding cannot show."""
    if centered.dtype == torch.float64 or kernel == "laplacian":
        return False
    squares = torch.linalg.vector_norm(centered, dim=1).square()
    return bool(squares.max() * gammas.max() < 64 and squares.mean() * gammas.max() > 1e-2)


def _near_pairs(near: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    for chunk in near.nonzero().split(max(1, working_bytes() // (64 * dim))):
        yield chunk[:, 0], chunk[:, 1]


def _profile(squares: Tensor, gammas: Sequence[float | Tensor], kernel: str) -> Iterator[tuple[Tensor, Tensor]]:
    return (KERNELS[kernel].profile(squares * gamma) for gamma in gammas)


def form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """(K − 1)v, and the form's gradients for z and ``gammas``, from one pass over half of the pairs."""
    centered = z - z.mean(0)
    quick = _float32_suffices(centered, gammas, kernel)
    dtype = torch.float32 if quick else widest_dtype(z.device)
    if not quick:
        centered = z.to(dtype) - z.to(dtype).mean(0)
    norms = centered.square().sum(1)
    left, right, values = (v @ mix).to(dtype), v.to(dtype), gammas.tolist()
    potentials, z_grad, gammas_grad = torch.zeros_like(v), torch.zeros_like(centered), torch.zeros_like(gammas)
    tiles = _tiles(z)
    for index, rows in enumerate(tiles):
        for columns in tiles[index:]:
            a, b, mirrored = centered[rows], centered[columns], rows != columns
            sizes = norms[rows, None] + norms[columns]
            squares = torch.addmm(sizes, a, b.T, alpha=-2).clamp_min_(0)
            near = None if quick else squares < _NEAR[dtype] * sizes
            if not mirrored:
                squares.fill_diagonal_(0)
            if near is not None:
                for i, j in _near_pairs(near, z.shape[1]):
                    squares[i, j] = (z[rows][i].to(dtype) - z[columns][j].to(dtype)).square().sum(1)

            coefficients = left[rows] @ right[columns].T if need_z or need_gammas else squares
            similarity, slopes = squares.new_full((), -len(values)), squares.new_zeros(())
            for band, (k, slope) in enumerate(_profile(squares, values, kernel)):
                similarity = k.add_(similarity)
                if need_gammas:
                    gammas_grad[band] += (1 + mirrored) * (coefficients * slope * squares).sum()
                if need_z:
                    slopes = slope.mul_(values[band]) if band == 0 else slopes.add_(slope, alpha=values[band])
            potentials[rows] += (right[columns].T @ similarity.T).T
            if mirrored:
                potentials[columns] += (right[rows].T @ similarity).T
            if not need_z:
                continue

            slopes.mul_(coefficients)
            if not mirrored:
                slopes.fill_diagonal_(0)
            if near is not None:
                for i, j in _near_pairs(near & (squares > 0), z.shape[1]):
                    pull = slopes[i, j, None] * (z[rows][i].to(dtype) - z[columns][j].to(dtype))
                    z_grad[rows].index_add_(0, i, pull)
                    if mirrored:
                        z_grad[columns].index_add_(0, j, -pull)
                slopes.masked_fill_(near, 0)
            z_grad[rows].addcmul_(a, slopes.sum(1, keepdim=True)).addmm_(slopes, b, alpha=-1)
            if mirrored:
                z_grad[columns].addcmul_(b, slopes.sum(0)[:, None]).addmm_(slopes.T, a, alpha=-1)
    return potentials / len(values), z_grad.mul_(4 / len(values)).to(z.dtype), gammas_grad / len(values)


def second_derivatives(cotangents: Sequence[Tensor], inputs: Sequence[Tensor], kernel: str) -> tuple[Tensor, ...]:
    """Pull cotangents of the gradients for (z, v, mix, gammas) back to those four, a tile at a time, in float64."""
    z, v, mix, gammas = inputs
    z = z.to(v.dtype)
    z = z - z.detach().mean(0)
    z_push, v_push, mix_push, gammas_push = (cotangent.to(v.dtype) for cotangent in cotangents)

    def directional(a: Tensor, b: Tensor, va: Tensor, vb: Tensor, mix: Tensor, gammas: Tensor) -> Tensor:
        """The tile's derivative along the cotangents, whose gradient is the product with the Hessian."""
        sizes = a.square().sum(1)[:, None] + b.square().sum(1)
        squares = sizes - 2 * a @ b.T
        squares = torch.where(squares < 64 * torch.finfo(a.dtype).eps * sizes, 0, squares)
        da, db = z_push[rows], z_push[columns]
        squares_push = 2 * ((a * da).sum(1)[:, None] + (b * db).sum(1) - a @ db.T - da @ b.T)
        coefficients = va @ mix @ vb.T
        coefficients_push = (v_push[rows] @ mix + va @ mix_push) @ vb.T + va @ mix @ v_push[columns].T
        terms = [
            (coefficients_push * (k - 1) + coefficients * slope * (squares_push * gammas[i] + squares * gammas_push[i]))
            for i, (k, slope) in enumerate(_profile(squares, gammas.unbind(), kernel))
        ]
        return torch.stack([term.sum() for term in terms]).mean()

    tiles = _tiles(z)
    z_parts, v_parts = ([torch.zeros_like(tensor[tile]) for tile in tiles] for tensor in (z, v))
    mix_total, gammas_total = torch.zeros_like(mix), torch.zeros_like(gammas)
    with no_autocast(z.device):
        for i, rows in enumerate(tiles):
            for j, columns in enumerate(tiles):
                gradient = torch.func.grad(directional, argnums=(0, 1, 2, 3, 4, 5))
                a, b, va, vb, m, g = gradient(z[rows], z[columns], v[rows], v[columns], mix, gammas)
                z_parts[i], v_parts[i] = z_parts[i] + a, v_parts[i] + va
                z_parts[j], v_parts[j] = z_parts[j] + b, v_parts[j] + vb
                mix_total, gammas_total = mix_total + m, gammas_total + g
    return torch.cat(z_parts).to(inputs[0].dtype), torch.cat(v_parts), mix_total, gammas_total
