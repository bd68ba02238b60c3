"""What an engine is, and the simplest one: all clients in this process. They still get nothing but bytes."""

from collections.abc import Mapping
from typing import Any, Generic, Protocol, TypeVar

Party = TypeVar("Party", bound=Any)


class Engine(Protocol):
    """Carries requests to sites, and holds whatever of their state belongs in the checkpoint."""

    def __call__(self, requests: Mapping[str, bytes], /) -> Mapping[str, bytes]: ...

    def state_dict(self) -> dict[str, Any]:
        """Nothing, by default: each site then keeps its state on its own disk."""
        return {}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        return None


class LocalEngine(Generic[Party]):
    """The engine for clients that live here, one after another: each a ``Site``, or a bare ``Client``."""

    def __init__(self, clients: Mapping[str, Party]) -> None:
        self.clients = dict(clients)

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        return {name: self.clients[name].answer(request) for name, request in requests.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: client.state_dict() for name, client in self.clients.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in state.items():
            self.clients[name].load_state_dict(own)
