"""Losses against fixed data. Whatever that side alone decides is computed once."""

import copy
from collections.abc import Callable
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._features.bandwidth import Given, as_vector
from .._features.kernels import has_bandwidth
from .._features.random_features import RandomFeatures
from .._runtime.checks import check_device, check_tensor
from .._runtime.modes import lasting_tensors, no_autocast, result_dtype, widest_dtype
from .._sketch.function import centered_sketch, to_origin
from .advice import BandwidthWatch
from .base import Loss
from .choice import fixed_landmarks_pay
from .composed import loss_of_sketches
from .dispatch import TABLE, solve
from .fixed_side import FixedLandmarks, own_pairs
from .groups import make_groups, make_mix
from .pool import Pool
from .problem import Problem, pair_problem


class AgainstRows(nn.Module):
    """What ``MMDLoss.against`` returns for a tensor. Its ``state_dict`` is that of its loss, and holds no rows."""

    def __init__(self, loss: Loss, method: str, y: Tensor, y_weights: Tensor | None, y_labels: Tensor | None) -> None:
        super().__init__()
        self.loss = loss
        self.last_method: str | None = None
        self._watch = BandwidthWatch()
        self._within: Tensor | None = None
        self._landmarks: FixedLandmarks | None = None
        self.training = loss.training
        check_tensor("y", y)
        y_weights, y_labels = (each.detach() if isinstance(each, Tensor) else each for each in (y_weights, y_labels))
        # With y on both sides, the usual checks serve.
        self._fixed = pair_problem(y.detach(), y.detach(), None, y_weights, y_labels, y_labels, unbiased=loss.unbiased)
        self._sigmas = self._fixed_bandwidth()
        # Random features and the linear kernel visit no pairs, and a learned bandwidth changes all of them.
        if method == "random" or loss.num_frequencies or loss.kernel == "linear" or self._sigmas is None:
            return
        if method == "auto":
            pays = loss.kernel in TABLE["landmarks"].kernels and fixed_landmarks_pay(self._fixed)
            method = "landmarks" if pays else "exact"
        with lasting_tensors(), torch.no_grad(), no_autocast(y.device):
            settings = loss._settings(self._fixed, method, training=False)
            self._within = own_pairs(self._fixed, self._sigmas, settings)
            if method == "landmarks":
                self._landmarks = FixedLandmarks.of(self._fixed, self._sigmas, settings)

    def _fixed_bandwidth(self) -> Given | None:
        """None if it is learned."""
        bandwidth, y = self.loss.bandwidth, self._fixed.y
        if isinstance(bandwidth, str):
            alone = Problem(y, y[:0], self._fixed.y_weights)
            return float(Pool.of_problem(alone).median()) if has_bandwidth(self.loss.kernel) else 1.0
        if not isinstance(bandwidth, Tensor):
            return bandwidth
        if bandwidth.ndim == 2:
            raise ValueError("against() compares one set with the fixed rows, so it takes no bandwidths for each set.")
        return None if bandwidth.requires_grad else tuple(bandwidth.reshape(-1).tolist())

    @property
    def bandwidth(self) -> Given:
        """σ, or several. A median was taken among the fixed rows alone."""
        return self.loss.bandwidth if self._sigmas is None else self._sigmas  # type: ignore[return-value]

    def forward(self, x: Tensor, *, x_weights: Tensor | None = None, x_labels: Tensor | None = None) -> Tensor:
        """The loss between ``x`` ``(n, dim)`` and the fixed rows. The keywords are those of ``MMDLoss``."""
        problem = self._problem(x, x_weights, x_labels)
        if self._within is None:
            estimator = self.loss._estimator_for(problem)
        else:
            estimator = "exact" if self._landmarks is None else "landmarks"
            problem = problem._replace(y_within=pad(self._within, (0, problem.classes - len(self._within))))
        if torch.compiler.is_compiling() or estimator != self.last_method:
            self.last_method = estimator
        settings = self.loss._settings(problem, estimator, self.training)
        if self._landmarks is not None:
            return self._landmarks.loss(problem, self.bandwidth, settings, self._watch)
        problem = problem._replace(y=problem.y.to(problem.x.dtype))
        self._watch.observe(problem, self.bandwidth, settings.kernel)
        return solve(problem, self.bandwidth, settings)[0]

    def resample(self) -> None:
        """Draw fresh frequencies, if the loss has any."""
        self.loss.resample()

    def _problem(self, x: Tensor, x_weights: Tensor | None, x_labels: Tensor | None) -> Problem:
        """Its y keeps its dtype, since promoting it would copy all of it."""
        _, y, _, y_weights, _, y_labels, classes, *_ = self._fixed
        check_tensor("x", x)
        if x.shape[1:] != y.shape[1:]:
            raise ValueError(f"x has shape {tuple(x.shape)} and the fixed y {tuple(y.shape)}; their widths must agree.")
        check_device("x", x, "the fixed y", y)
        if isinstance(x_labels, Tensor) and y_labels is not None and y_labels.ndim == 1:
            if x_labels.ndim == 2:
                classes = max(classes, x_labels.shape[1])
            elif not x_labels.is_floating_point():  # Whatever classes y lacks count as one more.
                x_labels, classes = x_labels.long().clamp_max(classes), classes + 1
        few_labels = None if y_labels is None else y_labels[:2]
        checked = pair_problem(x, y[:2], x_weights, None, x_labels, few_labels, classes, unbiased=self.loss.unbiased)
        return checked._replace(y=y, y_weights=y_weights, y_labels=y_labels)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the fixed rows and their sums to another device. A cast changes neither."""
        device = fn(self._fixed.y[:0]).device
        y, y_weights, y_labels = (_moved(each, device) for each in self._fixed[1:6:2])
        self._fixed = self._fixed._replace(x=y, y=y, y_weights=y_weights, x_labels=y_labels, y_labels=y_labels)
        self._within, self._landmarks = _moved(self._within, device), _moved(self._landmarks, device)
        return super()._apply(fn, recurse)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        return value._make(_moved(each, device) for each in value)  # type: ignore[attr-defined]
    return value.to(device) if isinstance(value, Tensor) else value


@runtime_checkable
class StoredSketch(Protocol):
    """What a loss needs of ``fk.Sketch``."""

    features: RandomFeatures

    def _snapshot(self) -> tuple[Tensor, Tensor, float]:
        """The mean, Σw and Σw² of the weights, and what privacy noise adds to the mean's squared norm."""


class AgainstSketch(nn.Module):
    """What ``MMDLoss.against`` returns for a sketch. It keeps that sketch as it was at the time."""

    last_method = "random"

    def __init__(self, loss: Loss, method: str, sketch: StoredSketch) -> None:
        super().__init__()
        features = sketch.features
        if method not in ("auto", "random"):
            raise ValueError(f'A sketch has no rows, so it cannot serve method="{method}". Leave the method out.')
        differences = {
            "kernel": loss.kernel != features.kernel,
            "num_frequencies": loss.num_frequencies not in (0, features.num_frequencies),
            "bandwidth": not isinstance(loss.bandwidth, str)
            and _numbers(loss.bandwidth) != _numbers(features.bandwidth),
        }
        for name, differs in differences.items():
            if differs:
                ours, theirs = getattr(loss, name), getattr(features, name)
                raise ValueError(f"The sketch was made with {name}={theirs!r}, but this loss has {ours!r}.")
        self.features = copy.deepcopy(features)
        self.unbiased = loss.unbiased
        with lasting_tensors():
            self._mean, self._totals, self._noise = sketch._snapshot()

    @property
    def bandwidth(self) -> Given:
        return self.features.bandwidth  # type: ignore[return-value]

    def forward(self, x: Tensor, *, x_weights: Tensor | None = None) -> Tensor:
        """The loss between ``x`` ``(n, dim)`` and the sketch, less what privacy noise adds to it on average."""
        problem = pair_problem(x, x, x_weights, unbiased=self.unbiased).select(None)
        wide = widest_dtype(x.device)
        if x.device != self._mean.device or x.device != self.features._draw.tail.device:
            with lasting_tensors():
                self.features.to(x.device)
                self._mean, self._totals = self._mean.to(x.device, wide), self._totals.to(x.device, wide)
        self.features._check(x)
        groups = make_groups(problem)
        omega, scale = self.features._draw.omega, self.features._scale(wide)
        center = Pool.of(x, x_active=None if x_weights is None else groups.x.active[0]).sketch_center()
        sums = to_origin(centered_sketch(x, omega, groups.x.weights[0], scale, center), omega, scale, center)
        totals = torch.stack([groups.x.sums()[0, 0], self._totals])
        mix, nan_if_empty = make_mix(problem, totals[None, None], self.unbiased)
        means = torch.stack([sums[0] / mix.total[0, 0, 0], self._mean])
        value = loss_of_sketches(means[None, None], mix)[0] - mix.own[0, 0, 1] * self._noise
        return (value + nan_if_empty + groups.nan_if_invalid).to(result_dtype(x.dtype))


def _numbers(bandwidth: Any) -> list[float]:
    return as_vector(bandwidth, torch.float32, torch.device("cpu")).abs().flatten().tolist()
