"""The three steps for ``fedrf.fit``. The clients still exchange nothing but bytes."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedrf.config import Config
from fedrf.data.formats.blocks import Names
from fedrf.data.layout import Layout
from fedrf.data.options import ReadOptions
from fedrf.data.rows import Rows, rows_per_batch
from fedrf.federation.messages import TRAFFIC_KINDS
from fedrf.model.network import frozen_copy, trying_extractor
from fedrf.once.invitation import Invitation, Recipe, invite
from fedrf.once.labels import Labels
from fedrf.once.network import Embedding, OneRoundModel, frozen_backbone
from fedrf.once.scores import score
from fedrf.once.solution import solve
from fedrf.once.streams import Chunk, sample_of
from fedrf.once.summary import Summary, TooFewRows, summarize

logger = logging.getLogger("fedrf")


def _embedded(name: str, rows: Rows, embed: Embedding) -> Iterator[tuple[Tensor, Tensor | None, int]]:
    """Each batch's features and labels, and the number of its first row."""
    for batch in rows.scan(rows_per_batch(rows.shape)):
        with trying_extractor(f"the samples of {name}"):
            x = embed(batch.x)
        if len(bad := batch.index[~x.isfinite().all(1)]):
            raise ValueError(f"{name}, row {int(bad[0])}: it holds NaN or infinity. Fill it in, or leave the row out.")
        yield x, batch.y, int(batch.index[0])


def _chunks(name: str, rows: Rows, embed: Embedding, is_source: bool, labels: Labels) -> Iterator[Chunk]:
    for x, y, start in _embedded(name, rows, embed):
        if y is None:
            if is_source:
                raise ValueError(f"{name} is a source, so its items must be pairs of a sample and its label.")
            return

        def where(row: int, start: int = start) -> str:
            return f"{name}, row {start + row}"

        values = y.detach().double().reshape(len(y), -1)
        if y.ndim > 2 or (values.shape[1] != 1 and labels.task != "multilabel"):
            raise ValueError(f"{name} has labels of shape {tuple(y.shape[1:])}. Give one for each row, or set task.")
        usable = values.isfinite().all(1) & ((values[:, 0] >= 0) | (labels.task != "classification"))
        if is_source and not usable.all():
            raise ValueError(f"{where(int((~usable).nonzero()[0]))}: its label is missing or negative.")
        if labels.task == "classification":
            numbers = values[:, 0].where(usable, torch.nan)
            yield Chunk(x, labels.of_names(Names.of(numbers.numpy()), where)[0])
        else:
            names = [str(place) for place in range(values.shape[1])]
            yield Chunk(x, labels.of_columns(values.where(usable[:, None], torch.nan).numpy(), names, where))


def fit_once(
    rows: Mapping[str, Rows], target: str, extractor: nn.Module | None, num_classes: int, config: Config
) -> tuple[OneRoundModel, dict[str, Any]]:
    """The model, and what the run found. Classes are numbers, and the model has an output for each."""
    shape, sources = rows[target].shape, sorted(rows.keys() - {target})
    if not sources:
        raise ValueError(f"Training needs at least one labelled source besides the target {target!r}.")
    for name in sources:
        if rows[name].shape != shape:
            raise ValueError(f"{name} has samples of shape {rows[name].shape}, but the target has {shape}.")
    if extractor is None and len(shape) != 1 and (len(shape) != 3 or shape[0] != 3):
        raise ValueError(f"Samples must be rows (columns,) or images (3, height, width), not {shape}.")
    frozen = frozen_copy(extractor) if extractor is not None else frozen_backbone(config) if len(shape) > 1 else None
    embed = Embedding(frozen, config.device)

    sample, count = sample_of((x for x, _, _ in _embedded(target, rows[target], embed)), target)
    recipe = Recipe(config, ReadOptions())
    sent = invite(recipe, Layout.of(sample.shape[1], {}), sample).encode()
    invitation = Invitation.decode(sent, target)
    traffic, received, notes = dict.fromkeys(TRAFFIC_KINDS, 0), {}, []
    for name in sources:
        traffic["scaling"] += len(sent)
        try:
            stream = partial(_chunks, name, rows[name], embed, True)
            content = summarize(invitation, stream, name, folds=len(sources) == 1)[0].encode()
        except TooFewRows as error:
            notes.append(f"{error} It took no part.")
            continue
        traffic["sketch"] += len(content)
        received[name] = Summary.decode(content, name)
    if not received:
        raise ValueError(" ".join(notes))

    numbered = [str(number) for number in range(num_classes)]
    fit, classes, findings = solve(invitation, received, sample, target, count, numbered)
    if config.task == Config.task and classes != numbered:
        raise ValueError(f"The sources have the label {classes[-1]}, but num_classes is {num_classes}.")
    head = OneRoundModel(None, invitation.features, fit.after, config.task)
    scores, late = score(head, partial(_chunks, target, rows[target], embed, False), config.task, classes)
    if scores:
        scores.pop("pairs", None)
    findings["warnings"] += notes + late
    for note in findings["warnings"]:
        logger.warning("%s", note)
    model = OneRoundModel(embed.frozen, invitation.features, fit.after, config.task).to(embed.device)
    return model, findings | {"traffic": traffic, "target_scores": scores}
