"""What the losses as modules share."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._features.bandwidth import Bandwidth
from .._features.frequencies import Recipe
from .._features.module import FrequencyModule
from .._runtime.modes import eager, readable
from .advice import BandwidthWatch
from .dispatch import solve, trains
from .gradient_error import gradient_error
from .problem import LossSettings, Problem, pair_problem
from .ranks import Ranks


class Loss(FrequencyModule):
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
        """The loss between two samples.

        Args:
            x: ``(n, dim)``.
            y: ``(m, dim)``.
            x_weights: ``(n,)``, not negative. They are normalised to sum 1. By default they are equal.
            y_weights: ``(m,)``, likewise.
            x_labels: Classes ``(n,)``, or class probabilities ``(n, classes)``. The loss is then the mean of the MMD
                within each class, over the classes that both sides have.
            y_labels: The same for y. Both sides need labels, or neither.
            num_classes: Spares reading the largest label from the device, when both labels are classes.

        Returns:
            A float32 scalar, or float64 for float64 samples. It is NaN if a row of nonzero weight is not finite.

        Raises:
            ValueError: If shapes or devices differ, or a sample is empty. On a CPU, also for negative weights and for
                labels out of range, which elsewhere make the loss NaN.

        Examples:
            >>> import torch, fedrf_kernels as fk
            >>> x, y = torch.tensor([[0.0], [5.0]]), torch.tensor([[1.0], [5.0]])
            >>> fk.MMDLoss("energy")(x, y, x_labels=torch.tensor([0, 1]), y_labels=torch.tensor([0, 1]))
            tensor(1.)
        """
        return self._solve(self._problem(x, y, x_weights, y_weights, x_labels, y_labels, num_classes))

    def gradient_error(self, x: Tensor, y: Tensor, **options: Any) -> float:
        """How far this loss's gradient g lies from the exact one: ‖g − exact‖ / ‖exact‖, so 0.03 is 3% off.

        The exact gradient is computed for 128 rows of each side, which takes linear time. The bandwidth is held
        fixed. The loss's state, and the gradients of ``x`` and ``y``, stay as they are.

        Args:
            x: ``(n, dim)``.
            y: ``(m, dim)``.
            **options: Weights and labels, as for a call.

        Returns:
            The relative error, over the rows of both sides.

        Raises:
            ValueError: As for a call; and for a batch of sets, or a loss with a ``process_group``.

        Examples:
            >>> import torch, fedrf_kernels as fk
            >>> x, y = torch.randn(2000, 8), torch.randn(2000, 8) + 0.5
            >>> fk.MMDLoss(method="landmarks").gradient_error(x, y) < 0.03
            True
        """
        if self._ranks is not None:
            raise ValueError("gradient_error() needs all rows in one place. Use a loss without a process_group.")
        problem = pair_problem(x, y, **options, unbiased=self.unbiased)
        settings = self._settings(problem, self._estimator_for(problem), training=False)
        return gradient_error(problem, self.bandwidth, settings)

    def _problem(self, x: Tensor, y: Tensor, *others: Any) -> Problem:
        across_ranks = self._ranks is not None
        return pair_problem(
            x, y, *others, unbiased=self.unbiased, across_ranks=across_ranks, allow_sets=self._takes_sets
        )

    def _estimator_for(self, problem: Problem) -> str:
        return "random"

    def _choose(self, problem: Problem) -> str:
        """The same for a call that counts."""
        return self._estimator_for(problem)

    def _settings(self, problem: Problem, estimator: str, training: bool) -> LossSettings:
        """``training`` says whether this call counts as a step, which uses up a draw."""
        draws, device = self._frequencies, problem.x.device
        if estimator == "exact":
            return LossSettings(draws.recipe.kernel, self.unbiased)
        if estimator == "landmarks":
            return LossSettings(self.kernel, self.unbiased, estimator, key=draws.landmark_key(device, training))
        draw = draws.get(problem.x.shape[-1], device, training and trains(problem, self.bandwidth))
        return LossSettings(self.kernel, self.unbiased, estimator, draw, ranks=self._ranks)

    def _solve(self, problem: Problem) -> Tensor:
        bandwidth = self.bandwidth
        settings = self._settings(problem, self._choose(problem), self.training)
        self._watch.observe(problem, bandwidth, settings.kernel)
        value, median = solve(problem, bandwidth, settings)
        if median is not None and (readable(value) or eager(value.device)):
            vars(self)["last_bandwidth"] = median  # A module's own way to set an attribute takes microseconds.
        return value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            # The checkpoint is from before this loss joined its model. The loss stays as it is.
            state_dict = self.state_dict(prefix=prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)
