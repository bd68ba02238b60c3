"""Which of the exact loss and orthogonal frequencies ``method="auto"`` takes. Only shapes decide."""

from .._features.orthogonal import transform_layout

METHODS = ("auto", "exact", "random")


def random_is_worth_it(rows: int, dim: int, count: int) -> bool:
    """Whether the exact loss would take over 1.5 times as long, which is what being exact may cost.

    The terms are nanoseconds for a row, forward and backward, from ``python -m bench --suite choice``.
    """
    exact = rows * (0.45 + 0.016 * dim)
    random = count * (0.75 + 0.02 * dim) if transform_layout(count, dim) is None else 0.75 * count + 1.5 * dim
    return rows > 256 and exact > 1.5 * random
