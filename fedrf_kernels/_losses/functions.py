"""The losses as functions."""

import torch.distributed as dist
from torch import Tensor

from .._features.bandwidth import Bandwidth, parse_bandwidth
from .._features.frequencies import make_recipe, shared_draw
from .._features.kernels import parse_kernel
from .advice import count_training_step, watch_call
from .dispatch import solve, trains
from .problem import LossSettings, pair_problem
from .ranks import Ranks


def rf_mmd(
    x: Tensor,
    y: Tensor,
    *,
    num_frequencies: int = 1024,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    sampling: str = "independent",
    unbiased: bool = False,
    seed: int = 0,
    process_group: "dist.ProcessGroup | None" = None,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    x_labels: Tensor | None = None,
    y_labels: Tensor | None = None,
    num_classes: int | None = None,
) -> Tensor:
    """The squared MMD by random Fourier features, ‖sketch(x) − sketch(y)‖²: ``RFMMDLoss`` as a function.

    The latest few sets of frequencies are cached. For training, pass another ``seed`` at each step.

    Args:
        x: ``(n, dim)``.
        y: ``(m, dim)``.
        num_frequencies: N. The error falls as 1/√N.
        bandwidth: σ: a number, a list, a tensor or ``"median"``, as for ``MMDLoss``.
        kernel: One of ``MMDLoss``'s first six, which have random features.
        sampling: ``"independent"`` or ``"orthogonal"``.
        unbiased: Leave out each row's similarity to itself.
        seed: Decides the frequencies.
        process_group: Compute the loss of the global batch of these ranks.
        x_weights: ``(n,)``, not negative. They are normalised to sum 1.
        y_weights: ``(m,)``, likewise.
        x_labels: Classes ``(n,)`` or probabilities ``(n, classes)``, for the mean of the MMD within each class.
        y_labels: The same for y.
        num_classes: Spares reading the largest label from the device.

    Returns:
        A float32 scalar, or float64 for float64 samples.

    Raises:
        ValueError: As for ``RFMMDLoss`` and a call of it.

    Examples:
        >>> import torch
        >>> x = torch.randn(50, 4)
        >>> bool(rf_mmd(x, x) < 1e-12)
        True
    """
    recipe = make_recipe(num_frequencies, kernel, sampling, seed)
    ranks = None if process_group is None else Ranks(process_group)
    problem = pair_problem(
        x, y, x_weights, y_weights, x_labels, y_labels, num_classes, unbiased=unbiased, across_ranks=ranks is not None
    )
    sigma = parse_bandwidth(bandwidth)
    watch_call("rf_mmd", problem, sigma, recipe.kernel)
    if trains(problem, sigma):
        count_training_step(recipe, x)
    draw = shared_draw(recipe, x.shape[1], x.device)
    return solve(problem, sigma, LossSettings(recipe.kernel, unbiased, "random", draw, ranks=ranks))[0]


def mmd(
    x: Tensor,
    y: Tensor,
    *,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    unbiased: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    x_labels: Tensor | None = None,
    y_labels: Tensor | None = None,
    num_classes: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The exact squared MMD, E k(x, x′) + E k(y, y′) − 2 E k(x, y), without storing the kernel matrix.

    Its time is quadratic in the rows.

    Args:
        x: ``(n, dim)``.
        y: ``(m, dim)``.
        bandwidth: σ: a number, a list, a tensor or ``"median"``, as for ``MMDLoss``.
        kernel: Any of ``MMDLoss``'s.
        unbiased: Leave out each row's similarity to itself. The estimate may then be negative.
        x_weights: ``(n,)``, not negative. They are normalised to sum 1.
        y_weights: ``(m,)``, likewise.
        x_labels: Classes ``(n,)`` or probabilities ``(n, classes)``, for the mean of the MMD within each class.
        y_labels: The same for y.
        num_classes: Spares reading the largest label from the device.
        backend: ``"auto"``, ``"triton"``, ``"cpp"`` or ``"reference"``.

    Returns:
        A float32 scalar, or float64 for float64 samples.

    Raises:
        ValueError: As for ``MMDLoss`` and a call of it.

    Examples:
        >>> import torch
        >>> round(float(mmd(torch.tensor([[0.0]]), torch.tensor([[1.0]]), bandwidth=1.0)), 6)
        0.786939
    """
    kernel = parse_kernel(kernel)
    problem = pair_problem(x, y, x_weights, y_weights, x_labels, y_labels, num_classes, unbiased=unbiased)
    sigma = parse_bandwidth(bandwidth)
    watch_call("mmd", problem, sigma, kernel)
    return solve(problem, sigma, LossSettings(kernel, unbiased, backend=backend))[0]
