"""A run from start to end: agree on the schema, train with checkpoints, and have the target write the results.

The coordinator opens no client's files. It reaches the sites through an engine, which only carries bytes.
"""

import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from fedrf import storage
from fedrf.config import Config
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, MissingClients, check_target, explain, listing
from fedrf.federation.server import Phase, Server
from fedrf.federation.task import Task
from fedrf.methods import method_of
from fedrf.run import folder
from fedrf.run.handshake import ATTEMPTS, Handshake
from fedrf.run.site import Site
from fedrf.train import train

logger = logging.getLogger("fedrf")


class Engine(Protocol):
    """Carries requests to sites, and holds whatever of their state belongs in the checkpoint."""

    def __call__(self, requests: Mapping[str, bytes], /) -> Mapping[str, bytes]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


def run(
    engine: Engine,
    names: Sequence[str],
    target: str,
    config: Config,
    out: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_seconds: float = 10,
    progress: bool = True,
) -> dict[str, Any] | None:
    """Train the sites in ``names``, and return the result unless the target keeps it to itself.

    With ``resume``, go on from the checkpoint in ``out``, or start afresh if it has none yet.
    """
    check_target(target, names)
    settings = {"target": target} | config.shared()
    with folder.claim(out, resume=resume, overwrite=overwrite) as saved:
        sites = Handshake(engine)
        if saved is None:
            sites.reach(names, target, config)
        else:
            _check_clients(saved["names"], names)
            config.check_unchanged(saved["settings"], settings)
            engine.load_state_dict(saved["sites"])
            sites.agreed, sites.notes = saved["agreed"], saved["notes"]
        server = Server(Task(**sites.agreed["task"]), method_of(config))
        if saved is None:
            server.channel.traffic.update(sites.traffic)
            folder.remove_results(out)
        else:
            server.load_state_dict(saved["server"])
        sites.traffic = server.channel.traffic

        def save() -> None:
            state = {"names": list(names), "settings": settings, "agreed": sites.agreed, "notes": sites.notes}
            state |= {"server": server.state_dict(), "sites": engine.state_dict()}
            folder.CHECKPOINT_FORMAT.save(out / folder.CHECKPOINT, state)

        try:
            for _ in _checkpoints(server, sites, out, checkpoint_seconds, progress):
                save()
            return _finish(server, sites)
        except OSError as error:
            raise InputError(f"{explain(error)} Put that right, then go on with --resume.") from error
        except MissingClients:
            save()
            raise


def _check_clients(saved: Sequence[str], names: Sequence[str]) -> None:
    differences = {"new": set(names) - set(saved), "gone": set(saved) - set(names)}
    if found := [f"{kind}: {listing(sorted(clients))}" for kind, clients in differences.items() if clients]:
        raise InputError(f"Cannot resume: the clients are not those of the checkpoint ({'; '.join(found)}).")


def _finish(server: Server, sites: Handshake) -> dict[str, Any] | None:
    """Have the target write its results. One that has just lost its state gets the last model again first."""
    for _ in range(ATTEMPTS):
        findings = server.summary() | {"history": server.history}
        reply = sites.finish(findings | {"warnings": [*sites.notes, *findings["warnings"]]}, server.versions)
        if "result" in reply:
            return reply["result"]
        sites.note("The target lost its state at the end. Its model is the last average, without its own last steps.")
        server.phase = Phase.CONCLUDE_AGAIN
        list(train(server, sites))
    raise MissingClients(f"The target {server.task.target!r} keeps losing its state. Mend that, then resume the run.")


def _checkpoints(server: Server, sites: Handshake, out: Path, seconds: float, progress: bool) -> Iterator[None]:
    """Train, and yield whenever the state is to be saved."""
    metrics = out / folder.METRICS
    with _deferred_signals() as signals:
        yield
        storage.write(metrics, folder.metric_lines(server.history))
        saved_at = time.monotonic()
        interval = 0.1 if sys.stderr.isatty() else 5  # A log file keeps every redrawing.
        options = {"unit": "round", "mininterval": interval, "disable": not progress}
        with tqdm(desc=server.config.method, total=server.method.rounds, initial=server.round, **options) as bar:
            for record in train(server, sites):
                with metrics.open("a") as file:
                    file.write(folder.metric_lines([record]))
                shown = {"loss": record["source_loss"], "mmd": record["mmd"]}
                bar.set_postfix({name: value for name, value in shown.items() if value is not None}, refresh=False)
                bar.update()
                if signals:
                    break
                if time.monotonic() - saved_at >= seconds:
                    yield
                    saved_at = time.monotonic()
        yield
        if signals:
            raise KeyboardInterrupt(
                f"Stopped after round {server.round} of {server.method.rounds}. Go on with --resume."
            )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM rather than die in mid-round, when the state is not whole. A second one does kill."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)
        logger.warning("Saving at the end of this round. Press Ctrl-C again to stop at once.")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@dataclass(frozen=True, kw_only=True)
class Job:
    """What ``fedrf train`` was asked to do. ``clients`` holds each one's file or folder."""

    clients: Mapping[str, Path]
    target: str
    out: Path
    config: Config = field(default_factory=Config)
    options: ReadOptions = field(default_factory=ReadOptions)
    cache: Path | None = None
    resume: bool = False
    overwrite: bool = False
    checkpoint_seconds: float = 10
    progress: bool = True

    def site(self, name: str, device: str | None = None) -> Site:
        device = device or self.config.device
        return Site(name, self.clients[name], self.options, self.out, cache=self.cache, device=device)

    def run(self, engine: Engine) -> dict[str, Any] | None:
        options = {name: getattr(self, name) for name in ("resume", "overwrite", "checkpoint_seconds", "progress")}
        return run(engine, list(self.clients), self.target, self.config, self.out, **options)
