"""Adam, with a flat state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_SLOTS = ("mean", "square", "steps")
_OPTIONS: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False}
_OPTIONS |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


class Adam:
    """torch's fused update without ``torch.optim.Adam``, whose imports take seconds in every new process.

    Attributes:
        state: Tensors by name, made when a parameter first has a gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.state: dict[str, Tensor] = {}

    def step(self, loss: Tensor, learning_rate: float) -> Tensor:
        """Update the parameters that ``loss`` depends on, and return it without its graph."""
        gradients = torch.autograd.grad(loss, list(self.parameters.values()), allow_unused=True)
        used = {name: each for name, each in zip(self.parameters, gradients, strict=True) if each is not None}
        for name, gradient in used.items():
            parameter = self.parameters[name]
            if gradient.stride() != parameter.stride():  # The fused update walks both in memory order.
                used[name] = torch.empty_like(parameter).copy_(gradient)
            if f"steps.{name}" not in self.state:
                self.state[f"mean.{name}"] = torch.zeros_like(parameter)
                self.state[f"square.{name}"] = torch.zeros_like(parameter)
                self.state[f"steps.{name}"] = torch.zeros((), device=parameter.device)
        means, squares, steps = ([self.state[f"{slot}.{name}"] for name in used] for slot in _SLOTS)
        parameters: list[Tensor] = [self.parameters[name] for name in used]
        with torch.no_grad():
            adam(parameters, list(used.values()), means, squares, [], steps, lr=learning_rate, **_OPTIONS)
        return loss.detach()

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Copy a saved ``state`` in, each tensor with its parameter's device and memory order."""
        self.state = {}
        for key, value in state.items():
            slot, _, name = key.partition(".")
            parameter = self.parameters[name]
            place = torch.empty((), device=parameter.device) if slot == "steps" else torch.empty_like(parameter)
            self.state[key] = place.copy_(value)
