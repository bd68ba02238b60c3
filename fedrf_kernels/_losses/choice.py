"""Which of the exact loss and orthogonal frequencies ``method="auto"`` takes. Only shapes decide."""

from .._features.orthogonal import transform_layout

METHODS = ("auto", "exact", "random")


def random_is_worth_it(rows: int, dim: int, count: int) -> bool:
    """Whether the exact loss would take over 1.5 times as long, which is what being exact may cost.

    The terms are nanoseconds, forward and backward, fitted to ``python -m bench --suite choice``.
    """
    per_row = count * (0.55 + 0.015 * dim) if transform_layout(count, dim) is None else 0.6 * count + 1.7 * dim
    return 2e6 + rows**2 * (0.75 + 0.0122 * dim) > 1.5 * (2.3e6 + rows * per_row)
