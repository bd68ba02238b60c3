"""The loop of FedRF-Adapt. It knows nothing of methods, engines, files or reports."""

from collections.abc import Iterator
from typing import Any

from fedrf.federation import findings
from fedrf.federation.averaging import average, updates_of
from fedrf.federation.channel import Exchange
from fedrf.federation.messages import Action
from fedrf.federation.server import Phase, Server
from fedrf.federation.sketches import pool


def train(server: Server, exchange: Exchange) -> Iterator[dict[str, Any]]:
    """Run the remaining rounds, and yield each one's record.

    States saved at a yield resume exactly. Once the iterator is exhausted, the target's client holds the final
    model and ``server.summary()`` is complete.

    Raises:
        MissingClients: If the target, or every source, stops answering.
    """
    server.connect(exchange)
    if server.phase is Phase.START:
        replies = server.ask_everyone(Action.MOMENTS)
        server.initialise(replies)
        server.enter(Phase.WARM_UP, findings.at_start(server, replies))
    while server.round < server.method.rounds:
        if server.phase is Phase.WARM_UP and server.schedule.adapts(server.round):
            server.ask_everyone(Action.SKETCH)
            server.enter(Phase.ADAPT, findings.after_warmup(server))
        yield _one_round(server)
    if server.phase is not Phase.DONE:
        server.enter(Phase.DONE, findings.at_end(server, server.ask_everyone(Action.CONCLUDE)))


def _one_round(server: Server) -> dict[str, Any]:
    # 1. Participants: all the sources or a random subset, and after the warm-up the target too.
    sources, target = server.open_round(), server.task.target
    peers = dict.fromkeys(sources)

    # 2. Sketches: a source gets the target's Σℓ, and the target the mean of the sources' Σℓ.
    if server.schedule.aligns(server.round):
        peers = {name: server.sketches.get(target) for name in sources}
    if server.phase is Phase.ADAPT:
        peers[target] = pool(server.source_sketches())

    # 3. Local steps: each client descends on its method's loss, then returns its new Σℓ and the weights that are due.
    replies = server.ask(Action.TRAIN, peers)

    # 4. The average: FedAvg of each part that is due. The target's update alone does not make one.
    for part in sorted(server.due):
        updates = updates_of(part, replies)
        if updates.keys() - {target}:
            server.publish(part, average(updates.values(), server.config.weight_cap), heard=updates)
    return server.close_round(replies)
