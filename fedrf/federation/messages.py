"""Everything that crosses between the server and a client in training."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from torch import Tensor

# The kinds under which bytes are counted, each with its tensors. Whatever is not named here is "other".
TRAFFIC_KINDS = {
    "sketch": ("sketch", "counts"),
    "classifier": ("classifier",),
    "extractor": ("extractor", "projection"),
    "scaling": ("scaler", "moments"),
    "other": (),
}


class Action(StrEnum):
    """What a request asks for. The values are the words of version 1 of the messages."""

    MOMENTS = "describe"
    TRAIN = "train"
    SKETCH = "survey"
    CONCLUDE = "conclude"


class Sketches(NamedTuple):
    """Mean random features ``(groups, 2N)``, and the rows ``(groups,)`` behind each. A group of 0 rows is all 0."""

    sketch: Tensor
    counts: Tensor

    def whole(self) -> Tensor:
        """The sketch of all groups together."""
        return (self.counts / self.counts.sum()).to(self.sketch) @ self.sketch


class BadMessage(ValueError):
    """A message that must not be used."""


class NotFinite(BadMessage):
    """One with NaN or infinity, as from a client whose training has diverged."""


@dataclass(frozen=True, kw_only=True)
class Message:
    """What requests and replies have in common.

    Attributes:
        serial: The number of the exchange, which tells a late reply from a timely one.
        versions: For each part of the model, the average that the sender holds.
        weights: Entries of the model's ``state_dict``, whole parts at a time.
        sketch: Σℓ, ``(groups, 2N)``: one row, or one per class and a last for the small classes together.
        counts: The rows behind each group, ``(groups,)``; 0 where none is sent.
    """

    serial: int
    versions: dict[str, int]
    weights: dict[str, Tensor] = field(default_factory=dict)
    sketch: Tensor | None = None
    counts: Tensor | None = None

    @property
    def sketches(self) -> Sketches | None:
        return None if self.sketch is None or self.counts is None else Sketches(self.sketch, self.counts)


@dataclass(frozen=True, kw_only=True)
class Request(Message):
    """From the server: take these weights, then act.

    Attributes:
        action: One of ``Action``.
        round: The round, which sets the learning rate and tells the warm-up from adaptation.
        wanted: The parts of the model to send back.
        merged: For each part, the last version on which this client's work reached an average.
        mix: For a source, the class shares by which the target wants its rows weighted. For the target, the mean of
            the sources' shares.
        experience: For the target, the three numbers of the sources' ``Experience``.
    """

    action: str
    round: int
    wanted: list[str] = field(default_factory=list)
    merged: dict[str, int] = field(default_factory=dict)
    mix: Tensor | None = None
    experience: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Reply(Message):
    """All that ever leaves a client. Numbers are tensors, so that the size does not depend on their values.

    Attributes:
        rows: How many rows the client trains on: its weight in averages.
        loss: Its mean loss in this round.
        moments: Statistics of each column, for scaling.
        tally: A source's held-out rows, counted by class and outcome.
        mix: Class shares. In the rounds, a source's own, or the target's weights for the sources' rows. At the end, the
            target's estimate, all 0 if it cannot tell them from the sources'; or from a source, the prior that makes
            the model's probabilities fit its labels.
        trial: What label propagation does to a source's own rows: its cost, and the neighbours' agreement.
        changed: The share of the target's predictions that adaptation changed.
    """

    rows: Tensor
    loss: Tensor | None = None
    moments: Tensor | None = None
    tally: Tensor | None = None
    mix: Tensor | None = None
    trial: Tensor | None = None
    changed: Tensor | None = None


def part_of(key: str) -> str:
    """The part of the model that a ``state_dict`` key belongs to."""
    return key.partition(".")[0]


def tensors_of(message: Message) -> dict[str, Tensor]:
    """Every tensor in a message, by name."""
    return {name: value for name, value in vars(message).items() if isinstance(value, Tensor)} | message.weights


def traffic_of(message: Message, size: int) -> Counter[str]:
    """The ``size`` bytes of a message by kind. Headers, losses and scores count as ``other``."""
    traffic: Counter[str] = Counter()
    for name, value in tensors_of(message).items():
        kind = next((kind for kind, names in TRAFFIC_KINDS.items() if part_of(name) in names), "other")
        traffic[kind] += value.nbytes
    traffic["other"] += size - traffic.total()
    return traffic
