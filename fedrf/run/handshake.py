"""The server's side of the messages around training: it agrees on one schema with the sites, and ends the run."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.classes import places_in
from fedrf.data.description import Description
from fedrf.data.moments import Moments
from fedrf.data.schema import Schema, merge, with_flags
from fedrf.errors import InputError, MissingClients, gather, listing, reading
from fedrf.federation.averaging import class_mixes
from fedrf.federation.channel import Exchange, ask_until
from fedrf.federation.schedule import steps_for
from fedrf.federation.task import Task
from fedrf.methods import method_of
from fedrf.model.backbones import SERIES_CNN, check_backbone, image_size
from fedrf.model.network import Model
from fedrf.model.parts import NO_PARTS, OwnParts
from fedrf.run import control

ATTEMPTS = 3
SAME_MODEL = (
    "The extractor and the head must have the same layers and frozen weights, with a loss of your own or without."
)

logger = logging.getLogger("fedrf")


def _counts_of(description: Description, classes: Sequence[str]) -> list[int]:
    own = [*(description.counts or ()), 0]  # The place -1 is that of a class which it lacks.
    return [own[place] for place in places_in(classes, description.classes)]


def own_digest(model: Model, own: OwnParts) -> str:
    """What the parties of a run must agree on of the user's parts; "" if there is nothing. Optimisers may differ."""
    has_modules = own.extractor is not None or own.head is not None
    return (model.digest() if has_modules else "") + ("" if own.loss is None else " with a loss")


def _reading(config: Config, own: OwnParts) -> dict[str, Any]:
    """What a site must know to read its data. It is empty wherever a site of an earlier release will do."""
    how: dict[str, Any] = {} if config.task == Config.task else {"task": config.task}
    takes_series = config.backbone == SERIES_CNN or (own.extractor is not None and not own.image_size)
    return how | ({"series": True} if takes_series else {})


def _series_shape(replies: Mapping[str, dict[str, Any]], schema: Schema, config: Config) -> tuple[int, ...]:
    """The shape in which a network gets the rows of files: that of an array's samples, or else flat."""
    with reading("A site's message", "a description"):
        shapes = {name: tuple(map(int, reply["sample_shape"])) for name, reply in replies.items()}
    (first, shape), *others = ((name, own if len(own) > 1 else schema.shape) for name, own in shapes.items())
    for name, own in others:
        if own != shape:
            raise InputError(f"{name} has samples of shape {own}, but {first} has {shape}.")
    if math.prod(shape) != schema.shape[0]:
        raise InputError(f"Samples of shape {shape} are taken whole. Use neither --ignore nor --categorical on them.")
    if config.backbone == SERIES_CNN and len(shape) == 1:
        if schema.categories:
            raise InputError(f"{SERIES_CNN} takes numbers, but {listing(schema.categories)} holds categories.")
        return 1, *shape
    return shape


class Handshake:
    """An ``Exchange`` over sites. It prepares again any site that turns out to have lost its state.

    Attributes:
        agreed: The task, the settings and the schema, as every site gets them.
        notes: Warnings about the data.
        mixes: The sources' ``class_mixes``, if they sent their counts.
        traffic: The bytes of these messages, by kind, until the server takes over the count.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.agreed: dict[str, Any] = {}
        self.notes: list[str] = []
        self.mixes: dict[str, list[float]] = {}
        self.traffic: Counter[str] = Counter()
        self._prepared: dict[str, dict[str, Any]] = {}

    def reach(self, names: Sequence[str], target: str, config: Config, own: OwnParts = NO_PARTS) -> None:
        """Have every site describe its data, merge the descriptions, and have every site store its rows."""
        how = _reading(config, own)
        descriptions, replies = self._describe(names, target, how)
        shape = descriptions[target].shape  # Data sets from Python keep the shape of their samples.
        images = descriptions[target].columns is None and shape is None
        if shape is None:
            check_backbone(config, images=images)
        size = (own.image_size or image_size(config.backbone)) if images else 0
        # Free labels have no names to match, only a number of outputs.
        schema, notes = merge(descriptions, size, target, "regression" if own.free_labels else config.task)
        if shape is None and "series" in how and not images:
            shape = _series_shape(replies, schema, config)
        elif shape is None:
            schema = with_flags(schema, descriptions.values(), SMALLEST_GROUP, config.wide_columns)
        for note in notes:
            self.note(note)
        sources = tuple(name for name in descriptions if name != target)
        task = Task(shape=shape or schema.shape, num_classes=len(schema.classes), sources=sources, target=target)
        # A loader's batches are its own, so its rows count as so many batches of the settings' size.
        sizes = {name: replies[name].get("batch_size", config.batch_size) for name in sources}
        with reading("A source's message", "a description"):
            largest = max(descriptions[name].rows * config.batch_size // sizes[name] for name in sources)
        task = replace(task, steps=steps_for(method_of(config).form_for(task.shape, own), max(1, largest)))
        if own.has_classes(config) and all(descriptions[name].counts for name in sources):
            counts = [_counts_of(descriptions[name], schema.classes) for name in sources]
            self.mixes = class_mixes(counts, config.weight_cap)
        self.agreed = {"task": asdict(task), "config": asdict(config), "schema": schema.state()}
        self.agreed |= {"reading": how} if how else {}
        self._take_prepared(self._prepare(list(descriptions), target), target, config)

    def _describe(
        self, names: Sequence[str], target: str, how: Mapping[str, Any]
    ) -> tuple[dict[str, Description], dict[str, dict[str, Any]]]:
        order = [*sorted(set(names) - {target}), target]
        requests = {name: control.encode(action="describe", source=name != target, **how) for name in order}
        replies, descriptions = self.ask(requests, target), {}
        for name, reply in replies.items():
            with reading(f"The message from {name}", "a description"):
                descriptions[name] = Description.from_state(reply["description"])
            self.count_as("scaling", reply["description"]["moments"].nbytes)
        if silent := [name for name in order if name not in replies]:
            self.note(f"{listing(silent)} did not answer at the start, and took no part.")
        return descriptions, replies

    def _take_prepared(self, prepared: Mapping[str, dict[str, Any]], target: str, config: Config) -> None:
        notes: list[str] = []
        for name, reply in prepared.items():
            with reading(f"The message from {name}", "a list of warnings"):
                notes += map(str, reply["notes"])
            if len({str(each["weights"]) for each in (reply, prepared[target]) if "weights" in each}) > 1:
                raise InputError(
                    f"The backbone {config.backbone!r} has other weights at {name} than at {target}. "
                    "Use the same versions of torchvision and timm at every site."
                )
        for note in gather(notes):
            self.note(note)
        self._prepared = dict(prepared)

    def settle(self, model: Model, own: OwnParts) -> None:
        """See that every site has built the server's model, and give that the scales which the sources sent."""
        digest, scales = own_digest(model, own), dict[str, Moments]()
        for name, reply in self._prepared.items():
            if reply.get("own", "") != digest:
                raise InputError(f"{name} has another model than the coordinator. {SAME_MODEL}")
            with reading(f"The message from {name}", "the scales of a model"):
                for kind, sent in reply.get("scales", {}).items():
                    if not sent.isfinite().all() or (sent[::2] < 0).any():
                        raise ValueError("they are malformed")
                    moments = Moments(*sent.double().numpy())
                    scales[kind] = scales[kind].merge(moments) if kind in scales else moments
                    self.count_as("scaling", sent.nbytes)
        with reading("The sources' messages", "the scales of a model"):
            model.set_scales({kind: each.tensor() for kind, each in scales.items()})

    def _prepare(self, names: Sequence[str], needed: str | None) -> dict[str, dict[str, Any]]:
        self.count_as("scaling", len(names) * self.agreed["schema"]["moments"].nbytes)
        return self.ask(dict.fromkeys(names, control.encode(action="prepare", agreed=self.agreed)), needed)

    def count_as(self, kind: str, size: int) -> None:
        """Give a kind to bytes that were counted as "other"."""
        self.traffic.update({kind: size, "other": -size})

    def note(self, note: str) -> None:
        self.notes.append(note)
        logger.warning("%s", note)

    def finish(self, findings: dict[str, Any], versions: dict[str, int]) -> dict[str, Any]:
        """Have the target write its results. Its reply has ``result`` only if it holds the model of these versions."""
        target = self.agreed["task"]["target"]
        request = control.encode(action="finish", findings=findings, versions=versions)
        return self.ask({target: request}, target)[target]

    def ask(self, requests: Mapping[str, bytes], needed: str | None) -> dict[str, dict[str, Any]]:
        """The replies of those who answer in a few attempts. The site ``needed`` must be among them."""
        replies = ask_until(
            lambda names: self._ask_once({name: requests[name] for name in names}), [*requests], ATTEMPTS
        )
        if needed is not None and needed not in replies:
            raise MissingClients(f"The target {needed!r} gave no answer to {ATTEMPTS} requests in a row.")
        return replies

    def _ask_once(self, requests: Mapping[str, bytes]) -> dict[str, dict[str, Any]]:
        answers, replies = self._exchange(requests), {}
        self.traffic["other"] += sum(map(len, [*requests.values(), *answers.values()]))
        for name in requests:
            if answers.get(name) == control.UNPREPARED:
                self._prepare([name], None)
            elif name in answers and control.is_control(answers[name]):
                replies[name] = control.decode(answers[name], name)
                if "error" in replies[name]:
                    raise InputError(str(replies[name]["error"]))
        return replies

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        replies = dict(self._exchange(requests))
        if unprepared := [name for name in requests if replies.get(name) == control.UNPREPARED]:
            try:
                self._prepare(unprepared, None)
            except InputError as error:
                logger.warning("%s", error)  # One site's trouble must not end a run that is under way.
            replies = {name: reply for name, reply in replies.items() if name not in unprepared}
            replies |= self._exchange({name: requests[name] for name in unprepared})
        return replies
