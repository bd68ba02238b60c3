"""A source's half of the exchange: sums over all its rows, from one pass."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf import storage
from fedrf.config import SMALLEST_GROUP
from fedrf.data.formats.cells import natural
from fedrf.data.moments import Moments
from fedrf.data.options import MAX_CLASSES
from fedrf.data.stream import Stream
from fedrf.errors import InputError, reading
from fedrf.once import discriminant, least_squares
from fedrf.once.basis import PrivateBasis
from fedrf.once.features import Features, TableFeatures
from fedrf.once.fitting import rows_for
from fedrf.once.invitation import Invitation, InvitationSettings
from fedrf.once.noisy_sums import NoisySums
from fedrf.once.packing import checked_tensor, require, tensor_in
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import VectorSums

# Version 2 has the columns' moments, and says whether each of several labels has a column. If it is private, its rows
# were read under PublicOptions, and its sums are those of ``basis``.
FORMAT = storage.Format("summary", (lambda state: state | {"moments": None, "label_columns": False, "written_as": 1},))
FOLDS = 3
_FEWEST_CHUNK_ROWS = 1536  # Each chunk costs a merge of all the classes' sums.

Sums = TableSums | VectorSums
Embed = Callable[[Tensor], Tensor]


class TooFewRows(InputError):
    """The sums of so few rows would all but spell them out."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """All that leaves a source, as it is stored.

    Attributes:
        shard_of: The source that this is a part of, or "". The target merges such parts.
        invitation: The digest of the invitation that it answers, and ``recipe`` that invitation's settings.
        classes: The names of the classes or labels, in the order of the sums.
        privacy: ``epsilon``, ``delta`` and the ``noise``'s variance, or None.
        losses: Each candidate penalty's loss on folds of the rows, for a target that hears from this source alone.
        moments: The mean and deviation of each column of numbers, ``(2, columns)``, by which the target finds one in
            another unit. A column with too few values has a deviation of -1.
        label_columns: Whether each of several labels has a column, so that any other label was never recorded.
        written_as: The version of the format in which it was written.
        sha256: That of the file or message that it was read from, or "". It is not stored.
    """

    name: str
    shard_of: str = ""
    invitation: str
    recipe: dict[str, Any]
    classes: list[str]
    rows: int
    privacy: dict[str, float] | None
    sums: dict[str, Tensor]
    losses: Tensor | None
    moments: Tensor | None = None
    label_columns: bool = False
    written_as: int = FORMAT.version
    sha256: str = ""

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "sha256"}

    def encode(self) -> bytes:
        return FORMAT.encode(self.state())

    @classmethod
    def decode(cls, content: bytes, origin: Path | str) -> "Summary":
        state = FORMAT.decode(content, origin)
        with reading(origin, "a fedrf summary"):
            self = cls(**state, sha256=hashlib.sha256(content).hexdigest())
            InvitationSettings.from_state(self.recipe)
            texts = [self.name, self.shard_of, self.invitation, *self.classes]
            if not all(type(text) is str for text in texts) or type(self.rows) is not int or not 0 < self.rows < 2**53:
                raise ValueError("its names or its count of rows are malformed")
            if not 0 < len(set(self.classes)) == len(self.classes) <= MAX_CLASSES:
                raise ValueError("its classes are malformed")
            if self.privacy is not None and not (
                self.privacy.keys() == {"epsilon", "delta", "noise"}
                and all(0 < v < 1e300 for v in self.privacy.values())
            ):
                raise ValueError("its privacy settings are malformed")
            if self.written_as not in range(1, FORMAT.version + 1) or type(self.label_columns) is not bool:
                raise ValueError("its version or its kind of labels is malformed")
            for name, value in self.tensors.items():
                checked_tensor(value, name, *value.shape)
            return self

    @property
    def tensors(self) -> dict[str, Tensor]:
        others = {"losses": self.losses, "moments": self.moments}
        return self.sums | {name: value for name, value in others.items() if value is not None}

    @property
    def noise(self) -> float:
        return self.privacy["noise"] if self.privacy else 0.0

    @property
    def digest(self) -> str:
        """The SHA-256 of the sums, which a new name does not change."""
        return hashlib.sha256(b"".join(self.sums[name].numpy().tobytes() for name in sorted(self.sums))).hexdigest()

    @property
    def counts(self) -> Tensor:
        """Rows by class or label."""
        counts = self.sums["counts"] if "counts" in self.sums else self.rows * self.sums["y"]
        return counts.round().clamp(min=0)

    @property
    def small_classes(self) -> list[str]:
        """The classes or labels that few rows have."""
        return self._names_of_few(self.counts)

    @property
    def nearly_universal(self) -> list[str]:
        """The labels that few rows lack. The total less such a label's sums is the sums of those rows."""
        return self._names_of_few(self.rows - self.counts) if self.recipe["task"] == "multilabel" else []

    def _names_of_few(self, counts: Tensor) -> list[str]:
        if self.privacy or self.recipe["task"] == "regression":
            return []
        return [name for name, count in zip(self.classes, counts, strict=True) if 0 < count < SMALLEST_GROUP]

    def column_moments(self) -> Moments | None:
        if self.moments is None:
            return None
        mean, deviation = self.moments.double().numpy()
        return Moments(np.where(deviation < 0, 0.0, self.rows), mean, deviation.clip(min=0) ** 2)

    def unpacked(self, invitation: Invitation) -> Sums | NoisySums:
        """Raises ValueError unless some rows could have given this summary."""
        features, size = invitation.features, len(self.classes)
        if self.privacy and self.written_as > 1:
            return NoisySums.from_state(self.sums, PrivateBasis(features), invitation.task, self.rows, size, self.noise)
        if self.moments is not None:
            tensor_in(self.tensors, "moments", 2, len(invitation.layout.numbers))
        if not isinstance(features, TableFeatures):
            if self.losses is not None:
                tensor_in(self.tensors, "losses", *discriminant.CANDIDATES)
            return VectorSums.from_state(self.sums, features, self.rows, size, self.noise)
        if self.losses is not None:
            require(tensor_in(self.tensors, "losses", *least_squares.CANDIDATES, size) > -1e-3, "a loss is negative")
        sums = TableSums.from_state(self.sums, features, self.rows, size, self.noise)
        if invitation.task != "regression":
            slack = 1e-6 + sums.slack(features)
            require((sums.y >= -slack) & (sums.y <= 1 + slack), "a class has fewer than no rows, or more than all")
            require(
                (sums.yy / sums.rows - sums.y * (1 - sums.y)).abs() <= 4 * slack * (1 + slack), "labels are not 0 or 1"
            )
            require(
                invitation.task == "multilabel" or abs(sums.y.sum() - 1) <= size * slack, "the classes do not add up"
            )
        return sums


def labelled_matrices(stream: Stream, embed: Embed, outputs: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """The labelled rows, with a column for each class or label so far, or for just the first ``outputs``."""
    for samples, labels, _, _ in stream.labelled():
        assert labels is not None
        width = outputs or len(stream.labels.names)
        size = max(_FEWEST_CHUNK_ROWS, rows_for(max(width, 1), len(labels)))
        for x, y in zip(samples.split(size), labels.split(size), strict=True):
            if y.ndim == 2:
                yield embed(x), y[:, :width]
            elif (known := y < width).any():
                x, y = (x, y) if known.all() else (x[known], y[known])
                yield embed(x), torch.zeros(len(y), width).scatter_(1, y[:, None], 1)


def _folds(chunks: Iterable[tuple[Tensor, Tensor]], sums_of: Callable[[Tensor, Tensor], Any], count: int) -> list[Any]:
    """The sums of every ``count``-th row, from each start."""
    folds: dict[int, Any] = {}
    seen = width = 0
    for x, y in chunks:
        if y.shape[1] > width:
            places, width = torch.arange(y.shape[1]), y.shape[1]
            folds = {fold: each.relabelled(places.where(places < len(each.counts), -1)) for fold, each in folds.items()}
        for start in range(min(count, len(x))):
            fold, part = (seen + start) % count, sums_of(x[start::count], y[start::count])
            folds[fold] = folds[fold].merge(part) if fold in folds else part
        seen += len(x)
    return list(folds.values())


def _summing(features: Features) -> Callable[[Tensor, Tensor], Sums]:
    of: Callable[[Tensor, Tensor], Sums] = TableSums.of
    if not isinstance(features, TableFeatures):
        of = partial(VectorSums.of, random=features.random_features())
    return lambda x, y: of(features(x).float(), y)


@torch.no_grad()
def summarize(invitation: Invitation, stream: Stream, embed: Embed, name: str, *, folds: bool = True) -> Summary:
    """``folds`` may be off where the target has other sources to leave out."""
    features = invitation.features
    parts = _folds(labelled_matrices(stream, embed), _summing(features), FOLDS)
    if (rows := stream.rows - stream.labels.unlabelled) < SMALLEST_GROUP:
        raise TooFewRows(f"{name} has {rows} labelled rows, and a summary needs {SMALLEST_GROUP} or more.")
    classes = sorted(stream.labels.names, key=natural)
    places = {label: place for place, label in enumerate(stream.labels.names) if place < len(parts[0].counts)}
    order = torch.tensor([places.get(label, -1) for label in classes])
    parts = [parts.pop(0).relabelled(order) for _ in range(len(parts))]
    losses = None
    if folds and isinstance(features, TableFeatures):
        losses = least_squares.held_out_losses(parts, features).clamp(min=0)
    elif folds:
        losses = discriminant.held_out_losses(parts)
    present, mean, variance = stream.columns.moments
    moments = torch.tensor(np.where(present >= SMALLEST_GROUP, [mean, np.sqrt(variance)], [[0], [-1]])).float()
    sums = reduce(type(parts[0]).merge, parts)
    return Summary(
        name=name,
        invitation=invitation.digest,
        recipe=invitation.recipe.state(),
        classes=classes,
        rows=round(sums.rows),
        privacy=None,
        sums=sums.state(),
        losses=losses,
        moments=moments,
    )
