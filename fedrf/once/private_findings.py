"""What the target is told of private sources: their guarantee, what their noise has cost, and what went unchecked."""

from collections.abc import Mapping, Sequence

from fedrf.errors import listing
from fedrf.once.features import TableFeatures
from fedrf.once.findings import Source
from fedrf.once.invitation import Invitation

SWAMPED = 0.5  # A model is swamped if the noise has left less than this share of what its sources know.
_WAY_OUT = "Ask the sources for a larger --epsilon or more rows, or invite with fewer columns"


def weakest_promise(promises: list[dict[str, float] | None]) -> dict[str, float] | None:
    """Shards share no row, so a source has the weakest of their guarantees."""
    kept = [promise for promise in promises if promise]
    return {key: max(each[key] for each in kept) for key in ("epsilon", "delta")} if kept == promises else None


def noise_notes(kept: float, classes: Sequence[str], task: str) -> list[str]:
    if task == "classification" and len(classes) == 1:
        return [
            f"Privacy noise has left the sources only the class {listing(classes)} to name, so the model is of no use. "
            "Have them list their classes in --classes."
        ]
    if kept >= SWAMPED:
        return []
    left = f"only about {kept:.0%}" if kept >= 0.01 else "nothing that can be told from chance"
    return [
        f"Privacy noise has swamped the model: of what the sources' rows could teach it, {left} is left. "
        f"Use it only after a score on labelled rows. {_WAY_OUT}."
    ]


def skipped_checks(invitation: Invitation, sources: Mapping[str, Source]) -> list[str]:
    """A sentence that names the checks which privacy noise would swamp, if any source has some."""
    private = sorted(name for name, source in sources.items() if source.sums.noise)
    if not private:
        return []
    checks = ["distance to the target", "rows shared with another source"]
    if invitation.layout.columns:
        checks.append("shifted columns and their units")
    if invitation.layout.categories:
        checks.append("categories that no source has")
    if invitation.task == "regression":
        checks.append("the label's unit")
    if isinstance(invitation.features, TableFeatures):
        checks.append("the score on a source left out, against chance")
    return [f"Not checked for the private {listing(private)}: {'; '.join(checks)}."]
