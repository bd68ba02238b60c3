"""A source's half of the exchange: sums over all its rows, from one pass."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedrf import storage
from fedrf.config import SMALLEST_GROUP
from fedrf.data.formats.cells import class_name, is_missing, mostly_numbers, natural, value_name
from fedrf.data.options import MAX_CLASSES
from fedrf.data.survey import are_measurements, totals_among
from fedrf.errors import InputError, listing, reading
from fedrf.once import discriminant, least_squares, privacy
from fedrf.once.features import Features, TableFeatures
from fedrf.once.invitation import Invitation, Recipe
from fedrf.once.labels import Labels
from fedrf.once.packing import require, tensor_in
from fedrf.once.streams import Chunk, Stream, labelled
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import VectorSums

FORMAT = storage.Format("summary")
FOLDS = 3

Sums = TableSums | VectorSums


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

    def encode(self) -> bytes:
        return FORMAT.encode(vars(self))

    @classmethod
    def decode(cls, content: bytes, origin: Path | str) -> "Summary":
        state = FORMAT.decode(content, origin)
        with reading(origin, "a fedrf summary"):
            self = cls(**state)
            Recipe.from_state(self.recipe)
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
            for name, value in self.tensors.items():
                tensor_in(self.tensors, name, *value.shape)
            return self

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.sums | ({} if self.losses is None else {"losses": self.losses})

    @property
    def noise(self) -> float:
        return self.privacy["noise"] if self.privacy else 0.0

    @property
    def digest(self) -> str:
        """Of the sums alone."""
        return hashlib.sha256(b"".join(self.sums[name].numpy().tobytes() for name in sorted(self.sums))).hexdigest()

    @property
    def counts(self) -> Tensor:
        """Rows by class or label."""
        return self.sums["counts"] if "counts" in self.sums else (self.rows * self.sums["y"]).round()

    def unpacked(self, invitation: Invitation) -> Sums:
        """Raises ValueError unless some rows could have given this summary."""
        features, size = invitation.features, len(self.classes)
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


def _folds(chunks: Iterable[Chunk], sums_of: Callable[[Tensor, Tensor], Any], count: int) -> list[Any]:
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


def _summing(features: Features, dtype: torch.dtype = torch.float32) -> Callable[[Tensor, Tensor], Sums]:
    of: Callable[[Tensor, Tensor], Sums] = TableSums.of
    if not isinstance(features, TableFeatures):
        of = partial(VectorSums.of, random=features.random_features())
    return lambda x, y: of(features(x).to(dtype), y)


@torch.no_grad()
def summarize(
    invitation: Invitation, stream: Stream, name: str, *, budget: privacy.Budget | None = None, folds: bool = True
) -> tuple[Summary, list[str]]:
    """The summary, and warnings for its owner. ``folds`` may be off where the target has other sources to leave out."""
    tally: Counter[str] = Counter()
    if budget:
        classes, sums = _private_sums(invitation, stream, budget, tally)
        losses, promise = None, {"epsilon": budget.epsilon, "delta": budget.delta, "noise": sums.noise}
    else:
        labels, features = Labels(invitation.task), invitation.features
        parts = _folds(labelled(stream(labels), tally), _summing(features), FOLDS)
        if tally["kept"] < SMALLEST_GROUP:
            raise TooFewRows(f"{name} has {tally['kept']} labelled rows, and a summary needs {SMALLEST_GROUP} or more.")
        if not (classes := sorted(labels.names, key=natural)):
            raise InputError(f"{name} is a source, and needs labels, but no row has any.")
        places = {label: place for place, label in enumerate(labels.names) if place < len(parts[0].counts)}
        parts = [part.relabelled(torch.tensor([places.get(label, -1) for label in classes])) for part in parts]
        sums, losses, promise = reduce(type(parts[0]).merge, parts), None, None
        if invitation.task == "classification":
            _check_classes(name, dict(zip(classes, sums.counts.round().long().tolist(), strict=True)))
        if folds and isinstance(features, TableFeatures):
            losses = least_squares.held_out_losses(parts, features).clamp(min=0)
        elif folds:
            losses = discriminant.held_out_losses(parts)
    fields: dict[str, Any] = {"invitation": invitation.digest, "recipe": invitation.recipe.state(), "privacy": promise}
    summary = Summary(name=name, classes=classes, rows=round(sums.rows), sums=sums.state(), losses=losses, **fields)
    why = "no label" + ", or a class that the summary may not name" * bool(budget)
    return summary, [f"{name}: left out {tally['left out']:,} rows with {why}."] * bool(tally["left out"])


def _check_classes(name: str, counts: dict[str, int]) -> None:
    rows = sum(counts.values())
    if totals := totals_among(counts):
        raise InputError(f"{name}: the row labelled {listing(totals)} looks like a sum. Remove it.")
    if mostly_numbers(counts) and (gaps := list(filter(is_missing, counts))):
        raise InputError(f"{name}: some labels are missing ({listing(gaps)}). Fill them in, or empty those cells.")
    if are_measurements(counts, rows) or len(counts) == rows >= 5 * SMALLEST_GROUP:
        raise InputError(
            f"{name}: the labels are measurements or ids, such as {listing(counts, 3)}. Name the column of classes "
            "with --label, or have the target ask for --task regression."
        )


def _private_sums(
    invitation: Invitation, stream: Stream, budget: privacy.Budget, tally: Counter[str]
) -> tuple[list[str], Sums]:
    task, features = invitation.task, invitation.features
    if task == "regression" and not budget.label_range:
        raise InputError("A private summary of a regression needs public bounds on its label: pass --label-range.")
    if task == "multilabel" and not budget.classes:
        raise InputError("A private summary of several labels needs their public names: pass --classes.")
    if task == "classification" and not budget.classes:
        found, counts = Labels(task), Counter[str]()
        for _, y in labelled(stream(found), Counter()):
            counts.update(dict(zip(found.names, y.sum(0).long().tolist(), strict=False)))
        budget = privacy.nameable_classes(+counts, budget)
    labels = Labels(task, sorted({class_name(value_name(name)) for name in budget.classes}, key=natural), closed=True)
    chunks = labelled(stream(labels), tally)
    if isinstance(features, TableFeatures):
        return labels.names, privacy.private_table_sums(chunks, features, task, len(labels.names), budget)
    if not (parts := _folds(chunks, _summing(features, torch.float64), 1)):
        raise InputError(f"No row has any of the classes {listing(labels.names)}.")
    return labels.names, privacy.private_vector_sums(parts[0], budget)
