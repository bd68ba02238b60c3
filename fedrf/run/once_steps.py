"""The three steps of ``fedrf-once`` on a site's own data. The commands, a run's messages and ``fit`` all lead here."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedrf.adaptation.few_labels import ModelSample
from fedrf.config import Config
from fedrf.data.formats.cells import natural
from fedrf.data.labels import Use
from fedrf.data.layout import Layout
from fedrf.data.moments import Moments
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Shards
from fedrf.data.sampling import sample_of
from fedrf.data.schema import spelling_notes
from fedrf.data.stream import Stream, recorded_labels
from fedrf.data.survey import Survey, survey
from fedrf.errors import InputError, gather, listing, quote
from fedrf.evaluation.priors import Priors
from fedrf.evaluation.scoring import Scores, score
from fedrf.model.backbones import check_backbone, image_size
from fedrf.model.network import frozen_copy
from fedrf.once.findings import TargetSample
from fedrf.once.fitting import NEIGHBOUR_ROWS, Linear, rows_for
from fedrf.once.invitation import Invitation, InvitationSettings, invite, invite_publicly
from fedrf.once.network import Embedding, OneRoundModel, frozen_backbone
from fedrf.once.privacy import Budget
from fedrf.once.private_summary import summarize_privately
from fedrf.once.released import as_version_1
from fedrf.once.solution import solve
from fedrf.once.summary import Summary, summarize
from fedrf.once.words import UNPINNED, rare_group_risks
from fedrf.run.results import Outcome
from fedrf.run.target_labels import Taught, learn_from_labels

_OWNER = "the invitation"

logger = logging.getLogger("fedrf")


def own_options(recipe: InvitationSettings, given: Mapping[str, Any], inherited: tuple[str, ...]) -> ReadOptions:
    """A site's reading flags, with those of the invitation where it gives none."""
    return ReadOptions(**{name: getattr(recipe.options, name) for name in inherited} | dict(given))


def _embedding(shards: Shards, config: Config, device: str, extractor: nn.Module | None, *, images: bool) -> Embedding:
    if extractor is not None:
        return Embedding(frozen_copy(extractor), device, shards.path)
    if not shards.first.numbers_classes:
        check_backbone(config, images=images)
    return Embedding(frozen_backbone(config) if images else None, device, shards.path)


def _check_weights(invitation: Invitation, embed: Embedding) -> list[str]:
    """Refuse a backbone with other weights than the invitation's, and warn if that does not say which."""
    if invitation.weights and invitation.weights != embed.weights:
        raise InputError(
            f"The weights of the backbone {quote(invitation.recipe.config.backbone)} here ({embed.weights[:8]}) are "
            f"not those of the invitation ({invitation.weights[:8]}). Use the same versions of torchvision and timm "
            "as the target, or a copy of its downloaded weights."
        )
    return [UNPINNED] if embed.weights and not invitation.weights else []


def summarize_files(
    invitation: Invitation,
    shards: Shards,
    name: str,
    device: str,
    *,
    extractor: nn.Module | None = None,
    budget: Budget | None = None,
    folds: bool = True,
) -> tuple[Summary, list[str]]:
    """A source's summary, and warnings for its owner."""
    layout, task = invitation.layout, invitation.task
    embed = _embedding(shards, invitation.recipe.config, device, extractor, images=bool(layout.image_size))
    notes = _check_weights(invitation, embed)
    if budget is not None:
        summary, own_notes = summarize_privately(invitation, shards, embed, name, budget)
        return summary, [*own_notes, *notes]
    columns, never = recorded_labels(shards, by_header=False) if task == "multilabel" else ([], [])
    stream = Stream(shards, replace(layout, classes=columns), _OWNER, Use.TRAIN, task=task)
    summary = replace(summarize(invitation, stream, embed, name, folds=folds), label_columns=bool(columns))
    return summary, [*stream.notes, *never, *notes, *(f"{name}: {risk}" for risk in rare_group_risks(summary))]


class _Sampled(NamedTuple):
    layout: Layout
    rows: Tensor
    total: int
    moments: Moments


class Target:
    """The target's data. Its labels are read only at the end, for the score or for ``--target-labels train``."""

    def __init__(
        self, name: str, shards: Shards, recipe: InvitationSettings, device: str, extractor: nn.Module | None = None
    ) -> None:
        self.name, self.shards, self.recipe = name, shards, recipe
        self._has_images = shards.columns is None and extractor is None
        self._embed = _embedding(shards, recipe.config, device, extractor, images=self._has_images)
        self._notes: list[str] = []
        self._rare_notes: list[str] = []
        self._survey: Survey | None = None
        self._sampled: _Sampled | None = None

    @property
    def notes(self) -> list[str]:
        """Warnings about its data."""
        return self._notes + self._rare_notes

    def _sample(self, layout: Layout) -> _Sampled:
        """Kept, since on images it costs a pass of the backbone."""
        if self._sampled is None or self._sampled.layout.brief() != layout.brief():
            stream = Stream(self.shards, layout, _OWNER, pads=False, repeats=self._survey is not None)
            rows = sample_of(self._embed(chunk.x) for chunk in stream)
            moments = self._survey.description.moments if self._survey else stream.columns.moments
            self._sampled = _Sampled(layout, rows, stream.rows, moments)
            self._notes += stream.notes
        return self._sampled

    @cached_property
    def _own_layout(self) -> Layout:
        """The layout of the target's own rows, with all their categories, however rare."""
        self._survey = survey(self.shards, Use.NONE)
        categories = {name: sorted(values, key=natural) for name, values in self._survey.description.categories.items()}
        self._notes += self._survey.notes + spelling_notes(categories)
        size = image_size(self.recipe.config.backbone) if self._has_images else 0
        return Layout.of(self.shards.columns or [], categories, size)

    @cached_property
    def invitation(self) -> Invitation:
        options, columns, ignored = self.recipe.options, self.shards.columns, self.shards.first.ignored
        if unknown := sorted({*options.categorical} - {*(columns or ()), *ignored}):
            raise InputError(f"--categorical names {listing(unknown)}, but the target has no such column.")
        if absent := sorted({*options.ignore} - ignored):
            self._notes.append(f"{self.shards.path}: --ignore names {listing(absent)}, which it does not have.")
        if self.recipe.ranges:
            if columns is None:
                raise InputError("--ranges is for columns. For images, invite with a folder of public ones.")
            return invite_publicly(self.recipe, columns)
        layout = self._own_layout
        invitation = invite(self.recipe, layout, self._sample(layout).rows, self._embed.weights)
        self._rare_notes = self._rare_categories(invitation)
        return invitation

    def _rare_categories(self, invitation: Invitation) -> list[str]:
        return gather(
            f"{self.shards.path}, column {quote(column)}: the invitation leaves out {len(rare):,} of its "
            f"{len(names):,} categories as too rare, such as {listing(rare, 3)}. They count as no category."
            for column, names in self._own_layout.categories.items()
            if (rare := [name for name in names if name not in invitation.layout.categories[column]])
        )

    def invitation_with(self, digest: str) -> Invitation | None:
        """The invitation that its rows give, today or under an earlier release, if that has this digest."""
        if self.invitation.digest == digest:
            return self.invitation
        if self.recipe.ranges:
            earlier = as_version_1(self.invitation, self.invitation.layout, None)
        else:
            earlier = as_version_1(self.invitation, self._own_layout, self._sample(self._own_layout).rows)
            self._rare_notes = self._rare_categories(earlier)
        return earlier if earlier.digest == digest else None

    def adapt(
        self, invitation: Invitation, summaries: Mapping[str, Summary], run: dict[str, Any], outputs: int | None = None
    ) -> Outcome:
        """``run`` has the ``traffic``, the ``warnings`` that are already told, and the target's own ``choices``."""
        choices = run.get("choices", {})
        config, task = replace(invitation.recipe.config, **choices), invitation.task
        unpinned = _check_weights(invitation, self._embed)
        _, rows, total, moments = self._sample(invitation.layout)
        target = TargetSample(self.name, rows, total, moments)
        head, classes, findings, first_warnings = solve(
            invitation, summaries, target, outputs, adapts=config.adapt != "never"
        )
        model = OneRoundModel(None, invitation.features, head, task)
        schema = replace(invitation.layout, classes=classes, moments=moments)
        trained_rows = None
        if config.target_labels == "train":
            taught = self._learn_from_labels(model, schema, rows)
            scores, trained_rows, findings["target_labels"] = taught.scores, taught.digests, taught.findings
        else:
            scores = self._score(model, schema, task)

        told = run["warnings"]
        own = [note for note in self.notes if not any(note in each for each in told)]
        warnings = list(dict.fromkeys([*own, *unpinned, *findings["warnings"], *scores.notes]))
        for note in [*first_warnings, *warnings]:
            logger.warning("%s", note)
        distances = list(findings["distances_before"].values())
        record = {"round": 1, "phase": "adapt", "answered": len(findings["rows"]), "source_loss": None}
        record |= {"target_loss": None, "mmd": float(np.mean(distances)) if distances else None}
        return Outcome(
            target=self.name,
            model=OneRoundModel(self._embed.frozen, invitation.features, Linear(model.weight, model.bias), task),
            config=config,
            schema=schema,
            options=self.shards.options,
            priors=Priors("sources", findings["source_mix"]) if task == "classification" else None,
            findings={"traffic": run["traffic"], **findings, "warnings": [*first_warnings, *told, *warnings]},
            history=[record | {"traffic": run["traffic"]}],
            scores=scores,
            settings=invitation.recipe.state() | choices | asdict(self.shards.options),
            read=self.shards.summary(schema.columns),
            device=torch.device("cpu"),
            shown=lambda: model(rows[: rows_for(len(classes), NEIGHBOUR_ROWS)]),
            trained_rows=trained_rows,
        )

    def _learn_from_labels(self, model: OneRoundModel, schema: Layout, sample: Tensor) -> Taught:
        """Correct the model's last layer, in place, by the target's labelled rows."""

        def read(x: Tensor) -> tuple[Tensor, Tensor]:
            rows = self._embed(x)
            return model.features(rows), model(rows)

        stream = Stream(self.shards, schema, _OWNER, Use.SCORE, task=model.task, repeats=True)
        rows = sample[: rows_for(len(schema.classes), NEIGHBOUR_ROWS)]
        at_large = ModelSample(model.features(rows), model(rows))
        taught = learn_from_labels(read, stream.labelled(), at_large, model.task, schema.classes, stream.labels.counts)
        model.weight += taught.correction.weights
        model.bias += taught.correction.bias
        return taught._replace(scores=taught.scores._replace(notes=[*stream.notes, *taught.scores.notes]))

    def _score(self, model: OneRoundModel, schema: Layout, task: str) -> Scores:
        if not self.shards.first.label:
            return Scores()
        stream = Stream(self.shards, schema, _OWNER, Use.SCORE, task=task, repeats=True)
        try:
            scores = score(
                lambda x: model(self._embed(x)), stream.labelled(), task, schema.classes, stream.labels.counts
            )
        except InputError as error:  # Labels that serve only the score must not cost the model.
            return Scores(notes=[f"The target is not scored: {error}"])
        return scores._replace(notes=[*stream.notes, *scores.notes]) if scores.values else scores
