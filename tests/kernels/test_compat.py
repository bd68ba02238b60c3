"""The drop-in losses against GeomLoss itself, and against the formulas of the others."""

import math

import geomloss
import pytest
import torch

from fedrf_kernels import compat

from .formulas import assert_within, distances, double_sums, error, in_float64, value_and_gradients


@pytest.mark.parametrize(("name", "bound"), [("gaussian", 1e-4), ("laplacian", 1e-3), ("energy", 2e-3)])
@pytest.mark.parametrize("batch", [(), (1,), (3,)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("blur", [{}, {"blur": 0.7}])
def test_samples_loss_equals_geomloss(name, bound, batch, weighted, blur):
    x, y = torch.rand(*batch, 40, 2), torch.rand(*batch, 55, 2) + 0.2
    tensors = (torch.rand(*batch, 40), x, torch.randn(*batch, 55), y) if weighted else (x, y)
    expected = in_float64(geomloss.SamplesLoss(name, **blur), *tensors)
    assert_within(value_and_gradients(compat.SamplesLoss(name, **blur), *tensors), expected, bound)


def deepda_kernel(x, y, multiplier=2.0, count=5, width=None):
    z = torch.cat([x, y]).detach()
    width = width or distances(z, z).square().sum() / (len(z) * (len(z) - 1))
    widths = [width * multiplier ** (j - count // 2) for j in range(count)]
    return lambda a, b: sum(torch.exp(-distances(a, b).square() / each) for each in widths)


@pytest.mark.parametrize("options", [(), (3.0, 4), (2.0, 1, 9.0)])
@pytest.mark.parametrize(("n", "m", "dim"), [(32, 32, 256), (20, 45, 3)])
def test_mmd_loss_equals_deepdas_formula(options, n, m, dim):
    x, y = torch.randn(n, dim).relu(), torch.randn(m, dim).relu() + 0.1
    expected = in_float64(lambda x, y: double_sums(deepda_kernel(x, y, *options), x, y), x, y)
    assert_within(value_and_gradients(compat.MMDLoss("rbf", *options), x, y), expected, 1e-4)


def test_mmd_loss_linear_and_with_equal_rows():
    assert compat.MMDLoss("linear", max_iter=5, num_class=3)(torch.zeros(3, 2), torch.full((4, 2), 3.0)) == 18
    assert all(
        result.eq(0).all() for result in value_and_gradients(compat.MMDLoss(), torch.ones(3, 2), torch.ones(4, 2))
    )


def test_lmmd_loss_equals_deepdas_formula_and_schedule():
    x, y, labels = torch.randn(24, 6), torch.randn(24, 6) + 0.5, torch.arange(24) % 3
    logits = torch.randn(24, 5) + 9 * torch.eye(5)[1 + torch.arange(24) % 3]
    probabilities = (logits / 4).softmax(1)

    def formula(x, y):
        kernel, weights = deepda_kernel(x, y), probabilities.double()
        return sum(double_sums(kernel, x[labels == c], y, y_weights=weights[:, c]) for c in (1, 2)).reshape(1) / 2

    loss, full = compat.LMMDLoss(5, gamma=3.0, max_iter=2), in_float64(formula, x, y)
    for step in (0, 1, 2, 2):
        schedule = 2 / (1 + math.exp(-3.0 * step / 2)) - 1
        assert (loss.curr_iter, loss.lamb()) == (step, pytest.approx(schedule))
        actual = value_and_gradients(lambda x, y: loss(x, y, labels, probabilities), x, y)
        assert_within(actual, [schedule * each for each in full], 1e-4)
        assert actual[0].dtype == torch.float32


def test_multiple_kernel_loss_equals_tllibs_formula():
    x, y = torch.randn(16, 10), torch.randn(16, 10) + 0.3
    kernels = [compat.GaussianKernel(alpha=0.5), compat.GaussianKernel(9.0), compat.GaussianKernel(2.0, False)]

    def formula(x, y):
        z = torch.cat([x, y]).detach()
        mean = distances(z, z).square().mean()

        def kernel(a, b):
            return sum(torch.exp(-distances(a, b).square() / (2 * variance)) for variance in (mean / 2, mean, 4.0))

        return double_sums(kernel, x, y, unbiased=True) + 2 / 15

    actual = value_and_gradients(compat.MultipleKernelMaximumMeanDiscrepancy(kernels), x, y)
    assert_within(actual, in_float64(formula, x, y), 1e-4)


def test_multiple_kernel_loss_in_linear_time_equals_tllibs_formula():
    x, y = torch.randn(7, 10), torch.randn(7, 10) + 0.3

    def formula(x, y):
        z = torch.cat([x, y])
        squares = distances(z, z).square()
        k = sum(torch.exp(-squares / (2 * alpha * squares.detach().mean())) for alpha in (0.5, 2.0))
        terms = [k[i, j] + k[7 + i, 7 + j] - k[i, 7 + j] - k[j, 7 + i] for i, j in enumerate([*range(1, 7), 0])]
        return sum(terms) / 7 + 2 / 6

    kernels = [compat.GaussianKernel(alpha=alpha) for alpha in (0.5, 2.0)]
    actual = value_and_gradients(compat.MultipleKernelMaximumMeanDiscrepancy(kernels, linear=True), x, y)
    assert_within(actual, in_float64(formula, x, y), 1e-5)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda **k: compat.SamplesLoss("gaussian", blur=2.0, **k), lambda x, y: (x, y)),
        (lambda **k: compat.SamplesLoss("gaussian", blur=2.0, **k), lambda x, y: (x[:, 0].abs(), x, y[:, :1].abs(), y)),
        (compat.MMDLoss, lambda x, y: (x, y)),
        (lambda **k: compat.LMMDLoss(3, max_iter=1, **k), lambda x, y: (x, y, x.argmax(1), y.softmax(1))),
        (lambda **k: compat.MultipleKernelMaximumMeanDiscrepancy([compat.GaussianKernel()], **k), lambda x, y: (x, y)),
    ],
)
def test_random_features_approach_the_exact_loss(make, arguments):
    args = arguments(torch.randn(30, 3), torch.randn(30, 3) + 1)
    exact, linear = make(), make(num_frequencies=2**15)
    first = [linear(*args), exact(*args)]
    linear.resample()
    assert 0 < error(linear(*args), exact(*args)) < 0.03
    assert linear(*args) != first[0]
    assert not linear.state_dict()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (compat.SamplesLoss, "loss='sinkhorn'"),
        (lambda: compat.SamplesLoss("hausdorff"), "loss='hausdorff'"),
        (lambda: compat.SamplesLoss("energy", num_frequencies=8), "'energy' has no random features"),
        (lambda: compat.SamplesLoss("gaussian", potentials=True), "potentials"),
        (lambda: compat.SamplesLoss("gaussian", kernel=print), "kernel="),
        (lambda: compat.SamplesLoss("gaussian")(*[torch.ones(2, 2)] * 6), "cluster labels"),
        (lambda: compat.SamplesLoss("gaussian")(torch.ones(2, 2, 2), torch.ones(3, 2, 2)), "batch sizes"),
        (lambda: compat.MMDLoss("poly"), "kernel_type"),
        (lambda: compat.MMDLoss(num_frequences=9), "num_frequences"),
        (lambda: compat.MMDLoss(process_group=object()), "needs num_frequencies"),
        (lambda: compat.LMMDLoss(3, "linear"), "kernel_type"),
        (
            lambda: compat.MultipleKernelMaximumMeanDiscrepancy(
                [compat.GaussianKernel()], linear=True, num_frequencies=8
            ),
            "linear",
        ),
        (lambda: compat.MultipleKernelMaximumMeanDiscrepancy([torch.nn.ReLU()]), "GaussianKernel"),
        (
            lambda: compat.MultipleKernelMaximumMeanDiscrepancy([compat.GaussianKernel()])(
                torch.ones(2, 2), torch.ones(3, 2)
            ),
            "equal",
        ),
    ],
)
def test_what_we_lack_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
