"""What the random-feature and the exact loss both promise."""

import warnings
from functools import partial

import pytest
import torch

import fedrf_kernels as fk

from ..formulas import (
    PROFILES,
    assert_within,
    distances,
    double_sums,
    error,
    in_float64,
    plain_mmd,
    value_and_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:fedrf. with the Laplacian")


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def truth(loss, dim, bandwidth, kernel="gaussian"):
    """The double sums that `loss` stands for, over the exact kernel or over its random features."""
    if loss is fk.mmd:
        return partial(plain_mmd, bandwidth=bandwidth, kernel=kernel)
    features = fk.RandomFeatures(dim, bandwidth=bandwidth, kernel=kernel)
    return partial(double_sums, lambda a, b: features.transform(a) @ features.transform(b).T)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(("n", "m"), [(3, 5), (20, 64)])
def test_equals_the_double_sums(loss, unbiased, n, m):
    x, y = torch.randn(n, 4), torch.randn(m, 4) + 1
    actual = value_and_gradients(partial(loss, bandwidth=[1.0, 3.0], unbiased=unbiased), x, y)
    assert_within(actual, in_float64(partial(truth(loss, 4, [1.0, 3.0]), unbiased=unbiased), x, y), 2e-5)


@pytest.mark.parametrize("unbiased", [False, True])
def test_weights_are_normalised_and_differentiable(loss, unbiased):
    tensors = torch.randn(20, 4), torch.randn(30, 4) + 1, 7 * torch.rand(20), torch.rand(30)
    tensors[2][3] = 0

    def weighted(function):
        return lambda x, y, u, v: function(x, y, x_weights=u, y_weights=v, unbiased=unbiased)

    actual = value_and_gradients(weighted(partial(loss, bandwidth=2.0)), *tensors)
    assert_within(actual, in_float64(weighted(truth(loss, 4, 2.0)), *tensors), 2e-5)


@pytest.mark.parametrize("kernel", PROFILES)
def test_duplicate_and_shared_rows_have_right_gradients(loss, kernel):
    x, y = torch.randn(12, 3), torch.randn(9, 3) + 1
    x[4:7], y[:2] = x[0], x[1:3]
    actual = value_and_gradients(partial(loss, bandwidth=1.5, kernel=kernel), x, y)
    heavy_tail = loss is fk.rf_mmd and kernel == "laplacian"
    assert_within(actual, in_float64(truth(loss, 3, 1.5, kernel), x, y), 1e-3 if heavy_tail else 2e-5)


@pytest.mark.parametrize("kernel", PROFILES)
@pytest.mark.parametrize("unbiased", [False, True])
def test_equal_rows_give_zero(loss, kernel, unbiased):
    row = torch.randn(1, 5) * 100
    results = value_and_gradients(partial(loss, kernel=kernel, unbiased=unbiased), row.repeat(7, 1), row.repeat(13, 1))
    assert all(result.abs().max() <= 1e-7 * unbiased for result in results)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("row", [0, 150])
@pytest.mark.parametrize("options", [{}, {"bandwidth": 1.0, "unbiased": True}, {"x_weights": torch.ones(300)}])
def test_one_bad_value_gives_nan(loss, bad, row, options):
    x = torch.randn(300, 2)
    x[row, 1] = bad
    assert loss(x, torch.randn(20, 2), **options).isnan()


def test_the_median_follows_any_scale_until_distances_overflow(loss):
    x, y = torch.randn(20, 3), torch.randn(30, 3) + 1
    assert all(error(loss(x * factor, y * factor), loss(x, y)) < 2e-5 for factor in (1e-12, 1e12))
    assert loss(x * 1e25, y * 1e25).isnan()


def test_a_sample_against_itself(loss):
    for rows in (5, 50, 2500):
        x = torch.randn(rows, 3)
        assert 0 <= loss(x, x) < 1e-7
    assert loss(x[:50], x[:50], unbiased=True) < 0


def test_unbiased_averages_zero_and_biased_its_floor(loss):
    n, m, pairs = 10, 25, torch.randn(150, 35, 2)
    floor = (1 / n + 1 / m) * (1 - 1 / 3)  # E k = 1/3 for standard normal pairs in two dimensions, with σ = 1.
    for unbiased, expected in ((True, 0.0), (False, floor)):
        values = torch.stack([loss(z[:n], z[n:], bandwidth=1.0, unbiased=unbiased) for z in pairs])
        assert abs(values.mean() - expected) < 3 * values.std() / len(values) ** 0.5 < floor / 3


def test_one_row_works_unless_unbiased(loss):
    x, y = torch.randn(1, 3), torch.randn(64, 3)
    assert error(loss(x, y, bandwidth=1.0), truth(loss, 3, 1.0)(x.double(), y.double())) < 2e-5
    with pytest.raises(ValueError, match="2 rows"):
        loss(x, y, unbiased=True)
    with pytest.raises(ValueError, match="2 rows"):
        loss(y, y, unbiased=True, x_weights=torch.eye(64)[0])


@pytest.mark.parametrize(
    ("x", "y", "options", "expected"),
    [
        (column(1e5), column(1e5 + 1), {}, 0.786939),
        (column(0, 1).repeat(5000, 1), column(2, 3).repeat(5000, 1), {}, 1.162376),
        (column(0, 1, 2), column(3, 4), {}, 1.136324),
        (column(0, 1, 2), column(3, 4), {"unbiased": True}, 0.756078),
        (torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]), {"kernel": "laplacian", "bandwidth": 5.0}, 1.264241),
    ],
    ids=["far from the origin", "repeats", "biased", "unbiased", "Euclidean Laplacian"],
)
def test_known_values(loss, x, y, options, expected):
    options = {"bandwidth": 1.0} | options | ({} if loss is fk.mmd else {"num_frequencies": 2**15})
    assert float(loss(x, y, **options)) == pytest.approx(expected, abs=2e-6 if loss is fk.mmd else 0.025)


@pytest.mark.parametrize("options", [{}, {"unbiased": True}, {"y_weights": torch.ones(40)}])
def test_moving_both_samples_far_away_changes_nothing(loss, options):
    x, y = (torch.randn(30, 3) * 64).round() / 64, (torch.randn(40, 3) * 64).round() / 64 + 1
    function = partial(loss, **options)
    assert_within(value_and_gradients(function, x + 1e5, y + 1e5), value_and_gradients(function, x, y), 2e-5)


def test_one_outlier_does_not_spoil_the_other_gradients(loss):
    x, y = torch.randn(30, 3), torch.randn(40, 3) + 1
    x[0] = 1e4
    function = partial(loss, bandwidth=2.0)
    assert error(value_and_gradients(function, x, y)[2], in_float64(function, x, y)[2]) < 1e-4


@pytest.mark.parametrize(("n", "m"), [(10, 30), (700, 333)])
def test_swapping_sides_changes_nothing(loss, n, m):
    x, y = torch.randn(n, 3), 2 * torch.randn(m, 3)
    assert fk.median_bandwidth(x, y) == fk.median_bandwidth(y, x)
    assert error(loss(x, y), loss(y, x)) < 1e-5
    assert error(loss(x, y), loss(x, y, bandwidth=float(fk.median_bandwidth(x, y)))) < 1e-5


@pytest.mark.parametrize("filler", [0.0, 3e38, torch.nan])
@pytest.mark.parametrize("n", [20, 600])
def test_padding_changes_nothing(loss, filler, n):
    x, y = torch.randn(n, 3) + 50, torch.randn(30, 3) + 51
    real = torch.randperm(2 * n) < n
    padded = torch.full((2 * n, 3), filler).masked_scatter(real[:, None], x)
    value, padded_grad, y_grad = value_and_gradients(partial(loss, x_weights=real), padded, y)
    assert_within([value, padded_grad[real], y_grad], value_and_gradients(loss, x, y), 2e-5)
    assert padded_grad[~real].eq(0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [1, 19, 300])
def test_the_median_skips_zero_distances(dtype, dim):
    z = 10 + torch.randn(100, dim, dtype=dtype)
    z[:90] = z[0]
    pairs = distances(z.double(), z.double()).triu()
    assert error(fk.median_bandwidth(z[:95], z[95:]), pairs[pairs > 0].median()) < 1e-6
    assert fk.median_bandwidth(z[:90]) == 1


def test_the_median_sees_all_of_sorted_or_periodic_data():
    assert fk.median_bandwidth(column(0, 5).repeat(2560, 1)) == 5
    assert fk.median_bandwidth(torch.linspace(0, 1, 10_000)[:, None]) == pytest.approx(1 - 0.5**0.5, abs=0.01)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_bandwidth_tensor_gets_its_gradient(loss, shape):
    x, y, sigma = torch.randn(6, 2).double(), torch.randn(5, 2).double(), 1 + torch.rand(shape).double()
    assert torch.autograd.gradcheck(lambda s: loss(x, y, bandwidth=s), sigma.requires_grad_())
    actual = value_and_gradients(lambda s: loss(x.float(), y.float(), bandwidth=s), sigma.float())
    assert_within(actual, in_float64(lambda s: loss(x, y, bandwidth=s), sigma), 2e-5)


@pytest.mark.parametrize("unbiased", [False, True])
def test_class_conditional_loss_averages_the_shared_classes(loss, unbiased):
    x, y = torch.randn(30, 3), torch.randn(40, 3) + 1
    x_labels, y_labels, soft = torch.arange(30) % 3, 1 + torch.arange(40) % 3, torch.rand(40, 4)
    function = partial(loss, bandwidth=2.0, unbiased=unbiased)

    def hard_by_hand(x, y):
        return sum(function(x[x_labels == c], y[y_labels == c]) for c in (1, 2)) / 2

    def soft_by_hand(x, y, soft):
        return sum(function(x[x_labels == c], y, y_weights=soft[:, c]) for c in range(3)) / 3

    actual = value_and_gradients(partial(function, x_labels=x_labels, y_labels=y_labels), x, y)
    assert_within(actual, in_float64(hard_by_hand, x, y), 2e-5)
    actual = value_and_gradients(lambda x, y, soft: function(x, y, x_labels=x_labels, y_labels=soft), x, y, soft)
    assert_within(actual, in_float64(soft_by_hand, x, y, soft), 2e-5)
    apart = value_and_gradients(partial(function, x_labels=x_labels, y_labels=y_labels + 5), x, y)
    assert all(result.eq(0).all() for result in apart)


@pytest.mark.parametrize("kernel", PROFILES)
def test_random_features_converge_to_the_exact_loss(kernel):
    x, y, options = torch.randn(30, 3), torch.randn(40, 3) + 0.7, {"kernel": kernel, "bandwidth": [1.0, 2.0, 4.0]}
    exact = value_and_gradients(partial(fk.mmd, **options), x, y)
    few, many = (value_and_gradients(partial(fk.rf_mmd, num_frequencies=n, **options), x, y) for n in (2**7, 2**17))
    assert error(many[0], exact[0]) < 0.02
    if kernel != "laplacian":
        assert error(many[1], exact[1]) < min(0.04, error(few[1], exact[1]) / 5)


@pytest.mark.parametrize("kernel", PROFILES)
def test_second_derivatives_match_finite_differences(loss, kernel):
    tensors = [
        t.double().requires_grad_()
        for t in (torch.randn(4, 2), torch.randn(3, 2), 1 + torch.rand(4), 1 + torch.rand(2))
    ]
    options = {"kernel": kernel, "unbiased": True} | ({} if loss is fk.mmd else {"num_frequencies": 8})
    assert torch.autograd.gradgradcheck(
        lambda x, y, w, s: loss(x, y, x_weights=w, bandwidth=s, **options), tensors, fast_mode=True
    )


def test_dtypes_are_promoted(loss):
    x, y = torch.randn(5, 2), torch.randn(6, 2)
    value, x_grad, y_grad = value_and_gradients(loss, x, y.double())
    assert (value.dtype, x_grad.dtype, y_grad.dtype) == (torch.float64, torch.float32, torch.float64)
    assert value == loss(x.double(), y.double())
    assert loss(x.half(), y.bfloat16()).dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": torch.zeros(4)}, r"\(4, 2\).*\(4,\)"),
        ({"y": torch.zeros(4, 3)}, r"\(4, 2\).*\(4, 3\)"),
        ({"y": torch.zeros(4, 2, device="meta")}, "cpu.*meta"),
        ({"y": torch.zeros(0, 2)}, "y has 0"),
        ({"bandwidth": 0}, "positive"),
        ({"bandwidth": [1.0, float("nan")]}, "positive"),
        ({"bandwidth": torch.tensor(-1.0)}, "positive"),
        ({"bandwidth": "mean"}, "'mean'"),
        ({"kernel": "cosine"}, "'cosine'"),
        ({"y": torch.zeros(4, 2, 3, 3)}, r"flatten\(1\)"),
        ({"x_weights": torch.ones(3)}, "x_weights has shape"),
        ({"x_weights": torch.tensor([1.0, -1, 1, 1])}, "not negative"),
        ({"y_weights": torch.zeros(4)}, "nonzero weight"),
        ({"x_labels": torch.arange(4)}, "both"),
        ({"x_labels": torch.arange(4), "y_labels": torch.arange(4), "num_classes": 2}, "between 0 and 1"),
        ({"x_labels": torch.arange(4), "y_labels": -torch.ones(4, 4)}, "not logits"),
    ],
)
def test_bad_arguments_are_refused_by_name(loss, change, message):
    with pytest.raises(ValueError, match=message):
        loss(**{"x": torch.zeros(4, 2), "y": torch.ones(4, 2)} | change)


@pytest.mark.parametrize(("factor", "word"), [(1e-3, "small"), (1e3, "large"), (0.2, None), (5, None)])
@pytest.mark.parametrize("make", [fk.RFMMDLoss, partial(partial, fk.rf_mmd), partial(partial, fk.mmd)])
def test_an_absurd_bandwidth_warns_once_on_a_later_call(make, factor, word):
    x, y = torch.randn(10, 11), torch.randn(10, 11)
    median = float(fk.median_bandwidth(x, y))
    function = make(bandwidth=factor * median)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(x, y)
        assert not caught
        for _ in range(135):
            function(x, y)
    assert len(caught) == (word is not None)
    assert all(f"too {word}" in str(w.message) and f"bandwidth={median:.3g}" in str(w.message) for w in caught)


def test_differentiating_the_laplacian_warns_once():
    fk._losses.advice._warn_of_laplacian_once.cache_clear()
    x = torch.randn(5, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fk.rf_mmd(x, x + 1, kernel="laplacian")
        assert not caught
        for _ in range(2):
            fk.rf_mmd(x.requires_grad_(), x + 1, kernel="laplacian").backward()
    assert ["fk.mmd" in str(warning.message) for warning in caught] == [True]


def test_large_batches_take_two_sketches_with_the_same_result():
    x, y = torch.randn(3000, 4), torch.randn(2000, 4) + 0.5
    features = fk.RandomFeatures(4, bandwidth=2.0)
    expected = in_float64(lambda x, y: (features.sketch(x) - features.sketch(y)).square().sum(), x, y)
    assert_within(value_and_gradients(fk.RFMMDLoss(bandwidth=2.0), x, y), expected, 2e-5)
