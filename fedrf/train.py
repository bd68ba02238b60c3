"""The loop. It knows nothing of engines, files or reports."""

from collections.abc import Iterator
from typing import Any

from fedrf.federation import findings
from fedrf.federation.channel import Exchange
from fedrf.federation.messages import Reply
from fedrf.federation.server import Server

PATIENCE = 5  # Requests in a row that the target, or all the sources, may leave unanswered.


class MissingClients(RuntimeError):
    """The run cannot go on without these clients. The server's state is whole: save it, and resume later."""


def train(server: Server, exchange: Exchange) -> Iterator[dict[str, Any]]:
    """Run the remaining rounds, and yield each one's record.

    States saved at a yield resume exactly. Once the iterator is exhausted, the target's client holds the final
    model and ``server.summary()`` is complete.

    Raises:
        MissingClients: If the target, or every source, stops answering.
    """
    task, schedule = server.task, server.schedule
    server.network.silence.clear()
    if "rows" not in server.findings:
        replies = _ask_everyone(server, exchange, "describe")
        server.fit_scaler(replies)
        server.findings |= findings.at_start(server, replies)

    while server.round < server.config.rounds:
        adapts = schedule.adapts(server.round)
        if adapts and "distances_before" not in server.findings:
            server.findings |= findings.after_warmup(server, _ask_everyone(server, exchange, "survey"))
        _check_presence(server)

        clients = schedule.participants(server.round, task.sources) + (task.target,) * adapts
        # Each client gets the newest averages and the other side's sketch, trains, and returns its own Σℓ.
        replies = server.network.ask(exchange, server.requests("train", clients))
        server.receive(replies)
        server.aggregate(replies)
        yield server.close_round(replies)

    if "warnings" not in server.findings:
        server.findings |= findings.at_end(server, _ask_everyone(server, exchange, "conclude"))


def _ask_everyone(server: Server, exchange: Exchange, action: str) -> dict[str, Reply]:
    """An exchange that the run cannot do without: it is repeated until the target and a source have answered."""
    sources, target = server.task.sources, server.task.target
    replies: dict[str, Reply] = {}
    for _ in range(PATIENCE):
        waiting = [name for name in (*sources, target) if name not in replies]
        answers = server.network.ask(exchange, server.requests(action, waiting), resend=True)
        server.receive(answers)
        # A client that lost its state says so by its versions, and gets the whole model with the next request.
        replies |= {
            name: each for name, each in answers.items() if action == "describe" or each.versions == server.versions
        }
        if target in replies and (len(replies) > 1 or action == "conclude"):
            return dict(sorted(replies.items()))
    raise _missing(server, target not in replies)


def _check_presence(server: Server) -> None:
    silence = server.network.silence
    if silence[server.task.target] >= PATIENCE:
        raise _missing(server, True)
    if all(silence[name] >= PATIENCE for name in server.task.sources):
        raise _missing(server, False)


def _missing(server: Server, is_target: bool) -> MissingClients:
    who = f"The target {server.task.target!r} gave no" if is_target else "No source gave a"
    return MissingClients(
        f"{who} usable answer to {PATIENCE} requests in a row, after {server.round} of {server.config.rounds} rounds. "
        "Bring it back, then resume the run."
    )
