from typing import NamedTuple

import pytest
import torch

from fedrf.once import privacy
from fedrf.report import figures
from fedrf_kernels._statistics import stream

pytest.importorskip("opendp")


class Release(NamedTuple):
    vector: torch.Tensor
    sensitivity: float


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    monkeypatch.setattr(figures, "_svg", lambda draw, height: "")


@pytest.fixture
def releases(monkeypatch):
    """With the noise off: each vector that would get some, and the sensitivity that is claimed for it."""
    seen = []

    def without_noise(vector, sensitivity, epsilon, delta):
        seen.append(Release(vector, sensitivity))
        return vector, 1e-6

    monkeypatch.setattr(privacy, "add_gaussian_noise", without_noise)
    monkeypatch.setattr(stream, "add_gaussian_noise", without_noise)
    monkeypatch.setattr(privacy, "noisy_count", lambda count, epsilon: 10**9)
    return seen


@pytest.fixture
def seeded_noise(monkeypatch):
    """Noise of about the true size, from torch's generator. The list holds a factor on it that is not declared."""
    factor = [1.0]

    def add(vector, sensitivity, epsilon, delta):
        deviation = sensitivity * privacy._rough_deviation(epsilon, delta)
        return vector + factor[0] * deviation * torch.randn_like(vector), deviation**2

    monkeypatch.setattr(privacy, "add_gaussian_noise", add)
    monkeypatch.setattr(privacy, "noisy_count", lambda count, epsilon: count)
    torch.manual_seed(0)
    return factor
