"""The estimate by landmarks: unbiased, close to the exact loss, and drawn afresh by itself."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fedrf_kernels as fk
from fedrf_kernels._landmarks import deal
from fedrf_kernels._losses.dispatch import TABLE

from ..formulas import assert_within, clustered, error, in_float64, run_python, value_and_gradients
from .test_engine import compare, random_problem

pytestmark = pytest.mark.filterwarnings("ignore:fedrf. the bandwidth")
KERNELS = TABLE["landmarks"].kernels


def landmarks(kernel="gaussian", **options):
    return fk.MMDLoss(kernel, "landmarks", **options)


def errors(results, exact):
    """For the value and each gradient: the RMS error of the draws, and the error of their mean."""
    stacked = [torch.stack(each).double() for each in zip(*results, strict=True)]
    rms = [error(draws, truth.expand_as(draws)) for draws, truth in zip(stacked, exact, strict=True)]
    return rms, [error(draws.mean(0), truth) for draws, truth in zip(stacked, exact, strict=True)]


@pytest.mark.parametrize("rows", [1, 5, 9, 16])
def test_every_pair_of_rows_meets_as_often_as_its_factor_says(rows):
    met = torch.zeros(rows, rows)
    for key in range(1500):
        cards = deal.deal(torch.ones(rows), torch.ones(rows, dtype=torch.bool), torch.tensor(key), 4, rows, (1,))
        assert sorted(cards.seats[cards.taken].tolist()) == list(range(rows))
        counts = cards.factors * (cards.taken[:, :, None] & cards.taken[:, None])
        met.index_put_((cards.seats[:, :, None], cards.seats[:, None]), counts.float(), accumulate=True)
    assert (met / 1500 - 1).abs().max() < 0.25


@pytest.mark.parametrize("seed", [seed for seed in range(36) if seed % 9 < len(KERNELS)])
def test_the_fused_estimate_equals_the_composed_one_for_any_mix_of_options(seed, small_scratch):
    """They share their draws. With this little scratch, only some rows keep their features between the passes."""

    def call(x, y, bandwidth, kernel, unbiased, **options):
        return landmarks(kernel, bandwidth=bandwidth, unbiased=unbiased, seed=seed)(x, y.to(x.dtype), **options)

    tensors, options = random_problem(seed, 500)
    if tensors["x"].shape[1] < 16:  # In few dimensions, rounding decides which landmark is a row's nearest.
        for group in (tensors, options):
            group |= {
                side: torch.cat([group[side], torch.randn(len(group[side]), 9)], 1) for side in "xy" if side in group
            }
    compare(call, call, tensors, options, "cpu", 2e-3)


@pytest.mark.parametrize(
    ("kernel", "factors", "bound"),
    [("gaussian", [1], 0.03), ("matern32", [1], 0.08), ("gaussian", [0.25, 1, 4], 0.25), ("energy", [1], 0.12)],
)
def test_it_is_close_and_the_mean_of_many_draws_is_much_closer(kernel, factors, bound):
    x, y = clustered(400), clustered(500, shift=0.3)
    options = {"kernel": kernel, "bandwidth": [float(fk.median_bandwidth(x, y)) * factor for factor in factors]}
    loss, exact = landmarks(**options), in_float64(partial(fk.mmd, **options), x, y)
    rms, of_mean = errors([value_and_gradients(loss, x, y) for _ in range(100)], exact)
    assert rms[0] < 0.03
    assert max(rms[1:]) < bound
    assert of_mean[0] < rms[0] / 3
    assert all(mean < single / 7 for mean, single in zip(of_mean[1:], rms[1:], strict=True))


@pytest.mark.parametrize("unbiased", [False, True])
def test_the_gradients_of_weights_probabilities_and_bandwidths_have_no_bias(unbiased):
    tensors = clustered(200), torch.rand(200) ** 4, torch.randn(300, 2).softmax(1), torch.tensor([5.0, 12.0])
    y, labels = clustered(300, shift=0.3), torch.arange(200) % 2

    def call(method, seed, x, weights, soft, sigmas):
        loss = fk.MMDLoss(method=method, bandwidth=sigmas, unbiased=unbiased, seed=seed)
        return loss(x, y, x_weights=weights, x_labels=labels, y_labels=soft)

    exact = in_float64(partial(call, "exact", 0), *tensors)
    rms, of_mean = errors(
        [value_and_gradients(partial(call, "landmarks", seed), *tensors) for seed in range(49)], exact
    )
    assert max(rms) < 0.2
    assert all(mean < single / 2.5 for mean, single in zip(of_mean, rms, strict=True))


def with_outliers(x, y):
    x[0], x[-1], y[0], y[7] = 1e6, -1e6, 1e6, 3e3
    return x, y


AWKWARD = {
    "plain": lambda x, y: (x, y),
    "outliers": with_outliers,
    "far from the origin": lambda x, y: (x + 1e4, y + 1e4),
    "duplicates": lambda x, y: (x[:60].repeat(10, 1), torch.cat([x[:100], y[100:]])),
    "five distinct rows": lambda x, y: (x[:3].repeat(200, 1), y[:2].repeat(300, 1)),
    "a collapsed side": lambda x, y: (x[:1] + 1e-3 * x, y),
    "a small side": lambda x, y: (x[:30], y.repeat(4, 1) + torch.randn(2400, 48)),
    "sorted rows": lambda x, y: (x[x[:, 0].argsort()], y[y[:, 1].argsort()]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kernel", "bound"), [("gaussian", 0.05), ("energy", 0.15)])
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_does_no_harm(case, kernel, bound, dtype):
    x, y = AWKWARD[case](clustered(600), clustered(600, shift=0.3))
    exact = in_float64(partial(fk.mmd, kernel=kernel, bandwidth=12.0), x, y)
    value, *gradients = value_and_gradients(landmarks(kernel, bandwidth=12.0), x.to(dtype), y.to(dtype))
    assert_within(gradients, exact[1:], bound)
    assert error(value, exact[0]) < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rows_give_zero_padding_is_ignored_and_a_bad_value_gives_nan(dtype):
    same = torch.full((300, 4), 7.7, dtype=dtype)
    assert all(each.eq(0).all() for each in value_and_gradients(landmarks(), same, same[:200]))
    x, y, loss = clustered(300).to(dtype), clustered(200, shift=0.3).to(dtype), landmarks().eval()
    real = torch.arange(600) % 2 == 0
    padded = torch.full((600, 48), torch.nan, dtype=dtype).masked_scatter(real[:, None], x)
    value, padded_grad, y_grad = value_and_gradients(partial(loss, x_weights=real), padded, y)
    assert_within([value, padded_grad[real], y_grad], value_and_gradients(loss, x, y), 1e-4)
    assert padded_grad[~real].eq(0).all()
    x[17, 3] = torch.inf
    assert loss(x, y).isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_median_has_its_gradient_and_groups_and_sets_work(dtype):
    x, y, loss = clustered(500).to(dtype), clustered(400, shift=0.3).to(dtype), landmarks(unbiased=True).eval()
    exact = fk.MMDLoss(method="exact", unbiased=True)
    assert_within(value_and_gradients(loss, x, y), in_float64(exact, x, y), 0.04)
    rows, groups = torch.cat([x, y]), torch.cat([torch.arange(500) % 2, torch.tensor([7] + [5] * 399)])
    ours, theirs = (partial(each.between, groups=groups) for each in (loss, exact))
    assert_within(value_and_gradients(ours, rows), in_float64(theirs, rows), 0.04)
    assert_within([loss(x.view(2, 250, -1), y.view(2, 200, -1))[1]], [loss(x[250:], y[200:])], 1e-5)


def test_second_derivatives_are_close_to_the_exact_ones():
    x, y, direction = clustered(300), clustered(300, shift=0.3), torch.randn(300, 48)

    def along(loss):
        return lambda x, y: (torch.autograd.grad(loss(x, y), x, create_graph=True)[0] * direction).sum()

    expected = in_float64(along(partial(fk.mmd, bandwidth=12.0)), x, y)[1:]
    for dtype in (torch.float32, torch.float64):
        assert_within(
            value_and_gradients(along(landmarks(bandwidth=12.0)), x.to(dtype), y.to(dtype))[1:], expected, 0.15
        )


def test_it_draws_afresh_in_training_repeatably_and_leaves_torchs_generator_alone():
    x, y, loss = clustered(200), clustered(200, shift=0.3), landmarks(seed=5)
    before = torch.get_rng_state()
    values = [float(loss(x, y)) for _ in range(3)]
    assert torch.equal(before, torch.get_rng_state())
    twin = landmarks(seed=5)
    assert [float(twin(x, y)) for _ in range(3)] == values
    assert len({*values, float(landmarks(seed=6)(x, y))}) == 4

    restored, file = landmarks(), io.BytesIO()
    restored.load_state_dict(loss.state_dict())
    torch.save(loss, file)
    file.seek(0)
    copies = [restored, copy.deepcopy(loss), torch.load(file, weights_only=False), loss]
    assert len({float(each(x, y)) for each in copies} - set(values)) == 1


def test_in_evaluation_mode_equal_inputs_give_equal_values_until_it_is_resampled():
    x, y, loss = clustered(200), clustered(200, shift=0.3), landmarks().eval()
    first = loss(x, y)
    loss.train()(x, y)
    assert loss.eval()(x, y) == first
    loss.resample()
    assert loss(x, y) != first


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_draw(reentrant):
    x, y, ours, twin = clustered(200).requires_grad_(), clustered(200, shift=0.3), landmarks(), landmarks()
    for _ in range(2):
        x.grad = None
        checkpoint(ours, x, y, use_reentrant=reentrant).backward()
        assert torch.equal(x.grad, torch.autograd.grad(twin(x, y), x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_compiled_graph_draws_afresh_as_the_eager_loss_does(dtype):
    torch.compiler.reset()
    ours, twin = landmarks(), landmarks()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (200, 200, 333):
            x, y = clustered(rows).to(dtype), clustered(150, shift=0.3).to(dtype)
            assert_within(value_and_gradients(compiled, x, y), value_and_gradients(twin, x, y), 1e-5)


def test_free_rows_train_as_with_the_exact_loss():
    x, y = clustered(400, shift=1.0), clustered(400)
    sigmas = [float(fk.median_bandwidth(x, y)) * factor for factor in (0.25, 1, 4)]

    def left_after_training(method):
        rows, loss = x.clone().requires_grad_(), fk.MMDLoss(method=method, bandwidth=sigmas)
        for _ in range(60):
            rows.data -= 0.5 * len(x) * sigmas[1] ** 2 * torch.autograd.grad(loss(rows, y), rows)[0]
        return float(fk.mmd(rows.detach(), y, bandwidth=sigmas) / fk.mmd(x, y, bandwidth=sigmas))

    assert left_after_training("landmarks") < 1.1 * left_after_training("exact") < 0.1


@pytest.mark.ci
def test_memory_beyond_the_gradient_does_not_grow_with_the_rows():
    code = """
        import torch, fedrf_kernels as fk
        from bench.kernels.measure import peak_memory
        for rows in (100_000, 1_000_000):
            x, y = (torch.randn(rows, 8, requires_grad=True) for _ in "xy")
            print(peak_memory(lambda: torch.autograd.grad(fk.MMDLoss()(x, y), (x, y)), x.device))
    """
    few, many = map(float, run_python(code)[0].split())
    assert many < few + 5 < 60


@pytest.mark.parametrize("method", ["exact", "landmarks", "random"])
@pytest.mark.parametrize("options", [{}, {"x_weights": torch.arange(700.0) % 5}, "labels"])
def test_gradient_error_is_the_error_of_the_whole_gradient(method, options):
    x, y = clustered(700).requires_grad_(), clustered(900, shift=0.3)
    if options == "labels":
        options = {"x_labels": torch.arange(700) % 2, "y_labels": torch.arange(900) % 3}
    loss = fk.MMDLoss(method=method, bandwidth=9.0, unbiased=True)
    state = copy.deepcopy(loss.state_dict())
    with torch.inference_mode():
        measured = loss.gradient_error(x, y, **options)
    assert x.grad is None
    assert torch.equal(state["recipe"], loss.state_dict()["recipe"])
    ours = torch.cat(value_and_gradients(partial(loss.eval(), **options), x, y)[1:])
    exact = torch.cat(in_float64(partial(fk.mmd, bandwidth=9.0, unbiased=True, **options), x, y)[1:])
    assert measured == pytest.approx(error(ours, exact), rel=0.2, abs=1e-5)


@pytest.mark.parametrize("kernel", ["energy", "linear", "polynomial"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_gradient_error_knows_the_kernels_without_a_bandwidth(kernel, unbiased):
    assert fk.MMDLoss(kernel, "exact", unbiased=unbiased).gradient_error(clustered(40), clustered(50, shift=1)) < 1e-5


def warnings_in(steps, loss, after_each=lambda: None):
    x, y = torch.randn(8, 2, requires_grad=True), torch.randn(8, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            loss(x, y)
            after_each()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (partial(fk.MMDLoss, method="random"), "resample()"),
        (partial(fk.RFMMDLoss, num_frequencies=8), "resample()"),
        (partial(fk.compat.MMDLoss, num_frequencies=8), "resample()"),
        (partial(partial, fk.rf_mmd, num_frequencies=8, seed=4321), "another seed"),
    ],
)
def test_one_draw_that_is_trained_on_for_long_warns_once(make, remedy):
    loss = make()
    with torch.no_grad():
        assert warnings_in(150, loss) == []
    assert warnings_in(90, loss) == []
    assert [remedy in each for each in warnings_in(200, loss)] == [True]


def test_resampled_frequencies_landmarks_and_shared_features_do_not_warn():
    loss, features = fk.RFMMDLoss(num_frequencies=8), fk.RandomFeatures(2, bandwidth=1.0, num_frequencies=8)
    assert warnings_in(150, loss, loss.resample) == []
    assert warnings_in(150, landmarks()) == []
    assert warnings_in(150, lambda x, y: features.sketch(x) - features.sketch(y)) == []
