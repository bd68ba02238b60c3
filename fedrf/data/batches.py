"""A user's items and batches, taken apart into the network's input and the labels."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrf.errors import listing

_LABEL_KEYS = ("label", "labels", "y", "target", "class")
_SAMPLE_KEYS = ("x", "features", "image", "img", "pixel_values", "input", "inputs", "input_ids", "data")


class Keywords:
    """A batch that the network takes as keyword arguments. It stands where a tensor of samples would.

    Its length, shape and device are those of its first tensor. The key "" holds a positional argument.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        self.tensors = [value for value in values.values() if isinstance(value, Tensor) and value.ndim]
        if not self.tensors:
            raise ValueError(f"A batch must hold a tensor with a row for each sample, but {listing(values)} are none.")
        self.shape, self.device = self.tensors[0].shape, self.tensors[0].device
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> "Keywords":
        def pick(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value[rows] if value.shape[:1] == (len(self),) else value
            if isinstance(value, list) and len(value) == len(self):
                return [value[row] for row in torch.arange(len(self))[rows].tolist()]
            return value

        return Keywords({key: pick(value) for key, value in self.values.items()})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Keywords":
        return Keywords({key: change(each) if isinstance(each, Tensor) else each for key, each in self.values.items()})

    def to(self, device: torch.device) -> "Keywords":
        return self.map(lambda tensor: tensor.to(device))

    def numel(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _holds_numbers(value[0])
    return value.dtype.kind in "biufc" if isinstance(value, np.ndarray) else isinstance(value, Tensor | Number)


def _parameters_of(network: nn.Module | None) -> list[inspect.Parameter]:
    """The parameters of the network's ``forward``. TorchScript does not tell them."""
    if network is None or isinstance(network, torch.jit.ScriptModule):
        return []
    return list(inspect.signature(network.forward).parameters.values())


class Unpacker:
    """Finds the sample and the label in ``x``, ``(x,)``, ``(x, y)`` or a dict, be that one item or a batch.

    Of a dict, the network gets the keys that its ``forward`` names, and with ``**kwargs`` all that hold numbers.

    Attributes:
        left_out: The keys that held numbers, and that the network did not take.
    """

    def __init__(self, name: str, network: nn.Module | None = None, *, task: str = "", own_loss: bool = False) -> None:
        self.name, self._task, self._own_loss = name, task, own_loss
        self.left_out: dict[str, None] = {}
        parameters = _parameters_of(network)
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._names = [each.name for each in named]
        self._needs_first = bool(named) and named[0].default is inspect.Parameter.empty
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._routes: dict[tuple[str, ...], dict[str, str]] = {}

    def __call__(self, item: Any) -> tuple[Any, Any]:
        """The sample, which is a dict if it goes to the network as keywords, and the label or None."""
        sample, label = item, None
        if isinstance(item, tuple | list) and len(item):
            sample, label = item[0], item[1] if len(item) > 1 else None
        if not isinstance(sample, Mapping):
            return sample, label
        if label is None:
            label = next((sample[key] for key in _LABEL_KEYS if key in sample), None)
        keys = tuple(sample)
        if keys not in self._routes:
            self._routes[keys] = self._route(sample)
        values = {parameter: sample[key] for key, parameter in self._routes[keys].items()}
        return values.get("", values), label

    def _route(self, sample: Mapping[str, Any]) -> dict[str, str]:
        """The parameter that each key goes to. That of a lone positional argument is ""."""
        keys = [key for key in sample if key not in _LABEL_KEYS]
        numeric = [key for key in keys if _holds_numbers(sample[key])]
        first = self._names[0] if self._names else ""
        route = {key: key for key in self._names if key in keys}
        if self._takes_any:
            route |= {key: key for key in numeric}
        if not route or (self._needs_first and first not in route):
            unnamed = [key for key in keys if key not in self._names]
            main = [key for key in unnamed if key in _SAMPLE_KEYS] or unnamed
            if len(main) != 1:
                raise TypeError(
                    f"The items of {self.name} are dicts with the keys {listing(sample)}, and which is the sample is "
                    'not clear. Name them as the extractor\'s arguments and the label "label", or give pairs (x, y).'
                )
            route = {main[0]: first} | {key: parameter for key, parameter in route.items() if key != main[0]}
        self.left_out |= dict.fromkeys(key for key in numeric if key not in route)
        if len(route) == 1 and (not first or first in route.values()):
            return dict.fromkeys(route, "")
        return route

    def labels(self, y: Tensor) -> Tensor:
        """A batch's labels on the CPU. Class numbers may come as a column, and all other labels keep their shape."""
        are_classes = self._task in ("", "classification") and not (self._own_loss and y.is_floating_point())
        return (y.reshape(-1) if are_classes and y.ndim and y.numel() == len(y) else y).cpu()

    @property
    def notes(self) -> list[str]:
        if not self.left_out:
            return []
        return [f"{self.name}: the network takes no argument {listing(self.left_out)}, so that is left out."]
