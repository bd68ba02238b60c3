"""The parts of training that a user may bring, and ``--model MODULE:FUNCTION``, which names a maker of them."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedrf.config import ONE_ROUND, Config
from fedrf.errors import InputError, listing, quote
from fedrf.model.pooling import Pooling

_FLAGS = {"target": "--target", "checkpoint": "--out", "progress": "--quiet"}


@dataclass(frozen=True, kw_only=True)
class OwnParts:
    """Each is None where ours is used. ``fedrf.fit`` describes the first four.

    Attributes:
        pooling: How the extractor's features become rows. Without it, a trial on zeros finds out.
        free_labels: Whether the labels are neither classes, nor numbers, nor sets of labels, so that only the loss
            reads them.
        image_size: The side at which the extractor takes the images of files.
    """

    extractor: nn.Module | None = None
    head: nn.Module | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    optimizer: Callable[[list[nn.Parameter]], Any] | None = None
    pooling: Pooling | None = None
    free_labels: bool = False
    image_size: int = 0

    def __post_init__(self) -> None:
        for name in ("extractor", "head"):
            if not isinstance(value := getattr(self, name), nn.Module | None):
                raise TypeError(f"{name} must be of type Module, not {type(value).__name__}.")
        if self.loss is not None and (not callable(self.loss) or isinstance(self.loss, type)):
            raise TypeError(
                f"loss must be a function of the outputs and the labels, such as nn.MSELoss(), not {self.loss!r}."
            )
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                "optimizer must be a function that makes one, since each client trains parameters of its own: "
                f"lambda parameters: torch.optim.SGD(parameters, 0.1). It is a {type(self.optimizer).__name__}."
            )
        if type(self.image_size) is not int or self.image_size < 0:
            raise TypeError(f"image_size must be a number of pixels, not {self.image_size!r}.")

    def has_classes(self, config: Config) -> bool:
        """Whether each label is one class number, and the outputs are the classes' logits."""
        return config.task == Config.task and not self.free_labels

    def check(self, config: Config) -> None:
        """Refuse settings that these parts cannot work with."""
        trained = [name for name in ("head", "loss", "optimizer") if getattr(self, name) is not None]
        if trained and config.method == ONE_ROUND:
            raise InputError(f"{ONE_ROUND} trains no network, so it takes no {trained[0]}. Choose another method.")
        if config.target_labels == "train" and (self.head is not None or self.free_labels):
            raise InputError(
                "target_labels 'train' corrects fedrf's own head, for classes, numbers or several labels. With your "
                "own, pass the target's labelled rows as one more source."
            )
        if isinstance(self.loss, nn.Module) and any(each.requires_grad for each in self.loss.parameters()):
            raise InputError(
                "The loss has parameters, which no client would train. Move them to the head, or freeze them."
            )
        if config.holdout and not self.has_classes(config):
            raise InputError("holdout scores classes, and these labels are none. Keep some rows apart yourself.")


NO_PARTS = OwnParts()


class Imported(NamedTuple):
    """What ``--model``'s function has returned."""

    parts: OwnParts = NO_PARTS
    config: Config | None = None
    on_round: Callable[[dict[str, Any]], Any] | None = None


def import_parts(name: str, seed: int = 0, folder: Path | None = None) -> Imported:
    """Call the function ``MODULE:FUNCTION`` under this seed. The name must never come from a file or a peer.

    Args:
        name: The module is a path that ends in ``.py``, or one that Python can import. "" stands for no function.
        folder: Where else to look for the module.
    """
    if not name:
        return Imported()
    module_name, _, function_name = name.rpartition(":")
    if not module_name or not function_name.isidentifier():
        raise InputError(f"The model must be named as MODULE:FUNCTION, such as network:build, not {quote(name)}.")
    with torch.random.fork_rng(devices=[]):
        function = getattr(_module(module_name, folder), function_name, None)
        if not callable(function):
            raise InputError(f"{module_name} has no function {quote(function_name)}.")
        torch.default_generator.manual_seed(seed)
        made = function()
    if not isinstance(made, Mapping):
        raise InputError(f'{name} must return a dict such as {{"extractor": module}}, not a {type(made).__name__}.')
    keys = ["extractor", "head", "loss", "optimizer", "image_size", "config", "on_round"]
    made = {key: value for key, value in made.items() if key != "num_classes"}  # The files settle the classes.
    for key in made.keys() - keys:
        way_out = f"Pass {_FLAGS[key]} instead." if key in _FLAGS else f"It may return {listing(keys, 10)}."
        raise InputError(f"{name} returns the key {quote(key)}, which is no part of a model. {way_out}")
    rest = {key: made.get(key) for key in Imported._fields[1:]}
    if not isinstance(rest["config"], Config | None) or not (rest["on_round"] is None or callable(rest["on_round"])):
        raise InputError(f"{name}: config must be a fedrf.Config, and on_round a function.")
    try:
        return Imported(OwnParts(**{key: value for key, value in made.items() if key not in rest}), **rest)
    except TypeError as error:
        raise InputError(f"{name}: {error}") from None


def parts_and_config(name: str, settings: Mapping[str, Any], folder: Path | None = None) -> tuple[Imported, Config]:
    """The function's parts, and its ``config`` with the user's ``settings`` on top. It runs under the run's seed."""
    seed = Config(**settings).seed
    imported = import_parts(name, seed, folder)
    config = replace(imported.config or Config(), **settings)
    return imported if config.seed == seed else import_parts(name, config.seed, folder), config


def _module(name: str, folder: Path | None) -> ModuleType:
    path = Path(name).expanduser()
    if path.suffix == ".py":
        spec = importlib.util.spec_from_file_location(f"fedrf_model_{path.stem}", path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise InputError(f"The model's file {path} does not exist.")
        _search(path.resolve().parent)  # As for a script, the files beside it can be imported.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{quote(name)} is neither a module's name nor a path that ends in .py.")
    if folder is not None:
        _search(folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"There is no module {quote(name)}. Give the path of its file, as in {name}.py:build."
        ) from None


def _search(folder: Path) -> None:
    """At the end of the path, where no file can take a library's place."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
