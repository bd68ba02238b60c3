"""All clients in this process, one after another. They still get nothing but bytes."""

from collections.abc import Iterable, Mapping

from fedrf.federation.client import Client


class LocalEngine:
    """An ``Exchange`` over clients that live here."""

    def __init__(self, clients: Iterable[Client]) -> None:
        self.clients = {client.name: client for client in clients}

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        return {name: self.clients[name].answer(request) for name, request in requests.items()}
