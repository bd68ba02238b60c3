"""One site's data, for every method: survey it, then stream or store its rows under the schema that was agreed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import nn

from fedrf import storage
from fedrf.config import Config
from fedrf.data.checks.columns import unseen_notes
from fedrf.data.classes import places_in
from fedrf.data.description import Description
from fedrf.data.labels import Use
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader, Shards
from fedrf.data.rows import Rows
from fedrf.data.schema import Schema
from fedrf.data.store import StoredRows, is_stored, write_store
from fedrf.data.stream import Chunk, Stream, recorded_labels
from fedrf.data.survey import Survey, survey
from fedrf.errors import InputError

_SURVEY = storage.Format("survey", (dict,))  # The version is part of each file's name, so no other is ever read.


class SiteData(ABC):
    """Files, or a data set from Python. ``use`` says whether the site is a source.

    Attributes:
        shards: What a ``Stream`` reads.
        extractor: The user's own network for these samples.
        outputs: If classes are the numbers of a model's outputs, how many the user wants, or 0 for as many as occur.
    """

    shards: Shards
    use: Use
    extractor: nn.Module | None = None
    outputs: int | None = None

    @property
    @abstractmethod
    def survey(self) -> Survey: ...

    @property
    def digest(self) -> str:
        """Of the data, so that a run does not resume on other data; "" if there is none to compare."""
        return ""

    def schema(self, agreed: dict[str, Any]) -> Schema:
        """The schema that the server has sent, as this site's rows follow it."""
        return Schema.from_state(agreed)

    @abstractmethod
    def rows(self, schema: Schema) -> Rows:
        """For training in rounds. A label outside the classes marks a row of the target that has none of them."""

    def folder(self, schema: Schema) -> Path | None:
        """Where what is computed from these rows may be kept."""
        return None

    def notes(self, schema: Schema) -> list[str]:
        """Warnings about this site's data."""
        return [*self.survey.notes, *unseen_notes(self.shards.path, self.survey.description.unseen(schema.categories))]


def _key(*made_from: object) -> str:
    return hashlib.sha256(storage.Format("key").encode((_SURVEY.version, *made_from))).hexdigest()[:24]


class FileData(SiteData):
    """Opens ``path`` and nothing else. The survey and the rows are kept in ``cache``, which several runs may share."""

    shards: Reader

    def __init__(
        self, path: Path, options: ReadOptions, cache: Path, use: Use, task: str = Config.task, series: bool = False
    ) -> None:
        self.shards = Reader(path, options, series=series)
        self.use, self._cache, self._task = use, cache, task
        self._reading = [] if task == Config.task and not series else [task, series]

    @property
    def survey(self) -> Survey:
        return self._surveyed[0]

    @property
    def digest(self) -> str:
        return self._surveyed[1]

    @cached_property
    def _surveyed(self) -> tuple[Survey, str]:
        self._stamp = self.shards.stamp()
        key = _key(self._stamp, asdict(self.shards.options), self.use.value, *self._reading)
        path = self._cache / f"survey-{key}.safetensors"
        with FileLock(path.with_suffix(".lock")):
            if not storage.all_intact(path, _SURVEY):
                found = survey(self.shards, self.use, self._task)
                fields = vars(found) | {"description": found.description.state()}
                _SURVEY.save(path, {"digest": self.shards.digest(), "survey": fields, "files": {}})
        state = _SURVEY.load(path)
        description = Description.from_state(state["survey"]["description"])
        return Survey(**state["survey"] | {"description": description}), state["digest"]

    def folder(self, schema: Schema) -> Path:
        """It is named after all that decides the rows."""
        read = self.digest, self.shards.partitions(), asdict(self.shards.options), self.survey.description.rows
        role = [] if self._task == Config.task else [self.use.value]  # See ``_stored_labels``.
        return self._cache / f"rows-{_key(*read, schema.state(), *self._reading, *role)}"

    def rows(self, schema: Schema) -> StoredRows:
        folder = self.folder(schema)
        with FileLock(folder.with_suffix(".lock")):
            if not is_stored(folder):
                write_store(folder, self._encoded(schema))
        return StoredRows(folder, schema.expand)

    def _encoded(self, schema: Schema) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        has_columns = self._task == "multilabel" and self.use is Use.TRAIN
        recorded = recorded_labels(self.shards, by_header=False)[0] if has_columns else []
        read = replace(schema, classes=recorded or schema.classes)
        stream = Stream(self.shards, read, "the other clients", self.use, task=self._task, repeats=True)
        for chunk in stream.labelled() if self.use is Use.TRAIN else stream:
            yield chunk.x.numpy(), self._stored_labels(chunk, stream.labels.names, schema.classes)
        if self.shards.stamp() != self._stamp:
            raise InputError(f"{self.shards.path} changed while it was being read. Start again.")

    def _stored_labels(self, chunk: Chunk, names: list[str], classes: list[str]) -> np.ndarray:
        """Several labels get a column for each class. The target has one more, for all that no source has."""
        if self._task == Config.task:
            return np.full(len(chunk.x), -1) if chunk.y is None else chunk.y.numpy()
        if self._task == "regression":
            return np.full((len(chunk.x), 1), np.nan) if chunk.y is None else chunk.y.numpy()
        found = np.empty((len(chunk.x), 0)) if chunk.y is None else chunk.y.numpy()
        places = places_in(classes, names[: found.shape[1]])
        stored = np.column_stack([found, np.full(len(found), np.nan)])[:, places]
        if self.use is Use.SCORE:
            stored = np.column_stack([stored, (found[:, len(classes) :] == 1).any(1)])
        return stored.astype(np.float32)
