"""The exact loss's back ends, where Gram matrices lose precision."""

from functools import partial

import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._exact import tiles

from ..formulas import PROFILES, assert_within, in_float64, plain_mmd, value_and_gradients


def check(backend, device, x, y, sigma, bound=2e-5, **options):
    tensors = x.to(device), y.to(device), torch.tensor(sigma, device=device)
    actual = value_and_gradients(lambda x, y, s: fk.mmd(x, y, bandwidth=s, backend=backend, **options), *tensors)
    assert_within(actual, in_float64(lambda x, y, s: plain_mmd(x, y, bandwidth=s, **options), *tensors), bound)
    fixed = value_and_gradients(partial(fk.mmd, bandwidth=sigma, backend=backend, **options), *tensors[:2])
    assert_within(fixed, in_float64(partial(plain_mmd, bandwidth=sigma, **options), x, y), bound)


@pytest.mark.parametrize("kernel", PROFILES)
@pytest.mark.parametrize(("dim", "unbiased"), [(2, False), (45, True)])
def test_matches_float64(backend, device, kernel, dim, unbiased):
    x, y = torch.randn(70, dim), torch.randn(33, dim) + 0.5
    check(backend, device, x, y, [dim**0.5, 2 * dim**0.5], kernel=kernel, unbiased=unbiased)


@pytest.mark.filterwarnings("ignore:fedrf. the bandwidth")
@pytest.mark.parametrize("kernel", ["gaussian", "laplacian"])
def test_clusters_far_apart_and_rows_nearly_equal(backend, device, kernel):
    x, y = torch.randn(40, 3), torch.randn(40, 3) + 0.5
    x[20:] += 1e5
    y[20:] += 1e5
    y[0], y[1] = x[0], x[1] + 1e-6
    check(backend, device, x, y, [1.0], kernel=kernel)


def test_several_ragged_tiles_with_weights(backend, device, small_scratch):
    tensors = torch.randn(70, 5), torch.randn(61, 5) + 0.5, torch.rand(70), torch.rand(61)

    def weighted(mmd):
        return lambda x, y, u, v: mmd(x, y, x_weights=u, y_weights=v, bandwidth=[2.0, 5.0], unbiased=True)

    actual = value_and_gradients(weighted(partial(fk.mmd, backend=backend)), *(t.to(device) for t in tensors))
    assert_within(actual, in_float64(weighted(plain_mmd), *tensors), 2e-5)


def test_a_narrow_bandwidth(backend, device):
    check(backend, device, torch.rand(60, 3), torch.rand(50, 3), [0.05], 1e-4)


def test_a_wide_bandwidth(backend, device):
    check(backend, device, torch.randn(60, 3), torch.randn(50, 3) + 1, [30.0], 1e-4)


@pytest.mark.parametrize("tile", [1, 2, 3, 7])
def test_any_tile_size(backend, device, tile, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", tile)
    x, y = torch.tensor([[0.0], [1], [2]], device=device), torch.tensor([[3.0], [4]], device=device)
    mmd = partial(fk.mmd, x, y, bandwidth=1.0, backend=backend)
    assert (float(mmd()), float(mmd(unbiased=True))) == pytest.approx((1.136324, 0.756078), abs=1e-6)
    check(backend, device, torch.cat([x, y[:1] + 1e-5]), y, [1.0], kernel="laplacian")


def test_many_classes_and_a_gradient_penalty_across_tiles(backend, device, small_scratch):
    x, y, labels = torch.randn(70, 3), torch.randn(70, 3) + 1, torch.arange(70) % 10

    def penalty(loss):
        return lambda x, y: torch.autograd.grad(loss(x, y), x, create_graph=True)[0].square().sum()

    def by_hand(x, y):
        return sum(plain_mmd(x[labels == c], y[labels == c], bandwidth=2.0) for c in range(10)) / 10

    ours = partial(fk.mmd, bandwidth=2.0, x_labels=labels.to(device), y_labels=labels.to(device), backend=backend)
    assert_within(value_and_gradients(ours, x.to(device), y.to(device)), in_float64(by_hand, x, y), 2e-5)
    assert_within(
        value_and_gradients(penalty(ours), x.to(device), y.to(device)), in_float64(penalty(by_hand), x, y), 2e-5
    )
