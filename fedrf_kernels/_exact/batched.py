"""The quadratic form of ``tiles`` for a batch of small sets, each of which is a single tile."""

import torch
from torch import Tensor

from .._extension import native
from .._features.kernels import KERNELS
from .._runtime.scratch import working_bytes

CPP_KERNELS = ("gaussian", "laplacian", "energy")  # In the order of Profile in csrc/cpu/differences.h.


def form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool, cpp: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """As ``tiles.form``, with one more leading dimension in every tensor."""
    left = v @ mix
    if cpp and kernel in CPP_KERNELS and not need_gammas:
        potentials, z_grad = native().cpu_sets_form(z, v, left, gammas, CPP_KERNELS.index(kernel), need_z)
        return potentials, z_grad, torch.zeros_like(gammas)
    step = max(1, (2**21 if z.is_cpu else working_bytes() // 8) // (8 * z.shape[1] * max(z.shape[1:])))
    parts = [
        _form(z[part], v[part], left[part], gammas[part], kernel)
        for part in (slice(i, i + step) for i in range(0, len(z), step))
    ]
    potentials, z_grad, gammas_grad = (torch.cat(each) for each in zip(*parts, strict=True))
    return potentials, z_grad, gammas_grad


def _form(z: Tensor, v: Tensor, left: Tensor, gammas: Tensor, kernel: str) -> tuple[Tensor, Tensor, Tensor]:
    centered, bands = z.to(v.dtype) - z.mean(1, keepdim=True), gammas.shape[1]
    if KERNELS[kernel].cusp or v.dtype == torch.float32:  # A Gram matrix would show its error.
        squares = torch.cdist(z, z, compute_mode="donot_use_mm_for_euclid_dist").to(v.dtype).square()
    else:
        norms = centered.square().sum(2, keepdim=True)
        squares = torch.baddbmm(norms + norms.mT, centered, centered.mT, alpha=-2).clamp_min_(0)
    coefficients = left @ v.mT
    potentials, slopes, gammas_grad = -bands * v.sum(1, keepdim=True), torch.zeros_like(squares), []
    for gamma in gammas[..., None, None].unbind(1):
        k, slope = KERNELS[kernel].profile(squares * gamma)
        potentials, slope = potentials + k @ v, slope * coefficients
        slopes.addcmul_(slope, gamma)
        gammas_grad.append((slope * squares).sum((1, 2)))
    z_grad = slopes.sum(2, keepdim=True) * centered - slopes @ centered
    return potentials / bands, (4 / bands * z_grad).to(z.dtype), torch.stack(gammas_grad, 1) / bands
