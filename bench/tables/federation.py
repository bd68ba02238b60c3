"""Runs of the product that share their warm-up.

The warm-up does not look at the target or at the method's loss, and resuming is exact. So a run that starts from a
saved warm-up ends with the same bits and bytes as one from the start, at a fraction of the cost.
"""

from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from bench.federation.bare import federate
from fedrf.config import Config
from fedrf.data.rows import TensorRows
from fedrf.federation.client import Client
from fedrf.federation.method import Method
from fedrf.federation.server import Server
from fedrf.federation.task import Task
from fedrf.run.engine import LocalEngine
from fedrf.train import train

WarmUps = dict[tuple[Task, Config], dict[str | None, dict[str, Any]]]
"""Saved states for one data set: the server's under None, and each source's under its name."""


class Federation(NamedTuple):
    server: Server
    engine: LocalEngine[Client]


def num_classes(clients: dict[str, TensorRows], target: str) -> int:
    return 1 + max(int(rows.y.max()) for name, rows in clients.items() if name != target and rows.y is not None)


def warmed_up(clients: dict[str, TensorRows], target: str, method: Method, saved: WarmUps) -> Federation:
    """A federation at the end of its warm-up."""
    server, engine = federate(clients, target, num_classes(clients, target), method)
    parties: dict[str | None, Server | Client] = {name: engine.clients[name] for name in server.task.sources}
    parties[None] = server
    # A projection is part of the model from the first round on.
    key = server.task, method.config if "projection" in server.versions else _what_the_warmup_sees(method.config)
    if key in saved:
        for name, party in parties.items():
            party.load_state_dict(saved[key][name])
    else:
        for _ in islice(train(server, engine), server.schedule.warmup_rounds):
            pass
        saved[key] = {name: party.state_dict() for name, party in parties.items()}
    return Federation(server, engine)


def _what_the_warmup_sees(config: Config) -> Config:
    protocol = "I" if config.protocol == "I" else "II"
    return replace(config, method="source-only", protocol=protocol, num_frequencies=1, mmd_weight=0.0)
