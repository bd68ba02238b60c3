"""All clients in this process, one after another. They still get nothing but bytes."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import nn

from fedrf.data.rows import Rows
from fedrf.devices import choose_device
from fedrf.federation.client import Client
from fedrf.federation.method import Method
from fedrf.federation.server import Server
from fedrf.federation.task import Task

if TYPE_CHECKING:  # fedrf.fit needs none of the libraries that read files.
    from fedrf.run.coordinator import Job
    from fedrf.run.site import Site

Member = TypeVar("Member", Client, "Site")


class LocalEngine(Generic[Member]):
    """The engine for clients that live here: bare ones, or sites with their files."""

    def __init__(self, clients: Iterable[Member]) -> None:
        self.clients: dict[str, Member] = {client.name: client for client in clients}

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
    engine = LocalEngine(Client(name, rows[name], task, method, extractor=extractor) for name in rows)
    return Server(task, method, extractor=extractor), engine


def train(job: "Job") -> dict[str, Any] | None:
    choose_device(job.config.device)  # A wrong name must show before the data is read, which may take long.
    return job.run(LocalEngine(map(job.site, job.clients)))
