"""A sketch that grows batch by batch, merges with others and lives in a file."""

import copy
import json
import math
import os
import threading
from typing import Self

import torch
from torch import Tensor

from .._features.module import read_recipe
from .._features.random_features import RandomFeatures
from .._losses.groups import unbiased_gain
from .._losses.problem import check_weights
from .._runtime.checks import check_finite
from .._runtime.files import reading_tensors, write_tensors
from .._runtime.modes import result_dtype
from .privacy import add_gaussian_noise
from .row_sums import sum_of_features

_FORMAT = "fedrf-sketch"
_FORMAT_VERSIONS = {"independent": "1", "orthogonal": "2"}  # The second holds the recipe of Ω in its place.
_PRIVATE_VERSION = "3"  # Either of those, with noise on sums in which no row has changed another.
_ROUNDING = 1e-6  # Added to the sensitivity, for what float32 rounding moves besides the replaced row.
_lock = threading.Lock()  # Held for a few additions. One for all sketches leaves them free to be copied and pickled.


class Sketch:
    """The mean feature vector of all rows seen so far: 2N numbers, however many rows.

    It is Σᵢ wᵢ φ(xᵢ) / Σᵢ wᵢ. Sums are held in float64, so a long stream loses no accuracy.
    It is not differentiable. Several threads may update it.

    Args:
        features: Sketches are comparable only if their features are equal. The sketch keeps a copy.

    Attributes:
        count: The number of rows of nonzero weight.
        metadata: The caller's own text, saved with the sketch.

    Raises:
        TypeError: If ``features`` is no ``RandomFeatures``.

    Examples:
        >>> features = RandomFeatures(4, bandwidth=2.0)
        >>> reference, today = Sketch(features), Sketch(features)
        >>> for _ in range(10):
        ...     _ = reference.update(torch.randn(100, 4))
        >>> today.update(torch.randn(500, 4) + 1).distance(reference) > 0.1
        True
    """

    _is_from_earlier_release = True  # For one that torch.save kept whole before it had this attribute.

    def __init__(self, features: RandomFeatures) -> None:
        if not isinstance(features, RandomFeatures):
            raise TypeError(f"A Sketch needs fk.RandomFeatures, not {type(features).__name__}.")
        bandwidth = features.bandwidth
        # Median and learned bandwidths are tensors. The copy's stays one, as a mark that it came from data.
        frozen = {id(bandwidth): bandwidth.detach().abs().cpu()} if isinstance(bandwidth, Tensor) else {}
        self.features: RandomFeatures = copy.deepcopy(features, frozen)
        self.count = 0
        self.metadata: dict[str, str] = {}
        self._fingerprint = self.features.fingerprint
        self._sum = torch.zeros(2 * features.num_frequencies, dtype=torch.float64, device="cpu")
        self._weight = self._squares = 0.0
        self._noise = 0.0  # The variance of the noise in each entry of the sum.
        self._weighted = False
        self._is_from_earlier_release = False  # Those took a centre from the rows, which privatize cannot bound.

    @property
    def fingerprint(self) -> str:
        """That of its features. Two sketches can be merged or compared only if they share it."""
        return self._fingerprint

    @property
    def mean(self) -> Tensor:
        """Σℓ with weights that sum to 1, ``(2 * num_frequencies,)``, in float64 on the CPU."""
        if self.count == 0:
            raise ValueError("The sketch is empty: it has seen no row of nonzero weight.")
        with _lock:
            return self._sum / self._weight

    @property
    def noise_variance(self) -> float:
        """The variance of the privacy noise in each entry of ``mean``; 0 without any."""
        return self._noise / self._weight**2 if self._noise else 0.0

    @torch.no_grad()
    def update(self, x: Tensor, weights: Tensor | None = None) -> Self:
        """Add rows. A refused batch leaves the sketch as it was.

        Args:
            x: ``(n, dim)``, on any device. Rows of float32 over 32 bandwidths from the origin take the slower float64.
            weights: ``(n,)``, not negative. By default each row has 1.

        Returns:
            This sketch.

        Raises:
            ValueError: If a shape does not fit, a value is not finite, or the sketch is private.

        Examples:
            >>> Sketch(RandomFeatures(4, bandwidth=2.0)).update(torch.randn(100, 4)).count
            100
        """
        if self._noise:
            raise ValueError("This sketch is private, and rows added now would not be. Update the original instead.")
        if isinstance(x, Tensor) and x.device != self.features._draw.tail.device:
            self.features.to(x.device)
        self.features._check(x)
        if weights is not None:
            check_weights("weights", weights, x)
        column = None if weights is None else weights.to(result_dtype(x.dtype))[:, None]
        if column is not None and not bool(((column >= 0) & column.isfinite()).all()):
            raise ValueError("weights must be finite and not negative.")
        if len(x) == 0:
            return self
        batch = sum_of_features(self.features, x, column)
        if not batch.isfinite().all():
            check_finite("x", x if column is None else x.where(column != 0, 0))
            raise ValueError(f"x is too large for {x.dtype} at this bandwidth: its phases overflow.")
        wide = None if column is None else column.cpu().double()
        weight, squares = (len(x), len(x)) if wide is None else (float(wide.sum()), float(wide.square().sum()))
        count = len(x) if column is None else int(column.count_nonzero())
        with _lock:
            self._sum = self._sum + batch
            self._weight += weight
            self._squares += squares
            self.count += count
            self._weighted |= column is not None
        return self

    def merge(self, other: "Sketch") -> "Sketch":
        """Join two sketches, as if one had seen all their rows.

        Args:
            other: A sketch with the same features.

        Returns:
            A new sketch, with this one's metadata.

        Raises:
            ValueError: If their features differ, or just one of them is private.

        Examples:
            >>> features = RandomFeatures(4, bandwidth=2.0)
            >>> a, b = (Sketch(features).update(torch.randn(50, 4)) for _ in range(2))
            >>> a.merge(b).count
            100
        """
        self._check_comparable(other, "merged")
        if self.count and other.count and bool(self._noise) != bool(other._noise):
            raise ValueError("A private sketch cannot be merged with a plain one, whose rows it would not protect.")
        merged, other = self._copy(), other._copy()
        merged._sum = self._sum + other._sum
        merged._weight += other._weight
        merged._squares += other._squares
        merged._noise += other._noise
        merged._weighted |= other._weighted
        merged._is_from_earlier_release |= other._is_from_earlier_release
        merged.count += other.count
        return merged

    def distance(self, other: "Sketch", *, unbiased: bool = False) -> float:
        """The squared random-feature MMD, less what privacy noise adds on average: ‖a − b‖² − 2N (v_a + v_b).

        Args:
            other: A sketch with the same features.
            unbiased: Whether to leave out each row's pair with itself.

        Returns:
            The distance. It may be negative if ``unbiased`` is set or a sketch is private.

        Raises:
            ValueError: If their features differ, or either has no row, or just one with ``unbiased``.

        Examples:
            >>> sketch = Sketch(RandomFeatures(4, bandwidth=2.0)).update(torch.randn(50, 4))
            >>> sketch.distance(sketch)
            0.0
        """
        self._check_comparable(other, "compared")
        sides = self._snapshot(), other._snapshot()
        (first, _, first_noise), (second, _, second_noise) = sides
        same_noise = torch.equal(first, second)
        value = 0.0 if same_noise else float((first - second).square().sum()) - first_noise - second_noise
        for mean, totals, noise in sides if unbiased else ():
            gain = float(unbiased_gain(*totals))
            if not gain:
                raise ValueError("unbiased=True needs at least 2 rows of nonzero weight in each sketch.")
            value -= (gain - 1) * (1 - float(mean.square().sum()) + noise)
        return value

    def privatize(self, *, epsilon: float, delta: float) -> "Sketch":
        """A new, (ε, δ)-differentially private sketch. Needs the extra ``[privacy]``.

        Replacing one of n rows moves the mean by at most 2/n, and the Gaussian noise is calibrated to that. The row
        count and ``metadata`` are released as they are. Features, bandwidth and any scaling of the rows must have been
        fixed without looking at the data. Each call draws new noise and spends ε and δ again.

        Args:
            epsilon: ε, above 0 and up to 100.
            delta: δ, between 0 and 1, and well below 1/n.

        Returns:
            The private sketch. It takes no more rows.

        Raises:
            ValueError: If the bandwidth is a tensor, a row had a weight, or the sketch is empty or private already.
            ImportError: Without OpenDP.

        Examples:
            >>> sketch = Sketch(RandomFeatures(4, bandwidth=2.0, num_frequencies=16)).update(torch.randn(1000, 4))
            >>> sketch.privatize(epsilon=1, delta=1e-6).noise_variance > 0
            True
        """
        if isinstance(self.features.bandwidth, Tensor):
            raise ValueError(
                "The bandwidth is a tensor, as median and learned ones are, and one taken from the private data "
                "would void the guarantee. Use features whose bandwidth is a number chosen without that data."
            )
        private = self._copy()
        if private._weighted:
            raise ValueError("A private sketch needs equal weights: one weighted row could move it by any amount.")
        if private._noise:
            raise ValueError("This sketch is private already.")
        # Features have norm 1, so replacing one of n rows moves their mean by at most 2/n.
        mean, variance = add_gaussian_noise(private.mean, 2 / private.count + _ROUNDING, epsilon, delta)
        private._sum, private._noise = mean * private._weight, variance * private._weight**2
        return private

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that holds the features too.

        Args:
            path: An existing file is replaced whole or not at all.

        Raises:
            TypeError: If ``metadata`` holds anything but text.
        """
        if not all(isinstance(text, str) for item in self.metadata.items() for text in item):
            raise TypeError("The keys and values of a sketch's metadata must be strings.")
        tensors = {f"features.{key}": value for key, value in self.features.state_dict().items()}
        now = self._copy()
        totals = [now._weight, now._squares, now._noise]
        tensors |= {"sum": now._sum, "totals": torch.tensor(totals, dtype=torch.float64, device="cpu")}
        details = {
            "count": now.count,
            "weighted": now._weighted,
            "bandwidth_from_data": isinstance(self.features.bandwidth, Tensor),
            "metadata": self.metadata,
            "rows_alone": not now._is_from_earlier_release,
        }
        has_guarantee = now._noise and not now._is_from_earlier_release
        header = {
            "format": _FORMAT,
            "format_version": _PRIVATE_VERSION if has_guarantee else _FORMAT_VERSIONS[self.features.sampling],
            "fingerprint": self._fingerprint,
        }
        write_tensors(path, tensors, header | {"details": json.dumps(details)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what ``save`` wrote, in this release or an earlier one. Nothing is unpickled.

        Args:
            path: The file.

        Returns:
            The sketch, with its features on the CPU.

        Raises:
            ValueError: If the file is no sketch, is damaged, or is of a later release.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     Sketch(RandomFeatures(4, bandwidth=2.0)).update(torch.randn(9, 4)).save(f"{folder}/a.sketch")
            ...     Sketch.load(f"{folder}/a.sketch").count
            9
        """
        versions = [*_FORMAT_VERSIONS.values(), _PRIVATE_VERSION]
        with reading_tensors(path, _FORMAT, versions, "sketch") as (header, tensors):
            return cls._restore(header, tensors)

    @classmethod
    def _restore(cls, header: dict[str, str], tensors: dict[str, Tensor]) -> Self:
        details = json.loads(header["details"])
        state = {key.removeprefix("features."): value for key, value in tensors.items() if key.startswith("features.")}
        count, kernel, sampling, *_ = read_recipe(state["recipe"])
        if tensors["sum"].shape != (2 * count,):
            raise ValueError("its sums are damaged")
        dim = int(state["dim"]) if "dim" in state else {k.split("_")[0]: v for k, v in state.items()}["omega"].shape[1]
        features = RandomFeatures(dim, bandwidth=1.0, num_frequencies=count, kernel=kernel, sampling=sampling)
        features.load_state_dict(state)
        if details["bandwidth_from_data"]:
            features.bandwidth = state["bandwidth"]
        sketch = cls(features)
        if sketch._fingerprint != header["fingerprint"]:
            raise ValueError("its frequencies do not match their fingerprint")
        sketch._weight, sketch._squares, sketch._noise = totals = tensors["totals"].tolist()
        sketch.count, sketch._weighted = int(details["count"]), bool(details["weighted"])
        sketch._is_from_earlier_release = not details.get("rows_alone", False)
        sound = all(0 <= total < math.inf for total in [*totals, sketch.count]) and (sketch.count > 0) == (
            totals[0] > 0
        )
        if not sound or not tensors["sum"].isfinite().all():
            raise ValueError("its sums are damaged")
        if header["format_version"] == _PRIVATE_VERSION and not sketch._noise:
            raise ValueError(f"it has format version {_PRIVATE_VERSION}, that of a private sketch, but no noise")
        sketch._sum, sketch.metadata = tensors["sum"].double(), dict(details["metadata"])
        return sketch

    def __repr__(self) -> str:
        return f"Sketch({self.features!r}, count={self.count})"

    def _snapshot(self) -> tuple[Tensor, Tensor, float]:
        """The mean, Σw and Σw² of the weights, and what privacy noise adds to the mean's squared norm."""
        now = self._copy()
        totals = torch.tensor([now._weight, now._squares], dtype=torch.float64, device="cpu")
        return now.mean, totals, len(now._sum) * now.noise_variance

    def _copy(self) -> "Sketch":
        """Its sums belong together, even while another thread updates it."""
        with _lock:
            duplicate = copy.copy(self)
        duplicate.metadata = dict(self.metadata)
        return duplicate

    def _check_comparable(self, other: "Sketch", verb: str) -> None:
        if not isinstance(other, Sketch):
            raise TypeError(f"A Sketch can be {verb} only with another, not with {type(other).__name__}.")
        if self._fingerprint != other._fingerprint:
            raise ValueError(
                f"Sketches made with different frequencies cannot be {verb}: {self.features!r} has fingerprint "
                f"{self._fingerprint}, and {other.features!r} has {other._fingerprint}. Use the same features and seed."
            )
