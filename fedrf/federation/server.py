"""The server: it keeps the averages and the sketches, and knows which of them each client lacks. It holds no data."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from copy import copy
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from fedrf.adaptation.pseudo_labels import Experience
from fedrf.errors import InputError, MissingClients
from fedrf.evaluation.shifts import MOST_SITES
from fedrf.federation.channel import Channel, Exchange, ask_until
from fedrf.federation.codec import Codec
from fedrf.federation.messages import Action, Reply, Request, Sketches
from fedrf.federation.method import Method
from fedrf.federation.schedule import Schedule
from fedrf.federation.sketches import distance
from fedrf.federation.task import Task
from fedrf.model.network import PARTS, build_model
from fedrf.model.parts import NO_PARTS, OwnParts
from fedrf.model.scaling import Scaler

PATIENCE = 5  # The target, or all the sources, may leave this many requests in a row unanswered.
OLDEST_SKETCH = 10  # After this many rounds, a sketch describes features that its client no longer has.
_KEPT_MOMENTS = 1 << 18  # Sources × columns.
_PLAIN_STATE = ("round", "serial", "versions", "held", "merged", "due", "sketched_in", "history", "findings")

logger = logging.getLogger("fedrf")


class Phase(StrEnum):
    """Where a run stands. Checkpoints and metrics hold the values."""

    START = "start"
    WARM_UP = "warm-up"
    ADAPT = "adapt"
    CONCLUDE_AGAIN = "conclude-again"  # The target lost its model after the last round.
    DONE = "done"


class Server:
    """The state of a run between rounds.

    Attributes:
        round: How many rounds are done. ``history`` has a record of each.
        versions: For each part of the model, the number of its latest average. ``held`` has the same for each client.
        due: The parts to average. One that no source delivers stays due.
        findings: What the run has found so far, as JSON values.
        moments: The means and variances of the largest sources' columns, for the target to compare with its own.
        trials: Each source's ``mix`` and ``trial``. They become a finding at once, so no checkpoint needs them.
    """

    def __init__(self, task: Task, method: Method, *, own: OwnParts = NO_PARTS) -> None:
        method = method.form_for(task.shape, own)
        self.task, self.method, self.config, self.schedule = task, method, method.config, Schedule(method, task.steps)
        self.model = build_model(task.shape, task.num_classes, self.config, method.projection, own=own)
        self.channel = Channel(self.config, Codec(task, method, self.model))
        self.phase, self.round, self.serial = Phase.START, 0, 0
        self.versions = {part: 1 for part in PARTS if self.model.weights([part])}
        self.held: dict[str, dict[str, int]] = {}
        self.merged: dict[str, dict[str, int]] = {}
        self.due: list[str] = []
        self.sketches: dict[str, Sketches] = {}
        self.sketched_in: dict[str, int] = {}
        self.history: list[dict[str, Any]] = []
        self.findings: dict[str, Any] = {}
        self.moments: dict[str, Tensor] = {}
        self.trials: dict[str, tuple[Tensor, Tensor]] = {}

    def connect(self, exchange: Exchange) -> None:
        """Reach the clients through this engine from now on. Their earlier silence no longer counts."""
        self._exchange = exchange
        self.channel.silence.clear()

    def enter(self, phase: Phase, findings: Mapping[str, Any]) -> None:
        self.phase = phase
        self.findings |= findings

    def ask(self, action: Action, peers: Mapping[str, Sketches | None]) -> dict[str, Reply]:
        """One exchange with the clients in ``peers``. Each gets the sketch beside its name, and the parts it lacks."""
        self.serial += 1
        weights = {} if action is Action.MOMENTS else {part: self.model.weights([part]) for part in self.versions}
        trains, requests = action is Action.TRAIN, {}
        for name, peer in peers.items():
            is_target = name == self.task.target
            lacking = [part for part in weights if self.held.get(name, {}).get(part) != self.versions[part]]
            sends = self.method.averaged(self.model, is_target=True) if is_target else PARTS
            requests[name] = Request(
                serial=self.serial,
                action=action,
                round=self.round,
                versions=dict(self.versions),
                weights={key: value for part in lacking for key, value in weights[part].items()},
                wanted=[part for part in self.due if trains and part in sends],
                merged=self.merged.get(name, {}),
                **(peer._asdict() if peer else {}) | (self._guidance(is_target) if trains else {}),
            )
        replies = self.channel.ask(self._exchange, requests, resend=not trains)
        if self.channel.diverged.issuperset(self.task.sources):
            raise self._diverged()
        self._receive(replies)
        weighing = replies.get(self.task.target)
        if trains and weighing is not None and weighing.mix is not None:
            self.findings["class_weights"] = weighing.mix.tolist()
        return replies

    def _guidance(self, is_target: bool) -> dict[str, Any]:
        """The target gets the sources' experience. A source gets the target's class weights, with its sketch."""
        if is_target and (experience := self.findings.get("experience")):
            numbers = [experience[name] for name in Experience._fields[1:]]
            return {"mix": torch.tensor(experience["mix"]), "experience": torch.tensor(numbers)}
        weights, sketch = self.findings.get("class_weights"), self.sketches.get(self.task.target)
        if is_target or weights is None or sketch is None:
            return {}
        return {"mix": torch.tensor(weights), **sketch._asdict()}

    def ask_everyone(self, action: Action) -> dict[str, Reply]:
        """An exchange that the run cannot do without: it is repeated until the target and a source have answered."""

        def ask(names: list[str]) -> dict[str, Reply]:
            # A client that lost its state says so by its versions, and gets the whole model with the next request.
            replies = self.ask(action, dict.fromkeys(names)).items()
            return {name: each for name, each in replies if action is Action.MOMENTS or each.versions == self.versions}

        def enough(replies: Collection[str]) -> bool:
            return self.task.target in replies and (len(replies) > 1 or action is Action.CONCLUDE)

        replies = ask_until(ask, sorted([*self.task.sources, self.task.target]), PATIENCE, enough)
        if not enough(replies):
            raise self._missing(self.task.target not in replies)
        return replies

    def _diverged(self) -> InputError:
        return InputError(
            f"Training diverged to NaN or infinity after {self.round} rounds. Start again with a smaller learning rate "
            f"than {self.config.learning_rate:g}."
        )

    def _missing(self, is_target: bool) -> Exception:
        if is_target and self.task.target in self.channel.diverged:
            return self._diverged()
        who = f"The target {self.task.target!r} gave no" if is_target else "No source gave a"
        return MissingClients(
            f"{who} usable answer to {PATIENCE} requests in a row, after {self.round} of {self.method.rounds} rounds. "
            "Bring it back, then resume the run."
        )

    def _receive(self, replies: Mapping[str, Reply]) -> None:
        """Note which model each client holds, keep new sketches, and forget old sketches."""
        for name, reply in replies.items():
            self.held[name] = reply.versions
            if reply.trial is not None and reply.mix is not None:
                self.trials[name] = reply.mix, reply.trial
            if (sent := reply.sketches) and sent.counts.any():
                self.sketches[name], self.sketched_in[name] = sent, self.round
        if not self.schedule.sources_rest(self.round):  # The sketch of a model that no longer changes stays true.
            for name in [name for name, made in self.sketched_in.items() if self.round - made >= OLDEST_SKETCH]:
                del self.sketches[name], self.sketched_in[name]

    def initialise(self, replies: Mapping[str, Reply]) -> None:
        """Pool the sources' moments into the model's first layer."""
        if isinstance(self.model.scaler, Scaler):
            if sent := [(r.moments, int(r.rows)) for r in replies.values() if r.moments is not None and r.rows > 0]:
                self.model.scaler.fit(*zip(*sent, strict=True))
                largest = sorted(replies.items(), key=lambda item: (-int(item[1].rows), item[0]))
                kept = [(name, reply.moments[:2].clone()) for name, reply in largest if reply.moments is not None]
                self.moments = dict(kept[: min(MOST_SITES, max(2, _KEPT_MOMENTS // len(self.model.scaler.mean)))])
            else:
                logger.warning("No source has enough rows to send its moments, so the columns stay unscaled.")

    def open_round(self) -> tuple[str, ...]:
        """Note the parts that fall due in the next round, and return its sources."""
        silent = {name for name, count in self.channel.silence.items() if count >= PATIENCE}
        if self.task.target in silent or silent.issuperset(self.task.sources):
            raise self._missing(self.task.target in silent)
        due = self.schedule.due(self.round) & self.versions.keys()
        if self.schedule.aligns(self.round):
            due &= self.method.averaged(self.model, is_target=False)
        self.due = sorted(due.union(self.due))
        return self.schedule.participants(self.round, self.task.sources)

    def publish(self, part: str, mean: dict[str, Tensor], heard: Collection[str]) -> None:
        """Make ``mean`` the new version of a part, which every client gets with its next request."""
        self.model.load_state_dict(mean, strict=False)
        self.merged |= {name: self.merged.get(name, {}) | {part: self.versions[part]} for name in heard}
        self.versions[part] += 1
        self.due.remove(part)

    def close_round(self, replies: Mapping[str, Reply]) -> dict[str, Any]:
        """The round's record: its number, who answered, mean losses, mean RF-MMD to the target, and bytes so far."""
        self.round += 1
        if replies and not any(reply.rows > 0 for reply in replies.values()):
            logger.warning("Every client in round %d reported 0 rows; the model stays as it was.", self.round)
        losses = {name: float(reply.loss) for name, reply in replies.items() if reply.loss is not None}
        target_loss, distances = losses.pop(self.task.target, None), self.distances()
        record = {
            "round": self.round,
            "phase": self.phase.value,
            "answered": len(replies),
            "source_loss": sum(losses.values()) / len(losses) if losses else None,
            "target_loss": target_loss,
            "mmd": sum(distances.values()) / len(distances) if distances else None,
            "traffic": dict(self.channel.traffic),
        }
        self.history.append(record)
        return record

    def source_sketches(self) -> dict[str, Sketches]:
        """The sources' sketches that have not yet been forgotten."""
        return {name: self.sketches[name] for name in self.task.sources if name in self.sketches}

    def distances(self) -> dict[str, float]:
        """RF-MMD between the target and each source whose sketch is fresh."""
        target = self.sketches.get(self.task.target)
        return {name: distance(each, target) for name, each in self.source_sketches().items()} if target else {}

    def summary(self) -> dict[str, Any]:
        """What a finished run found, as JSON values. docs/training.md lists the keys."""
        return {"rounds": self.round, "traffic": dict(self.channel.traffic), **self.findings}

    def state_dict(self) -> dict[str, Any]:
        """A flat mapping of names to tensors or JSON values. It shares no storage with the server."""
        state: dict[str, Any] = {f"model.{key}": value.clone() for key, value in self.model.weights().items()}
        for name, each in self.sketches.items():
            state |= {f"sketch.{name}": each.sketch.clone(), f"counts.{name}": each.counts.clone()}
        state |= {f"moments.{name}": each.clone() for name, each in self.moments.items()}
        # Shallow copies will do, since what these containers hold is replaced and never changed in place.
        state |= {name: copy(getattr(self, name)) for name in _PLAIN_STATE}
        return state | {"phase": self.phase.value, "traffic": dict(self.channel.traffic)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict({key: state[f"model.{key}"] for key in self.model.weights()}, strict=False)
        for name in _PLAIN_STATE:
            setattr(self, name, copy(state[name]))
        self.phase, self.channel.traffic = Phase(state["phase"]), Counter(state["traffic"])
        self.moments = {key[len("moments.") :]: each for key, each in state.items() if key.startswith("moments.")}
        self.sketches = {name: Sketches(state[f"sketch.{name}"], state[f"counts.{name}"]) for name in self.sketched_in}
