"""The three steps on a site's own files. The commands and a run's messages both lead here."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.formats.blocks import are_sparse
from fedrf.data.formats.cells import natural
from fedrf.data.layout import Layout
from fedrf.data.options import ReadOptions
from fedrf.data.reader import check_columns
from fedrf.data.survey import amounts_note, are_amounts, no_labels, survey
from fedrf.errors import InputError, listing
from fedrf.folder import RESULT_FORMAT
from fedrf.model.backbones import image_size
from fedrf.once.fitting import NEIGHBOUR_ROWS
from fedrf.once.invitation import Invitation, Recipe, invite, invite_publicly
from fedrf.once.labels import Labels
from fedrf.once.network import Embedding, OneRoundModel, frozen_backbone
from fedrf.once.privacy import Budget
from fedrf.once.scores import score
from fedrf.once.solution import history_of, priors_of, solve
from fedrf.once.streams import Chunk, Files, Stream, sample_of
from fedrf.once.summary import Summary, summarize

logger = logging.getLogger("fedrf")


def _embedding(config: Config, device: str, *, images: bool) -> Embedding:
    if not images and (config.backbone != Config.backbone or config.finetune):
        raise InputError("--backbone and --finetune are for images, but the clients have columns.")
    return Embedding(frozen_backbone(config) if images else None, device)


def _stream(files: Files, layout: Layout, embed: Embedding, *, strict: bool) -> Stream:
    def chunks(labels: Labels) -> Iterator[Chunk]:
        return (Chunk(embed(x), y) for x, y in files.chunks(layout, labels, strict=strict))

    return chunks


def summarize_files(
    invitation: Invitation, files: Files, name: str, device: str, *, budget: Budget | None = None, folds: bool = True
) -> tuple[Summary, list[str]]:
    """The summary, and warnings for its owner."""
    reader, layout = files.reader, invitation.layout
    if not files.has_labels and not files.label_columns:
        raise InputError(no_labels(reader, reader.first))
    if budget and invitation.task == "multilabel" and not budget.classes:
        budget = replace(budget, classes=tuple(files.label_columns))  # The names of columns are no row's secret.
    embed = _embedding(invitation.recipe.config, device, images=bool(layout.image_size))
    summary, notes = summarize(invitation, _stream(files, layout, embed, strict=True), name, budget=budget, folds=folds)
    notes = [*reader.notes, *reader.first.notes, *notes]
    if lacking := sorted(set(layout.columns) - set(reader.first.columns or ())) * (not are_sparse(layout.columns)):
        notes.append(f"{name} lacks the column {listing(lacking)}, so its rows count as gaps there.")
    if invitation.task == Config.task and not budget:
        counts = {name: int(count) for name, count in zip(summary.classes, summary.counts, strict=True) if count >= 1}
        notes += [f"{name}: {amounts_note(reader.first.label, counts)}"] if are_amounts(counts) else []
    if small := small_classes(summary):
        notes.append(
            f"{name}: the sums of {listing(small)} are of under {SMALLEST_GROUP} rows each, and say much of them."
        )
    return summary, notes


def small_classes(summary: Summary) -> list[str]:
    """Those whose rows a summary hardly hides."""
    if summary.privacy or summary.recipe["task"] == "regression":
        return []
    return [name for name, count in zip(summary.classes, summary.counts, strict=True) if 0 < count < SMALLEST_GROUP]


class Target:
    """The target's files. Its labels are read only for the final score.

    Attributes:
        notes: Warnings about its data.
    """

    def __init__(self, name: str, path: Path, recipe: Recipe, device: str) -> None:
        self.name, self.recipe, self.device = name, recipe, device
        self.files = Files(path, recipe.options, recipe.config.task)
        self._columns = self.files.unlabelled.first.columns
        self._embed = _embedding(recipe.config, device, images=self._columns is None)
        self.notes: list[str] = []
        self._sampled: tuple[Layout, Tensor, int] | None = None

    def _sample(self, layout: Layout) -> tuple[Tensor, int]:
        """Kept, since on images it costs a pass of the backbone."""
        if self._sampled is None or self._sampled[0].brief() != layout.brief():
            self._sampled = layout, *sample_of(map(self._embed, self.files.rows(layout)), self.files.reader.path)
        return self._sampled[1:]

    @cached_property
    def invitation(self) -> Invitation:
        options, first = self.recipe.options, self.files.unlabelled.first
        if unknown := sorted({*options.categorical} - {*(self._columns or ()), *first.ignored}):
            raise InputError(f"--categorical names {listing(unknown)}, but the target has no such column.")
        if absent := sorted({*options.ignore} - first.ignored):
            self.notes.append(f"{self.files.reader.path}: --ignore names {listing(absent)}, which it does not have.")
        if self.recipe.ranges:
            if self._columns is None:
                raise InputError("--ranges is for columns. For images, invite with a folder of public ones.")
            return invite_publicly(self.recipe, self._columns)
        if self._columns is None:
            layout = Layout.of([], {}, image_size(self.recipe.config.backbone))
            self.notes += [*self.files.reader.notes, *first.notes]
        else:
            found = survey(self.files.unlabelled, labels="unused")
            categories = found.description.categories
            layout = Layout.of(
                self._columns, {name: sorted(values, key=natural) for name, values in categories.items()}
            )
            self.notes += found.notes
        return invite(self.recipe, layout, self._sample(layout)[0])

    def adapt(
        self, invitation: Invitation, summaries: Mapping[str, Summary], out: Path, run: dict[str, Any]
    ) -> dict[str, Any]:
        """Write the model and the results. ``run`` has the ``traffic``, and the ``warnings`` that are already told."""
        # Only the target pays for importing the report.
        from fedrf.predict import save_model
        from fedrf.report.page import render_one_round
        from fedrf.run.results import finish_folder

        layout, task, reader = invitation.layout, invitation.task, self.files.reader
        check_columns(reader.path, self._columns, "the invitation", layout.columns or None, exact=False)
        rows, count = self._sample(layout)
        fit, classes, findings = solve(invitation, summaries, rows, self.name, count)
        head = OneRoundModel(None, invitation.features, fit.after, task)
        scores, notes = None, list[str]()
        if self.files.has_labels:
            try:
                scores, notes = score(head, _stream(self.files, layout, self._embed, strict=False), task, classes)
            except InputError as error:  # Labels that serve only the score must not cost the model.
                notes = [f"The target is not scored: {error}"]
        for note in (*findings["warnings"], *notes):
            logger.warning("%s", note)
        config = invitation.recipe.config
        result = {
            "format_version": RESULT_FORMAT.version,
            "method": config.method,
            "backend": fk.backend_info(torch.device("cpu")).name,
            "target": self.name,
            "target_accuracy": scores and scores.get("accuracy"),
            "traffic": run["traffic"],
            **findings,
            "warnings": list(dict.fromkeys([*run["warnings"], *findings["warnings"], *notes])),
            "target_scores": scores,
            "target_labelled": bool(scores or notes),
            "classes": classes,
            "input": {
                "shape": list(layout.shape),
                "numbers": len(layout.numbers),
                "categories": {name: len(values) for name, values in layout.categories.items()},
                "read": reader.summary(layout.columns),
            },
            "settings": invitation.recipe.state() | asdict(reader.options),
        }
        model = OneRoundModel(self._embed.frozen, invitation.features, fit.after, task)
        report = render_one_round(result, head(rows[:NEIGHBOUR_ROWS]))
        if scores:
            scores.pop("pairs", None)  # These labels are for the figure alone.
        out.mkdir(parents=True, exist_ok=True)
        save_model(out, model, config, replace(layout, classes=classes), reader.options, priors_of(findings, task))
        return finish_folder(out, result, history_of(result), report)


def own_options(recipe: Recipe, given: Mapping[str, Any], inherited: tuple[str, ...]) -> ReadOptions:
    """A site's reading flags, with those of the invitation where it gives none."""
    return ReadOptions(**{name: getattr(recipe.options, name) for name in inherited} | dict(given))
