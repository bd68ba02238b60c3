"""Training from Python, in one process."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from fedrf.config import Config
from fedrf.data.datasets import count_classes, rows_of
from fedrf.engines.local import federate
from fedrf.errors import check_target, listing
from fedrf.methods import ONE_ROUND, method_of
from fedrf.methods.once.in_memory import fit_once
from fedrf.methods.once.solution import history_of
from fedrf.model.network import trying_extractor
from fedrf.model.scoring import score
from fedrf.train import train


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
        num_classes: Give it to skip the pass over the sources that counts the classes and looks for NaN.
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
    given = None if num_classes is None else int(num_classes)
    num_classes = count_classes(rows, target, given) if config.task == Config.task else 0
    if config.method == ONE_ROUND:
        solved, found = fit_once(rows, target, extractor, num_classes, config)
        return Result(solved, (found["target_scores"] or {}).get("accuracy"), found, history_of(found))
    server, engine = federate(rows, target, num_classes, method_of(config), extractor)
    for name, client in engine.clients.items():
        with trying_extractor(f"the samples of {name}"), torch.no_grad():
            client.model(next(rows[name].scan(2)).x)
    history = list(train(server, engine))
    model = engine.clients[target].model
    scores = score(model, rows[target])
    accuracy = scores["accuracy"] if scores else None
    return Result(model, accuracy, server.summary() | {"target_scores": scores}, history)
