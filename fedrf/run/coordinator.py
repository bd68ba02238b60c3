"""A run from start to end: agree on the schema, train with checkpoints, and have the target write the results.

The coordinator opens no client's files. It reaches the sites through an engine, which only carries bytes.
"""

import copy
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedrf import folder, storage
from fedrf.config import ONE_ROUND, Config
from fedrf.data.options import ReadOptions
from fedrf.devices import choose_device
from fedrf.errors import InputError, MissingClients, check_target, explain, listing, reading
from fedrf.federation.server import Phase, Server
from fedrf.federation.task import Task
from fedrf.methods import method_of
from fedrf.model.parts import NO_PARTS, OwnParts
from fedrf.once.privacy import Budget
from fedrf.run import one_round
from fedrf.run.engine import Engine, LocalEngine
from fedrf.run.handshake import ATTEMPTS, Handshake
from fedrf.run.results import REHEARSAL
from fedrf.run.site import Site
from fedrf.train import train

logger = logging.getLogger("fedrf")


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a run is to do, wherever its data is.

    Attributes:
        on_round: Gets each round's record, and ends the run by returning False.
    """

    target: str
    config: Config = field(default_factory=Config)
    own: OwnParts = NO_PARTS
    on_round: Callable[[dict[str, Any]], Any] | None = None
    checkpoint_seconds: float = 10
    progress: bool = True


@dataclass(frozen=True, kw_only=True)
class Job(Order):
    """A run on files. ``clients`` has each one's file or folder, or None if only its own site knows that.

    With ``resume``, the run goes on from the checkpoint in ``out``, or starts afresh if there is none yet.
    """

    clients: Mapping[str, Path | None]
    out: Path
    options: ReadOptions = field(default_factory=ReadOptions)
    cache: Path | None = None
    resume: bool = False
    overwrite: bool = False

    def sites(self, device: str | None = None) -> dict[str, Site]:
        """The sites whose files are known here. None of them opens a file until it is asked to."""
        how: dict[str, Any] = {"cache": self.cache, "device": device or self.config.device, "own": self.own}
        return {name: Site(name, path, self.options, self.out, **how) for name, path in self.clients.items() if path}


class _Course:
    """A run in rounds, from its start or from the state ``saved`` in the file ``origin``."""

    def __init__(self, order: Order, names: Sequence[str], engine: Engine, saved: Any, origin: Path | None) -> None:
        self.order, self.names, self.engine = order, list(names), engine
        self.settings = {"target": order.target} | order.config.shared()
        self.sites = sites = Handshake(engine)
        if saved is None:
            sites.reach(names, order.target, order.config, order.own)
            self.server = self._new_server()
            sites.settle(self.server.model, order.own)
            self.server.findings |= sites.mixes
            return
        with reading(str(origin), "a fedrf checkpoint", (LookupError, TypeError, AttributeError)):
            _check_clients(saved["names"], names)
            order.config.check_unchanged(saved["settings"], self.settings)
            engine.load_state_dict(saved["sites"])
            sites.agreed, sites.notes = saved["agreed"], saved["notes"]
            self.server = self._new_server()
            self.server.load_state_dict(saved["server"])

    def _new_server(self) -> Server:
        return Server(Task(**self.sites.agreed["task"]), method_of(self.order.config), own=self.order.own)

    def save(self, path: Path) -> None:
        state = {"names": self.names, "settings": self.settings, "agreed": self.sites.agreed, "notes": self.sites.notes}
        state |= {"server": self.server.state_dict(), "sites": self.engine.state_dict()}
        try:
            folder.CHECKPOINT_FORMAT.save(path, state)
        except TypeError as error:
            raise InputError(
                f"A checkpoint holds only tensors and plain values, but the optimiser's {error}."
            ) from error

    def train(self, save: Callable[[], None] | None, metrics: Path | None = None) -> None:
        """Take the remaining rounds. Whatever ends them early, ``save`` has been called on the last whole state."""
        server, order = self.server, self.order
        with _deferred_signals(enabled=save is not None) as signals, self._bar() as bar:
            save = save or (lambda: None)
            save()
            saved_at = time.monotonic()
            if metrics:
                storage.write(metrics, folder.metric_lines(server.history))
            for record in train(server, self.sites):
                if metrics:
                    with metrics.open("a") as file:
                        file.write(folder.metric_lines([record]))
                shown = {"loss": record["source_loss"], "mmd": record["mmd"]}
                bar.set_postfix({name: value for name, value in shown.items() if value is not None}, refresh=False)
                bar.update()
                try:
                    stops = order.on_round is not None and _is_false(order.on_round(copy.deepcopy(record)))
                except BaseException:
                    save()
                    raise
                if signals:
                    break
                if stops and server.round < server.method.rounds:
                    save()
                    self._conclude_early()
                    return
                if time.monotonic() - saved_at >= order.checkpoint_seconds:
                    save()
                    saved_at = time.monotonic()
            save()
            if signals:
                way = "with --resume" if isinstance(order, Job) else "by calling fit again"
                raise KeyboardInterrupt(f"Stopped after round {server.round} of {server.method.rounds}. Go on {way}.")

    def _bar(self) -> tqdm:
        is_log = not sys.stderr.isatty() and "ipykernel" not in sys.modules  # A log file keeps every redrawing.
        options = {"unit": "round", "mininterval": 5 if is_log else 0.1, "disable": not self.order.progress}
        return tqdm(
            desc=self.order.config.method, total=self.server.method.rounds, initial=self.server.round, **options
        )

    def _conclude_early(self) -> None:
        """No checkpoint follows, so a later call goes on as if the run had never stopped."""
        server = self.server
        if server.method.adapts and server.phase is Phase.WARM_UP:
            self.sites.note(f"The run stopped in its warm-up, after round {server.round}, so the model is not adapted.")
            server.method.adapts = False
        server.method.rounds = server.round
        server.schedule.source_rounds = min(server.schedule.source_rounds, server.round)
        list(train(server, self.sites))


def _is_false(answer: Any) -> bool:
    """None is what a function that only logs returns. A comparison may give NumPy's or torch's False."""
    return (answer.item() if getattr(answer, "shape", None) == () else answer) is False


def run(job: Job, engine: Engine | None = None) -> dict[str, Any] | None:
    """Train, by default in this process, and return the result unless the target keeps it to itself."""
    if engine is None:
        choose_device(job.config.device)  # A wrong name must show before the data is read, which may take long.
        engine = LocalEngine(job.sites())
    names, out = list(job.clients), job.out
    check_target(job.target, names)
    job.own.check(job.config)
    inputs = [path for path in job.clients.values() if path]
    if job.config.method == ONE_ROUND:
        if job.own.extractor is not None:
            raise InputError(
                f"{ONE_ROUND} takes no --model. Choose another method, or pass the extractor to fedrf.fit."
            )
        with folder.claim(out, inputs, resume=False, overwrite=job.overwrite, resumable=False):
            return one_round.coordinate(Handshake(engine), names, job.target, job.config)
    with folder.claim(out, inputs, resume=job.resume, overwrite=job.overwrite) as saved:
        course = _Course(job, names, engine, saved, out / folder.CHECKPOINT)
        if saved is None:
            course.server.channel.traffic.update(course.sites.traffic)
            folder.restart(out)
        course.sites.traffic = course.server.channel.traffic

        def save() -> None:
            course.save(out / folder.CHECKPOINT)
            folder.clear_results(out)

        try:
            course.train(save, out / folder.METRICS)
            return _finish(course.server, course.sites)
        except OSError as error:
            raise InputError(f"{explain(error)} Put that right, then go on with --resume.") from error
        except MissingClients:
            save()
            raise


def run_in_memory(order: Order, names: Sequence[str], engine: Engine, checkpoint: Path | None = None) -> None:
    """The same steps for ``fit``, which writes nothing but into the folder ``checkpoint``.

    The target's site keeps the outcome. The traffic is that of the method alone, without the messages around it.
    """
    if order.config.method == ONE_ROUND:
        one_round.coordinate(Handshake(engine), names, order.target, order.config, counts_relay=False)
        return
    path = checkpoint and checkpoint / folder.FIT_CHECKPOINT
    with folder.locked(checkpoint) if checkpoint else nullcontext():
        saved = folder.CHECKPOINT_FORMAT.load(path) if path and path.exists() else None
        course = _Course(order, names, engine, saved, path)
        course.train(partial(course.save, path) if path else None)
        _finish(course.server, course.sites)


def run_for_score(order: Order, names: Sequence[str], engine: Engine, budget: Budget | None = None) -> dict[str, Any]:
    """The same steps for a rehearsal. The target writes nothing, and tells its ``Outcome.in_brief``.

    With a ``budget``, the summaries of ``fedrf-once`` are private.
    """
    order.own.check(order.config)
    if order.config.method == ONE_ROUND:
        if order.own.extractor is not None:
            raise InputError(f"{ONE_ROUND} takes no --model.")
        result = one_round.coordinate(
            Handshake(engine), names, order.target, order.config, rehearses=True, budget=budget
        )
    else:
        course = _Course(order, names, engine, None, None)
        course.server.findings[REHEARSAL] = True
        course.server.channel.traffic.update(course.sites.traffic)
        course.train(None)
        result = _finish(course.server, course.sites)
    if result is None or "scores" not in result:
        raise InputError(f"{order.target} runs a release of fedrf that knows no rehearsal. Upgrade it.")
    return result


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


@contextmanager
def _deferred_signals(*, enabled: bool) -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM rather than die in mid-round, when the state is not whole. A second one does kill."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)
        logger.warning("Saving at the end of this round. Press Ctrl-C again to stop at once.")

    numbers = (
        (signal.SIGINT, signal.SIGTERM) if enabled and threading.current_thread() is threading.main_thread() else ()
    )
    handlers = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
