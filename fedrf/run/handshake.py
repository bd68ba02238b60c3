"""The server's side of the messages around training: it agrees on one schema with the sites, and ends the run."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.classes import places_in
from fedrf.data.description import Description
from fedrf.data.schema import merge, with_flags
from fedrf.errors import InputError, MissingClients, gather, listing, reading
from fedrf.federation.averaging import class_mixes
from fedrf.federation.channel import Exchange, ask_until
from fedrf.federation.schedule import steps_for
from fedrf.federation.task import Task
from fedrf.methods import method_of
from fedrf.model.backbones import check_backbone, image_size
from fedrf.run import control

ATTEMPTS = 3

logger = logging.getLogger("fedrf")


def _counts_of(description: Description, classes: Sequence[str]) -> list[int]:
    own = [*(description.counts or ()), 0]  # The place -1 is that of a class which it lacks.
    return [own[place] for place in places_in(classes, description.classes)]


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

    def reach(self, names: Sequence[str], target: str, config: Config, extractor: nn.Module | None = None) -> None:
        """Have every site describe its data, merge the descriptions, and have every site store its rows."""
        order = [*sorted(set(names) - {target}), target]
        replies = self.ask({name: control.encode(action="describe", source=name != target) for name in order}, target)
        descriptions = {}
        for name, reply in replies.items():
            with reading(f"The message from {name}", "a description"):
                descriptions[name] = Description.from_state(reply["description"])
            self.count_as("scaling", reply["description"]["moments"].nbytes)
        if silent := [name for name in order if name not in replies]:
            self.note(f"{listing(silent)} did not answer at the start, and took no part.")
        shape = descriptions[target].shape  # Data sets from Python keep the shape of their samples.
        images = descriptions[target].columns is None and shape is None
        schema, notes = merge(descriptions, image_size(config.backbone) if images else 0, target)
        schema = with_flags(schema, descriptions.values(), SMALLEST_GROUP, config.wide_columns)
        if shape is None:
            check_backbone(config, images=images)
        for note in notes:
            self.note(note)
        sources = tuple(name for name in descriptions if name != target)
        task = Task(shape=shape or schema.shape, num_classes=len(schema.classes), sources=sources, target=target)
        largest = max(descriptions[name].rows for name in sources)
        task = replace(task, steps=steps_for(method_of(config).suited_to(task.shape, extractor), largest))
        if all(descriptions[name].counts for name in sources):
            counts = [_counts_of(descriptions[name], schema.classes) for name in sources]
            self.mixes = class_mixes(counts, config.weight_cap)
        self.agreed = {"task": asdict(task), "config": asdict(config), "schema": schema.state()}
        notes, prepared = [], self._prepare(list(descriptions), target)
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
