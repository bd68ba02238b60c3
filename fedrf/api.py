"""Training from Python, in one process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedrf.config import Config
from fedrf.data.rows import DatasetRows, Rows, TensorRows, rows_per_batch
from fedrf.engines.local import federate
from fedrf.errors import check_target
from fedrf.methods import method_of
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
    clients: Mapping[str, Dataset[Any]],
    *,
    target: str,
    extractor: nn.Module | None = None,
    num_classes: int | None = None,
    config: Config | None = None,
) -> Result:
    """Train on the sources' labels and adapt to the target, keeping the clients apart.

    Args:
        clients: A map-style data set for each client, with items ``(x, y)``, where ``y`` is a class number.
            The target's items may be just ``x``; its labels serve only the final score.
        target: The name of the client to adapt to.
        extractor: Your network, from samples to features of any width. Each client trains a copy, and yours is
            left as it is. Without one, samples are raw numbers ``(columns,)`` or ``uint8`` images ``(3, h, w)``.
        num_classes: Give it to skip the pass that counts the classes and looks for NaN.
        config: The settings; ``Config()`` by default.
    """
    check_target(target, clients)
    rows = {name: _rows_of(name, dataset) for name, dataset in clients.items()}
    if num_classes is None:
        largest = {name: _check(name, rows[name], is_source=name != target) for name in rows}
        num_classes = 1 + max((largest[name] for name in rows if name != target), default=0)
    server, engine = federate(rows, target, num_classes, method_of(config or Config()), extractor)
    history = list(train(server, engine))
    model = engine.clients[target].model
    scores = score(model, rows[target])
    accuracy = scores["accuracy"] if scores else None
    return Result(model, accuracy, server.summary() | {"target_scores": scores}, history)


def _rows_of(name: str, dataset: Any) -> Rows:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"{name} must be a Dataset with a length and indexing, not a {type(dataset).__name__}.")
    if len(dataset) == 0:
        raise ValueError(f"{name} has no rows.")
    # Whole batches can be taken from tensors at once.
    return TensorRows(*dataset.tensors[:2]) if type(dataset) is TensorDataset else DatasetRows(dataset)


def _check(name: str, rows: Rows, *, is_source: bool) -> int:
    """Refuse values that would spoil training, and return a source's largest label."""
    largest = 0
    for batch in rows.scan(rows_per_batch(rows.shape)):
        if len(bad := batch.index[~batch.x.isfinite().reshape(len(batch.x), -1).all(1).cpu()]):
            raise ValueError(f"{name}, row {int(bad[0])}: it holds NaN or infinity. Fill it in, or leave the row out.")
        if is_source:
            if not isinstance(batch.y, torch.Tensor):
                raise ValueError(f"{name} is a source, so its items must be pairs of a sample and a class number.")
            largest = max(largest, int(batch.y.max()))
    return largest
