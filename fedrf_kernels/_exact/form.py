"""The quadratic form Σᵢⱼ Cᵢⱼ (k(zᵢ, zⱼ) − 1), with its gradients from the same pass over half of the pairs.

C = left · rightᵀ is symmetric. With ``cliques``, which are sorted, it is 0 between rows of different cliques.

    z            (sets, rows, dim)       float32 or float64
    left, right  (sets, rows, columns)   float64
    gammas       (sets, bands)           float64: 1/σ². The kernel is the mean over them.
    cliques      (sets, rows)            integers
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._features.kernels import KERNELS, mean_profile
from .._runtime.finished import Tensors, gradient_needs, with_gradients
from .._runtime.library import define
from .._runtime.modes import no_autocast, readable
from .tiles import add_pulls, pair_tiles, spans, tile_size


def quadratic_form(
    z: Tensor,
    left: Tensor,
    right: Tensor,
    gammas: Tensor,
    cliques: Tensor | None,
    kernel: str,
    unbiased: bool,
    known_from: int,
) -> Tensor:
    """The form of each set. ``unbiased`` leaves out the diagonal. C is 0 among the rows from ``known_from`` on."""
    needs = gradient_needs((z, left, right, gammas))

    def compute(*tensors: Tensor | None) -> Sequence[Tensor]:
        return kernel_form(*tensors, kernel, unbiased, known_from, needs)

    curvature = partial(_curvature, kernel=kernel, unbiased=unbiased)
    return with_gradients(compute, curvature, needs, z, left, right, gammas, cliques)[0]


def _overlap(cliques: Tensor | None) -> Callable[[slice, slice], bool]:
    """Whether a tile may have a pair within a clique. Only a CPU can tell without waiting."""
    if cliques is None or not readable(cliques):
        return lambda rows, columns: True

    def overlap(rows: slice, columns: slice) -> bool:
        earlier, later = sorted((rows, columns), key=lambda span: span.start)
        return bool((cliques[:, earlier.stop - 1] >= cliques[:, later.start]).any())

    return overlap


def _counted(cliques: Tensor | None, rows: slice, columns: slice, diagonal: bool, like: Tensor) -> Tensor | None:
    """Which pairs of a tile count; None if all do."""
    counted = None if cliques is None else cliques[:, rows, None] == cliques[:, None, columns]
    if rows != columns or diagonal:
        return counted
    distinct = ~torch.eye(rows.stop - rows.start, dtype=torch.bool, device=like.device)
    return distinct if counted is None else counted & distinct


def _form_of_sets(
    z: Tensor,
    left: Tensor,
    right: Tensor,
    gammas: Tensor,
    cliques: Tensor | None,
    kernel: str,
    unbiased: bool,
    known_from: int,
    needs: Sequence[bool],
) -> list[Tensor]:
    need_z, _, need_right, need_gammas = needs
    factors = torch.cat([right, left], 2) if need_right else right
    potentials = torch.zeros_like(factors)
    z_grad = left.new_zeros(z.shape if need_z else (len(z), 0))
    gammas_grad = torch.zeros_like(gammas)
    overlap = _overlap(cliques)
    diagonal = KERNELS[kernel].of_products and not unbiased
    for tile in pair_tiles(z, None, kernel, lambda rows, columns: rows.start < known_from and overlap(rows, columns)):
        rows, columns, mirrored = tile.rows, tile.columns, tile.rows != tile.columns
        similarity, slopes = mean_profile(kernel, tile.arguments, gammas)
        coefficients = left[:, rows] @ right[:, columns].mT
        if (counted := _counted(cliques, rows, columns, diagonal, z)) is not None:
            similarity, coefficients = similarity * counted, coefficients * counted
        potentials[:, rows] += similarity @ factors[:, columns]
        if mirrored:
            potentials[:, columns] += similarity.mT @ factors[:, rows]
        for band in range(gammas.shape[1] if need_gammas else 0):
            slope = KERNELS[kernel].profile(tile.arguments * gammas[:, band, None, None])[1]
            gammas_grad[:, band] += (coefficients * slope * tile.arguments).sum((1, 2)) * (1 + mirrored)
        if need_z:
            add_pulls(
                tile, 2 * coefficients * slopes, kernel, z_grad[:, rows], z_grad[:, columns] if mirrored else None
            )
    by_left, by_right = potentials[..., : right.shape[2]], potentials[..., right.shape[2] :]
    return [(left * by_left).sum((1, 2)), z_grad.to(z.dtype), by_left, by_right, gammas_grad / gammas.shape[1]]


def _form(*arguments: Any) -> tuple[Tensor, ...]:
    """So many sets at a time as fill one tile."""
    tensors, options, z = arguments[:5], arguments[5:], arguments[0]
    step = max(1, tile_size(z.device) ** 2 // (z.shape[1] * max(z.shape[1:])))
    parts = []
    with no_autocast(z.device), torch.no_grad():
        for start in range(0, len(z), step):
            some = (None if each is None else each[start : start + step] for each in tensors)
            parts.append(_form_of_sets(*some, *options))  # type: ignore[arg-type]
    return tuple(torch.cat(each) for each in zip(*parts, strict=True))


def _fake_form(z: Tensor, left: Tensor, right: Tensor, gammas: Tensor, *options: Any) -> tuple[Tensor, ...]:
    need_z, _, need_right, _ = options[-1]
    return (
        left.new_empty(z.shape[0]),
        z.new_empty(z.shape if need_z else (z.shape[0], 0)),
        left.new_empty(left.shape),
        left.new_empty((*left.shape[:2], left.shape[2] if need_right else 0)),
        gammas.new_empty(gammas.shape),
    )


kernel_form = define(
    "kernel_form(Tensor z, Tensor left, Tensor right, Tensor gammas, Tensor? cliques, str kernel, bool unbiased,"
    " SymInt known_from, bool[4] needs) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _form,
    _fake_form,
)


def _curvature(inputs: Tensors, cotangents: dict[int, Tensor], kernel: str, unbiased: bool) -> dict[int, Tensor]:
    """A tile at a time, in float64: the gradient of the form's derivative along the cotangents."""
    z, left, right, gammas, cliques = inputs
    assert z is not None
    assert left is not None
    of_products = KERNELS[kernel].of_products
    z = z.to(left.dtype)
    points: list[Any] = [z if of_products else z - z.detach().mean(1, keepdim=True), left, right, gammas]
    z_push, left_push, right_push, gammas_push = (
        cotangents[index].to(left.dtype) if index in cotangents else torch.zeros_like(each)
        for index, each in enumerate(points)
    )

    def directional(a: Tensor, b: Tensor, left: Tensor, right: Tensor, gammas: Tensor) -> Tensor:
        a_push, b_push = z_push[:, rows], z_push[:, columns]
        arguments, arguments_push = a @ b.mT, a_push @ b.mT + a @ b_push.mT
        if of_products:
            arguments, arguments_push = arguments / a.shape[2], arguments_push / a.shape[2]
        else:
            sizes = a.square().sum(2, keepdim=True) + b.square().sum(2).unsqueeze(1)
            arguments = sizes - 2 * arguments
            arguments = torch.where(arguments < 64 * torch.finfo(a.dtype).eps * sizes, 0, arguments)
            arguments_push = 2 * ((a * a_push).sum(2, keepdim=True) + (b * b_push).sum(2).unsqueeze(1) - arguments_push)
        coefficients = left @ right.mT
        coefficients_push = left_push[:, rows] @ right.mT + left @ right_push[:, columns].mT
        total = torch.zeros_like(coefficients)
        for gamma, gamma_push in zip(
            gammas[..., None, None].unbind(1), gammas_push[..., None, None].unbind(1), strict=True
        ):
            similarity, slope = KERNELS[kernel].profile(arguments * gamma)
            t_push = arguments_push * gamma + arguments * gamma_push
            total = total + coefficients_push * similarity + coefficients * slope * t_push
        counted = _counted(cliques, rows, columns, of_products and not unbiased, a)
        return (total if counted is None else total * counted).sum() / gammas.shape[1]

    parts = spans(z.shape[1], z.device)
    z_parts, left_parts, right_parts = ([torch.zeros_like(each[:, span]) for span in parts] for each in points[:3])
    gammas_total, overlap = torch.zeros_like(points[3]), _overlap(cliques)
    gradient = torch.func.grad(directional, argnums=(0, 1, 2, 3, 4))
    for i, rows in enumerate(parts):
        for j, columns in enumerate(parts):
            if not overlap(rows, columns):
                continue
            found = gradient(points[0][:, rows], points[0][:, columns], left[:, rows], points[2][:, columns], points[3])
            z_parts[i] = z_parts[i] + found[0]
            z_parts[j] = z_parts[j] + found[1]
            left_parts[i] = left_parts[i] + found[2]
            right_parts[j] = right_parts[j] + found[3]
            gammas_total = gammas_total + found[4]
    totals = [torch.cat(z_parts, 1), torch.cat(left_parts, 1), torch.cat(right_parts, 1), gammas_total]
    return {index: totals[index] for index in cotangents}
