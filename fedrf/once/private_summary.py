"""A source's private summary: how its rows are read, which classes it may name, and what only its owner is told."""

from dataclasses import replace

import torch

from fedrf.data.formats.cells import class_key, class_name, is_missing, mostly_numbers, natural, value_name
from fedrf.data.labels import Use
from fedrf.data.options import MAX_CLASSES, PublicOptions, ReadOptions
from fedrf.data.reader import Shards
from fedrf.data.stream import Stream, recorded_labels
from fedrf.errors import InputError, listing
from fedrf.once import noisy_sums, privacy
from fedrf.once.basis import PrivateBasis
from fedrf.once.invitation import Invitation
from fedrf.once.privacy import Budget
from fedrf.once.summary import Embed, Summary, labelled_matrices


def public_options(options: ReadOptions, invitation: Invitation, budget: Budget) -> PublicOptions:
    """A site's options, with all that the invitation and the budget make public."""
    columns = invitation.layout.columns or None
    return PublicOptions.of(options, classes=budget.classes).expecting(columns, needs_label=True)


@torch.no_grad()
def summarize_privately(
    invitation: Invitation, shards: Shards, embed: Embed, name: str, budget: Budget
) -> tuple[Summary, list[str]]:
    """The summary, and warnings for its owner. Whatever options the ``shards`` have, nothing is guessed from rows."""
    shards = shards.under(public_options(shards.options, invitation, budget))
    features, task = invitation.features, invitation.task
    columns, never = recorded_labels(shards, by_header=True) if task == "multilabel" else ([], [])

    def stream_of(classes: list[str]) -> Stream:
        return Stream(shards, replace(invitation.layout, classes=classes), "the invitation", Use.TRAIN, task=task)

    rest = _with_classes(budget, task, columns, stream_of([]))
    stream = stream_of(list(rest.classes))
    classes = list(stream.labels.names)
    chunks = ((features(x), y) for x, y in labelled_matrices(stream, embed, len(classes)))
    basis = PrivateBasis(features)
    sums, noise = privacy.noisy_sums(chunks, basis, task, len(classes), rest)

    # From here on, the summary takes nothing but the noisy sums.
    rows, state = noisy_sums.stored(sums, basis, task, budget.label_range)
    summary = Summary(
        name=name,
        invitation=invitation.digest,
        recipe=invitation.recipe.state(),
        classes=classes,
        rows=rows,
        privacy={"epsilon": budget.epsilon, "delta": budget.delta, "noise": noise},
        sums=state,
        losses=None,
        label_columns=bool(columns),
    )
    return summary, [*stream.notes, *never, *_owners_notes(name, stream, summary, budget)]


def _with_classes(budget: Budget, task: str, columns: list[str], stream: Stream) -> Budget:
    """What is left of the budget, with the classes that a private summary may name. It may take a pass."""
    if task == "regression":
        if not budget.label_range:
            raise InputError("A private summary of a regression needs public bounds on its label: pass --label-range.")
        return budget
    if columns:  # The names of columns are no row's secret.
        named = [name for name in columns if name in budget.classes or not budget.classes]
        if not named:
            raise InputError(f"--classes names none of the labels' columns, {listing(columns)}.")
        return replace(budget, classes=tuple(sorted(named, key=natural)))
    if not budget.classes and task == "multilabel":
        raise InputError("A private summary of several labels needs their public names: pass --classes.")
    names = list(budget.classes)
    if not names:
        for _ in stream:
            pass
        budget = privacy.nameable_classes(stream.labels.counts, budget)
        names = list(budget.classes)
        if mostly_numbers(names):  # Among numbers, NA is a gap.
            names = [name for name in names if not is_missing(name)]
    by_key = {class_key(name): class_name(value_name(name)) for name in sorted(names)}
    if len(by_key) > MAX_CLASSES:
        raise InputError(f"There are {len(by_key):,} classes, and the limit is {MAX_CLASSES:,}.")
    return replace(budget, classes=tuple(sorted(by_key.values(), key=natural)))


def _owners_notes(name: str, stream: Stream, summary: Summary, budget: Budget) -> list[str]:
    """What the summary leaves out or clips."""
    notes, extremes, bounds = [], stream.labels.numbers.extremes, budget.label_range
    if bounds and extremes and (extremes[0] < bounds[0] or extremes[-1] > bounds[1]):
        notes.append(
            f"{name}: its labels run from {extremes[0]:g} to {extremes[-1]:g}, and are clipped to --label-range."
        )
    if unnamed := sorted(stream.labels.counts.keys() - set(summary.classes), key=natural):
        rows = sum(stream.labels.counts[each] for each in unnamed)
        notes.append(f"{name}: left out {listing(unnamed)}, of {rows:,} rows, which the summary may not name.")
    if budget.delta * stream.rows >= 1:
        notes.append(f"{name}: δ is not below 1 / {stream.rows:,} rows, and so promises little.")
    return notes
