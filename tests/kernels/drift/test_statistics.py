"""Each statistic of the permutation test has a drift that is found with it, and mostly missed without it."""

import numpy as np
import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._drift import permutation


def shift_along_a_lesser_axis(random):
    """A large factor rules the plain MMD, and many small ones distract the fine whitening."""
    axes = random.choice([-1, 1], size=(2, 100)) * np.array([[1.5], [0.4]])
    factors = random.normal(size=(250, 2))
    factors[200:, 1] += 0.85
    return np.split(factors @ axes + random.normal(size=(250, 100)), [200])


def slightly_smaller_circle(random):
    angles = random.uniform(0, 2 * np.pi, 250)
    rows = np.c_[np.cos(angles), np.sin(angles)] + 0.01 * random.normal(size=(250, 2))
    return rows[:200], 0.97 * rows[200:]


def slightly_more_spread(random):
    return random.normal(size=(200, 100)), 1.05 * random.normal(size=(50, 100))


def one_column_of_many(random):
    reference, window = random.normal(size=(200, 300)), random.normal(size=(50, 300))
    window[:, 0] += 0.9
    return reference, window


def small_shift_of_many_rows(random):
    """Most of these rows lie beyond the pool, where only the plain MMD sees them."""
    return random.normal(size=(1000, 4)), random.normal(size=(600, 4)) + 0.15


def alarms(case, trials):
    random = np.random.default_rng(0)
    return sum(fk.DriftDetector(reference).test(window).drift for reference, window in map(case, [random] * trials))


@pytest.mark.parametrize(
    ("statistic", "case"),
    [
        ("broad_mmd", shift_along_a_lesser_axis),
        ("fine_mmd", slightly_smaller_circle),
        ("isolation", slightly_more_spread),
        ("worst_column", one_column_of_many),
        ("plain_mmd", small_shift_of_many_rows),
    ],
)
def test_a_statistic_finds_what_the_others_miss(monkeypatch, statistic, case):
    monkeypatch.setattr(permutation, "_REFERENCE_ROWS", 200)
    monkeypatch.setattr(permutation, "_WINDOW_ROWS", 50)
    assert alarms(case, 6) >= 5
    monkeypatch.setattr(permutation.PooledRows, statistic, lambda self, sides, *_: torch.zeros(sides.shape[1]).double())
    assert alarms(case, 6) <= 3


@pytest.mark.ci
def test_isolation_in_the_broad_statistic_adds_up_a_weak_shift_and_a_weak_spread(monkeypatch):
    def both(random):
        return random.normal(size=(150, 16)), 1.05 * random.normal(size=(30, 16)) + 0.17

    with_it = alarms(both, 100)
    monkeypatch.setattr(permutation, "_ISOLATION_SHARE", 0)
    assert with_it >= alarms(both, 100) + 4
