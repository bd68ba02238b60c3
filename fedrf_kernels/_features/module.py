"""What the modules with random features share: frequencies and a bandwidth that are saved but never cast."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .bandwidth import Bandwidth, Given, parse_bandwidth
from .frequencies import Draw, Frequencies
from .kernels import KERNELS

_FORMAT_VERSION = 1


class FrequencyModule(nn.Module):
    """Its ``state_dict`` holds tensors only:

    - ``recipe``: format version, number of frequencies, kernel, seed and number of resamples;
    - ``bandwidth``: in float64 unless it is a parameter, and empty for ``"median"``;
    - ``omega_<dim>`` and ``tail_<dim>`` for each width that the module has met.
    """

    bandwidth: Given | str

    def __init__(self, num_frequencies: int, bandwidth: Bandwidth, kernel: str, seed: int) -> None:
        super().__init__()
        self._frequencies = Frequencies(num_frequencies, kernel, seed)
        self.bandwidth = parse_bandwidth(bandwidth)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bandwidth":
            value = parse_bandwidth(value)
            if not isinstance(value, Tensor):
                self._parameters.pop(name, None)
        super().__setattr__(name, value)

    @property
    def num_frequencies(self) -> int:
        return self._frequencies.count

    @property
    def kernel(self) -> str:
        return self._frequencies.kernel

    def resample(self) -> None:
        """Draw fresh frequencies, the next in the seed's sequence. Call it between steps, after ``backward``."""
        self._frequencies.resample()

    def extra_repr(self) -> str:
        bandwidth = self.bandwidth.tolist() if isinstance(self.bandwidth, Tensor) else self.bandwidth
        return f"num_frequencies={self.num_frequencies}, bandwidth={bandwidth!r}, kernel={self.kernel!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        for dim in self._frequencies.dims:
            tail = self._frequencies[dim].tail
            self._frequencies.get(dim, fn(tail).device)
        return super()._apply(move_only, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        own = self._frequencies
        recipe = [_FORMAT_VERSION, own.count, list(KERNELS).index(own.kernel), own.seed, own.resamples]
        destination[prefix + "recipe"] = torch.tensor(recipe)
        if "bandwidth" not in self._parameters:
            values = () if isinstance(self.bandwidth, str) else self.bandwidth
            destination[prefix + "bandwidth"] = torch.as_tensor(values, dtype=torch.float64).detach()
        for dim in own.dims:
            destination[f"{prefix}omega_{dim}"], destination[f"{prefix}tail_{dim}"] = own[dim]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        try:
            self._load_frequencies(state_dict, prefix)
            if "bandwidth" not in self._parameters:
                self._load_bandwidth(state_dict.pop(prefix + "bandwidth"))
        except KeyError as error:
            missing_keys.append(error.args[0])
        except ValueError as error:
            error_msgs.append(str(error))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_bandwidth(self, saved: Tensor) -> None:
        if isinstance(self.bandwidth, Tensor) and self.bandwidth.requires_grad and self.bandwidth.shape == saved.shape:
            self.bandwidth.detach().copy_(saved)  # An optimiser holds this tensor.
        else:
            self.bandwidth = parse_bandwidth(saved.abs().tolist()) if saved.numel() else "median"

    def _load_frequencies(self, state_dict: dict[str, Any], prefix: str) -> None:
        own = self._frequencies
        version, *recipe = state_dict.pop(prefix + "recipe").tolist()
        if version != _FORMAT_VERSION:
            raise ValueError(f"The saved frequencies have format version {version}. Upgrade fedrf to load them.")
        count, kernel, seed, resamples = recipe
        if (count, list(KERNELS)[kernel]) != (own.count, own.kernel):
            raise ValueError(
                f"The saved module has {count} {list(KERNELS)[kernel]} frequencies, this one {own.count} {own.kernel}."
            )
        start = prefix + "omega_"
        dims = [int(key.removeprefix(start)) for key in state_dict if key.startswith(start)]
        self._check_saved_dims(dims)
        own.seed, own.resamples = seed, resamples
        for dim in own.dims:
            if dim not in dims:
                own.redraw(dim, own[dim].omega.device)
        for dim in dims:
            omega, tail = state_dict.pop(f"{start}{dim}"), state_dict.pop(f"{prefix}tail_{dim}")
            if (omega.shape, tail.shape) != ((count, dim), (count,)):
                raise ValueError(f"{start}{dim} has shape {tuple(omega.shape)}, not {(count, dim)}.")
            device = own[dim].omega.device if dim in own.dims and not own[dim].omega.is_meta else omega.device
            own.store(dim, Draw(omega.to(device, torch.bfloat16, copy=True), tail.to(device, torch.float32, copy=True)))

    def _check_saved_dims(self, dims: list[int]) -> None:
        """A module of one fixed width refuses others."""
