"""Other tools' MMD losses, with their own arguments and conventions.

Each is exact by default. ``num_frequencies=`` makes it linear in the rows through random features;
then ``sampling=`` and ``seed=`` choose them, ``resample()`` redraws them and ``process_group=``
spans the global batch.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._features.bandwidth import Given, parse_bandwidth
from ._losses.advice import BandwidthWatch
from ._losses.drop_in import DropIn
from ._losses.problem import Problem, check_samples, check_weights
from ._runtime.checks import check_count
from ._runtime.modes import capturing, lasting_tensors, result_dtype, transforming, widest_dtype

__all__ = ["GaussianKernel", "LMMDLoss", "MMDLoss", "MultipleKernelMaximumMeanDiscrepancy", "SamplesLoss"]


def _refuse(option: str, value: object, supported: str) -> None:
    raise ValueError(f"{option}={value!r} is not supported by fedrf; {supported}.")


class SamplesLoss(DropIn):
    """GeomLoss's ``SamplesLoss`` for its three kernels: half the biased squared MMD.

    Call it as ``loss(x, y)`` or ``loss(a, x, b, y)``, with samples ``(n, dim)`` and ``(m, dim)`` and weights ``(n,)``
    and ``(m,)``, which are not normalised. It returns a scalar, or ``(B,)`` if all have a leading batch dimension.
    ``p``, ``diameter``, ``scaling``, ``truncate``, ``cluster_scale``, ``debias``, ``verbose`` and ``backend`` have no
    effect: GeomLoss ignores them for these losses, or they only steer how it computes them.

    Args:
        loss: ``"gaussian"``, exp(−r²/2blur²); ``"laplacian"``, exp(−r/blur); or ``"energy"``, −r.
        blur: σ.
        num_frequencies: N, for random features in linear time. By default the loss is exact.
        sampling: ``"independent"`` or ``"orthogonal"``, for those.
        seed: Decides them.
        process_group: With them, compute the loss of the global batch of these ranks.

    Raises:
        ValueError: For any other loss, and for ``reach``, ``cost``, ``kernel`` and ``potentials``.

    Examples:
        >>> loss = SamplesLoss("gaussian", blur=1.0)
        >>> round(float(loss(torch.tensor([[0.0]]), torch.tensor([[1.0]]))), 6)
        0.393469
    """

    def __init__(
        self,
        loss: str = "sinkhorn",
        p: int = 2,
        blur: float = 0.05,
        reach: float | None = None,
        diameter: float | None = None,
        scaling: float = 0.5,
        truncate: float | None = 5,
        cost: object = None,
        kernel: object = None,
        cluster_scale: float | None = None,
        debias: bool = True,
        potentials: bool = False,
        verbose: bool = False,
        backend: str = "auto",
        *,
        num_frequencies: int | None = None,
        sampling: str = "independent",
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if loss not in ("gaussian", "laplacian", "energy"):
            _refuse("loss", loss, 'it has "gaussian", "laplacian" and "energy"')
        for option, value in (("reach", reach), ("cost", cost), ("kernel", kernel), ("potentials", potentials or None)):
            if value is not None:
                _refuse(option, value, "leave it out")
        if backend not in ("auto", "tensorized", "online", "multiscale"):
            _refuse("backend", backend, "leave it out")
        super().__init__(loss, num_frequencies, sampling, seed, process_group)
        self.loss, self.blur = loss, blur
        self._watch = BandwidthWatch()
        self._blur()

    def forward(self, *args: Tensor) -> Tensor:
        if len(args) not in (2, 4):
            raise ValueError(
                f"SamplesLoss takes (x, y) or (a, x, b, y), and no cluster labels; got {len(args)} arguments."
            )
        a, x, b, y = args if len(args) == 4 else (None, args[0], None, args[1])
        problem = self._problem(x, y, allow_sets=True)
        if a is not None and b is not None:
            a, b = (weights.squeeze(-1) if weights.ndim == x.ndim else weights for weights in (a, b))
            check_weights("a", a, x)
            check_weights("b", b, y)
            problem = problem._replace(x_weights=a, y_weights=b, mix="signed")
        blur = 1.0 if self.loss == "energy" else self._blur()
        self._watch.observe(problem, blur, self._kernel)
        return 0.5 * self._mmd(problem, blur)

    def _blur(self) -> Given:
        blur = parse_bandwidth(self.blur)
        if isinstance(blur, str):
            raise ValueError(f"blur must be a positive number; got {blur!r}.")
        return blur


class MMDLoss(DropIn):
    """DeepDA's ``MMDLoss``: the biased MMD of Σⱼ exp(−r² / (b · kernel_mulʲ)), with j centred on 0.

    Call it with samples ``(n, dim)`` and ``(m, dim)``. It returns a scalar.

    Args:
        kernel_type: ``"rbf"``, or ``"linear"`` for the squared distance between the means.
        kernel_mul: The ratio between neighbouring kernels' b.
        kernel_num: How many kernels are summed.
        fix_sigma: b, which DeepDA itself ignores. By default it is the detached mean of r² over distinct pooled rows.
        num_frequencies: N, for random features in linear time. By default the loss is exact.
        sampling: ``"independent"`` or ``"orthogonal"``, for those.
        seed: Decides them.
        process_group: With them, compute the loss of the global batch of these ranks.
        **kwargs: ``max_iter``, ``num_class``, ``loss_type`` and ``gamma`` are ignored. DeepDA's trainer passes them.

    Raises:
        ValueError: For an option that is unknown or out of range.

    Examples:
        >>> round(float(MMDLoss(kernel_num=1)(torch.tensor([[0.0]]), torch.tensor([[3.0]]))), 4)
        1.2642
    """

    def __init__(
        self,
        kernel_type: str = "rbf",
        kernel_mul: float = 2.0,
        kernel_num: int = 5,
        fix_sigma: float | None = None,
        *,
        num_frequencies: int | None = None,
        sampling: str = "independent",
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
        **kwargs: object,
    ) -> None:
        if kernel_type not in ("rbf", "linear") or (kernel_type == "linear" and num_frequencies is not None):
            _refuse("kernel_type", kernel_type, 'it has "rbf" and, without num_frequencies, "linear"')
        # DeepDA's trainer passes the same settings to each of its losses.
        for option in kwargs.keys() - {"max_iter", "num_class", "loss_type", "gamma"}:
            _refuse(option, kwargs[option], "leave it out")
        check_count("kernel_num", kernel_num)
        if not kernel_mul > 0 or (fix_sigma or 0) < 0:
            raise ValueError(f"kernel_mul and fix_sigma must be positive; got {kernel_mul} and {fix_sigma}.")
        super().__init__("gaussian", num_frequencies, sampling, seed, process_group)
        self.kernel_type = kernel_type
        self.kernel_mul = kernel_mul
        self.kernel_num = kernel_num
        self.fix_sigma = fix_sigma

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        problem = self._problem(source, target)
        if self.kernel_type == "linear":
            dtype = result_dtype(problem.x.dtype)
            return (problem.x.mean(0, dtype=dtype) - problem.y.mean(0, dtype=dtype)).square().sum()
        return self._summed_kernels(problem)

    def _summed_kernels(self, problem: Problem) -> Tensor:
        first, last = -(self.kernel_num // 2), (self.kernel_num - 1) // 2
        if self.fix_sigma:
            sigmas: Given = tuple((self.fix_sigma * self.kernel_mul**j / 2) ** 0.5 for j in range(first, last + 1))
        else:
            scatter, count = self._scatter(problem)
            powers = torch.logspace(
                first, last, self.kernel_num, self.kernel_mul, device=scatter.device, dtype=scatter.dtype
            )
            sigmas = (powers * (scatter / (count - 1))).sqrt()
        return self.kernel_num * self._mmd(problem, sigmas)


class LMMDLoss(MMDLoss):
    """DeepDA's ``LMMDLoss``: its ``MMDLoss`` within each class, times tanh(gamma · calls / 2 max_iter).

    Call it with samples ``(n, dim)`` and ``(m, dim)``, the source's classes ``(n,)`` and the target's probabilities
    ``(m, num_class)``. It returns ``(1,)``: the mean over the classes that are among the source's labels and among the
    target's most likely classes.

    Args:
        num_class: The number of classes.
        kernel_type: Only ``"rbf"``.
        kernel_mul: As for ``compat.MMDLoss``.
        kernel_num: Likewise.
        fix_sigma: Likewise.
        gamma: How steeply the schedule rises.
        max_iter: The calls after which it stops rising.
        **kwargs: The other keywords of ``compat.MMDLoss``.

    Raises:
        ValueError: For an option that is unknown or out of range.

    Examples:
        >>> loss = LMMDLoss(num_class=2)
        >>> batch = torch.randn(8, 4), torch.randn(8, 4), torch.arange(8) % 2, torch.rand(8, 2).softmax(1)
        >>> float(loss(*batch)), bool(loss(*batch) > 0)
        (0.0, True)
    """

    def __init__(
        self,
        num_class: int,
        kernel_type: str = "rbf",
        kernel_mul: float = 2.0,
        kernel_num: int = 5,
        fix_sigma: float | None = None,
        gamma: float = 1.0,
        max_iter: int = 1000,
        **kwargs: Any,
    ) -> None:
        if kernel_type != "rbf":
            _refuse("kernel_type", kernel_type, 'LMMDLoss has only "rbf"')
        check_count("num_class", num_class)
        super().__init__(kernel_type, kernel_mul, kernel_num, fix_sigma, **kwargs)
        self.num_class, self.gamma, self.max_iter = num_class, gamma, max_iter
        # A tensor that changes in place, on the samples' device, so that compiled and captured graphs follow it.
        self._iteration = torch.zeros((), dtype=torch.float64, device="cpu")

    @property
    def curr_iter(self) -> int:
        return int(self._iteration)

    @curr_iter.setter
    def curr_iter(self, value: int) -> None:
        self._iteration.fill_(value)

    def lamb(self) -> float:
        return math.tanh(self.gamma * self.curr_iter / self.max_iter / 2)

    def step(self) -> None:
        if transforming():  # torch.func lets nothing from outside change in place.
            self._iteration = (self._iteration + 1).clamp_max(self.max_iter)
        else:
            self._iteration.add_(1).clamp_max_(self.max_iter)

    def forward(self, source: Tensor, target: Tensor, source_label: Tensor, target_logits: Tensor) -> Tensor:  # type: ignore[override]
        problem = self._problem(
            source, target, x_labels=source_label, y_labels=target_logits.detach(), num_classes=self.num_class
        )
        problem = problem._replace(y_labels=self._among_likeliest(problem))
        if self._iteration.device != source.device and not source.is_meta:
            self._move_iteration(source.device)
        schedule = torch.tanh(self._iteration * (self.gamma / self.max_iter / 2))
        self.step()
        return self._summed_kernels(problem).reshape(1) * schedule

    def _among_likeliest(self, problem: Problem) -> Tensor:
        """The target's probabilities, with 0 for the classes that no row takes for its most likely."""
        probabilities = problem.y_labels
        assert probabilities is not None
        if probabilities.ndim == 1:
            return probabilities
        votes = (probabilities.argmax(1, keepdim=True) == torch.arange(self.num_class, device=problem.y.device)).sum(0)
        votes = votes if self._ranks is None else self._ranks.add(votes)
        return probabilities * (votes > 0)

    def _move_iteration(self, device: torch.device) -> None:
        if capturing(device):
            raise RuntimeError(
                "LMMDLoss cannot start its schedule while a CUDA graph is captured. Call it once before."
            )
        with nullcontext() if torch.compiler.is_compiling() else lasting_tensors():
            self._iteration = self._iteration.to(device, widest_dtype(device))


class GaussianKernel(nn.Module):
    """The settings of one of TLlib's kernels, exp(−r²/2σ²). It is not called itself.

    Args:
        sigma: σ, without running stats.
        track_running_stats: Whether σ² is ``alpha`` × the detached pooled mean of r², anew in each call.
        alpha: That factor.

    Raises:
        ValueError: If there is neither ``sigma`` nor running stats.

    Examples:
        >>> float(GaussianKernel(sigma=2.0, track_running_stats=False).sigma_square)
        4.0
    """

    def __init__(self, sigma: float | None = None, track_running_stats: bool = True, alpha: float = 1.0) -> None:
        super().__init__()
        if sigma is None and not track_running_stats:
            raise ValueError("GaussianKernel needs sigma when track_running_stats is False.")
        self.sigma_square = None if sigma is None else torch.tensor(sigma * sigma, dtype=torch.float64)
        self.track_running_stats, self.alpha = track_running_stats, alpha


class MultipleKernelMaximumMeanDiscrepancy(DropIn):
    """TLlib's MK-MMD: the unbiased MMD of the sum of ``kernels``, plus 2/(n − 1).

    Call it with two samples ``(n, dim)`` of equal size. It returns a scalar.

    Args:
        kernels: ``GaussianKernel`` objects, ours or TLlib's.
        linear: Whether each row meets only the next.
        num_frequencies: N, for random features in linear time. By default the loss is exact.
        sampling: ``"independent"`` or ``"orthogonal"``, for those.
        seed: Decides them.
        process_group: With them, compute the loss of the global batch of these ranks.

    Raises:
        ValueError: For other kernels, for ``linear`` with ``num_frequencies``, and in a call for unequal sizes.

    Examples:
        >>> loss = MultipleKernelMaximumMeanDiscrepancy([GaussianKernel(alpha=0.5), GaussianKernel(alpha=2.0)])
        >>> x, y = torch.randn(64, 4), torch.randn(64, 4)
        >>> bool(loss(x, y + 2) > loss(x, y))
        True
    """

    linear = False  # For instances that the first release pickled.

    def __init__(
        self,
        kernels: Sequence[Any],
        linear: bool = False,
        *,
        num_frequencies: int | None = None,
        sampling: str = "independent",
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if linear and num_frequencies is not None:
            _refuse("linear", linear, "it is another way to linear time than num_frequencies=, so leave one out")
        kernels = list(kernels)
        if not kernels or not all(type(kernel).__name__ == "GaussianKernel" for kernel in kernels):
            _refuse("kernels", kernels, "it takes a list of one or more GaussianKernel")
        super().__init__("gaussian", num_frequencies, sampling, seed, process_group)
        self.kernels, self.linear = kernels, linear
        self._fixed = [None if kernel.track_running_stats else float(kernel.sigma_square) for kernel in kernels]

    def forward(self, z_s: Tensor, z_t: Tensor) -> Tensor:
        z_s, z_t = check_samples(z_s, z_t)
        if z_s.shape[0] != z_t.shape[0]:
            raise ValueError(f"z_s has {z_s.shape[0]} rows and z_t has {z_t.shape[0]}; this loss needs equal sizes.")
        problem = self._problem(z_s, z_t, unbiased=True)
        scatter, count = self._scatter(problem)
        mean_square = 2 / count * scatter
        variances = [
            kernel.alpha * mean_square if fixed is None else torch.full_like(scatter, fixed)
            for kernel, fixed in zip(self.kernels, self._fixed, strict=True)
        ]
        if self.linear:
            value = _neighbours_mmd(problem.x, problem.y, torch.stack(variances))
        else:
            value = len(variances) * self._mmd(problem, torch.stack(variances).sqrt(), unbiased=True)
        return (value + 2 / (count / 2 - 1)).to(value.dtype)


def _neighbours_mmd(x: Tensor, y: Tensor, variances: Tensor) -> Tensor:
    """The mean of k(xᵢ, xᵢ₊₁) + k(yᵢ, yᵢ₊₁) − k(xᵢ, yᵢ₊₁) − k(yᵢ, xᵢ₊₁), summed over the Gaussian kernels."""
    sides = torch.stack([x, y]).to(variances.dtype)
    squares = (sides[:, None] - sides.roll(-1, 1)).square().sum(-1)
    means = torch.expm1(squares[..., None] / (-2 * variances)).sum(-1).mean(-1)
    return means.trace() - means.flip(0).trace()
