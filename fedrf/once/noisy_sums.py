"""The sums of a private summary, each with the known variance of its noise."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedrf.config import SMALLEST_GROUP
from fedrf.once.basis import PrivateBasis
from fedrf.once.packing import NOISE_DEVIATIONS, pick, require, tensor_in
from fedrf.once.privacy import Scales
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import SIDE_WEIGHT, VectorSums


def stored(
    sums: dict[str, Tensor], basis: PrivateBasis, task: str, label_range: tuple[float, float] | None
) -> tuple[int, dict[str, Any]]:
    """The count of rows and the tensors of a summary, from what ``noisy_sums`` released. They are means over rows."""
    counts, cross = sums["counts"], sums["cross"]
    is_by_class = task == "classification"
    rows = max(SMALLEST_GROUP, round(float(counts.sum() if is_by_class else counts[0])))
    state = {"x": cross.sum(1) if is_by_class else cross[:, 0]}
    if is_by_class:
        state |= {"y": counts, "xy": cross.float()}
    else:
        low, high = label_range if task == "regression" and label_range else (0.0, 1.0)
        unit = (high - low) / 2 if task == "regression" else 1.0
        state |= {"y": rows * (low + high) / 2 + unit * counts[1:], "xy": cross[:, 1:].float()}
    if task == "regression":
        state["yy"] = sums["squares"]
    if "gram" in sums:
        state["gram"] = sums["gram"].float()
    state = {name: value / rows for name, value in state.items()}
    if task == "regression":
        state["label_range"] = torch.tensor(label_range, dtype=torch.float64)
    if not basis.is_table:  # As in an exact summary of wide rows.
        state["counts"] = rows * state.pop("y")
    return rows, state


@dataclass(frozen=True)
class NoisySums:
    """Plain sums of z and the labels y, in float64. Those of an exact summary fit in too, with variances of 0.

    Attributes:
        rows: How many there are about.
        z: Σ z, ``(width,)``.
        counts: Σ y, ``(labels,)``.
        zy: Σ z·yᵀ, ``(width, labels)``.
        yy: Σ y², ``(labels,)``.
        zz: Σ z·zᵀ, or None if the source had too few rows to send it.
        z_noise: The variance in each entry of ``z``, and so on for the other sums.
        zy_noise: For each label. But for classes, it is that which is left once ``zy`` is centred.
    """

    rows: float
    z: Tensor
    counts: Tensor
    zy: Tensor
    yy: Tensor
    zz: Tensor | None
    z_noise: float
    count_noise: Tensor
    zy_noise: Tensor
    zz_noise: float

    @property
    def noise(self) -> float:
        return self.z_noise

    @classmethod
    def from_state(
        cls, state: dict[str, Any], basis: PrivateBasis, task: str, rows: int, labels: int, noise: float
    ) -> "NoisySums":
        """Raises ValueError unless some rows, and some draw of the noise, could have given these sums."""
        scales, width = Scales.of(basis, task, labels, has_gram="gram" in state), basis.width
        low, high = tensor_in(state, "label_range", 2).tolist() if task == "regression" else (0.0, 1.0)
        require(low < high, "the label's range is empty")
        middle = 0.0 if task == "classification" else (low + high) / 2
        unit = (high - low) / 2 if task == "regression" else 1.0
        z = rows * tensor_in(state, "x", width)
        counts = rows * tensor_in(state, "y", labels) if basis.is_table else tensor_in(state, "counts", labels)
        centred = rows * tensor_in(state, "xy", width, labels)
        count_noise, cross_noise = noise / scales.counts**2, noise / scales.cross**2

        most = rows + NOISE_DEVIATIONS * (1 + labels**0.5) * count_noise**0.5 + 1
        require((counts - rows * middle).abs() <= 2 * unit * most, "a label's sum is too large for the rows")
        longest = most * basis.columns**0.5 + NOISE_DEVIATIONS * (labels * cross_noise) ** 0.5
        require(torch.cat([z[:, None], centred], 1).abs() <= longest, "a sum is too large for the rows")
        zz, zz_noise = None, 0.0
        if "gram" in state:
            require(basis.is_table, "wide rows have no Gram matrix")
            row, column = torch.triu_indices(width, width)
            zz, zz_noise = torch.zeros(width, width, dtype=torch.float64), noise / scales.gram**2
            zz[row, column] = zz[column, row] = rows * tensor_in(state, "gram", len(row))
            require(zz.abs() <= most * basis.columns + 2 * NOISE_DEVIATIONS * zz_noise**0.5, "a product is too large")
        yy = counts
        if task == "regression":
            squares = rows * tensor_in(state, "yy", 1).clamp(0, 1)
            yy = unit**2 * squares + 2 * middle * counts - rows * middle**2
        each = torch.full((labels,), unit**2, dtype=torch.float64)
        z_noise = cross_noise * (labels if task == "classification" else 1)
        zy = unit * centred + middle * z[:, None]
        off_centre = 0 if task == "classification" else (counts / rows - middle).square().minimum(each)
        return cls(
            rows, z, counts, zy, yy, zz, z_noise, count_noise * each, cross_noise * (each + off_centre), zz_noise
        )

    @classmethod
    def of(cls, sums: "TableSums | VectorSums | NoisySums", basis: PrivateBasis) -> "NoisySums":
        """From the sums of an exact summary, or of a private one of version 1, whose noise is about as large in z."""
        if isinstance(sums, NoisySums):
            return sums
        noise, counts = torch.full_like(sums.counts, sums.noise), sums.counts
        if isinstance(sums, VectorSums):
            zy = (counts[:, None] * sums.means).T
            z_noise, count_noise = len(counts) * sums.noise, noise / SIDE_WEIGHT**2
            return cls(sums.rows, zy.sum(1), counts, zy, counts, None, z_noise, count_noise, noise, 0.0)
        sums = sums.leading(basis.width)
        mean = sums.x @ basis.matrix + basis.offset
        zy = basis.matrix.T @ sums.xy + mean.outer(counts)
        zz = basis.matrix.T @ sums.xx @ basis.matrix + sums.rows * mean.outer(mean)
        yy = sums.yy + counts * sums.y
        noise = noise * (4 * sums.yy.abs() / sums.rows).clamp(min=1)  # A regression's labels had been scaled to ±1.
        return cls(sums.rows, sums.rows * mean, counts, zy, yy, zz, sums.noise, noise, noise, sums.noise)

    def as_vectors(self, frequencies: int) -> VectorSums:
        """For the discriminant of wide rows. They have length 1, so what their means do not explain is scatter."""
        counts, width, noise = self.counts.round().clamp(min=0), len(self.z), float(self.zy_noise.max())
        counts = counts.where(self.count_noise == 0, counts.clamp(min=1))
        means = (self.zy / counts.clamp(min=1)).T.float()
        rows = float(counts.sum())
        within = rows - counts @ means.double().square().sum(1) + noise * width * (1 / counts[counts > 0]).sum()
        squares = within.clamp(0.1 * rows, rows).expand(width) / width
        sketches = torch.zeros(len(counts), 2 * frequencies, dtype=torch.float64)
        return VectorSums(counts, means, sketches, torch.zeros(0, width), squares, noise)

    def merge(self, other: "NoisySums") -> "NoisySums":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "zz"}
        return NoisySums(**sums, zz=None if self.zz is None or other.zz is None else self.zz + other.zz)

    def weighted(self, factor: float) -> "NoisySums":
        """As if each row occurred this many times."""
        powers = {name: 2 if name.endswith("_noise") else 1 for name, value in vars(self).items() if value is not None}
        return replace(self, **{name: getattr(self, name) * factor**power for name, power in powers.items()})

    def relabelled(self, places: Tensor) -> "NoisySums":
        """With the labels at these places; -1 stands for a class that no row has."""
        by_label: dict[str, Any] = {
            name: pick(getattr(self, name), places) for name in ("counts", "yy", "count_noise", "zy_noise")
        }
        return replace(self, zy=pick(self.zy, places, 1), **by_label)
