"""The median bandwidth has a gradient when both sides have one, and only then."""

from functools import partial

import pytest
import torch
from torch import nn

import fedrf_kernels as fk

from ..formulas import assert_within, in_float64, value_and_gradients


def by_hand(loss, active=slice(None), **options):
    def function(x, y):
        rows = torch.cat([x[active], y])
        spread = (rows - rows.mean(0)).norm()
        median = fk.median_bandwidth(x[active], y)
        return loss(x, y, bandwidth=median * spread / spread.detach(), **options)

    return function


@pytest.mark.parametrize("rows", [20, 3000])
@pytest.mark.parametrize("offset", [0, 1e3])
def test_the_bandwidth_follows_the_spread_of_the_rows(loss, rows, offset):
    x, y = torch.randn(rows // (1 + 9 * (loss is fk.mmd and rows > 100)), 19) + offset, torch.randn(30, 19) + offset + 1
    actual = value_and_gradients(loss, x, y)
    assert_within(actual, in_float64(by_hand(loss), x, y), 2e-5)
    assert actual[0] == loss(x, y)


def test_with_weights_classes_and_second_derivatives(loss):
    x, y, weights = torch.randn(20, 3), torch.randn(30, 3) + 1, torch.rand(20)
    weights[::3] = 0
    options = {"x_weights": weights, "x_labels": torch.arange(20) % 2, "y_labels": torch.arange(30) % 2}
    ours, theirs = partial(loss, **options), by_hand(loss, weights > 0, **options)
    assert_within(value_and_gradients(ours, x, y), in_float64(theirs, x, y), 2e-5)

    def penalty(function):
        return lambda x, y: torch.autograd.grad(function(x, y), x, create_graph=True)[0].square().sum()

    for one, other in ((ours, theirs), (loss, by_hand(loss))):
        assert_within(value_and_gradients(penalty(one), x, y), in_float64(penalty(other), x, y), 1e-4)


def test_against_fixed_data_the_median_stays_detached(loss):
    x, y = torch.randn(20, 3), torch.randn(30, 3) + 1
    fixed = partial(loss, y=y, bandwidth=float(fk.median_bandwidth(x, y)))
    assert_within(value_and_gradients(partial(loss, y=y), x), value_and_gradients(fixed, x), 1e-5)


def test_func_transforms_see_that_both_sides_move(loss):
    x, y = torch.randn(2, 20, 3), torch.randn(2, 30, 3) + 1
    actual = torch.func.grad(lambda x, y: torch.func.vmap(loss)(x, y)[1], (0, 1))(x, y)
    assert_within(actual, torch.autograd.grad(loss(x.requires_grad_()[1], y.requires_grad_()[1]), (x, y)), 2e-5)


def test_features_do_not_shrink_to_nothing():
    """With a detached median, these features end at a thousandth of their size."""
    x, y, layer = torch.randn(64, 8), torch.randn(64, 8) * 0.5 + 1, nn.Linear(8, 4)
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1), layer(x).std(0).norm()
    for _ in range(100):
        optimizer.zero_grad()
        fk.mmd(layer(x), layer(y)).backward()
        optimizer.step()
    assert layer(x).std(0).norm() > before / 2


def test_a_generator_reaches_fixed_data_without_flying_apart():
    x = (torch.randn(128, 2) / 10 + 6).requires_grad_()
    optimizer = torch.optim.Adam([x], 0.05)
    for _ in range(400):
        optimizer.zero_grad()
        fk.mmd(x, torch.randn(128, 2)).backward()
        optimizer.step()
    assert x.mean(0).abs().max() < 0.3
    assert x.std(0).max() < 1.3


@pytest.mark.parametrize(("dim", "distance", "warns"), [(256, 25, True), (256, 3, False), (2, 25, False)])
def test_a_bandwidth_that_leaves_no_gradient_is_named(recwarn, dim, distance, warns):
    """In two dimensions, near neighbours still pull at each other."""
    x, y = torch.randn(64, dim), torch.randn(64, dim)
    loss = fk.MMDLoss(bandwidth=float(fk.median_bandwidth(x, y)) / distance)
    loss(x, y), loss(x, y)
    assert ["no gradient" in str(each.message) for each in recwarn] == [True] * warns
