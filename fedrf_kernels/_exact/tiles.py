"""The exact quadratic form Σᵢⱼ Cᵢⱼ (k(zᵢ, zⱼ) − 1) and its gradients, in tiles over BLAS.

C = v M vᵀ for weights v (n, columns) and a small symmetric M. The kernel is the mean over
``gammas`` = 1/σ². Subtracting 1 changes no MMD, whose coefficients sum to 0, and removes the
diagonal, which is all that sets the unbiased estimate apart.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._extension import native
from .._features.kernels import KERNELS, decay
from .._runtime.modes import no_autocast, widest_dtype
from .._runtime.scratch import ROW_ALIGNMENT, working_bytes

TILE = 512  # A few such tiles fit a processor's cache.
_GPU_TILE = 4096
# A Gram distance errs by eps·(|a|² + |b|²). Below this share of that sum, it is taken from differences instead.
_NEAR = {torch.float32: 1e-2, torch.float64: 1e-6}


def tile_rows(z: Tensor) -> int:
    return min(TILE if z.is_cpu else _GPU_TILE, int((working_bytes() / 128) ** 0.5))


def _tiles(z: Tensor) -> list[slice]:
    size = tile_rows(z)
    return [slice(start, start + size) for start in range(0, len(z), size)]


def _float32_suffices(centered: Tensor, gammas: Tensor, kernel: str) -> bool:
    """Whether the kernel is smooth, and σ near enough to the data's radius that rounding cannot show."""
    if centered.dtype == torch.float64 or KERNELS[kernel].cusp or not centered.is_cpu:
        return False
    squares = torch.linalg.vector_norm(centered, dim=1).square()
    return bool(squares.max() * gammas.max() < 64 and squares.mean() * gammas.max() > 1e-2)


def _profile(squares: Tensor, gammas: Sequence[float | Tensor], kernel: str) -> Iterator[tuple[Tensor, Tensor]]:
    return (KERNELS[kernel].profile(squares * gamma) for gamma in gammas)


class _Pass:
    """One pass over the pairs. Tiles reuse their memory: fresh pages cost more than the arithmetic on them.

    On a CPU it looks at the data to take shortcuts. Elsewhere it takes none, since each look would wait for the device.
    """

    def __init__(self, z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str) -> None:
        self.z, self.v, self.kernel = z, v, kernel
        self.gammas = gammas.tolist() if z.is_cpu else gammas.unbind()
        self.centered = z - z.mean(0)
        self.quick = _float32_suffices(self.centered, gammas, kernel)
        self.dtype = torch.float32 if self.quick else widest_dtype(z.device)
        if self.dtype != z.dtype:
            self.centered = z.to(self.dtype) - z.mean(0)
        self.norms = self.centered.square().sum(1)
        self.left, self.right = (v @ mix).to(self.dtype), v.to(self.dtype)
        self.potentials, self.gammas_grad = torch.zeros_like(v), torch.zeros_like(gammas)
        self.z_grad = torch.zeros_like(self.centered)
        self._memory: dict[str, Tensor] = {}

    def add_tile(self, rows: slice, columns: slice, need_z: bool, need_gammas: bool) -> None:
        """Add a tile on or above the diagonal, and its mirror image."""
        self._sides = [(rows, columns), (columns, rows)][: 1 + (rows != columns)]
        self._shape = len(self.z[rows]), len(self.z[columns])
        squares, near = self._squares(rows, columns)
        similarity, slopes = self._buffer("similarity", self.v.dtype), self._buffer("slopes")
        coefficients = torch.mm(self.left[rows], self.right[columns].T, out=self._buffer("coefficients"))
        for band, (k, slope, factor) in enumerate(self._bands(squares)):
            if band == 0:
                similarity.copy_(k)
                torch.mul(slope, factor * self.gammas[band], out=slopes)
            else:
                similarity.add_(self._buffer("wide", self.v.dtype).copy_(k))
                slopes.add_(torch.mul(slope, factor * self.gammas[band], out=self._buffer("band")))
            if need_gammas:
                self.gammas_grad[band] += len(self._sides) * factor * slope.mul_(squares).mul_(coefficients).sum()
        similarity.sub_(len(self.gammas))
        for (own, other), tile in zip(self._sides, (similarity, similarity.T), strict=False):
            # Most tiles lie within one sample, whose rows have weights in half of the columns.
            used = self.v[other].any(0).nonzero()[:, 0] if tile.is_cpu else slice(None)
            self.potentials[own][:, used] += tile @ self.v[other][:, used]
        if need_z:
            self._add_pulls(slopes.mul_(coefficients), squares, near)

    def add_gaussian_tiles(self, need_z: bool) -> None:
        """All tiles of the commonest case, in C++."""
        table = torch.nn.functional.pad(torch.cat([self.norms[None], self.right.T, self.left.T]), (0, ROW_ALIGNMENT))
        self.potentials, z_grad = native().cpu_gaussian_form(
            self.centered, table, self.gammas, tile_rows(self.z), need_z
        )
        self.z_grad = z_grad if need_z else self.z_grad

    def _buffer(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        size = math.prod(self._shape)
        if name not in self._memory:  # The first tile is the largest.
            self._memory[name] = self.z.new_empty(size, dtype=dtype or self.dtype)
        return self._memory[name][:size].view(self._shape)

    def _differences(self, pairs: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        rows, columns = self._sides[0]
        for chunk in pairs.nonzero().split(max(1, working_bytes() // (64 * self.z.shape[1]))):
            i, j = chunk.unbind(1)
            yield i, j, self.z[rows][i].to(self.dtype) - self.z[columns][j].to(self.dtype)

    def _squares(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor | None]:
        if not self.z.is_cpu and (KERNELS[self.kernel].cusp or self.dtype == torch.float32):
            # Here a Gram matrix would show its error, and picking out the near pairs would wait for the device.
            distances = torch.cdist(self.z[rows], self.z[columns], compute_mode="donot_use_mm_for_euclid_dist")
            return distances.to(self.dtype).square(), None
        squares = torch.add(self.norms[rows, None], self.norms[columns], out=self._buffer("squares"))
        limits = (
            None
            if self.quick or not self.z.is_cpu
            else torch.mul(squares, _NEAR[self.dtype], out=self._buffer("limits"))
        )
        squares.addmm_(self.centered[rows], self.centered[columns].T, alpha=-2).clamp_min_(0)
        near = None if limits is None else squares < limits
        if near is not None:
            for i, j, differences in self._differences(near):
                squares[i, j] = differences.square().sum(1)
        return squares.fill_diagonal_(0) if rows == columns else squares, near

    def _bands(self, squares: Tensor) -> Iterator[tuple[Tensor, Tensor, float]]:
        """For each bandwidth k, and dk/dt as a tensor times a number."""
        if self.kernel != "gaussian":
            yield from ((k, slope, 1.0) for k, slope in _profile(squares, self.gammas, self.kernel))
            return
        for gamma in self.gammas:
            k = decay(torch.mul(squares, -0.5 * gamma, out=self._buffer("k")))
            yield k, k, -0.5

    def _add_pulls(self, slopes: Tensor, squares: Tensor, near: Tensor | None) -> None:
        """Add Σⱼ slopeᵢⱼ (zᵢ − zⱼ) to each row's gradient."""
        rows, columns = self._sides[0]
        if rows == columns:
            slopes.fill_diagonal_(0)
        if near is not None:
            for i, j, differences in self._differences(near & (squares > 0)):
                pulls = slopes[i, j, None] * differences
                self.z_grad[rows].index_add_(0, i, pulls)
                if rows != columns:
                    self.z_grad[columns].index_add_(0, j, -pulls)
            slopes.masked_fill_(near, 0)
        for (own, other), tile in zip(self._sides, (slopes, slopes.T), strict=False):
            self.z_grad[own].addcmul_(self.centered[own], tile.sum(1, keepdim=True))
            self.z_grad[own].addmm_(tile, self.centered[other], alpha=-1)


def form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool, cpp: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """(K − 1)v, and the form's gradients for z and ``gammas``, from one pass over half of the pairs."""
    sums, bands = _Pass(z, v, mix, gammas, kernel), len(gammas)
    if cpp and sums.quick and kernel == "gaussian" and v.shape[1] == 2 and not need_gammas:
        sums.add_gaussian_tiles(need_z)
    else:
        for rows, columns in itertools.combinations_with_replacement(_tiles(z), 2):
            sums.add_tile(rows, columns, need_z, need_gammas)
    return sums.potentials / bands, sums.z_grad.mul_(4 / bands).to(z.dtype), sums.gammas_grad / bands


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
