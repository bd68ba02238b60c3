"""One fixed set of random Fourier features."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_count, check_matrix
from .._runtime.modes import no_autocast, result_dtype
from .._sketch.function import sketch
from .bandwidth import as_vector, frequency_scale
from .module import FrequencyModule


class RandomFeatures(FrequencyModule):
    """Features φ(x) = [cos z, sin z] / √N, z = scale · Ωx, such that φ(x)·φ(y) ≈ k(x, y).

    One seed gives the same features on every machine and device, so sketches made apart can be
    compared. Casting the module to another dtype changes neither frequencies nor bandwidth.

    Args:
        dim: Width of a sample.
        bandwidth: σ: a number, a list whose kernels are averaged, or a tensor, which may be learned.
        num_frequencies: N.
        kernel: ``"gaussian"``, ``"laplacian"``, ``"matern32"``, ``"matern52"`` or ``"rational_quadratic"``.
        seed: Decides the frequencies.

    >>> features = RandomFeatures(8, bandwidth=2.0, num_frequencies=256)
    >>> x = torch.randn(100, 8)
    >>> torch.allclose(features.sketch(x), features.transform(x).mean(0), atol=1e-6)
    True
    """

    def __init__(
        self,
        dim: int,
        *,
        bandwidth: float | Sequence[float] | Tensor,
        num_frequencies: int = 1024,
        kernel: str = "gaussian",
        seed: int = 0,
    ) -> None:
        check_count("dim", dim)
        super().__init__(num_frequencies, bandwidth, kernel, seed)
        self.dim = int(dim)
        self._frequencies.redraw(self.dim, torch.get_default_device())
        self._scale(torch.float32)  # Refuses more bandwidths than frequencies now, not at the first use.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bandwidth" and isinstance(value, str):
            raise ValueError(
                f"Fixed features need a fixed bandwidth, not {value!r}. fk.median_bandwidth(x) finds one for your data."
            )
        super().__setattr__(name, value)

    @property
    def omega(self) -> Tensor:
        """Ω, ``(num_frequencies, dim)``, in bfloat16."""
        return self._frequencies[self.dim].omega

    @property
    def scale(self) -> Tensor:
        """``(num_frequencies,)`` in float32: the bandwidth and the kernel's heavy tail."""
        return self._scale(torch.float32)

    @property
    def fingerprint(self) -> str:
        """A digest of frequencies and bandwidth. Sketches are comparable if, and only if, theirs are equal."""
        assert not isinstance(self.bandwidth, str)
        omega, tail = self._frequencies[self.dim]
        sigmas = as_vector(self.bandwidth, torch.float64, torch.device("cpu")).detach().abs()
        digest = hashlib.sha256(f"{self.num_frequencies}x{self.dim}".encode())
        for tensor, layout in ((omega.view(torch.int16), "<i2"), (tail, "<f4"), (sigmas, "<f8")):
            digest.update(tensor.cpu().numpy().astype(layout).tobytes())
        return digest.hexdigest()[:32]

    def sketch(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """Σℓ by the fused kernel; see :func:`fedrf_kernels.sketch`."""
        self._check(x)
        return sketch(x, self.omega, weights, scale=self._scale(result_dtype(x.dtype)))

    def transform(self, x: Tensor) -> Tensor:
        """The whole matrix Σᵀ, ``(n, 2 * num_frequencies)``, in float32 (float64 for float64 ``x``)."""
        self._check(x)
        dtype = result_dtype(x.dtype)
        with no_autocast(x.device):
            z = (x.to(dtype) @ self.omega.to(dtype).T) * self._scale(dtype)
            return torch.cat([z.cos(), z.sin()], 1) / math.sqrt(self.num_frequencies)

    def forward(self, x: Tensor) -> Tensor:
        return self.transform(x)

    def extra_repr(self) -> str:
        return f"{self.dim}, {super().extra_repr()}"

    def _scale(self, dtype: torch.dtype) -> Tensor:
        assert not isinstance(self.bandwidth, str)
        return frequency_scale(self._frequencies[self.dim].tail, self.bandwidth, dtype)

    def _check(self, x: Tensor) -> None:
        check_matrix("x", x)
        if x.shape[1] != self.dim:
            raise ValueError(f"x has shape {tuple(x.shape)}, but these features are for dim {self.dim}.")
        if x.device != self.omega.device:
            raise ValueError(f"x is on {x.device} but the features are on {self.omega.device}. Move them with .to().")

    def _check_saved_dims(self, dims: list[int]) -> None:
        if dims != [self.dim]:
            raise ValueError(f"The saved features are for dim {dims}, these for dim {self.dim}.")
