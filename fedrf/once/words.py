"""All that an invitation or a summary holds, in words for the person who must let it leave."""

from collections.abc import Iterator

from fedrf.config import SMALLEST_GROUP
from fedrf.errors import InputError, listing, quote
from fedrf.once.features import TableFeatures
from fedrf.once.invitation import Invitation, Recipe
from fedrf.once.summary import Summary

UNPINNED = "The invitation names its backbone, but not its weights. A site with others would give a wrong summary."
_ALL = 10**6
_PARTS = {
    "x": "the mean of each feature, which shows how each column is distributed and how common each category is",
    "y": "the mean of each label, which for a class is its share of the rows",
    "yy": "how much each label varies",
    "xy": "how each feature varies with each label, from which each class's mean and sketch follow",
    "xx": "how each pair of features varies together, like a cross-table of each pair of columns",
    "factor": "how each pair of features varies together, like a cross-table of each pair of columns",
    "counts": "the rows of each class",
    "means": "each class's mean row",
    "sketches": "each class's sketch: its mean of random Fourier features",
    "directions": "the main directions in which rows differ from their class's mean",
    "deviations": "how much each column varies within the classes",
    "moments": "each column's mean and standard deviation, unless it has under 20 values",
    "losses": "how well models fitted to two thirds of the rows predict the rest",
}


def _settings(recipe: Recipe) -> Iterator[str]:
    state = recipe.state()
    ranges = state.pop("ranges")
    shown = {name: listing(value, _ALL) if isinstance(value, tuple) else quote(value) for name, value in state.items()}
    yield (
        "The target's settings: "
        + ", ".join(f"{name.replace('_', '-')} {text or 'none'}" for name, text in shown.items())
        + "."
    )
    if ranges:
        yield "Its public ranges: " + "; ".join(f"{quote(name)} {values}" for name, values in ranges.items()) + "."


def of_invitation(invitation: Invitation) -> Iterator[str]:
    layout, features = invitation.layout, invitation.features
    yield f"Invitation {invitation.digest[:8]}: it asks each source for sums of {features.width:,} features."
    yield "It holds no label, no count of rows and no code."
    if invitation.recipe.ranges:
        yield "Of the target it reveals the names of its columns and its settings. No value comes from its rows."
    else:
        yield "What follows comes from the target's rows, and has no privacy guarantee."
    yield from _settings(invitation.recipe)
    if layout.image_size:
        yield f"Rows are a frozen backbone's features of images, at {layout.image_size} × {layout.image_size} pixels."
        yield f"Its weights must have the SHA-256 {invitation.weights}." if invitation.weights else UNPINNED
    elif not isinstance(features, TableFeatures):
        numbered = isinstance(layout.brief()["columns"], int)
        yield f"Columns: {f'numbered 0 to {features.width - 1}' if numbered else listing(layout.columns, _ALL)}."
    if not isinstance(features, TableFeatures):
        yield (
            f"For each of these {features.width:,}, a centre and a scale. Taken from rows, they are a mean and a "
            f"standard deviation{', of the square roots' * features.root}. --json lists them."
        )
        return
    if not invitation.recipe.ranges:
        yield "Each knot is a value that some row has, perhaps only one. Together they show the distribution."
        yield "Each category is one that several rows have. No value is linked to any other of its row."
    for name, column in zip(layout.numbers or map(str, range(len(features.columns))), features.columns, strict=True):
        knots = ", ".join(f"{knot:.10g}" for knot in column.knots) or "none, as it is empty"
        gaps = ", may have gaps" * column.gaps
        yield f"  {quote(name)}: centre {column.centre:.10g}, spread {column.spread:.4g}{gaps}; knots {knots}"
    for name, values in layout.categories.items():
        yield f"  {quote(name)}: categories {listing(values, _ALL) or 'none'}"


def of_summary(summary: Summary, origin: object) -> Iterator[str]:
    task, about = summary.recipe["task"], "about " * bool(summary.privacy)
    shard = f", a shard of {quote(summary.shard_of)}," * bool(summary.shard_of)
    yield f"Summary of {quote(summary.name)}{shard} for invitation {summary.invitation[:8]}."
    yield f"It holds sums over {about}{summary.rows:,} rows, and no list of rows, no id and no code."
    if summary.privacy:
        yield (
            f"It is differentially private for each row, with ε = {summary.privacy['epsilon']:g} and δ = "
            f"{summary.privacy['delta']:g}. That covers every number, the counts too, and which classes occur. Each "
            f"sum has noise with a standard deviation of {summary.noise**0.5:.3g}. A person with several rows has "
            "less protection, and another summary of the same rows spends ε and δ again."
        )
    else:
        yield (
            "It has NO privacy guarantee. Whoever knows a row may be able to tell whether it is among these, and a "
            "value or category that only one row has can give that row away. --epsilon and --delta prevent both."
        )
    if task != "regression":
        counts = (
            f"{quote(name)} {about}{count:,.0f}" for name, count in zip(summary.classes, summary.counts, strict=True)
        )
        yield f"Rows by {'class' if task == 'classification' else 'label'}: {', '.join(counts)}."
    if summary.label_columns:
        yield "Each of these labels has a column. The source has recorded no other."
    if small := summary.small_classes:
        yield f"Take care: {listing(small, _ALL)} have under {SMALLEST_GROUP} rows each, which their sums hardly hide."
    yield "Its numbers (--json lists them):"
    for name, value in summary.tensors.items():
        if (part := name.removesuffix("_units")) not in _PARTS:
            raise InputError(f"{origin} holds {quote(name)}, which is no part of a summary. Do not pass it on.")
        yield f"  {value.numel():>9,}  {_PARTS[part] if part == name else 'the units in which those are rounded'}"
    yield "The rest repeats the invitation."
    yield from _settings(Recipe.from_state(summary.recipe))
