"""A server and its clients on rows in memory, with no sites or handshake, to measure or test the rounds alone."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from fedrf.data.rows import Rows, rows_per_batch
from fedrf.evaluation.scoring import score
from fedrf.federation.client import Client
from fedrf.federation.method import Method
from fedrf.federation.schedule import steps_for
from fedrf.federation.server import Server
from fedrf.federation.task import Task
from fedrf.model.network import Model
from fedrf.model.parts import OwnParts
from fedrf.run.engine import LocalEngine


def federate(
    rows: Mapping[str, Rows], target: str, num_classes: int, method: Method, extractor: nn.Module | None = None
) -> tuple[Server, LocalEngine[Client]]:
    """Ready for ``train``."""
    sources = tuple(name for name in rows if name != target)
    task = Task(shape=next(iter(rows.values())).shape, num_classes=num_classes, sources=sources, target=target)
    own = OwnParts(extractor=extractor)
    largest = max(len(rows[name]) for name in sources)
    task = replace(task, steps=steps_for(method.form_for(task.shape, own), largest))
    engine = LocalEngine({name: Client(name, rows[name], task, method, own=own) for name in rows})
    return Server(task, method, own=own), engine


def accuracy(model: Model, rows: Rows) -> float:
    """The model's accuracy on these rows, in percent."""
    classes = [str(number) for number in range(model.classifier.out_features)]
    scores = score(model.eval(), rows.scan(rows_per_batch(rows.shape)), "classification", classes).values
    assert scores is not None
    return scores["accuracy"]
