"""Everything that crosses between the server and a client, and its one encoding as bytes."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

FORMAT_VERSION = 1
SMALLEST_GROUP = 20  # No sketch or moment of fewer distinct rows leaves a client; see docs/privacy.md.
TRAFFIC_KINDS = ("sketch", "classifier", "extractor", "scaling", "other")
ENVELOPE_BYTES = 4096  # Room for the header. Each tensor's entry in the index gets TENSOR_ENTRY_BYTES more.
TENSOR_ENTRY_BYTES = 512

Layout = Mapping[str, Tensor]
"""For each tensor that a message may hold, an example with its shape and dtype."""

_KINDS = {
    "sketch": "sketch",
    "counts": "sketch",
    "mix": "sketch",
    "classifier": "classifier",
    "extractor": "extractor",
    "projection": "extractor",
    "scaler": "scaling",
    "moments": "scaling",
}


class BadMessage(ValueError):
    """A message that must not be used."""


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


@dataclass(frozen=True, kw_only=True)
class Request(Message):
    """From the server: take these weights, then act.

    Attributes:
        action: ``describe`` (send moments), ``train``, ``survey`` (send a sketch) or ``conclude`` (send scores).
        round: The round, which sets the learning rate and tells the warm-up from adaptation.
        wanted: The parts of the model to send back.
        merged: For each part, the last version on which this client's work reached an average.
    """

    action: str
    round: int
    wanted: list[str] = field(default_factory=list)
    merged: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Reply(Message):
    """All that ever leaves a client. Numbers are tensors, so that the size does not depend on their values.

    Attributes:
        rows: How many rows the client trains on: its weight in averages.
        loss: Its mean loss in this round.
        moments: Statistics of each column, for scaling.
        tally: A source's held-out rows, counted by class and outcome.
        mix: The target's estimate of its class shares.
        changed: The share of the target's predictions that adaptation changed.
    """

    rows: Tensor
    loss: Tensor | None = None
    moments: Tensor | None = None
    tally: Tensor | None = None
    mix: Tensor | None = None
    changed: Tensor | None = None


AnyMessage = TypeVar("AnyMessage", Request, Reply)
_PLAIN_FIELDS = {"serial": int, "versions": dict, "action": str, "round": int, "wanted": list, "merged": dict}


def part_of(key: str) -> str:
    """The part of the model that a ``state_dict`` key belongs to."""
    return key.partition(".")[0]


def tensors_of(message: Message) -> dict[str, Tensor]:
    """Every tensor in a message, by name."""
    return {name: value for name, value in vars(message).items() if isinstance(value, Tensor)} | message.weights


def encode(message: Message, fingerprint: str) -> bytes:
    """The message as safetensors, with its plain fields as JSON in a tensor named ``header``."""
    header = {name: value for name, value in vars(message).items() if name in _PLAIN_FIELDS}
    text = json.dumps({"format_version": FORMAT_VERSION, "fingerprint": fingerprint, **header}, sort_keys=True)
    tensors = {name: _own_copy(value) for name, value in tensors_of(message).items()}
    return safetensors.torch.save(tensors | {"header": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})


def _own_copy(value: Tensor) -> Tensor:
    # safetensors refuses tensors that share storage, as tied weights do.
    return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def size_limit(layout: Layout) -> int:
    """The most bytes that a message with this layout can take."""
    return ENVELOPE_BYTES + sum(example.nbytes + TENSOR_ENTRY_BYTES for example in layout.values())


def decode(kind: type[AnyMessage], data: bytes, fingerprint: str, layout: Layout) -> AnyMessage:
    """The message in ``data``, after checking its size, version, fingerprint, shapes and values.

    Raises:
        BadMessage: With the cause.
    """
    if len(data) > size_limit(layout):
        raise BadMessage(f"it has {len(data):,} bytes, and at most {size_limit(layout):,} were expected")
    try:
        tensors = safetensors.torch.load(data)
        header = json.loads(tensors.pop("header").numpy().tobytes())
        version, sender = header.pop("format_version"), header.pop("fingerprint")
    except (SafetensorError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise BadMessage(f"it is not a fedrf message ({error})") from error
    if version != FORMAT_VERSION:
        raise BadMessage(f"it has format version {version}, and this fedrf reads version {FORMAT_VERSION}")
    if sender != fingerprint:
        raise BadMessage("its fingerprint differs: the sender has other settings, columns, classes or frequencies")
    names = {entry.name for entry in fields(kind)}
    _check_header(header, names & _PLAIN_FIELDS.keys())
    _check_tensors(tensors, layout)
    own: dict[str, Any] = {name: tensors.pop(name) for name in names & tensors.keys()}
    if kind is Reply and "rows" not in own:
        raise BadMessage("it does not say how many rows it stands for")
    return kind(**header, **own, weights=tensors)


def _check_header(header: dict[str, Any], expected: set[str]) -> None:
    if header.keys() != expected or any(type(header[name]) is not _PLAIN_FIELDS[name] for name in expected):
        raise BadMessage("its header is malformed")
    if any(type(version) is not int for version in header["versions"].values()):
        raise BadMessage("its header is malformed")


def _check_tensors(tensors: dict[str, Tensor], layout: Layout) -> None:
    for name, value in sorted(tensors.items()):
        if name not in layout:
            raise BadMessage(f"it holds {name!r}, which was not expected")
        if value.shape != layout[name].shape:
            raise BadMessage(f"{name} has shape {tuple(value.shape)}, not {tuple(layout[name].shape)}")
        if value.dtype != layout[name].dtype:
            raise BadMessage(f"{name} has dtype {value.dtype}, not {layout[name].dtype}")
        # NumPy's test is several times faster than torch's, but it knows no bfloat16.
        if not np.isfinite((value.float() if value.dtype == torch.bfloat16 else value).numpy()).all():
            raise BadMessage(f"{name} holds NaN or infinity")
        if name in ("rows", "counts", "tally", "mix") and bool((value < 0).any()):
            raise BadMessage(f"{name} is negative")
    if ("sketch" in tensors) != ("counts" in tensors):
        raise BadMessage("it holds only one of a sketch and its counts")
    if "sketch" in tensors and float(tensors["sketch"].norm(dim=1).max()) > 1.01:
        raise BadMessage("its sketch is longer than a mean of unit vectors can be")
    parts = {part_of(name) for name in tensors}
    if missing := [name for name in layout if part_of(name) in parts and name not in tensors]:
        raise BadMessage(f"it lacks {missing[0]}")


def traffic_of(message: Message, size: int) -> Counter[str]:
    """The ``size`` bytes of a message by kind. Headers, losses and scores count as ``other``."""
    traffic: Counter[str] = Counter()
    for name, value in tensors_of(message).items():
        traffic[_KINDS.get(part_of(name), "other")] += value.nbytes
    traffic["other"] += size - traffic.total()
    return traffic
