"""The sums of wide rows: each class's mean and sketch, and the scatter of rows about their class's mean."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf.once.features import VectorFeatures
from fedrf.once.packing import NOISE_DEVIATIONS, TOLERANCE, pack_rows, pick, require, rows_in, tensor_in

MOST_BYTES = 1_450_000  # Of a summary's sums. It leaves 50 kB of 1.5 MB to names and settings.
FEWEST_DIRECTIONS = 16  # So many are sent however large the rest is. Earlier releases sent no more.
DENSE_WIDTH = 4096  # Up to this width, a matrix of width × width is cheap to hold and to factor.
WEAKEST_DIRECTION = 0.1  # A direction with less than this share of the mean variance is lost in the shrinkage.
SIDE_WEIGHT = 0.3  # Counts and sketches are scaled by this before privacy noise is added, so the means get less of it.


@dataclass(frozen=True)
class VectorSums:
    """The scatter within classes, Σ (x − x̄_c)(x − x̄_c)ᵀ, is kept as a factor and a diagonal.

    Attributes:
        counts: Rows by class.
        means: ``(classes, width)``. With many classes they take most of the memory, and so are float32.
        sketches: ``(classes, 2N)``.
        directions: ``(k, width)``, with directionsᵀ · directions no larger than the scatter. In a file they are
            orthogonal, and the strongest comes first.
        squares: The scatter's diagonal, exactly.
        noise: The variance of the privacy noise in each class's sum.
    """

    counts: Tensor
    means: Tensor
    sketches: Tensor
    directions: Tensor
    squares: Tensor
    noise: float = 0.0

    @classmethod
    def of(cls, x: Tensor, y: Tensor, random: fk.RandomFeatures) -> "VectorSums":
        counts = y.sum(0).double()
        shares = (y / counts.clamp(min=1)).to(x.dtype)
        means = shares.T @ x
        rest = (x - means[y.argmax(1)]).float()
        sketches = random.sketch(x, shares).double()
        return cls(counts, means, sketches, _compacted(rest), rest.square().sum(0).double())

    @property
    def rows(self) -> float:
        return float(self.counts.sum())

    @property
    def remainder(self) -> Tensor:
        """The part of the scatter's diagonal that the directions leave out."""
        return (self.squares - self.directions.square().sum(0)).clamp(min=0)

    def merge(self, other: "VectorSums") -> "VectorSums":
        counts = self.counts + other.counts
        share = (other.counts / counts.clamp(min=1e-9))[:, None]
        apart = (other.means - self.means).mul_((self.counts[:, None] * share).sqrt())
        directions = _compacted(torch.cat([self.directions, other.directions, apart[apart.any(1)].float()]))
        squares = self.squares + other.squares + apart.square().sum(0)
        means = self.means.lerp(other.means, share.to(self.means.dtype))
        sketches = self.sketches.lerp(other.sketches, share)
        return VectorSums(counts, means, sketches, directions, squares, self.noise + other.noise)

    def resembles(self, other: "VectorSums") -> bool:
        """Whether the two could be of the same rows, in another order."""
        return self.counts.equal(other.counts) and bool((self.means - other.means).norm() <= 2e-3 * self.means.norm())

    def relabelled(self, places: Tensor) -> "VectorSums":
        """With the classes at these places; -1 stands for one that no row has."""
        by_class: dict[str, Any] = {name: pick(getattr(self, name), places) for name in ("counts", "means", "sketches")}
        return replace(self, **by_class)

    def sent_directions(self) -> Tensor:
        """The strongest directions of the scatter: as many as pay, and as fit into a summary."""
        classes, width = self.means.shape
        # A class takes its mean, its sketch, its count and their units. A column takes a deviation and two moments.
        taken = classes * (width + 2 * self.sketches.shape[1] + 16) + 10 * width
        room = (MOST_BYTES - taken) // (width + 4)
        # With as many directions as rows, the rows themselves would span them.
        count = max(FEWEST_DIRECTIONS, min(room, round(self.rows) // 2))
        directions = _main_directions(self.directions, count)
        strong = int((directions.square().sum(1) > WEAKEST_DIRECTION * self.squares.mean()).sum())
        return directions[: max(1, strong)]

    def state(self) -> dict[str, Any]:
        state = {"counts": self.counts}
        # Eight bits are far finer than the sampling error of a mean, or the gap between two sites.
        parts = {"means": (self.means, torch.int8), "sketches": (self.sketches, torch.int16)}
        if not self.noise:
            parts["directions"] = self.sent_directions(), torch.int8
            parts["deviations"] = self.squares[None].sqrt(), torch.int16
        for name, (matrix, dtype) in parts.items():
            state[name], state[f"{name}_units"] = pack_rows(matrix, dtype)
        return state

    @classmethod
    def from_state(
        cls, state: dict[str, Any], features: VectorFeatures, rows: int, classes: int, noise: float
    ) -> "VectorSums":
        """Raises ValueError unless some rows could have these sums."""
        width, counts = features.width, tensor_in(state, "counts", classes)
        require((counts >= 0) & (counts % 1 == 0) & (counts.sum() == rows), "the classes do not add up to the rows")
        means = rows_in(state, "means", classes, width)
        sketches = rows_in(state, "sketches", classes, 2 * features.frequencies).double()
        for name, each in (("mean", means), ("sketch", sketches)):
            slack = NOISE_DEVIATIONS / SIDE_WEIGHT * (noise * each.shape[1]) ** 0.5 / counts.clamp(min=1)
            require(each.norm(dim=1) <= 1 + TOLERANCE + slack, f"a class's {name} is longer than any row")
        between = counts @ means.norm(dim=1).double().square()
        if noise:
            # Rows have unit length, so what their means do not explain is scatter.
            within = rows - between + noise * width * (1 / counts[counts > 0]).sum()
            squares = within.clamp(0.1 * rows, rows).expand(width) / width
            return cls(counts, means, sketches, torch.zeros(0, width), squares, noise)
        count = len(state["directions"])
        require(count <= max(FEWEST_DIRECTIONS, width), "it has more directions than columns")
        directions = rows_in(state, "directions", count, width)
        squares = rows_in(state, "deviations", 1, width)[0].double().square()
        require(between + squares.sum() <= (1 + TOLERANCE) * rows, "the scatter is too large for rows of length 1")
        require(directions.square().sum() <= (1 + TOLERANCE) * squares.sum() + 1e-9, "a direction exceeds the scatter")
        return cls(counts, means, sketches, directions, squares)


def _compacted(rows: Tensor) -> Tensor:
    """A bounded number of rows with the same scatter, or beyond ``DENSE_WIDTH`` with its main part."""
    width = rows.shape[1]
    kept = width if width <= DENSE_WIDTH else 2 * max(FEWEST_DIRECTIONS, MOST_BYTES // width)
    if len(rows) <= 3 * kept:
        return rows
    if width > DENSE_WIDTH:
        return _main_directions(rows, kept)
    scatter = (rows.T @ rows).double()
    # Rounding may leave a singular scatter slightly negative. Eigenvectors cope with that, but take far longer.
    scatter.diagonal().mul_(1 + 1e-4).add_(1e-30)
    factor, failed = torch.linalg.cholesky_ex(scatter / (1 + 1e-4), upper=True)
    return _main_directions(rows, width) if failed else factor.float()


def _main_directions(rows: Tensor, count: int) -> Tensor:
    """At most ``count`` orthogonal rows with nearly the same scatter, strongest first.

    Many wide rows are first reduced by subspace iteration. torch.svd_lowrank would draw from the global generator.
    """
    if min(rows.shape) > 3 * count:
        basis = torch.randn(len(rows), count + FEWEST_DIRECTIONS, generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            basis = torch.linalg.qr(rows @ (rows.T @ basis)).Q
        rows = basis.T @ rows
    if len(rows) > rows.shape[1]:
        values, vectors = torch.linalg.eigh((rows.T @ rows).double())
        return (vectors * values.clamp(min=0).sqrt()).flip(1)[:, :count].T.float()
    vectors = torch.linalg.eigh((rows @ rows.T).double()).eigenvectors
    return vectors.flip(1)[:, :count].T.float() @ rows
