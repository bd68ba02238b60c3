"""Orthogonal frequencies: the draw, the fast transform that runs it, and the accuracy that it buys."""

import copy
from functools import partial

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedrf_kernels as fk
from fedrf_kernels._features import frequencies
from fedrf_kernels._sketch import hadamard
from fedrf_kernels._sketch.function import centered_sketch

from ..formulas import PROFILES, assert_within, distances, double_sums, error, in_float64, plain_sketch
from ..formulas import value_and_gradients as results

Features = partial(fk.RandomFeatures, sampling="orthogonal")
rf_mmd = partial(fk.rf_mmd, sampling="orthogonal")


def check(n, dim, count, groups, bound=2e-5, view=lambda x: x):
    features = Features(dim, bandwidth=1.0, num_frequencies=count)
    omega, tail = features.omega.double(), features.scale.double()
    x, weights = view(torch.randn(n, dim)), None if groups is None else torch.randn(n, *groups)
    weights = weights.double() if groups is not None and x.dtype == torch.float64 else weights
    sigma = torch.tensor([1.0, 1.5][:count]) * dim**0.5
    sigma = sigma.double() if x.dtype == torch.float64 else sigma

    def ours(x, weights, sigma):
        features.bandwidth = sigma
        return features.sketch(x, weights)

    def plain(x, weights, sigma):
        return plain_sketch(x, omega, weights, scale=tail / sigma.repeat(count)[:count])

    expected = in_float64(plain, x, weights, sigma)
    assert_within(results(ours, x, weights, sigma), expected, bound)
    assert_within(results(lambda x, s: ours(x, weights, s), x, sigma), [*expected[:2], expected[-1]], bound)
    assert_within(results(lambda x: ours(x, weights, sigma), x), expected[:2], bound)


@pytest.mark.parametrize(
    ("n", "dim", "count", "groups"),
    [
        (1, 33, 1025, None),
        (9, 1, 1, None),
        (40, 17, 100, (2,)),
        (2100, 64, 256, None),
        (133, 100, 1000, ()),
        (70, 768, 768, (3,)),
        (33, 2049, 300, None),
        (20, 9000, 64, (40,)),
    ],
)
def test_value_and_all_gradients_match_the_matrix_in_float64(n, dim, count, groups):
    check(n, dim, count, groups)


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(2, 200), st.integers(1, 700), st.integers(4, 1400), st.sampled_from([None, (), (2,), (13,)]))
def test_any_shape(n, dim, count, groups):
    torch.manual_seed(0)
    check(n, dim, count, groups)


@pytest.mark.parametrize("groups", [None, (2,)])
@pytest.mark.parametrize(
    ("view", "bound"),
    [
        (lambda x: x.T.contiguous().T, 2e-5),
        (lambda x: x.repeat(1, 2)[:, 3:83], 2e-5),
        (lambda x: x[:1].expand_as(x), 2e-5),
        (torch.Tensor.double, 1e-12),
        (torch.Tensor.bfloat16, 2**-8),
        (torch.Tensor.half, 2**-10),
    ],
    ids=["transposed", "sliced", "expanded", "float64", "bfloat16", "float16"],
)
def test_any_strides_and_dtype(view, bound, groups):
    check(50, 80, 256, groups, bound, view)


@pytest.mark.parametrize("threads", [2, 7])
def test_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(5000, 40, 256, ())
        check(700, 300, 1024, (3,))
    finally:
        torch.set_num_threads(before)


def test_every_back_end_takes_the_same_frequencies(backend, device):
    features, x = Features(70, bandwidth=9.0, num_frequencies=60), torch.randn(30, 70)
    omega, scale = features.omega.to(device), features.scale.to(device)
    actual = results(partial(fk.sketch, omega=omega, scale=scale, backend=backend), x.to(device))
    assert_within(actual, results(features.sketch, x), 2e-5)


def test_a_loss_on_the_cpu_never_builds_the_matrix(monkeypatch):
    monkeypatch.setattr(hadamard, "expand", None)
    loss, x = fk.RFMMDLoss(sampling="orthogonal"), torch.randn(20, 300, requires_grad=True)
    for _ in range(2):
        loss(x, x.detach() + 1, x_labels=torch.arange(20) % 2, y_labels=torch.arange(20) % 2).backward()
        loss.resample()
    assert x.grad.norm() > 0


@pytest.mark.parametrize(("dim", "count"), [(64, 1024), (100, 1280), (768, 768), (1000, 1792), (20_000, 512)])
def test_bfloat16_holds_the_transform_exactly(dim, count):
    features = Features(dim, bandwidth=1.0, num_frequencies=count)
    vector = torch.randint(-9, 10, (dim,)).double()
    assert torch.equal(features.omega.double() @ vector, hadamard.project(features._draw.omega, vector, count))
    assert (features.omega * (4 if dim == 768 else 2)).frac().eq(0).all()


@pytest.mark.parametrize(("dim", "count"), [(16, 16), (20, 50), (64, 64), (100, 1280), (300, 300), (768, 768)])
def test_columns_are_orthogonal_and_entries_have_variance_one(dim, count):
    features = Features(dim, bandwidth=1.0, num_frequencies=count)
    gram = features.omega.double().T @ features.omega.double()
    assert error(gram, gram[0, 0] * torch.eye(dim)) < 5e-3
    assert float((features.omega * features.scale[:, None]).square().mean()) == pytest.approx(1, abs=5 / count)


@pytest.mark.parametrize("kernel", PROFILES)
@pytest.mark.parametrize("dim", [3, 40])
def test_features_approximate_their_kernel(kernel, dim):
    x, sigma = torch.randn(10, dim), dim**0.5
    phi = Features(dim, bandwidth=sigma, kernel=kernel, num_frequencies=2**16).transform(x)
    torch.testing.assert_close(phi @ phi.T, PROFILES[kernel](distances(x, x) / sigma), atol=0.012, rtol=0)


FINGERPRINTS = {
    (2, 1024, "gaussian"): ("f059ed1038952b15", "043d4550c1bfdc62"),
    (20, 30, "gaussian"): ("902901625809ac5f", "d04e8b52119612fc"),
    (300, 300, "gaussian"): ("4032a3c49d67f9db", "d15ca4a7dd43e6d6"),
    (64, 1000, "matern32"): ("86e2c52ab058f131", "9e7559f5c17cdce2"),
    (768, 768, "gaussian"): ("ce3cd48f1f56f752", "cf2c5462db244a62"),
    (1000, 1280, "laplacian"): ("331a930862f455e3", "96dc02811c3dd129"),
    (2048, 100, "gaussian"): ("55d5c76502def5ce", "7c06980d5881f2e2"),
}


@pytest.mark.parametrize(("dim", "count", "kernel"), FINGERPRINTS)
def test_one_seed_gives_these_frequencies_on_every_machine(dim, count, kernel):
    features = Features(dim, bandwidth=2.0, num_frequencies=count, kernel=kernel, seed=7)
    first = features.fingerprint
    features.resample()
    assert (first[:16], features.fingerprint[:16]) == FINGERPRINTS[dim, count, kernel]


def rms_errors(x, y, factor, count, seeds):
    """Of value and gradient, for independent and for orthogonal frequencies."""
    sigma = factor * float(fk.median_bandwidth(x, y))
    exact = results(partial(fk.mmd, y=y, bandwidth=sigma), x)
    for sampling in frequencies.SAMPLINGS:
        loss = partial(fk.rf_mmd, y=y, bandwidth=sigma, num_frequencies=count, sampling=sampling)
        errors = [list(map(error, results(partial(loss, seed=seed), x), exact)) for seed in range(seeds)]
        yield torch.tensor(errors, dtype=torch.float64).square().mean(0).sqrt()


@pytest.mark.parametrize(("dim", "count"), [(16, 16), (16, 1024), (64, 1000), (100, 100), (256, 256), (768, 768)])
def test_the_gradient_errs_at_most_half_as_much(dim, count):
    independent, orthogonal = rms_errors(torch.randn(100, dim), torch.randn(100, dim) + 0.25, 1, count, 12)
    assert (orthogonal < independent / 2).all()


@pytest.mark.filterwarnings("ignore:fedrf. the bandwidth")
@pytest.mark.parametrize("factor", [1, 0.5, 0.1, 0.028])
@pytest.mark.parametrize("rows", ["one-hot 300", "one-hot 48", "dim 2"])
def test_the_value_is_never_much_worse(rows, factor):
    dim = int(rows.split()[1])
    x, y = (torch.eye(dim)[torch.randint(top, (128,))] for top in (dim, dim // 3 + 1))
    if dim == 2:
        x, y = torch.randn(128, 2), torch.randn(128, 2) + 0.25
    independent, orthogonal = rms_errors(x, y, factor, 512, 48)
    assert orthogonal[0] < 1.5 * independent[0]


@pytest.mark.parametrize("unbiased", [False, True])
def test_the_loss_with_padding_far_from_the_origin(unbiased):
    x, y = ((torch.randn(rows, 50) * 64).round() / 64 for rows in (30, 21))
    weights, features = torch.rand(30), Features(50, bandwidth=[5.0, 9.0], kernel="matern52")
    weights[[0, 17]] = 0

    def by_hand(x, y):
        kernel = lambda a, b: features.transform(a) @ features.transform(b).T  # noqa: E731
        return double_sums(kernel, x, y, unbiased, weights.double())

    loss = partial(rf_mmd, bandwidth=[5.0, 9.0], kernel="matern52", unbiased=unbiased, x_weights=weights)
    padded = (x + 1e4).where(weights[:, None] > 0, torch.nan)
    assert_within(results(loss, padded, y + 1e4), in_float64(by_hand, x, y), 2e-5)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_centre_is_subtracted_at_ragged_widths(groups):
    features, x, weights = Features(300, bandwidth=20.0), torch.randn(40, 300), torch.rand(40, groups)
    actual = centered_sketch(x, features._draw.omega, weights, features.scale, x[3])
    assert error(actual, features.sketch(x.double() - x[3], weights)) < 2e-5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_gives_nan(bad):
    x = torch.randn(40, 64)
    x[19, 5] = bad
    assert rf_mmd(x, torch.randn(9, 64), bandwidth=8.0).isnan()


def test_a_gradient_penalty_matches_float64():
    def penalty(x, y):
        return torch.autograd.grad(rf_mmd(x, y, bandwidth=8.0), x, create_graph=True)[0].square().sum()

    x, y = torch.randn(9, 40), torch.randn(7, 40) + 1
    assert_within(results(penalty, x, y), in_float64(penalty, x, y), 5e-5)


def test_the_operators_pass_opcheck():
    loss = fk.RFMMDLoss(sampling="orthogonal", num_frequencies=64)
    plan = loss._frequencies.get(40, torch.device("cpu")).omega
    x, scale = torch.randn(5, 40, requires_grad=True), torch.rand(64, requires_grad=True)
    fk.backend_info()
    for operator, args in [
        (torch.ops.fedrf.sketch, (x, plan, None, scale, None, 0, "cpp")),
        (torch.ops.fedrf.expand_plan, (plan, 64, 40)),
        (torch.ops.fedrf.apply_plan, (plan, torch.randn(40), 64)),
        (torch.ops.fedrf.frequencies, (loss._frequencies._seeds, 64, "gaussian", "orthogonal", 40, x.device, False)),
    ]:
        assert set(torch.library.opcheck(operator.default, args).values()) == {"SUCCESS"}


def test_modules_survive_saving_casting_and_copying():
    x, y = torch.randn(9, 40), torch.randn(8, 40)
    for make, call in (
        (partial(fk.RFMMDLoss, sampling="orthogonal"), lambda loss: loss(x, y)),
        (partial(Features, 40, bandwidth=3.0), lambda features: features.sketch(x)),
    ):
        used, fresh = make(seed=2**32 - 1), make()
        call(used), call(fresh), used.resample()
        fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(used.state_dict())))
        for other in (fresh, copy.deepcopy(used).half(), copy.deepcopy(used).to("meta").to_empty(device="cpu")):
            assert torch.equal(call(other), call(used))
    with pytest.raises(RuntimeError, match="orthogonal sampling"):
        fk.RandomFeatures(40, bandwidth=3.0).load_state_dict(used.state_dict())
    with pytest.raises(RuntimeError, match="dim"):
        Features(41, bandwidth=3.0).load_state_dict(used.state_dict())


def test_a_sketch_file_carries_no_matrix(tmp_path):
    features, x, y = Features(2048, bandwidth=60.0, seed=3), torch.randn(30, 2048) + 50, torch.randn(20, 2048) + 50.5
    sketch = fk.Sketch(features).update(x[:9]).merge(fk.Sketch(features).update(x[9:]))
    sketch.save(tmp_path / "plain")
    sketch.privatize(epsilon=8.0, delta=1e-5).save(tmp_path / "private")
    plain, private = (fk.Sketch.load(tmp_path / name) for name in ("plain", "private"))
    assert (tmp_path / "plain").stat().st_size < 2048 * 8 + 1000
    assert private.noise_variance > 0
    assert private.fingerprint == features.fingerprint
    expected = float(rf_mmd(x, y, bandwidth=60.0, seed=3))
    assert plain.distance(fk.Sketch(features).update(y)) == pytest.approx(expected, rel=1e-5)
    other = fk.Sketch(fk.RandomFeatures(2048, bandwidth=60.0, seed=3)).update(y)
    for method in (plain.merge, plain.distance):
        with pytest.raises(ValueError, match="sampling='orthogonal'"):
            method(other)


def test_the_test_and_the_drop_ins_take_the_option():
    x, y = torch.randn(60, 40), torch.randn(60, 40) + 0.5
    expected = float(rf_mmd(x, y, bandwidth=9.0))
    test = fk.two_sample_test(x, y, bandwidth=9.0, sampling="orthogonal")
    assert (test.statistic, test.p_value) == (pytest.approx(expected, rel=1e-4), 0.001)
    random = {"num_frequencies": 1024, "sampling": "orthogonal"}
    assert float(fk.compat.SamplesLoss("gaussian", blur=9.0, **random)(x, y)) == pytest.approx(expected / 2)
    assert float(fk.compat.MMDLoss(kernel_num=1, fix_sigma=162.0, **random)(x, y)) == pytest.approx(expected, rel=1e-5)
    kernels = [fk.compat.GaussianKernel(9.0, track_running_stats=False)]
    tllib = fk.compat.MultipleKernelMaximumMeanDiscrepancy(kernels, **random)
    assert error(tllib(x, y), rf_mmd(x, y, bandwidth=9.0, unbiased=True) + 2 / 59) < 1e-5
    with pytest.raises(ValueError, match="needs num_frequencies"):
        fk.compat.LMMDLoss(3, sampling="orthogonal")
    with pytest.raises(ValueError, match="independent, orthogonal; got 'sobol'"):
        fk.RFMMDLoss(sampling="sobol")


def test_the_suggested_number_is_smaller_and_enough():
    x, y = torch.randn(100, 64), torch.randn(100, 64) + 0.25
    independent, orthogonal = (
        fk.suggest_num_frequencies(x, y, error=0.03, relative=True, sampling=name) for name in frequencies.SAMPLINGS
    )
    errors = [error(rf_mmd(x, y, num_frequencies=orthogonal, seed=100 + seed), fk.mmd(x, y)) for seed in range(60)]
    assert orthogonal < independent / 4
    assert sum(each > 0.03 for each in errors) <= 3
