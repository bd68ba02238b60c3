"""What OpenDP is really asked to draw, priced by formulas of our own, adds up to no more than was declared."""

import math

import numpy as np
import opendp.prelude as dp
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import norm

import fedrf_kernels as fk
from fedrf.once import privacy
from fedrf.once.basis import PrivateBasis
from fedrf.once.features import Column, TableFeatures, VectorFeatures
from tests.once.exchange import invite, wide
from tests.support import patients, succeed

EPSILON, DELTA = 2.0, 1e-6


@pytest.fixture
def draws(monkeypatch):
    """The kind and the settings of each mechanism that is run."""
    seen = []

    class Watched:
        def __init__(self, measurement, entry):
            self.measurement, self.entry = measurement, entry

        def __call__(self, data):
            seen.append(self.entry)
            return self.measurement(data)

    def watch(kind):
        make = getattr(dp.m, kind)
        monkeypatch.setattr(dp.m, kind, lambda *space, **settings: Watched(make(*space, **settings), (kind, settings)))

    convert = dp.c.make_zCDP_to_approxDP
    monkeypatch.setattr(dp.c, "make_zCDP_to_approxDP", lambda watched: convert(watched.measurement))
    for kind in ("make_gaussian", "make_laplace", "make_laplace_threshold"):
        watch(kind)
    return seen


def spent(draws, sensitivity):
    """The ε of all draws together, if their δ add up to DELTA."""
    (deviation,) = (settings["scale"] / sensitivity for kind, settings in draws if kind == "make_gaussian")
    epsilon, delta = 0.0, DELTA
    for kind, settings in draws:
        if kind != "make_gaussian":
            epsilon += 1 / settings["scale"]
        if kind == "make_laplace_threshold":
            noise = np.arange(-5000, 5000)
            chances = np.exp(-np.abs(noise) / settings["scale"])
            delta -= chances[1 + noise >= settings["threshold"]].sum() / chances.sum()

    def excess(own):
        """The exact privacy profile of the Gaussian mechanism (Balle and Wang, 2018)."""
        near, far = (norm.cdf(sign / (2 * deviation) - own * deviation) for sign in (1, -1))
        return near - math.exp(own) * far - delta

    assert delta > 0
    return epsilon + brentq(excess, 0, 200)


@pytest.mark.parametrize("kind", ["table", "wide"])
@pytest.mark.parametrize("classes", [(), ("--classes", "0,1")])
def test_a_summary_spends_what_it_declares(kind, classes, tmp_path, draws):
    x, y = wide(400, 0, classes=2)
    np.savez(path := tmp_path / "a.npz", x=x if kind == "wide" else x[:, :2], y=y)
    flags = "--invitation", invite(path, tmp_path / "i"), "--epsilon", EPSILON, "--delta", DELTA, *classes
    succeed("summarize", path, *flags, "--out", tmp_path / "s")
    assert len(draws) == 1 + (kind == "table") + (not classes)
    assert 0.9 * EPSILON < spent(draws, sensitivity=1) <= EPSILON


@pytest.mark.parametrize("rows", [50, 400])
def test_a_sketch_spends_what_it_declares(rows, tmp_path, draws, monkeypatch):
    asked, privatize = [], fk.Sketch.privatize
    monkeypatch.setattr(
        fk.Sketch, "privatize", lambda self, **budget: asked.append(budget) or privatize(self, **budget)
    )
    patients(rows).drop(columns="ward").to_csv(path := tmp_path / "a.csv", index=False)
    flags = "--bandwidth", 500, "--num-frequencies", 8, "--epsilon", EPSILON, "--delta", DELTA
    succeed("sketch", path, *flags, "--out", tmp_path / "s")
    assert len(draws) == (2 if rows == 400 else 1)
    assert 0.9 * EPSILON < spent(draws, sensitivity=2 / rows) <= EPSILON
    assert (
        asked[0]["epsilon"] + sum(1 / own["scale"] for kind, own in draws if kind == "make_laplace") <= EPSILON + 1e-12
    )


def test_naming_books_the_chance_that_a_class_of_one_row_is_named():
    singles, budget = 10_000, privacy.Budget(4, 0.2)
    rest = privacy.nameable_classes({"common": 10**6} | {str(number): 1 for number in range(singles)}, budget)
    assert (len(rest.classes) - 1) / singles == pytest.approx(budget.delta - rest.delta, rel=0.25)
    assert rest.epsilon == pytest.approx(3.2)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_the_bound_on_a_tables_row_holds_and_is_tight(task, releases):
    random = np.random.default_rng(0)
    columns = [Column([0, 1, 1 + 1e-12, 5], 0.5, 2.0, True), Column([-1, 0, 1], 0.3, 1.0, False)]
    features, budget = TableFeatures(columns, [2], 8, 0), privacy.Budget(1, 1e-6, label_range=(0, 10))
    labels = {"classification": [0.0, 1, 0], "multilabel": [1.0, 1, 1], "regression": [1e9]}[task]
    for _ in range(60):
        row = [*random.choice([np.nan, -1e30, 0, 0.5, 1, 1 + 5e-13, 3, 1e30], 2), random.integers(-1, 2)]
        chunk = features(torch.tensor([row], dtype=torch.float64)), torch.tensor([labels])
        privacy.noisy_sums([chunk], PrivateBasis(features), task, len(labels), budget)
    assert 0.99 < max(float(vector.norm()) / bound for vector, bound in releases) <= 1


def test_the_bound_on_a_wide_row_holds_and_is_tight(releases):
    features = VectorFeatures.of(wide(50, 0)[0].astype(float), 8, 0)
    chunk = features(torch.full((1, 256), 1e30)), torch.tensor([[0.0, 1]])
    privacy.noisy_sums([chunk], PrivateBasis(features), "classification", 2, privacy.Budget(1, 1e-6))
    assert 0.99 < releases[0].vector.norm() / releases[0].sensitivity <= 1
