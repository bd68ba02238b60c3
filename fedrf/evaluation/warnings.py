"""The warnings about a model that both families of methods give."""

LARGE_CHANGE = 0.25  # A warning says when adaptation changes more than this share of the target's predictions.
MOST_CLIENTS_COMPARED = 32  # A table of all pairs grows with the square, and a larger one is unreadable.


def change_notes(changed: float | None, way_out: str = "label a few rows") -> list[str]:
    """``changed`` is the share of the target's predictions that adaptation changed."""
    if changed is None or changed <= LARGE_CHANGE:
        return []
    return [
        f"Adaptation changed {changed:.0%} of the target's predictions. That may be a large gain or a large loss: "
        f"{way_out}."
    ]


def chance_note(where: str) -> str:
    return (
        f"The model is no better than chance on {where}. Do not use it: check that the labels belong to their rows, "
        "and add rows or columns that bear on them."
    )
