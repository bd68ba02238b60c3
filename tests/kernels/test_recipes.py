"""docs/recipes.md is run, and each of its losses is compared with the published formula in float64."""

import math

import pytest
import torch

from .formulas import double_sums, run_page


@pytest.fixture(scope="module")
def page():
    return run_page("recipes.md")


def distances(a, b):
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def gaussian(sigma):
    return lambda a, b: torch.exp(-distances(a, b).square() / (2 * sigma**2))


def five_gaussians(x, y):
    width = torch.pdist(torch.cat([x, y]).detach()).square().mean()
    return lambda a, b: sum(torch.exp(-distances(a, b).square() / (width * 2.0**j)) for j in range(-2, 3))


def dan(page, x, y):
    return double_sums(five_gaussians(x, y), x, y)


def lmmd(page, x, y):
    a, b = torch.nn.functional.one_hot(page["x_labels"]).double(), page["probabilities"].double()
    signed, z = torch.cat([a / a.sum(0), -b / b.sum(0)]), torch.cat([x, y])
    schedule = 2 / (1 + math.exp(-9 / 1000)) - 1
    return schedule * (signed.T @ five_gaussians(x, y)(z, z) @ signed).diagonal().mean()


def m3d(page, x, y):
    return sum(double_sums(gaussian(8), x[page["x_labels"] == c], y[page["y_labels"] == c]) for c in range(3)) / 3


def phases(page, rows):
    return rows @ page["features"].omega.double().T * page["features"].scale


def ncfm(page, x, y):
    first, second = (torch.exp(1j * phases(page, rows)).mean(0) for rows in (x, y))
    return (first - second).abs().mean()


def imm(page, x, y):
    def laplacian(sigma):
        return lambda a, b: torch.exp(-distances(a, b) / sigma)

    sets = zip(page["sigmas"], x.split(4), y.split(4), strict=True)
    return sum(double_sums(laplacian(sigma), a, b) for sigma, a, b in sets) / 15


def cells(page, x, y):
    sets = zip(x.split(30), y.split(30), strict=True)
    return sum(2 * distances(a, b).mean() - distances(a, a).mean() - distances(b, b).mean() for a, b in sets) / 2


def hsic(page, x, y):
    z = phases(page, x)
    kernel, centring = (z[:, None] - z).cos().mean(2), torch.eye(60).double() - 1 / 60
    same_class = (page["x_labels"][:, None] == page["x_labels"]).double()
    return (kernel @ centring @ same_class @ centring).trace() / 60**2


def penalty(page, x, y):
    def kernel(a, b):
        return sum(c / (c + distances(a, b).square()) for c in 2 * 32 * torch.tensor([0.1, 0.2, 0.5, 1, 2, 5, 10]))

    return double_sums(kernel, x, page["prior"].double(), unbiased=True)


@pytest.mark.parametrize("formula", [dan, lmmd, m3d, ncfm, imm, cells, hsic, penalty])
def test_a_recipe_has_the_value_and_gradient_of_its_formula(page, formula):
    x = page["x"].detach().double().requires_grad_()
    ours, expected = page[formula.__name__].sum(), formula(page, x, page["y"].double())
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
    (gradient,), (exact,) = torch.autograd.grad(ours, page["x"]), torch.autograd.grad(expected, x)
    assert (gradient - exact).norm() < 1e-4 * exact.norm()


def test_the_scores_of_a_generator_are_the_published_ones(page):
    real, generated = page["real"].double(), page["generated"].double()
    cmmd = 1000 * double_sums(gaussian(10), *(each.double() for each in page["unit"]))
    kad = 100 * double_sums(gaussian(torch.pdist(real).median()), real, generated, unbiased=True)
    assert [page["cmmd"].item(), page["kad"].item()] == pytest.approx([cmmd.item(), kad.item()], rel=1e-4, abs=1e-6)
