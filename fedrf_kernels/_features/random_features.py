"""One fixed set of random Fourier features."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_count, check_matrix
from .._runtime.modes import no_autocast, result_dtype
from .._sketch.function import weighted_sketch
from .._sketch.hadamard import dense
from .bandwidth import as_vector, frequency_scale
from .frequencies import Draw, draw_anew, make_recipe
from .kernels import NAMES
from .module import FrequencyModule


class RandomFeatures(FrequencyModule):
    """Features φ(x) = [cos z, sin z] / √N, z = scale · Ωx, such that φ(x)·φ(y) ≈ k(x, y).

    One seed gives the same features on every machine and device, so sketches made apart can be
    compared. Casting the module to another dtype changes neither frequencies nor bandwidth.

    Args:
        dim: Width of a sample.
        bandwidth: σ: a number, a list whose kernels are averaged, or a tensor, which may be learned.
        num_frequencies: N.
        kernel: One of ``MMDLoss``'s first six, which have random features.
        sampling: ``"independent"`` or ``"orthogonal"``, which is faster and more accurate on wide features.
        seed: Decides the frequencies.

    Raises:
        ValueError: If the bandwidth is ``"median"``, the kernel has no random features, or an option is out of range.

    Examples:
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
        sampling: str = "independent",
        seed: int = 0,
    ) -> None:
        check_count("dim", dim)
        super().__init__(make_recipe(num_frequencies, kernel, sampling, seed), bandwidth)
        self.dim = int(dim)
        self._frequencies.get(self.dim, torch.get_default_device())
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
        return dense(self._draw.omega, self.num_frequencies, self.dim)

    @property
    def scale(self) -> Tensor:
        """``(num_frequencies,)`` in float32: the bandwidth and the kernel's heavy tail."""
        return self._scale(torch.float32)

    @property
    def fingerprint(self) -> str:
        """A digest of frequencies and bandwidth. Sketches are comparable if, and only if, theirs are equal."""
        assert not isinstance(self.bandwidth, str)
        omega, tail = self._draw
        if self.sampling != "independent":  # On a CPU it is a short plan, whatever form it has on this device.
            omega, tail = draw_anew(self._frequencies.recipe, self.dim, torch.device("cpu"))
        sigmas = as_vector(self.bandwidth, torch.float64, torch.device("cpu")).detach().abs()
        digest = hashlib.sha256(f"{self.num_frequencies}x{self.dim}".encode())
        for tensor, layout in ((omega.view(torch.int16), "<i2"), (tail, "<f4"), (sigmas, "<f8")):
            digest.update(tensor.cpu().numpy().astype(layout).tobytes())
        return digest.hexdigest()[:32]

    def sketch(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """Σ ℓᵢ φ(xᵢ) by the fused kernel, which never stores the features. It is differentiable.

        Args:
            x: ``(n, dim)``.
            weights: ℓ, ``(n,)``, or ``(n, groups)`` for one sketch per group. They are not normalised. Defaults to 1/n.

        Returns:
            ``(2 * num_frequencies,)`` or ``(groups, 2 * num_frequencies)``, cosines first.

        Raises:
            ValueError: If a shape or the device does not fit.

        Examples:
            >>> RandomFeatures(8, bandwidth=2.0).sketch(torch.randn(100, 8), torch.rand(100, 3)).shape
            torch.Size([3, 2048])
        """
        self._check(x)
        return weighted_sketch(x, self._draw.omega, weights, self._scale(result_dtype(x.dtype)))

    def transform(self, x: Tensor) -> Tensor:
        """φ(x) for each row: the whole matrix Σᵀ. Calling the module does the same.

        Args:
            x: ``(n, dim)``.

        Returns:
            ``(n, 2 * num_frequencies)``, in float32 (float64 for float64 ``x``).

        Raises:
            ValueError: If the width or the device does not fit.

        Examples:
            >>> RandomFeatures(8, bandwidth=2.0).transform(torch.randn(100, 8)).shape
            torch.Size([100, 2048])
        """
        self._check(x)
        dtype = result_dtype(x.dtype)
        with no_autocast(x.device):
            z = (x.to(dtype) @ self.omega.to(dtype).T) * self._scale(dtype)
            return torch.cat([z.cos(), z.sin()], 1) / math.sqrt(self.num_frequencies)

    def forward(self, x: Tensor) -> Tensor:
        return self.transform(x)

    def extra_repr(self) -> str:
        return f"{self.dim}, {super().extra_repr()}"

    @property
    def _draw(self) -> Draw:
        return self._frequencies.draws[self.dim]

    def _frequency_state(self) -> dict[str, Tensor]:
        count, kernel, sampling, seed, resamples = self._frequencies.recipe
        if sampling != "independent":
            return super()._frequency_state() | {"dim": torch.tensor(self.dim, dtype=torch.float64, device="cpu")}
        # Format version 1, which sites that still run the first release can read.
        recipe = torch.tensor([1, count, NAMES.index(kernel), seed, resamples], device="cpu")
        return {"recipe": recipe, f"omega_{self.dim}": self._draw.omega, f"tail_{self.dim}": self._draw.tail}

    def _scale(self, dtype: torch.dtype) -> Tensor:
        assert not isinstance(self.bandwidth, str)
        return frequency_scale(self._draw.tail, self.bandwidth, dtype)

    def _check(self, x: Tensor) -> None:
        check_matrix("x", x)
        if x.shape[1] != self.dim:
            raise ValueError(f"x has shape {tuple(x.shape)}, but these features are for dim {self.dim}.")
        if x.device != (device := self._draw.tail.device):
            raise ValueError(f"x is on {x.device} but the features are on {device}. Move them with .to().")

    def _check_saved_dims(self, dims: list[int]) -> None:
        if dims != [self.dim]:
            raise ValueError(f"The saved features are for dim {dims}, these for dim {self.dim}.")
