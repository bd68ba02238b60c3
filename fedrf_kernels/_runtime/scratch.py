"""The cap on memory that a call uses beyond its inputs, outputs and gradients."""

ROW_ALIGNMENT = 64  # Rows are divided, and their phases kept, in multiples of the CPU kernel's widest tile.
_SMALLEST = 2**20
_limit = 256 * 2**20


def set_scratch_limit(num_bytes: int) -> int:
    """Cap the scratch memory of each call, whatever the number of rows.

    Three quarters may hold phases from the forward pass until the backward pass, which saves recomputing them. The rest
    is working space.

    Args:
        num_bytes: At least 1 MiB. Until it is set, the cap is 256 MiB.

    Returns:
        The previous cap.

    Raises:
        ValueError: If ``num_bytes`` is too small, or no whole number.

    Examples:
        >>> before = set_scratch_limit(2**24)
        >>> set_scratch_limit(before)
        16777216
    """
    global _limit
    if not isinstance(num_bytes, int) or num_bytes < _SMALLEST:
        raise ValueError(f"The scratch limit is a whole number of bytes, at least {_SMALLEST}; got {num_bytes!r}.")
    previous, _limit = _limit, num_bytes
    return previous


def working_bytes() -> int:
    return _limit // 4


def kept_bytes() -> int:
    return _limit - working_bytes()
