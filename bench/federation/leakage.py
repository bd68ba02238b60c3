"""What a sketch of k rows gives away to someone who knows the frequencies, the extractor and similar public rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import Bounds, linear_sum_assignment, minimize
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.utils.data import TensorDataset

import fedrf
import fedrf_kernels as fk
from bench.federation.growth import made_up
from fedrf.federation.sketches import random_features

SIZES = (1, 3, 10, 20, 30, 100)
STEPS = 1500
DELTA = 1e-6


@dataclass(frozen=True)
class Setting:
    """A kind of sketch, with the rows that it may hold and other rows of the same population."""

    name: str
    private: Tensor
    public: Tensor
    random: fk.RandomFeatures
    embed: Callable[[Tensor], Tensor] = torch.clone

    @property
    def spread(self) -> Tensor:
        """The unit of each column: its range among the public rows."""
        span = self.public.amax(0) - self.public.amin(0)
        return torch.where(span > 0, span, 1)

    def sketch(self, x: Tensor) -> Tensor:
        return self.random.sketch(self.embed(x))


def _halves(x: Any, y: Any) -> tuple[TensorDataset, TensorDataset]:
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(x, dtype=torch.float32)[order], torch.tensor(y)[order]
    return TensorDataset(x[::2], y[::2]), TensorDataset(x[1::2], y[1::2])


def pixels() -> Setting:
    """``fedrf sketch`` of scikit-learn's 8 × 8 digits."""
    private, public = (half.tensors[0] for half in _halves(*load_digits(return_X_y=True)))
    random = fk.RandomFeatures(64, bandwidth=float(fk.median_bandwidth(public)))
    return Setting("file, 64 pixels", private, public, random)


def trained(name: str, x: Any, y: Any) -> Setting:
    """A training message. The extractor has seen only the public rows, so all that leaks comes from the sketch."""
    private, public = _halves(x, y)
    config = fedrf.Config(method="source-only", device="cpu")
    model: Any = fedrf.fit({"source": public, "target": public}, target="target", config=config).model
    return Setting(
        name, private.tensors[0], public.tensors[0], random_features(config), model.requires_grad_(False).features
    )


def settings() -> Iterator[Setting]:
    yield pixels()
    yield trained("training, 64 pixels", *load_digits(return_X_y=True))
    x, y = load_breast_cancer(return_X_y=True)
    yield trained("training, 10 columns", x[:, :10], y)


def reconstruct(setting: Setting, sketch: Tensor, size: int, steps: int = STEPS) -> Tensor:
    """Rows with this sketch: start from the public ones that explain it best, and descend on the squared gap."""
    features = setting.random.transform(setting.embed(setting.public))
    chosen: list[int] = []
    residual = size * (sketch - features.mean(0))
    features = features - features.mean(0)
    for _ in range(size):
        chosen.append(int((2 * features @ residual - features.square().sum(1)).argmax()))
        residual = residual - features[chosen[-1]]

    def gap(flat: Any) -> tuple[float, Any]:
        x = torch.tensor(flat, dtype=torch.float32, requires_grad=True)
        loss = (size * (setting.sketch(x.view(size, -1) * setting.spread) - sketch)).square().sum()
        return loss.item(), torch.autograd.grad(loss, x)[0].double().numpy()

    scaled = setting.public / setting.spread
    start = scaled[chosen] + 0.01 * torch.randn(size, scaled.shape[1])
    bounds = Bounds(scaled.amin(0).repeat(size).numpy(), scaled.amax(0).repeat(size).numpy())
    options = {"maxiter": steps, "ftol": 0, "gtol": 0}
    found = minimize(gap, start.flatten().numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return torch.tensor(found.x, dtype=torch.float32).view(size, -1) * setting.spread


def match(setting: Setting, rows: Tensor, guesses: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's guess, and whether it is closer than half the distance to the nearest of all public rows."""
    spread = setting.spread
    distances = torch.cdist(rows / spread, guesses / spread)
    mine, theirs = linear_sum_assignment(distances)
    nearest = torch.cdist(rows / spread, setting.public / spread).amin(1)
    return guesses[theirs], distances[mine, theirs] < nearest / 2


def recovered_share(setting: Setting, size: int, trials: int) -> float:
    hits = []
    for _ in range(trials):
        rows = setting.private[torch.randperm(len(setting.private))[:size]]
        hits.append(match(setting, rows, reconstruct(setting, setting.sketch(rows), size))[1])
    return float(torch.cat(hits).float().mean())


def membership_auroc(
    setting: Setting, size: int, trials: int, release: Callable[[Tensor], Tensor] | None = None
) -> float:
    """How well a known row is told to be in or out of a sketch: 0.5 is a coin's toss.

    The score is the row's correlation with the sketch, after whitening both with the public rows' covariance.
    """
    public, private = (setting.random.transform(setting.embed(x)).double() for x in (setting.public, setting.private))
    mean, covariance = public.mean(0), public.T.cov()
    ridge = 0.01 * covariance.diagonal().mean() * torch.eye(len(mean))
    probes = torch.linalg.solve(covariance + ridge, (private - mean).T).T
    probes /= ((private - mean) * probes).sum(1, keepdim=True)
    inside: list[bool] = []
    scores: list[float] = []
    for _ in range(trials):
        chosen = torch.randperm(len(private))[: 2 * size]
        sketch = (release or setting.sketch)(setting.private[chosen[:size]])
        scores += (probes[chosen] @ (sketch.double() - mean)).tolist()
        inside += [True] * size + [False] * size
    return float(roc_auc_score(inside, scores))


def private_release(setting: Setting, epsilon: float) -> Callable[[Tensor], Tensor]:
    return lambda rows: fk.Sketch(setting.random).update(rows).privatize(epsilon=epsilon, delta=DELTA).mean


def measure() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for setting in settings():
        for size in SIZES:
            trials = max(2, min(10, 100 // size))
            yield {
                "sketch": setting.name,
                "rows": size,
                "trials": trials,
                "rebuilt": round(recovered_share(setting, size, trials), 3),
                "membership_auroc": round(membership_auroc(setting, size, max(20, 1000 // size)), 3),
            }


def measure_privacy() -> Iterator[dict[str, Any]]:
    """What the noise hides, and how far it moves the distance between two sketches of 10,000 rows."""
    torch.manual_seed(0)
    setting = pixels()
    sides = [fk.Sketch(setting.random).update(made_up(10_000, client).x * 8) for client in (0, 1)]
    for epsilon in (1, 8):
        distances = torch.tensor(
            [fk.Sketch.distance(*(side.privatize(epsilon=epsilon, delta=DELTA) for side in sides)) for _ in range(30)]
        )
        yield {
            "epsilon": epsilon,
            "membership_auroc_100_rows": round(
                membership_auroc(setting, 100, 30, private_release(setting, epsilon)), 3
            ),
            "true_distance": round(sides[0].distance(sides[1]), 5),
            "mean_distance": round(float(distances.mean()), 5),
            "deviation": round(float(distances.std()), 5),
            "noise_removed": round(
                4 * setting.random.num_frequencies * sides[0].privatize(epsilon=epsilon, delta=DELTA).noise_variance, 5
            ),
        }
