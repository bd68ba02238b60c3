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
from typing import Any

from torch import nn
from tqdm import tqdm

from fedrf import folder, storage
from fedrf.config import ONE_ROUND, Config
from fedrf.data.options import ReadOptions
from fedrf.devices import choose_device
from fedrf.errors import InputError, MissingClients, check_target, explain, listing, reading
from fedrf.federation.server import Phase, Server
from fedrf.federation.task import Task
from fedrf.methods import method_of
from fedrf.run import one_round
from fedrf.run.engine import Engine, LocalEngine
from fedrf.run.handshake import ATTEMPTS, Handshake
from fedrf.run.site import Site
from fedrf.train import train

logger = logging.getLogger("fedrf")


@dataclass(frozen=True, kw_only=True)
class Job:
    """What was asked for. ``clients`` has each one's file or folder, or None if only its own site knows that.

    With ``resume``, the run goes on from the checkpoint in ``out``, or starts afresh if there is none yet.
    """

    clients: Mapping[str, Path | None]
    target: str
    out: Path
    config: Config = field(default_factory=Config)
    options: ReadOptions = field(default_factory=ReadOptions)
    cache: Path | None = None
    resume: bool = False
    overwrite: bool = False
    checkpoint_seconds: float = 10
    progress: bool = True

    def sites(self, device: str | None = None) -> dict[str, Site]:
        """The sites whose files are known here. None of them opens a file until it is asked to."""
        own: dict[str, Any] = {"cache": self.cache, "device": device or self.config.device}
        return {name: Site(name, path, self.options, self.out, **own) for name, path in self.clients.items() if path}


def run(job: Job, engine: Engine | None = None) -> dict[str, Any] | None:
    """Train, by default in this process, and return the result unless the target keeps it to itself."""
    if engine is None:
        choose_device(job.config.device)  # A wrong name must show before the data is read, which may take long.
        engine = LocalEngine(job.sites())
    names, target, config, out = list(job.clients), job.target, job.config, job.out
    check_target(target, names)
    inputs = [path for path in job.clients.values() if path]
    if config.method == ONE_ROUND:
        with folder.claim(out, inputs, resume=False, overwrite=job.overwrite, resumable=False):
            return one_round.coordinate(Handshake(engine), names, target, config)
    settings = {"target": target} | config.shared()
    with folder.claim(out, inputs, resume=job.resume, overwrite=job.overwrite) as saved:
        sites = Handshake(engine)
        if saved is None:
            server = _start(sites, names, target, config)
            server.channel.traffic.update(sites.traffic)
            folder.restart(out)
        else:
            with reading(out / folder.CHECKPOINT, "a fedrf checkpoint", (LookupError, TypeError, AttributeError)):
                _check_clients(saved["names"], names)
                config.check_unchanged(saved["settings"], settings)
                engine.load_state_dict(saved["sites"])
                sites.agreed, sites.notes = saved["agreed"], saved["notes"]
                server = Server(Task(**sites.agreed["task"]), method_of(config))
                server.load_state_dict(saved["server"])
        sites.traffic = server.channel.traffic

        def save() -> None:
            state = {"names": names, "settings": settings, "agreed": sites.agreed, "notes": sites.notes}
            state |= {"server": server.state_dict(), "sites": engine.state_dict()}
            folder.CHECKPOINT_FORMAT.save(out / folder.CHECKPOINT, state)
            folder.clear_results(out)

        try:
            for _ in _checkpoints(server, sites, job):
                save()
            return _finish(server, sites)
        except OSError as error:
            raise InputError(f"{explain(error)} Put that right, then go on with --resume.") from error
        except MissingClients:
            save()
            raise


def run_in_memory(
    engine: Engine, names: Sequence[str], target: str, config: Config, extractor: nn.Module | None = None
) -> None:
    """The same steps for ``fit``, with no folder. The target's site keeps the outcome.

    The traffic is that of the method alone, without the messages around it.
    """
    sites = Handshake(engine)
    if config.method == ONE_ROUND:
        one_round.coordinate(sites, names, target, config, counts_relay=False)
        return
    server = _start(sites, names, target, config, extractor)
    for _ in train(server, sites):
        pass
    _finish(server, sites)


def _start(
    sites: Handshake, names: Sequence[str], target: str, config: Config, extractor: nn.Module | None = None
) -> Server:
    sites.reach(names, target, config, extractor)
    server = Server(Task(**sites.agreed["task"]), method_of(config), extractor=extractor)
    server.findings |= sites.mixes
    return server


def _check_clients(saved: Sequence[str], names: Sequence[str]) -> None:
    differences = {"new": set(names) - set(saved), "gone": set(saved) - set(names)}
    if found := [f"{kind}: {listing(sorted(clients))}" for kind, clients in differences.items() if clients]:
        raise InputError(f"Cannot resume: the clients are not those of the checkpoint ({'; '.join(found)}).")


def _finish(server: Server, sites: Handshake) -> dict[str, Any] | None:
    """Have the target write its results. One that has just lost its state gets the last model again first."""
    for _ in range(ATTEMPTS):
        findings = server.summary() | {"history": server.history, "moments": server.moments}
        reply = sites.finish(findings | {"warnings": [*sites.notes, *findings["warnings"]]}, server.versions)
        if "result" in reply:
            return reply["result"]
        sites.note("The target lost its state at the end. Its model is the last average, without its own last steps.")
        server.phase = Phase.CONCLUDE_AGAIN
        list(train(server, sites))
    raise MissingClients(f"The target {server.task.target!r} keeps losing its state. Mend that, then resume the run.")


def _checkpoints(server: Server, sites: Handshake, job: Job) -> Iterator[None]:
    """Train, and yield whenever the state is to be saved."""
    metrics, rounds = job.out / folder.METRICS, server.method.rounds
    with _deferred_signals() as signals:
        yield
        storage.write(metrics, folder.metric_lines(server.history))
        saved_at = time.monotonic()
        interval = 0.1 if sys.stderr.isatty() else 5  # A log file keeps every redrawing.
        options = {"unit": "round", "mininterval": interval, "disable": not job.progress}
        with tqdm(desc=server.config.method, total=rounds, initial=server.round, **options) as bar:
            for record in train(server, sites):
                with metrics.open("a") as file:
                    file.write(folder.metric_lines([record]))
                shown = {"loss": record["source_loss"], "mmd": record["mmd"]}
                bar.set_postfix({name: value for name, value in shown.items() if value is not None}, refresh=False)
                bar.update()
                if signals:
                    break
                if time.monotonic() - saved_at >= job.checkpoint_seconds:
                    yield
                    saved_at = time.monotonic()
        yield
        if signals:
            raise KeyboardInterrupt(f"Stopped after round {server.round} of {rounds}. Go on with --resume.")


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
