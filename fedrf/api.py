"""Training from Python, in one process. It takes the steps of ``fedrf train``, on data sets in place of files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import Dataset

from fedrf.config import Config
from fedrf.data.datasets import Samples, rows_of
from fedrf.data.layout import Placed
from fedrf.data.options import ReadOptions
from fedrf.data.rows import Rows
from fedrf.devices import choose_device
from fedrf.errors import InputError, check_target, listing
from fedrf.evaluation.priors import Priors
from fedrf.folder import CHECKPOINT, MODEL, RESULT, locked
from fedrf.model.network import Model, check_shape
from fedrf.once.network import OneRoundModel
from fedrf.predict import save_model
from fedrf.run.coordinator import run_in_memory
from fedrf.run.engine import LocalEngine
from fedrf.run.site import Site


class _Recipe(NamedTuple):
    """What a model's file needs besides the weights."""

    config: Config
    shape: tuple[int, ...]
    own_extractor: bool
    priors: Priors | None


@dataclass(frozen=True)
class Result:
    """What ``fit`` returns.

    Attributes:
        model: The target's network, in evaluation mode: samples on any device in, class logits on that device out.
        target_accuracy: In percent, after the last round; None if the target has no labels.
        summary: Bytes sent, distances, the estimated class mix, scores and warnings, as JSON values.
        history: Losses, RF-MMD and bytes for each round.
    """

    model: nn.Module
    target_accuracy: float | None
    summary: dict[str, Any]
    history: list[dict[str, Any]]
    _recipe: _Recipe | None = field(default=None, repr=False, compare=False)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """Write the model, for ``fedrf.load`` and ``fedrf predict``. It replaces one that was saved there before.

        Args:
            columns: The names of a sample's numbers, by which tables are matched. They default to "0", "1" and so on.
            classes: The names of the class numbers.
        """
        if self._recipe is None or not isinstance(self.model, Model | OneRoundModel):
            raise ValueError("This result lacks its settings, as those of the first release do. Call fit again.")
        out, (config, shape, own_extractor, priors) = Path(folder), self._recipe
        schema = Placed.of_samples(shape, images=not own_extractor)
        outputs = len(self.model.bias) if isinstance(self.model, OneRoundModel) else self.model.classifier.out_features
        schema = replace(
            schema, columns=_names("columns", columns, len(schema.columns)), classes=_names("classes", classes, outputs)
        )
        samples = {"shape": shape, "own_extractor": own_extractor}
        with locked(out):
            if (out / RESULT).exists() or (out / CHECKPOINT).exists():
                raise InputError(
                    f"{out} holds a run of fedrf train, whose report would no longer be true. Save elsewhere."
                )
            save_model(out / MODEL, self.model, config, schema, ReadOptions(), priors, samples)


def _names(kind: str, given: Sequence[str] | None, count: int) -> list[str]:
    names = [str(name) for name in (range(count) if given is None else given)]
    if not len(names) == len(set(names)) == count:
        raise ValueError(f"{kind} must hold {count:,} different names, not {listing(names) or 'none'}.")
    return names


def fit(
    clients: Mapping[Any, Dataset[Any]],
    *,
    target: str | int,
    extractor: nn.Module | None = None,
    num_classes: int | None = None,
    config: Config | None = None,
) -> Result:
    """Train on the sources' labels and adapt to the target, keeping the clients apart.

    Args:
        clients: A map-style data set for each client, with items ``(x, y)``, where ``y`` is a class number.
            Dicts such as ``{"x": x, "label": y}`` will do too. A client's name may be a number.
            The target's items may be just ``x``; its labels serve only the final score. For the task
            ``regression``, ``y`` is any number, and for ``multilabel`` a vector of 0 and 1.
        target: The name of the client to adapt to.
        extractor: Your network, from samples to features of any width. Each client trains a copy, and yours is
            left as it is. Its frozen layers stay in evaluation mode. ``fedrf-once`` trains none of it.
            Without one, samples are raw numbers ``(columns,)`` or ``uint8`` images ``(3, h, w)``.
        num_classes: Give it to skip the pass over the sources that counts the classes and looks for NaN. Their
            shares then come from a sample, unless the data set is a ``TensorDataset``.
        config: The settings; ``Config()`` by default.
    """
    arguments: dict[str, Any] = {"clients": (clients, Mapping), "extractor": (extractor, nn.Module)}
    arguments |= {"config": (config, Config), "num_classes": (num_classes, Integral)}
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind) and (value is not None or name == "clients"):
            raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")
    config, target = config or Config(), str(target)
    several = config.task == "multilabel"
    rows = {str(name): rows_of(str(name), dataset, several_labels=several) for name, dataset in clients.items()}
    if len(rows) < len(clients):
        raise ValueError(f"Two clients have the same name as text: {listing(clients, 20, repr)}.")
    check_target(target, rows)
    shape = _common_shape(rows, target, extractor)
    device = choose_device(config.device)
    if num_classes is not None and num_classes < 2 and config.task == Config.task:
        raise ValueError(f"Training needs at least two classes, but num_classes is {num_classes}.")

    given = None if num_classes is None else int(num_classes)
    sites = {
        name: Site(name, Samples(own, extractor, given), ReadOptions(), None, device=config.device)
        for name, own in rows.items()
    }
    run_in_memory(LocalEngine(sites), list(sites), target, config, extractor)
    outcome = sites[target].outcome
    assert outcome is not None
    summary = outcome.result(most_classes=None)
    summary["input"]["shape"] = list(shape)
    model = outcome.model.to(device) if isinstance(outcome.model, OneRoundModel) else outcome.model
    recipe = _Recipe(config, shape, extractor is not None, outcome.priors)
    return Result(model, summary["target_accuracy"], summary, outcome.history, recipe)


def _common_shape(rows: Mapping[str, Rows], target: str, extractor: nn.Module | None) -> tuple[int, ...]:
    shapes = {name: own.shape for name, own in rows.items()}
    shape = shapes[target]
    for name, own in shapes.items():
        if own != shape:
            raise ValueError(f"{name} has samples of shape {own}, but the target has {shape}.")
    if extractor is None:
        check_shape(shape)
    return shape
