"""The losses as modules."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._features.bandwidth import Bandwidth, count_bands
from .._features.frequencies import make_recipe
from .._features.kernels import has_random_features, parse_kernel
from .against import AgainstRows, AgainstSketch, StoredSketch
from .base import Loss
from .choice import ALWAYS_EXACT, METHODS, landmarks_pay, random_features_pay
from .dispatch import TABLE
from .problem import Problem, groups_problem


class MMDLoss(Loss):
    """The squared MMD, E k(x, x′) + E k(y, y′) − 2 E k(x, y): exact for few rows, and by landmarks for many.

    Call it with samples ``(n, dim)`` and ``(m, dim)``. Samples ``(sets, n, dim)`` and ``(sets, m, dim)`` give
    ``(sets,)`` losses; weights and labels then have that leading dimension too.

    Args:
        kernel: ``"gaussian"`` (or ``"rbf"``), ``"laplacian"``, ``"matern32"``, ``"matern52"``,
            ``"rational_quadratic"``, ``"inverse_multiquadric"`` (or ``"imq"``), ``"energy"``, ``"linear"`` or
            ``"polynomial"``.
        method: ``"exact"`` takes quadratic time. ``"landmarks"`` is an unbiased estimate of its value and gradient in
            linear time. It draws afresh at each call in training mode, and always alike in evaluation mode.
            ``"random"`` takes orthogonal random frequencies, which are kept until ``resample()``. ``"auto"`` stays
            exact until landmarks are clearly faster; or random frequencies, if ``num_frequencies`` is given.
        bandwidth: σ: a number; a list, whose kernels are averaged; a tensor, which is learned if it is an
            ``nn.Parameter``; or ``"median"``, found anew in each call. The last three kernels take 1 for that.
            A tensor ``(sets, 1)`` or ``(sets, bands)`` gives each set its own. It can be assigned later.
        unbiased: Leave out each row's similarity to itself. The estimate may then be negative.
        num_frequencies: N, for random frequencies. By default 1024, or about four times the width if that is more.
        seed: Decides the landmarks' draws and the frequencies. Torch's own generator is never used.
        process_group: Compute the loss of the global batch of these ranks. That takes random frequencies.

    Attributes:
        last_method: ``"exact"``, ``"landmarks"`` or ``"random"``: what the latest call took.
        last_bandwidth: The median found by the latest call that was not compiled or transformed.

    Raises:
        ValueError: If the method cannot serve the kernel or the process group, or an option is out of range.

    Examples:
        >>> import torch
        >>> loss = MMDLoss()
        >>> x, y = torch.randn(128, 16), torch.randn(100, 16)
        >>> bool(loss(x, y + 1) > loss(x, y)), loss.last_method
        (True, 'exact')
    """

    _takes_sets = True

    def __init__(
        self,
        kernel: str = "gaussian",
        method: str = "auto",
        *,
        bandwidth: Bandwidth = "median",
        unbiased: bool = False,
        num_frequencies: int | None = None,
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")
        if process_group is not None and method != "auto" and not TABLE[method].spans_ranks:
            raise ValueError(f'process_group needs random features: method="{method}" needs all rows in one place.')
        kernel = parse_kernel(kernel, random=method == "random" or process_group is not None)
        if method == "landmarks" and kernel not in TABLE[method].kernels:
            raise ValueError(f'The kernel {kernel!r} is no function of the distance, so it needs method="exact".')
        if method == "landmarks" and num_frequencies is not None:
            raise ValueError('num_frequencies is for random features, and method="landmarks" has none.')
        recipe = make_recipe(1 if num_frequencies is None else num_frequencies, "gaussian", "orthogonal", seed)
        super().__init__(recipe._replace(size=num_frequencies or 0, kernel=kernel), bandwidth, unbiased, process_group)
        self.method = method
        self.last_method: str | None = None

    def between(self, x: Tensor, groups: Tensor, *, num_groups: int | None = None) -> Tensor:
        """The mean loss over all pairs of the groups that are present; 0 if there is no pair.

        One bandwidth serves all pairs. With ``unbiased``, a group of one row is left out.

        Args:
            x: ``(n, dim)``.
            groups: ``(n,)`` integers: each row's domain or batch.
            num_groups: Says that they lie from 0 to below this, which spares reading them from the device.

        Returns:
            A scalar, as for a call.

        Raises:
            ValueError: If ``groups`` are not one integer for each row, or the loss has a ``process_group``.

        Examples:
            >>> x = torch.tensor([[0.0], [1.0], [2.0]])
            >>> MMDLoss("energy").between(x, torch.arange(3))
            tensor(2.6667)
        """
        if self._ranks is not None:
            raise ValueError("between() does not span a process_group. Use a loss without one.")
        return self._solve(groups_problem(x, groups, num_groups))

    def against(
        self, y: Tensor | StoredSketch, y_weights: Tensor | None = None, y_labels: Tensor | None = None
    ) -> nn.Module:
        """A module that gives this loss between its argument x and fixed data, without redoing that data's own pairs.

        With landmarks, which ``"auto"`` takes for a few thousand rows a class, a step's time does not grow with y.
        Random frequencies and a learned bandwidth can keep nothing, and cost what a whole call does.

        Args:
            y: Rows ``(m, dim)``, which are neither copied nor differentiated, and must not change afterwards. A
                ``"median"`` bandwidth is taken once, among them alone. Or a ``Sketch``, private or not, whose
                own frequencies and bandwidth are then used.
            y_weights: ``(m,)``, for rows.
            y_labels: ``(m,)`` or ``(m, classes)``, for rows. Each call then needs ``x_labels``.

        Returns:
            A module, called as ``fixed(x, x_weights=None, x_labels=None)``. It has ``bandwidth`` and ``last_method``.

        Raises:
            ValueError: If the loss has a ``process_group``, or disagrees with a sketch's kernel or bandwidth.

        Examples:
            >>> fixed = MMDLoss().against(torch.randn(5000, 16))
            >>> x = torch.randn(100, 16)
            >>> bool(fixed(x + 1) > fixed(x))
            True
        """
        if self._ranks is not None:
            raise ValueError("against() does not span a process_group. Use a loss without one.")
        if not isinstance(y, StoredSketch):
            return AgainstRows(self, self.method, y, y_weights, y_labels)
        if y_weights is not None or y_labels is not None:
            raise ValueError("A sketch has no rows to weight or label. For classes, take one sketch and loss for each.")
        return AgainstSketch(self, self.method, y)

    def extra_repr(self) -> str:
        return f"method={self.method!r}, {super().extra_repr()}".replace("num_frequencies=0, ", "")

    def _choose(self, problem: Problem) -> str:
        estimator = self._estimator_for(problem)
        if torch.compiler.is_compiling() or estimator != self.last_method:
            self.last_method = estimator
        return estimator

    def _estimator_for(self, problem: Problem) -> str:
        if self._ranks is not None:
            return "random"
        if self.method != "auto":
            return self.method
        if problem.rows <= ALWAYS_EXACT:
            return "exact"
        count, kernel = self._frequencies.recipe[:2]
        if not count:
            pays = kernel in TABLE["landmarks"].kernels and landmarks_pay(problem, kernel, count_bands(self.bandwidth))
            return "landmarks" if pays else "exact"
        # The Laplacian's random features have no usable gradient.
        usable = has_random_features(kernel) and kernel != "laplacian"
        return "random" if usable and random_features_pay(problem, count) else "exact"

    def _frequency_state(self) -> dict[str, Tensor]:
        """Format version 3, which adds the number of steps that have drawn landmarks."""
        numbers = super()._frequency_state()["recipe"].tolist()
        return {"recipe": torch.tensor([3, *numbers[1:], self._frequencies.steps], dtype=torch.float64, device="cpu")}


class RFMMDLoss(Loss):
    """The squared MMD by random Fourier features, ‖sketch(x) − sketch(y)‖², in time linear in the rows.

    Call it as ``MMDLoss``, but with no batch of sets. It has ``forward``, ``gradient_error`` and ``resample`` as there.

    Args:
        num_frequencies: N. The error of the estimate falls as 1/√N.
        bandwidth: σ: a number; a list, whose kernels are averaged; a tensor, which is learned if it is
            an ``nn.Parameter``; or ``"median"``, found anew in each call. It can be assigned later.
        kernel: One of ``MMDLoss``'s first six, which have random features.
        sampling: ``"independent"`` or ``"orthogonal"``. The second is many times as fast on wide features on a
            CPU, and with N ≥ dim it halves the error of the gradient.
        unbiased: Leave out each row's similarity to itself. The estimate may then be negative. The
            biased one never is, but for samples of one distribution it averages (1/n + 1/m)(1 − E k).
        seed: Decides the frequencies, which are drawn at the first call and kept until ``resample()``.
        process_group: Compute the loss of the global batch of these ranks, with gradients for DDP to average.

    Attributes:
        last_bandwidth: The median found by the latest call that was not compiled or transformed.

    Raises:
        ValueError: If the kernel has no random features, or an option is out of range.

    Examples:
        >>> import torch
        >>> loss = RFMMDLoss()
        >>> x, y = torch.randn(128, 16), torch.randn(100, 16)
        >>> bool(loss(x, y + 1) > loss(x, y))
        True
        >>> loss.bandwidth = loss.last_bandwidth  # Fixed from here on.
    """

    def __init__(
        self,
        *,
        num_frequencies: int = 1024,
        bandwidth: Bandwidth = "median",
        kernel: str = "gaussian",
        sampling: str = "independent",
        unbiased: bool = False,
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(make_recipe(num_frequencies, kernel, sampling, seed), bandwidth, unbiased, process_group)
