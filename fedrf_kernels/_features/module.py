"""What the modules with random features share: frequencies and a bandwidth that are saved but never cast."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .bandwidth import Bandwidth, Given, parse_bandwidth
from .frequencies import SAMPLINGS, Draw, Frequencies, Recipe
from .kernels import NAMES


class FrequencyModule(nn.Module):
    """Its ``state_dict`` holds ``recipe`` and ``bandwidth``, and in version 1 the draws. See docs/options.md."""

    bandwidth: Given | str
    _takes_sets = False
    """Whether each set of a batch may have bandwidths of its own."""

    def __init__(self, recipe: Recipe, bandwidth: Bandwidth) -> None:
        super().__init__()
        self._frequencies = Frequencies(recipe)
        self.bandwidth = bandwidth  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bandwidth":
            parsed = parse_bandwidth(value, per_set=self._takes_sets)
            self._modules.pop("_learned_parts", None)
            vars(self).pop("_parts", None)
            if not isinstance(parsed, Tensor) or parsed is not value:
                self._parameters.pop(name, None)
            if isinstance(value, list | tuple) and any(getattr(each, "requires_grad", False) for each in value):
                # They are joined anew for each call, which so gets their current values and a graph of its own.
                vars(self).pop(name, None)
                self._parts = tuple(value)
                self._learned_parts = nn.ParameterList(each for each in value if isinstance(each, nn.Parameter))
                return
            value = parsed
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "bandwidth" and "_parts" in self.__dict__:
            return parse_bandwidth(self._parts)
        return super().__getattr__(name)

    @property
    def num_frequencies(self) -> int:
        return self._frequencies.recipe.size

    @property
    def kernel(self) -> str:
        return self._frequencies.recipe.kernel

    @property
    def sampling(self) -> str:
        return self._frequencies.recipe.sampling

    def resample(self) -> None:
        """Draw fresh frequencies, the next in the seed's sequence. Call it between steps, after ``backward``.

        Landmarks and the exact loss do not need it.

        Examples:
            >>> import fedrf_kernels as fk
            >>> features = fk.RandomFeatures(8, bandwidth=1.0)
            >>> before = features.fingerprint
            >>> features.resample()
            >>> features.fingerprint == before
            False
        """
        self._frequencies.resample()

    def extra_repr(self) -> str:
        bandwidth = self.bandwidth.tolist() if isinstance(self.bandwidth, Tensor) else self.bandwidth
        sampling = "" if self.sampling == "independent" else f", sampling={self.sampling!r}"
        return f"num_frequencies={self.num_frequencies}, bandwidth={bandwidth!r}, kernel={self.kernel!r}{sampling}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        for dim, draw in self._frequencies.draws.items():
            self._frequencies.get(dim, fn(draw.tail).device)
        if isinstance(self.bandwidth, Tensor) and not self.bandwidth.requires_grad and "bandwidth" in vars(self):
            moved = move_only(self.bandwidth)
            vars(self)["bandwidth"] = self.bandwidth if moved.is_meta else moved  # A meta tensor would lose its value.
        return super()._apply(move_only, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in self._frequency_state().items()})
        if "bandwidth" not in self._parameters:
            values = () if isinstance(self.bandwidth, str) else self.bandwidth
            destination[prefix + "bandwidth"] = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()

    def _frequency_state(self) -> dict[str, Tensor]:
        # Small whole numbers as floats, rounded when they are read, come back whole from any average of models.
        count, kernel, sampling, seed, resamples = self._frequencies.recipe
        numbers = [2, count, NAMES.index(kernel), SAMPLINGS.index(sampling), *divmod(seed, 2**16), resamples]
        return {"recipe": torch.tensor(numbers, dtype=torch.float64, device="cpu")}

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
        if "_parts" in vars(self) and saved.shape == self.bandwidth.shape:  # type: ignore[union-attr]
            sizes = [torch.as_tensor(part).numel() for part in self._parts]
            parts = zip(self._parts, saved.split(sizes), strict=True)
            self._parts = tuple(_take_on(old, new) for old, new in parts)
        elif (
            isinstance(self.bandwidth, Tensor) and self.bandwidth.requires_grad and self.bandwidth.shape == saved.shape
        ):
            self.bandwidth.detach().copy_(saved)  # An optimiser holds this tensor.
        else:
            self.bandwidth = saved.abs().tolist() if saved.numel() else "median"  # type: ignore[assignment]

    def _load_frequencies(self, state_dict: dict[str, Any], prefix: str) -> None:
        own, numbers = self._frequencies, state_dict.pop(prefix + "recipe")
        saved = read_recipe(numbers)
        if saved[:3] != own.recipe[:3]:
            message = "The saved module has {} {} frequencies with {} sampling, this one {} {} with {}."
            raise ValueError(message.format(*saved[:3], *own.recipe[:3]))
        start = prefix + "omega_"
        dims = [int(key.removeprefix(start)) for key in state_dict if key.startswith(start)]
        self._check_saved_dims([int(state_dict.pop(prefix + "dim").round())] if prefix + "dim" in state_dict else dims)
        if saved != own.recipe:
            own.use(saved)
        own.steps = round(float(numbers[-1])) if round(float(numbers[0])) == 3 else 0
        for dim in dims:
            omega, tail = state_dict.pop(f"{start}{dim}"), state_dict.pop(f"{prefix}tail_{dim}")
            if (omega.shape, tail.shape) != ((saved.size, dim), (saved.size,)):
                raise ValueError(f"{start}{dim} has shape {tuple(omega.shape)}, not {(saved.size, dim)}.")
            device = (
                own.draws[dim].tail.device if dim in own.draws and not own.draws[dim].tail.is_meta else omega.device
            )
            own.store(dim, Draw(omega.to(device, torch.bfloat16, copy=True), tail.to(device, torch.float32, copy=True)))

    def _check_saved_dims(self, dims: list[int]) -> None:
        """A module of one fixed width refuses others."""


def _take_on(part: Any, saved: Tensor) -> Any:
    if not isinstance(part, Tensor):
        return saved.tolist()
    part.detach().copy_(saved.view_as(part))
    return part


def read_recipe(saved: Tensor) -> Recipe:
    version, *numbers = (round(number) for number in saved.tolist())
    if version == 1:
        count, kernel, seed, resamples = numbers
        sampling = 0
    elif version in (2, 3):  # The third adds the landmarks' steps.
        count, kernel, sampling, high, low, resamples = numbers[:6]
        seed = high * 2**16 + low
    else:
        raise ValueError(f"The saved frequencies have format version {version}. Upgrade fedrf to load them.")
    if not (0 <= kernel < len(NAMES) and 0 <= sampling < len(SAMPLINGS) and min(numbers) >= 0 and 0 <= seed < 2**32):
        raise ValueError("The saved frequencies are damaged, or from a later release.")
    return Recipe(count, NAMES[kernel], SAMPLINGS[sampling], seed, resamples)
