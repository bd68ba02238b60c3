"""One client's way from files to rows: describe them, then store them under the schema that the server sends back."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedrf import storage
from fedrf.data.description import Description
from fedrf.data.formats.cells import class_name
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.data.schema import Schema
from fedrf.data.store import StoredRows, is_stored, write_store
from fedrf.data.survey import Survey, survey
from fedrf.errors import InputError, gather, listing, quote

_SURVEY = storage.Format("survey")


def _key(*made_from: object) -> str:
    return hashlib.sha256(storage.Format("key").encode(made_from)).hexdigest()[:24]


class ClientData:
    """Opens ``path`` and nothing else. Both passes are kept in ``cache``, which several runs may share."""

    def __init__(self, path: Path, options: ReadOptions, cache: Path, *, source: bool) -> None:
        self.reader, self.cache, self.source = Reader(path, options), cache, source
        self._stamp = self.reader.stamp()
        self.survey, self.digest = self._surveyed()

    def _surveyed(self) -> tuple[Survey, str]:
        """What the first pass finds, and a digest of the files' contents."""
        path = self.cache / f"survey-{_key(self._stamp, asdict(self.reader.options), self.source)}.safetensors"
        with FileLock(path.with_suffix(".lock")):
            if not storage.all_intact(path, _SURVEY):
                found = survey(self.reader, labels="required" if self.source else "optional")
                fields = vars(found) | {"description": found.description.state()}
                _SURVEY.save(path, {"digest": self.reader.digest(), "survey": fields, "files": {}})
        state = _SURVEY.load(path)
        description = Description.from_state(state["survey"]["description"])
        return Survey(**state["survey"] | {"description": description}), state["digest"]

    def folder(self, schema: Schema) -> Path:
        """Where the rows are stored. It is named after all that decides them."""
        made_from = self.digest, asdict(self.reader.options), self.survey.description.rows, schema.state()
        return self.cache / f"rows-{_key(*made_from)}"

    def rows(self, schema: Schema) -> StoredRows:
        """A label of -1 marks a row of the target that has none, or one that no source has."""
        folder = self.folder(schema)
        with FileLock(folder.with_suffix(".lock")):
            if not is_stored(folder):
                write_store(folder, self._encoded(schema))
        return StoredRows(folder, schema.expand)

    def _encoded(self, schema: Schema) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        classes = {class_name(name): number for number, name in enumerate(schema.classes)}
        classes = {name: number for name, number in classes.items() if name in self.survey.labels}
        for _, block in self.reader.blocks(
            schema.selection(), owner="the other clients", pads=self.reader.options.fills
        ):
            x = schema.encode(block)
            y = np.full(len(x), -1) if block.labels is None else block.labels.as_classes().look_up(classes, -1)
            yield (x[y >= 0], y[y >= 0]) if self.source and y.min() < 0 else (x, y)
        if self.reader.stamp() != self._stamp:
            raise InputError(f"{self.reader.path} changed while it was being read. Start again.")

    def notes(self, schema: Schema) -> list[str]:
        """Warnings about this client's data."""
        return [*self.survey.notes, *unseen_notes(self.reader.path, self.survey.description.unseen(schema.categories))]


def unseen_notes(path: Path | str, unseen: dict[str, set[str]]) -> list[str]:
    return gather(
        f"{path}, column {quote(column)}: the unknown categories {listing(sorted(values))} count as no category."
        for column, values in unseen.items()
        if values
    )
