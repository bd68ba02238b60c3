"""The losses as modules."""

import operator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._features.bandwidth import Bandwidth
from .._features.frequencies import Recipe, make_recipe
from .._features.kernels import has_random_features, parse_kernel
from .._features.module import FrequencyModule
from .._runtime.checks import check_count, check_tensor
from .._runtime.modes import eager
from .advice import BandwidthWatch
from .choice import METHODS, random_is_worth_it
from .evaluation import evaluate, evaluate_groups, evaluate_sets
from .pair import Batch, make_batch
from .ranks import Ranks
from .sets import check_groups, check_sets
from .settings import Settings


class _Loss(FrequencyModule):
    def __init__(
        self, recipe: Recipe, bandwidth: Bandwidth, unbiased: bool, process_group: "dist.ProcessGroup | None"
    ) -> None:
        super().__init__(recipe, bandwidth)
        self.unbiased = unbiased
        self.last_bandwidth: Tensor | None = None
        self._ranks = None if process_group is None else Ranks(process_group)
        self._watch = BandwidthWatch()

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        *,
        x_weights: Tensor | None = None,
        y_weights: Tensor | None = None,
        x_labels: Tensor | None = None,
        y_labels: Tensor | None = None,
        num_classes: int | None = None,
    ) -> Tensor:
        """The loss, a float32 scalar (float64 for float64 samples).

        Args:
            x: ``(n, dim)``.
            y: ``(m, dim)``.
            x_weights: ``(n,)``, not negative; normalised to sum 1. Likewise ``y_weights``.
            x_labels: Classes ``(n,)`` or class probabilities ``(n, classes)``. With ``y_labels``, the loss
                is the mean, over the classes that both sides have, of the MMD within each class.
            num_classes: Spares reading the largest label from the device when both labels are classes.
        """
        return self._loss(x, y, (x_weights, y_weights, x_labels, y_labels), num_classes)

    def _loss(self, x: Tensor, y: Tensor, factors: tuple[Tensor | None, ...], num_classes: int | None) -> Tensor:
        batch = self._batch(x, y, factors, num_classes)
        return self._noting(*evaluate(batch, self.bandwidth, self._settings(batch)))

    def _batch(self, x: Tensor, y: Tensor, factors: tuple[Tensor | None, ...], num_classes: int | None) -> Batch:
        a, b, c, d = factors
        return make_batch(x, y, a, b, c, d, num_classes, unbiased=self.unbiased, across_ranks=self._ranks is not None)

    def _takes_random(self, rows: int, dim: int) -> bool:
        return True

    def _settings(self, batch: Batch) -> Settings:
        x = batch.x
        self._watch.observe(batch, self.bandwidth, self.kernel)
        random = self._takes_random(x.shape[0] + batch.y.shape[0], x.shape[1])
        draw = self._frequencies.get(x.shape[1], x.device) if random else None
        return Settings(self.kernel, self.unbiased, draw, self._ranks)

    def _noting(self, value: Tensor, median: Tensor | None) -> Tensor:
        if median is not None and eager(value.device):
            vars(self)["last_bandwidth"] = median  # A module's own way to set an attribute takes microseconds.
        return value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            # The checkpoint is from before this loss joined its model. The loss stays as it is.
            state_dict = self.state_dict(prefix=prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class MMDLoss(_Loss):
    """The squared MMD, E k(x, x′) + E k(y, y′) − 2 E k(x, y): exact, or by orthogonal frequencies for many rows.

    Samples ``(batch, n, dim)`` and ``(batch, m, dim)`` give ``(batch,)`` losses. Weights and labels then have that
    leading dimension too.

    Args:
        kernel: ``"gaussian"`` (or ``"rbf"``), ``"laplacian"``, ``"matern32"``, ``"matern52"``,
            ``"rational_quadratic"``, ``"inverse_multiquadric"``, ``"energy"``, ``"linear"`` or ``"polynomial"``.
        method: ``"exact"``, ``"random"``, or ``"auto"`` for the exact loss until it is clearly the slower one.
        bandwidth: σ: a number; a list, whose kernels are averaged; a tensor, which is learned if it is an
            ``nn.Parameter``; or ``"median"``, found anew in each call. The last three kernels take 1 for that.
        unbiased: Leave out each row's similarity to itself. The estimate may then be negative.
        num_frequencies: N. By default 1024, or about four times the width if that is more.
        seed: Decides the frequencies, which are kept until ``resample()``.
        process_group: Compute the loss of the global batch of these ranks. That takes random features.

    Attributes:
        last_method: ``"exact"`` or ``"random"``: what the latest call took.
        last_bandwidth: The median found by the latest call that was not compiled or transformed.

    >>> import torch
    >>> loss = MMDLoss()
    >>> x, y = torch.randn(128, 16), torch.randn(100, 16)
    >>> bool(loss(x, y + 1) > loss(x, y)), loss.last_method
    (True, 'exact')
    """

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
        if method == "exact" and process_group is not None:
            raise ValueError('process_group needs random features: method="exact" needs all rows in one place.')
        kernel = parse_kernel(kernel, random=method == "random" or process_group is not None)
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
            num_groups: Says that they lie between 0 and this, which spares reading them from the device.
        """
        check_groups(x, groups)
        if num_groups is not None:
            check_count("num_groups", num_groups)
        if self._ranks is not None:
            raise ValueError("between() does not span a process_group. Use a loss without one.")
        return self._noting(*evaluate_groups(x, groups, num_groups, self.bandwidth, self._settings(Batch(x, x[:0]))))

    def extra_repr(self) -> str:
        return f"method={self.method!r}, {super().extra_repr()}".replace("num_frequencies=0, ", "")

    def _loss(self, x: Tensor, y: Tensor, factors: tuple[Tensor | None, ...], num_classes: int | None) -> Tensor:
        check_tensor("x", x)
        if x.ndim != 3:
            return super()._loss(x, y, factors, num_classes)
        check_sets(x, y, **dict(zip(("x_weights", "y_weights", "x_labels", "y_labels"), factors, strict=True)))

        def member(i: int) -> Batch:
            return self._batch(x[i], y[i], tuple(None if each is None else each[i] for each in factors), num_classes)

        first = member(0)
        sets = Batch(x.to(first.x.dtype), y.to(first.x.dtype), *factors)  # type: ignore[arg-type]
        return self._noting(*evaluate_sets(sets, member, self.bandwidth, self._settings(first)))

    def _takes_random(self, rows: int, dim: int) -> bool:
        random = self.method == "random" or self._ranks is not None
        # The Laplacian's random features have no usable gradient.
        if self.method == "auto" and not random and has_random_features(self.kernel) and self.kernel != "laplacian":
            dim = operator.index(dim)
            random = bool(random_is_worth_it(rows, dim, self._frequencies.recipe.count_for(dim)))
        self.last_method = "random" if random else "exact"
        return random


class RFMMDLoss(_Loss):
    """The squared MMD by random Fourier features, ‖sketch(x) − sketch(y)‖², in time linear in the rows.

    Args:
        num_frequencies: N. The error of the estimate falls as 1/√N.
        bandwidth: σ: a number; a list, whose kernels are averaged; a tensor, which is learned if it is
            an ``nn.Parameter``; or ``"median"``, found anew in each call. It can be assigned later.
        kernel: One of :class:`MMDLoss`'s first six, which have random features.
        sampling: ``"independent"`` or ``"orthogonal"``. The second is many times as fast on wide features on a
            CPU, and with N ≥ dim it halves the error of the gradient.
        unbiased: Leave out each row's similarity to itself. The estimate may then be negative. The
            biased one never is, but for samples of one distribution it averages (1/n + 1/m)(1 − E k).
        seed: Decides the frequencies, which are drawn at the first call and kept until ``resample()``.
        process_group: Compute the loss of the global batch of these ranks, with gradients for DDP to average.

    Attributes:
        last_bandwidth: The median found by the latest call that was not compiled or transformed.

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
