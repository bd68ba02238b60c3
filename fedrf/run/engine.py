"""All clients in this process, one after another. They still get nothing but bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from torch import nn

from fedrf.data.rows import Rows
from fedrf.federation.client import Client
from fedrf.federation.method import Method
from fedrf.federation.schedule import steps_for
from fedrf.federation.server import Server
from fedrf.federation.task import Task

Member = TypeVar("Member", bound=Any)


class LocalEngine(Generic[Member]):
    """The engine for clients that live here: each a ``Client``, or a ``Site`` with its files."""

    def __init__(self, clients: Mapping[str, Member]) -> None:
        self.clients = dict(clients)

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        return {name: self.clients[name].answer(request) for name, request in requests.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: client.state_dict() for name, client in self.clients.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in state.items():
            self.clients[name].load_state_dict(own)


def federate(
    rows: Mapping[str, Rows], target: str, num_classes: int, method: Method, extractor: nn.Module | None = None
) -> tuple[Server, LocalEngine[Client]]:
    """A server and its clients, ready for ``train``."""
    sources = tuple(name for name in rows if name != target)
    task = Task(shape=next(iter(rows.values())).shape, num_classes=num_classes, sources=sources, target=target)
    largest = max(len(rows[name]) for name in sources)
    task = replace(task, steps=steps_for(method.suited_to(task.shape, extractor), largest))
    engine = LocalEngine({name: Client(name, rows[name], task, method, extractor=extractor) for name in rows})
    return Server(task, method, extractor=extractor), engine
