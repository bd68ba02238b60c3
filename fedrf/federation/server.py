"""The server: it decides who is asked what, averages, and relays sketches. It holds no data."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedrf.config import Config
from fedrf.federation.channel import Network
from fedrf.federation.messages import Reply, Request, part_of
from fedrf.federation.schedule import Schedule
from fedrf.federation.sketches import Sketches, distance, pool
from fedrf.federation.spec import message_layout
from fedrf.federation.task import Task
from fedrf.model.network import PARTS, build_model, random_features
from fedrf.model.scaling import Scaler

FULL_WEIGHT = 200  # In rows. Each source is a domain, and the target may resemble a small one as well as a large one.
SILENT_VOTE = 0.25  # Of a source that was asked and not heard. It goes to the last average, which holds its work.
OLDEST_SKETCH = 10  # In rounds. An older one describes features that its client no longer has.

logger = logging.getLogger("fedrf")


def average(states: Sequence[Mapping[str, Tensor]], rows: Sequence[int]) -> dict[str, Tensor]:
    """FedAvg, running statistics included. Integer counters take their largest value.

    A client weighs as much as its rows, up to ``FULL_WEIGHT``.
    """
    weights = [min(count, FULL_WEIGHT) for count in rows]
    result = {}
    for key, first in states[0].items():
        if first.is_floating_point():
            total = torch.zeros_like(first, dtype=torch.float64)
            for state, weight in zip(states, weights, strict=True):
                total.add_(state[key], alpha=weight)
            result[key] = total.div_(sum(weights)).to(first.dtype)
        else:
            result[key] = torch.stack([state[key] for state in states]).amax(0)
    return result


class Server:
    """The state of a run between rounds.

    Attributes:
        round: How many rounds are done.
        history: One record for each of them.
        findings: What the surveys and the conclusion found, as JSON values; see ``summary``.
    """

    def __init__(self, task: Task, config: Config, *, extractor: nn.Module | None = None) -> None:
        self.task, self.config, self.schedule = task, config, Schedule(config)
        self.model = build_model(task.shape, task.num_classes, config, extractor=extractor)
        fingerprint = task.fingerprint(config, random_features(config).fingerprint)
        self.network = Network(config, fingerprint, message_layout(self.model, config))
        self.round = self.serial = 0
        self.versions = {part: 1 for part in PARTS if self.model.weights([part])}
        self.held: dict[str, dict[str, int]] = {}
        self.merged: dict[str, dict[str, int]] = {}
        self.overdue: list[str] = []
        self.sketches: dict[str, Sketches] = {}
        self.sketched_in: dict[str, int] = {}
        self.history: list[dict[str, Any]] = []
        self.findings: dict[str, Any] = {}

    def requests(self, action: str, names: Iterable[str]) -> dict[str, Request]:
        """One exchange's requests. Each carries the parts of the model that its client lacks."""
        self.serial += 1
        target = self.task.target
        weights = {part: self.model.weights([part]) for part in self.versions}
        aligns = action == "train" and self.schedule.adapts(self.round)
        requests = {}
        for name in names:
            held = self.held.get(name, {})
            lacking = [part for part in self.versions if held.get(part) != self.versions[part] and action != "describe"]
            peer = self._peer_of(name) if aligns else None
            requests[name] = Request(
                serial=self.serial,
                action=action,
                round=self.round,
                versions=dict(self.versions),
                weights={key: value for part in lacking for key, value in weights[part].items()},
                wanted=self._due(name == target) if action == "train" else [],
                merged=self.merged.get(name, {}),
                **(peer._asdict() if peer else {}),
            )
        return requests

    def _peer_of(self, name: str) -> Sketches | None:
        """The other side's sketch. The sources' mean gives the target the gradient of the slides' sum over them."""
        if name != self.task.target:
            return self.sketches.get(self.task.target)
        sources = [self.sketches[source] for source in self.task.sources if source in self.sketches]
        return pool(sources) if sources else None

    def _due(self, from_target: bool = False) -> list[str]:
        """The parts to average in this round, with those that nobody delivered when they were last due."""
        adapts, method = self.schedule.adapts(self.round), self.config.method
        if self.schedule.sources_rest(self.round):
            return []
        due = set(self.overdue)
        if self.schedule.averages_classifier(self.round):
            due.add("classifier")
        if self.schedule.averages_extractor(self.round):
            due.add("projection")
            if not adapts or self.model.from_scratch or method != "fedrf-adapt":
                due.add("extractor")
        if from_target:
            # The target has no labels, so it contributes only what alignment trains.
            aligned = {"fedrf-tca": {"projection"}, "fedrf-adapt": {"extractor"} if self.model.from_scratch else set()}
            due &= aligned.get(method, set())
        return sorted(due & self.versions.keys())

    def receive(self, replies: Mapping[str, Reply]) -> None:
        """Note which model each client holds, keep new sketches and forget old ones."""
        for name, reply in replies.items():
            self.held[name] = reply.versions
            if reply.sketch is not None and reply.counts is not None and reply.counts.any():
                self.sketches[name], self.sketched_in[name] = Sketches(reply.sketch, reply.counts), self.round
        if self.schedule.sources_rest(self.round):
            return  # Their model no longer changes, so their sketches stay true.
        for name in [name for name, made in self.sketched_in.items() if self.round - made >= OLDEST_SKETCH]:
            del self.sketches[name], self.sketched_in[name]

    def fit_scaler(self, replies: Mapping[str, Reply]) -> None:
        """Pool the sources' moments into the model's first layer."""
        described = [(reply.moments, int(reply.rows)) for reply in replies.values() if reply.rows > 0]
        moments = [(each, rows) for each, rows in described if each is not None]
        if isinstance(self.model.scaler, Scaler):
            if moments:
                self.model.scaler.fit([each for each, _ in moments], [rows for _, rows in moments])
            else:
                logger.warning("No source has enough rows to send its moments, so the columns stay unscaled.")

    def aggregate(self, replies: Mapping[str, Reply]) -> None:
        """Average the parts that are due, over those who sent them."""
        usable = {name: reply for name, reply in sorted(replies.items()) if reply.rows > 0}
        if replies and not usable:
            logger.warning("Every client in round %d reported 0 rows; the model stays as it was.", self.round + 1)
        due, self.overdue = self._due(), []
        asked = set(self.schedule.participants(self.round, self.task.sources))
        for part in due:
            states = {name: _only(part, reply.weights) for name, reply in usable.items()}
            senders = [name for name, state in states.items() if state]
            if not set(senders) - {self.task.target}:
                self.overdue.append(part)
                continue
            mean = average([states[name] for name in senders], [int(usable[name].rows) for name in senders])
            if silent := SILENT_VOTE * len(asked.difference(senders)):
                last = {key: value for key, value in self.model.weights([part]).items() if value.is_floating_point()}
                mean |= {key: mean[key].lerp(value, silent / (silent + len(senders))) for key, value in last.items()}
            self.model.load_state_dict(mean, strict=False)
            self.merged |= {name: self.merged.get(name, {}) | {part: self.versions[part]} for name in senders}
            self.versions[part] += 1

    def close_round(self, replies: Mapping[str, Reply]) -> dict[str, Any]:
        """The round's record: its number, who answered, mean losses, mean RF-MMD to the target, and bytes so far."""
        losses = {name: float(reply.loss) for name, reply in replies.items() if reply.loss is not None}
        target_loss = losses.pop(self.task.target, None)
        self.round += 1
        record = {
            "round": self.round,
            "phase": "adapt" if self.schedule.adapts(self.round - 1) else "warm-up",
            "answered": len(replies),
            "source_loss": _mean(losses.values()),
            "target_loss": target_loss,
            "mmd": _mean(self.distances().values()),
            "traffic": dict(self.network.traffic),
        }
        self.history.append(record)
        return record

    def distances(self) -> dict[str, float]:
        """RF-MMD between the target and each source whose sketch is fresh."""
        target = self.sketches.get(self.task.target)
        fresh = [name for name in self.task.sources if name in self.sketches]
        return {name: distance(self.sketches[name], target) for name in fresh} if target else {}

    def summary(self) -> dict[str, Any]:
        """What a finished run found, as JSON values. docs/training.md lists the keys."""
        return {"rounds": self.round, "traffic": dict(self.network.traffic), **self.findings}

    def state_dict(self) -> dict[str, Any]:
        """A flat mapping of names to tensors or JSON values. It shares no storage with the server."""
        state: dict[str, Any] = {f"model.{key}": value.clone() for key, value in self.model.weights().items()}
        for name, each in self.sketches.items():
            state |= {f"sketch.{name}": each.sketch.clone(), f"counts.{name}": each.counts.clone()}
        plain = {name: getattr(self, name) for name in _PLAIN_STATE} | {"traffic": dict(self.network.traffic)}
        return state | {name: _shallow(value) for name, value in plain.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict({key: state[f"model.{key}"] for key in self.model.weights()}, strict=False)
        for name in _PLAIN_STATE:
            setattr(self, name, _shallow(state[name]))
        self.network.traffic = Counter(state["traffic"])
        self.sketches = {name: Sketches(state[f"sketch.{name}"], state[f"counts.{name}"]) for name in self.sketched_in}


_PLAIN_STATE = ("round", "serial", "versions", "held", "merged", "overdue", "sketched_in", "history", "findings")


def _shallow(value: Any) -> Any:
    # What these containers hold is replaced, never changed in place.
    return value.copy() if isinstance(value, dict | list) else value


def _only(part: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in weights.items() if part_of(key) == part}


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return sum(values) / len(values) if values else None
