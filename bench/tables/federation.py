"""Runs of the product that share their warm-up.

The warm-up does not look at the target or at the method, and resuming is exact. So a run that starts from a saved
warm-up ends with the same bits and bytes as one from the start, at a fraction of the cost.
"""

from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from fedrf.config import Config
from fedrf.data.rows import TensorRows
from fedrf.engines.local import LocalEngine
from fedrf.federation.client import Client
from fedrf.federation.server import Server
from fedrf.federation.task import Task
from fedrf.train import train

WarmUps = dict[tuple[Task, Config], dict[str | None, dict[str, Any]]]
"""Saved states for one data set: the server's under None, and each source's under its name."""


class Federation(NamedTuple):
    server: Server
    engine: LocalEngine


def num_classes(clients: dict[str, TensorRows], target: str) -> int:
    return 1 + max(int(rows.y.max()) for name, rows in clients.items() if name != target and rows.y is not None)


def warmed_up(clients: dict[str, TensorRows], target: str, config: Config, saved: WarmUps) -> Federation:
    """A federation at the end of its warm-up."""
    sources = tuple(name for name in clients if name != target)
    task = Task(shape=clients[target].shape, num_classes=num_classes(clients, target), sources=sources, target=target)
    server = Server(task, config)
    engine = LocalEngine(Client(name, rows, task, config) for name, rows in clients.items())
    parties: dict[str | None, Server | Client] = {None: server, **{name: engine.clients[name] for name in sources}}
    key = task, config if config.method == "fedrf-tca" else _what_the_warmup_sees(config)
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
