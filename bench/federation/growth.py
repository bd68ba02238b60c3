"""How a round grows with the rows per client, and with the number of clients. All in one process.

The method is fedrf-adapt, under which every client sends a sketch and weights in every round.
"""

import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from bench.federation.bare import federate
from bench.tables.baselines.fdan import fdan
from bench.tables.federation import warmed_up
from fedrf.config import Config
from fedrf.data.rows import TensorRows
from fedrf.methods import method_of
from fedrf.train import train

COLUMNS, CLASSES = 64, 10


def made_up(rows: int, client: int) -> TensorRows:
    """Gaussian classes, shifted a little at each client."""
    random = torch.Generator().manual_seed(client)
    y = torch.arange(rows) % CLASSES
    x = torch.randn(rows, COLUMNS, generator=random).add_(0.5 * torch.randn(COLUMNS, generator=random))
    x[torch.arange(rows), y] += 4
    return TensorRows(x, y)


def last_rounds(clients: int, rows: int, config: Config, count: int = 1) -> dict[str, Any]:
    """The median cost of the last ``count`` rounds, all of which adapt. Times are CPU seconds."""
    members = {f"{number:04}": made_up(rows, number) for number in range(clients)}
    server, engine = federate(members, "0000", CLASSES, method_of(replace(config, device="cpu")))
    at_clients = 0.0

    def exchange(requests: Mapping[str, bytes]) -> dict[str, bytes]:
        nonlocal at_clients
        start = time.process_time()
        replies = engine(requests)
        at_clients += time.process_time() - start
        return replies

    totals = []
    for record in train(server, exchange):
        sent = record["traffic"]
        times = {"server_s": time.process_time() - at_clients, "clients_s": at_clients}
        totals.append({"bytes": sum(sent.values()), "sketch_bytes": sent["sketch"]} | times)
        if record["round"] == config.rounds:
            break
    steps = list(zip(totals[-count - 1 :], totals[-count:], strict=False))
    return {key: round(statistics.median(b[key] - a[key] for a, b in steps), 4) for key in totals[0]}


def by_clients() -> Iterator[dict[str, Any]]:
    torch.set_num_threads(1)
    for clients in (10, 30, 100, 300, 1000):
        yield {"clients": clients} | last_rounds(
            clients, 256, Config(method="fedrf-adapt", rounds=4, warmup=0.0, local_steps=2), count=3
        )


def fdan_per_pass(clients: int, rows: int) -> int:
    """The bytes of features that f-DAN sends in a pass. Every step sends as many, so one step is run."""
    config = Config(method="fedrf-adapt", rounds=1, warmup=0.0, local_steps=1)
    federation = warmed_up(
        {str(number): made_up(rows, number) for number in range(clients)}, "0", method_of(config), {}
    )
    fdan(federation)
    return federation.server.channel.traffic["sketch"] * rows // config.batch_size


def by_rows() -> Iterator[dict[str, Any]]:
    for rows in (10**3, 10**4, 10**5, 10**6):
        cost = last_rounds(4, rows, Config(method="fedrf-adapt", rounds=4, warmup=0.25))
        yield {
            "rows": rows,
            "bytes": cost["bytes"],
            "sketch_bytes": cost["sketch_bytes"],
            "fdan_bytes": fdan_per_pass(4, rows),
        }
