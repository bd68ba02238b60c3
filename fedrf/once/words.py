"""All that an invitation or a summary holds, in words for the person who must let it leave. No name is cut short."""

from collections.abc import Iterable, Iterator

from fedrf.config import SMALLEST_GROUP
from fedrf.errors import InputError, listing, quote
from fedrf.once.features import Column, TableFeatures
from fedrf.once.invitation import Invitation, InvitationSettings
from fedrf.once.summary import Summary

UNPINNED = "The invitation names its backbone, but not its weights. A site with others would give a wrong summary."
_PAIRS = "how each pair of features varies together, like a cross-table of each pair of columns"
_PARTS = {
    "x": "the mean of each feature, which shows how each column is distributed and how common each category is",
    "y": "the mean of each label, which for a class is its share of the rows",
    "yy": "how much each label varies",
    "xy": "how each feature varies with each label, from which each class's mean follows",
    "xx": _PAIRS,
    "factor": _PAIRS,
    "gram": _PAIRS,
    "label_range": "the public bounds on the label",
    "counts": "the rows of each class",
    "means": "each class's mean row",
    "sketches": "each class's sketch: its mean of random Fourier features",
    "directions": "the main directions in which rows differ from their class's mean",
    "deviations": "how much each column varies within the classes",
    "moments": "each column's mean and standard deviation, unless it has under 20 values",
    "losses": "how well models fitted to two thirds of the rows predict the rest",
}


def whole(name: object) -> str:
    return f'"{name}"'


def all_of(names: Iterable[object]) -> str:
    return ", ".join(map(whole, names))


def _settings(recipe: InvitationSettings) -> Iterator[str]:
    state = recipe.state()
    ranges = state.pop("ranges")
    shown = {name: all_of(value) if isinstance(value, tuple) else whole(value) for name, value in state.items()}
    settings = ", ".join(f"{name.replace('_', '-')} {text or 'none'}" for name, text in shown.items())
    yield f"The target's settings: {settings}."
    if ranges:
        yield "Its public ranges: " + "; ".join(f"{whole(name)} {values}" for name, values in ranges.items()) + "."


def of_invitation(invitation: Invitation, version: int) -> Iterator[str]:
    layout, features = invitation.layout, invitation.features
    yield f"Invitation {invitation.digest[:8]}: it asks each source for sums of {features.width:,} features."
    yield "It holds no label, no count of rows and no code."
    if not invitation.recipe.ranges:
        yield "What follows comes from the target's rows, and has no privacy guarantee."
        yield from _risks_of_invitation(invitation)
    elif version > 1:
        yield "Of the target it reveals the names of its columns and its settings. No value comes from its rows."
    else:
        yield (
            "Take care: an earlier release wrote it, which could take the names of columns from the rows. They may be "
            "the first row of a file without a header, the keys of one JSON line, or libsvm's largest index. "
            "Check them below, or invite anew. All else is from the public ranges."
        )
    yield from _settings(invitation.recipe)
    if layout.image_size:
        yield f"Rows are a frozen backbone's features of images, at {layout.image_size} × {layout.image_size} pixels."
        yield f"Its weights must have the SHA-256 {invitation.weights}." if invitation.weights else UNPINNED
    elif not isinstance(features, TableFeatures):
        is_numbered = isinstance(layout.brief()["columns"], int)
        yield f"Columns: {f'numbered 0 to {features.width - 1}' if is_numbered else all_of(layout.columns)}."
    if not isinstance(features, TableFeatures):
        roots = ", of the square roots" if features.root else ""
        yield (
            f"For each of these {features.width:,}, a centre and a scale. Taken from rows, they are a mean and a "
            f"standard deviation{roots}. --json lists them."
        )
        return
    for name, column in zip(layout.numbers or map(str, range(len(features.columns))), features.columns, strict=True):
        yield f"  {whole(name)}: {_of_column(column)}"
    for name, values in layout.categories.items():
        yield f"  {whole(name)}: categories {all_of(values) or 'none'}"


def _of_column(column: Column) -> str:
    knots = ", ".join(f"{knot:.15g}" for knot in column.knots) or "none, as it is empty"
    gaps = ", may have gaps" if column.gaps else ""
    return f"centre {column.centre:.15g}, spread {column.spread:.4g}{gaps}; knots {knots}"


def _risks_of_invitation(invitation: Invitation) -> Iterator[str]:
    features = invitation.features
    if isinstance(features, TableFeatures):
        is_one_row = bool(features.columns) and all(len(column.knots) <= 1 for column in features.columns)
        yield "Each knot is a value that some row has, perhaps only one. Together they show the distribution."
        yield "Each category is one that two rows or more have."
    else:
        is_one_row = bool((features.gain == 1).all())
    if is_one_row:
        yield "Take care: no column varies, so the values below are a whole row of the target."
    else:
        yield "If the target has few rows, or its columns rise together, whole rows can be pieced together from this."


def rare_group_risks(summary: Summary) -> Iterator[str]:
    if small := summary.small_classes:
        yield f"the sums of {listing(small)} are of under {SMALLEST_GROUP} rows each, and say much of them."
    if common := summary.nearly_universal:
        yield (
            f"under {SMALLEST_GROUP} rows lack the label {listing(common)}. Its sums, taken from those of all the "
            "rows, say much of these."
        )


def membership_risks(summary: Summary) -> Iterator[str]:
    """Rows that span fewer directions than the summary holds can be told from all others."""
    if summary.privacy:
        return
    if "factor_units" in summary.sums:
        width = len(summary.sums["factor_units"])
        is_spanned = summary.rows <= width
    elif "directions" in summary.sums:
        directions, width = summary.sums["directions"].shape
        is_spanned = summary.rows - len(summary.classes) <= min(directions, width - 1)
    else:
        return
    if is_spanned:
        yield (
            f"it has fewer rows ({summary.rows:,}) than features ({width:,}), so whoever knows a row can tell for "
            "certain whether it is a member. --epsilon and --delta prevent that."
        )
    elif summary.rows <= width:
        yield f"it has fewer rows ({summary.rows:,}) than columns, so whoever knows a row can likely tell a member."


def _guarantee(summary: Summary) -> str:
    if not summary.privacy:
        return (
            "It has NO privacy guarantee. Whoever knows a row may be able to tell whether it is among these, and a "
            "value or category that only one row has can give that row away. --epsilon and --delta prevent both."
        )
    budget = f"ε = {summary.privacy['epsilon']:g} and δ = {summary.privacy['delta']:g}"
    if summary.written_as == 1:
        return (
            f"Its sums have the noise for {budget}. Take care: an earlier release wrote it, and the guarantee may not "
            "hold for the whole file. One row could change how all others were read (the decimal mark, an image's bit "
            "depth, the folder level of the classes) or whether the file was written, and the sums may show that. "
            "Unless the classes were given, the true δ is also larger. A new summary has none of these faults, but "
            "spends ε and δ again."
        )
    return (
        f"It is differentially private for each row, with {budget}. That covers every number, the counts too, and "
        "which classes and which sums occur. A person with several rows has less protection, and another summary of "
        "the same rows spends ε and δ again."
    )


def of_summary(summary: Summary, origin: object) -> Iterator[str]:
    task = summary.recipe["task"]
    about = "about " if summary.privacy else ""
    shard = f", a shard of {whole(summary.shard_of)}," if summary.shard_of else ""
    yield f"Summary of {whole(summary.name)}{shard} for invitation {summary.invitation}."
    yield f"It holds sums over {about}{summary.rows:,} rows, and no list of rows, no id and no code."
    yield _guarantee(summary)
    for risk in (*membership_risks(summary), *rare_group_risks(summary)):
        yield f"Take care: {risk}"
    if task != "regression":
        counts = (
            f"{whole(name)} {about}{count:,.0f}" for name, count in zip(summary.classes, summary.counts, strict=True)
        )
        yield f"Rows by {'class' if task == 'classification' else 'label'}: {', '.join(counts)}."
    if summary.label_columns:
        yield "Each of these labels has a column. The source has recorded no other."
    yield "Its numbers (--json lists them):"
    for name, value in summary.tensors.items():
        if (part := name.removesuffix("_units")) not in _PARTS:
            raise InputError(f"{origin} holds {quote(name)}, which is no part of a summary. Do not pass it on.")
        yield f"  {value.numel():>9,}  {_PARTS[part] if part == name else 'the units in which those are rounded'}"
    yield "The rest repeats the invitation."
    yield from _settings(InvitationSettings.from_state(summary.recipe))
