"""Adam with a flat state, and the same face for a torch optimiser of the user's."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fedrf.errors import InputError

_SLOTS = ("mean", "square", "steps")
_OPTIONS: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False}
_OPTIONS |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


class Adam:
    """torch's fused update without ``torch.optim.Adam``, whose imports take seconds in every new process."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = _trained(model)
        self._state: dict[str, tuple[Tensor, Tensor, Tensor]] = {}

    def step(self, loss: Tensor, learning_rate: float, again: Callable[[], Tensor] | None = None) -> Tensor:
        """Update the parameters that ``loss`` depends on, and return it without its graph."""
        gradients = torch.autograd.grad(loss, list(self.parameters.values()), allow_unused=True)
        updates = []
        for (name, parameter), gradient in zip(self.parameters.items(), gradients, strict=True):
            if gradient is None:
                continue
            if gradient.stride() != parameter.stride():  # The fused update walks both in memory order.
                gradient = torch.empty_like(parameter).copy_(gradient)
            updates.append((parameter, gradient, *(self._state.get(name) or self._start(name))))
        if updates:
            parameters, used, means, squares, steps = map(list, zip(*updates, strict=True))
            with torch.no_grad():
                adam(parameters, used, means, squares, [], steps, lr=learning_rate, **_OPTIONS)
        return loss.detach()

    def end_round(self, loss: Tensor) -> None:
        return None

    def _start(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """A parameter's ``_SLOTS``, on its device and in its memory order. They are made with its first gradient."""
        parameter = self.parameters[name]
        steps = torch.zeros((), device=parameter.device)
        self._state[name] = torch.zeros_like(parameter), torch.zeros_like(parameter), steps
        return self._state[name]

    def state_dict(self, *, shares_memory: bool) -> dict[str, Any]:
        return {
            f"adam.{slot}.{name}": value.to("cpu", copy=not shares_memory).contiguous()
            for name, values in self._state.items()
            for slot, value in zip(_SLOTS, values, strict=True)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the optimiser's entries of a client's saved state."""
        _check_same(state, "")
        self._state = {}
        for name in self.parameters:
            if f"adam.steps.{name}" in state:
                for slot, place in zip(_SLOTS, self._start(name), strict=True):
                    place.copy_(state[f"adam.{slot}.{name}"])


class OwnOptimizer:
    """What the user's function makes for one client. The learning rate is then theirs, and no method changes it.

    A scheduler steps after each step, but ``ReduceLROnPlateau`` after each round, on the client's mean loss.
    """

    def __init__(self, model: nn.Module, make: Callable[[list[nn.Parameter]], Any]) -> None:
        self.parameters = _trained(model)
        made = make(list(self.parameters.values()))
        self._scheduler: Any
        self._optimizer, self._scheduler = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        schedules = self._scheduler is None or getattr(self._scheduler, "optimizer", None) is self._optimizer
        if not isinstance(self._optimizer, torch.optim.Optimizer) or not schedules:
            raise InputError(f"optimizer must return a torch optimiser, or one and its scheduler, not {made!r}.")
        given = set(map(id, self.parameters.values()))
        if any(id(each) not in given for group in self._optimizer.param_groups for each in group["params"]):
            raise InputError(
                "optimizer must use the parameters that it is given. Each client trains a copy of your modules, so "
                "their own parameters would learn nothing."
            )
        self._kind = " and ".join(type(each).__name__ for each in (self._optimizer, self._scheduler) if each)

    def step(self, loss: Tensor, learning_rate: float, again: Callable[[], Tensor] | None = None) -> Tensor:
        """``again`` computes the loss anew, for an optimiser such as L-BFGS that looks at several points."""
        unused = [loss]

        def closure() -> Tensor:
            for parameter in self.parameters.values():
                parameter.grad = None
            value = unused.pop() if unused or again is None else again()
            value.backward()
            return value.detach()

        if isinstance(self._optimizer, torch.optim.LBFGS):
            self._optimizer.step(closure)
        else:
            closure()
            self._optimizer.step()
        scheduler = self._scheduler
        # OneCycleLR raises past its end, and a client that makes up for lost rounds may get there.
        has_ended = hasattr(scheduler, "total_steps") and scheduler.last_epoch + 1 >= scheduler.total_steps
        if scheduler is not None and not has_ended and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
        return loss.detach()

    def end_round(self, loss: Tensor) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(float(loss))

    def state_dict(self, *, shares_memory: bool) -> dict[str, Any]:
        state = {"kind": self._kind, "optimizer": self._optimizer.state_dict()}
        state["scheduler"] = None if self._scheduler is None else self._scheduler.state_dict()
        return {"own_optimizer": state if shares_memory else copy.deepcopy(state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _check_same(state, self._kind)
        saved = copy.deepcopy(state["own_optimizer"])
        self._optimizer.load_state_dict(saved["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(saved["scheduler"])


def _check_same(state: Mapping[str, Any], kind: str) -> None:
    if (saved := state.get("own_optimizer", {}).get("kind", "")) != kind:
        was, now = (each or "fedrf's own" for each in (saved, kind))
        raise InputError(f"Cannot resume: the optimiser was {was} and is now {now}. Use the first one, or start anew.")
