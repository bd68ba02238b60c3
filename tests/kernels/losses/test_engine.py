"""The fused back ends against the textbook sums in float64, over seeded mixes of all options."""

import random
from functools import partial

import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._features.kernels import NAMES
from fedrf_kernels._losses import dispatch, packed

from ..formulas import (
    KERNELS,
    assert_within,
    by_classes,
    double_sums,
    error,
    in_float64,
    kernel_matrix,
    plain_mmd,
    random_mmd,
    run_python,
    value_and_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:fedrf. with the Laplacian", "ignore:fedrf. the bandwidth")


def random_problem(seed, most_rows, tiny_and_wide=False):
    """Tensors that get a gradient, by name, and the other options."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    dim, classes = choose([256, 301] if tiny_and_wide else [1, 3, 16, 37, 70]), 3
    tensors, options = {}, {"kernel": NAMES[seed % len(NAMES)], "unbiased": choose([False, True])}
    kinds = choose([(None, None), (None, None), ("hard", "hard"), ("hard", "soft"), ("soft", "hard"), ("soft", "soft")])
    for side, kind in zip("xy", kinds, strict=True):
        rows = choose([13, 29, 64, most_rows])
        if tiny_and_wide:  # At most eight rows meet, which on a CPU take direct differences.
            rows = 12 if "hard" in kinds else most_rows
        tensors[side] = torch.randn(rows, dim) + 0.7 * (side == "y")
        if choose([False, True]):
            tensors[f"{side}_weights"] = torch.rand(rows).index_fill(0, torch.tensor([2]), 0)
        if kind == "hard":
            options[f"{side}_labels"] = torch.randperm(rows) % classes
        elif kind == "soft":
            tensors[f"{side}_labels"] = torch.randn(rows, classes).softmax(1)
    tensors["y"][:2] = tensors["x"][:2] + torch.tensor([[0], [1e-3]])
    tensors["bandwidth"] = torch.tensor(choose([[1.0], [0.7, 1.0, 2.0]])) * dim**0.5
    for name in sorted(tensors.keys() - {"x"}):
        if choose([False, False, True]):
            options[name] = tensors.pop(name)
    return tensors, options


def compare(ours, truth, tensors, options, device, bound):
    def called(function, device):
        fixed = {name: each.to(device) if torch.is_tensor(each) else each for name, each in options.items()}
        return lambda *values: function(**dict(zip(tensors, values, strict=True)), **fixed)

    actual = value_and_gradients(called(ours, device), *(each.to(device) for each in tensors.values()))
    expected = in_float64(called(truth, "cpu"), *tensors.values())
    assert_within(actual[1:], expected[1:], bound)
    assert float(actual[0]) == pytest.approx(float(expected[0]), rel=bound, abs=2e-7)


def textbook(x, y, bandwidth, kernel, **options):
    return by_classes(partial(kernel_matrix, kernel, bandwidth.double()), x, y.double(), **options)


@pytest.mark.parametrize("seed", range(54))
def test_any_mix_of_options_equals_the_double_sums(backend, device, seed, small_scratch):
    """With this little scratch, the larger samples take several tiles."""
    if backend == "triton" and seed >= 18:
        pytest.skip("The interpreter is slow.")
    tensors, options = random_problem(seed, 100 if backend == "triton" else 170)
    compare(partial(fk.mmd, backend=backend), textbook, tensors, options, device, 5e-5)


@pytest.mark.parametrize("seed", range(54))
def test_tiny_wide_samples_equal_the_double_sums(seed):
    compare(fk.mmd, textbook, *random_problem(seed, 4, tiny_and_wide=True), "cpu", 5e-5)


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian", "energy"])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_tiny_wide_sets_take_the_median_padding_and_nan_as_others_do(kernel, scale):
    x, y = scale * torch.randn(2, 3, 4, 301)
    y[:, 0] = x[:, 0]
    weights = torch.tensor([1.0, 2.0, 0.0, 1.0]).expand(3, 4)

    def loss(x, y):
        return fk.MMDLoss(kernel)(x, y, x_weights=weights).sum()

    expected = in_float64(loss, x, y)
    x[:, 2] = torch.nan
    assert_within(value_and_gradients(loss, x, y), expected, 5e-5)
    x[1, 3, -1] = torch.inf
    assert fk.MMDLoss(kernel)(x, y, x_weights=weights).isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("seed", [seed for seed in range(45) if seed % len(NAMES) in (0, 2, 3, 4, 5)])
def test_any_mix_of_options_equals_the_double_sums_of_random_features(seed):
    def truth(x, y, bandwidth, kernel, **options):
        features = fk.RandomFeatures(x.shape[1], bandwidth=bandwidth.double(), num_frequencies=50, kernel=kernel)
        return by_classes(lambda a, b: features.transform(a) @ features.transform(b).T, x, y.double(), **options)

    compare(partial(fk.rf_mmd, num_frequencies=50), truth, *random_problem(seed, 170), "cpu", 5e-5)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_options_with_random_features_on_the_gpus_kernels(backend, device, seed):
    tensors, options = random_problem(seed, 100)
    del options["kernel"]
    compare(partial(random_mmd, backend=backend), random_mmd, tensors, options, device, 5e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("method", ["exact", "landmarks", "random"])
def test_on_a_cpu_every_loss_is_one_call_with_one_node(kernel, method, monkeypatch):
    if kernel not in dispatch.TABLE[method].kernels:
        with pytest.raises(ValueError, match=kernel):
            fk.MMDLoss(kernel, method)
        return
    monkeypatch.setattr(dispatch, "composed_loss", None)
    monkeypatch.setattr(packed, "composed_loss", None)
    loss, (x, y) = fk.MMDLoss(kernel, method), (torch.randn(2, 150, 4, requires_grad=True) for _ in "xy")
    rows = torch.randn(150, 4, requires_grad=True)
    labels = {"x_labels": torch.randint(3, (2, 150)), "y_labels": torch.rand(2, 150, 3)}
    values = [loss(x, y, x_weights=torch.rand(2, 150), **labels), loss(rows, y.detach()[0])]
    for value in [*values, loss.between(rows, labels["x_labels"][0])]:
        assert "LossFunction" in value.grad_fn.name()
        assert all(type(node).__name__ == "AccumulateGrad" for node, _ in value.grad_fn.next_functions)


@pytest.mark.parametrize("method", ["exact", "landmarks", "random"])
def test_a_side_that_needs_no_gradient_gets_none_and_changes_nothing(method):
    loss, x, y = fk.MMDLoss(method=method, bandwidth=3.0).eval(), torch.randn(700, 9), torch.randn(600, 9) + 1
    value, x_grad, y_grad = value_and_gradients(loss, x, y)
    assert_within(value_and_gradients(partial(loss, y=y), x), [value, x_grad], 1e-6)
    assert_within(value_and_gradients(partial(loss, x), y), [value, y_grad], 1e-6)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        loss(x.requires_grad_(), y)
    assert [each.shape for each in saved].count(y.shape) == 1


def test_a_kept_graph_gives_the_same_gradient_again_and_shares_no_memory():
    x, y = torch.randn(20, 3, requires_grad=True), torch.randn(30, 3)
    value = fk.mmd(x, y)
    (first,) = torch.autograd.grad(value, x, retain_graph=True)
    expected = first.clone()
    first.zero_()
    assert torch.equal(torch.autograd.grad(2 * value, x, retain_graph=True)[0], 2 * expected)
    assert torch.equal(torch.autograd.grad(4 * value, x)[0], 4 * expected)


def test_batched_backward_passes_work_and_forward_mode_is_refused(loss):
    x, y = torch.randn(2, 5, 3).unbind()
    jacobian = torch.autograd.functional.jacobian(partial(loss, y=y), x, vectorize=True)
    assert_within([jacobian], value_and_gradients(lambda x: loss(x, y) / torch.tensor(1.0).sin().half(), x)[1:], 1e-6)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        loss(torch.autograd.forward_ad.make_dual(x, y), y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["exact", "landmarks", "random"])
def test_any_dtype_and_strides_give_what_plain_rows_give(dtype, method):
    loss = fk.MMDLoss("matern32", method).eval()
    x, y = torch.randn(40, 200).to(dtype).T, torch.randn(1, 80).to(dtype)[:, ::2].expand(90, 40)
    actual = value_and_gradients(lambda x, y: 256 * loss(x, y), x, y)
    expected = value_and_gradients(lambda x, y: 256 * loss(x, y), x.float().contiguous(), y.float().contiguous())
    assert [each.dtype for each in actual] == [torch.float32, dtype, dtype]
    assert_within(actual, expected, torch.finfo(dtype).eps)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_given_bandwidth_serves_data_of_any_scale(scale):
    x, y = torch.randn(20, 3), torch.randn(30, 3) + 1
    value, x_grad, _ = value_and_gradients(partial(fk.mmd, bandwidth=2 * scale), x * scale, y * scale)
    assert_within([value, x_grad.double() * scale], in_float64(partial(plain_mmd, bandwidth=2.0), x, y)[:2], 2e-5)


@pytest.mark.parametrize("kernel", ["gaussian", "matern52", "rational_quadratic"])
def test_a_row_whose_square_overflows_is_merely_far_away(kernel):
    x, y = torch.randn(20, 3), torch.randn(30, 3) + 1
    x[3] = 1e25
    actual = value_and_gradients(lambda x, s: fk.mmd(x, y, bandwidth=s, kernel=kernel), x, torch.tensor(2.0))
    expected = in_float64(lambda x, s: plain_mmd(x, y.double(), bandwidth=s, kernel=kernel), x, torch.tensor(2.0))
    assert_within(actual, expected, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [[0, 1], [0, -1], [5, 6, 7]])
def test_a_few_outliers_anywhere_do_not_move_the_centre(loss, dtype, rows):
    x, y = torch.randn(60, 3, dtype=dtype), torch.randn(50, 3, dtype=dtype) + 1
    function = partial(loss, bandwidth=2.0, x_weights=torch.ones(60).index_fill(0, torch.tensor(rows) % 60, 1e-9))
    expected = in_float64(function, x, y)
    x[rows] = y[0] = 1e7 if dtype == torch.float32 else 1e14
    actual = value_and_gradients(partial(function, y_weights=(torch.arange(50) > 0) + 1e-9), x, y)
    clean = in_float64(function, torch.where(x.abs() > 1e6, 0, x), y[1:])
    assert error(actual[2][1:], clean[2]) < 1e-4 < error(expected[2][1:], clean[2])


def test_a_bad_row_in_a_class_that_is_not_compared_gives_nan_and_so_do_the_gradients(loss):
    x, labels = torch.randn(9, 2), torch.arange(9) % 3
    x[2] = torch.inf
    function = partial(loss, y=torch.randn(9, 2), bandwidth=1.0, x_labels=labels, y_labels=labels % 2)
    assert all(each.isnan().all() for each in value_and_gradients(function, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", ["exact", "landmarks", "random"])
@pytest.mark.parametrize("bands", [1, 2])
def test_each_set_has_its_own_bandwidths(dtype, method, bands):
    x, y, sigmas = torch.randn(4, 5, 6), torch.randn(4, 7, 6), 1 + 5 * torch.rand(4, bands)

    def make(bandwidth):
        return fk.MMDLoss("matern32", method, bandwidth=bandwidth).eval()

    def in_turn(x, y, sigmas):
        return torch.stack([make(own)(a, b) for a, b, own in zip(x, y, sigmas, strict=True)])

    actual = value_and_gradients(lambda x, y, sigmas: make(sigmas)(x, y), x.to(dtype), y.to(dtype), sigmas)
    assert_within(actual, in_float64(in_turn, x, y, sigmas), 2e-5)
    saved, fresh = make(sigmas.tolist()), make("median")
    fresh.load_state_dict(saved.state_dict())
    assert_within([fresh(x, y)], actual[:1], 2e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.MMDLoss(bandwidth=torch.ones(3, 1))(torch.ones(4, 2, 3), torch.ones(4, 2, 3)), r"\(3, n, dim\)"),
        (lambda: fk.MMDLoss(bandwidth=torch.ones(3, 1))(torch.ones(3, 2), torch.ones(3, 2)), "a row for each set"),
        (lambda: fk.MMDLoss(bandwidth=torch.zeros(3, 1)), "positive"),
        (lambda: fk.RFMMDLoss(bandwidth=torch.ones(3, 1)), "scalar or vector"),
    ],
)
def test_bandwidths_that_do_not_fit_the_sets_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_many_classes_are_each_their_own_pairs():
    sizes = torch.tensor([1, 2, 3, 700, 40, 17] * 3)
    x_labels = torch.arange(18).repeat_interleave(sizes)[torch.randperm(int(sizes.sum()))] * 1000
    y_labels = torch.arange(1, 19).repeat(9) * 1000
    x, y = torch.randn(len(x_labels), 5), torch.randn(len(y_labels), 5) + 1

    def by_hand(x, y):
        gaussian = partial(kernel_matrix, "gaussian", torch.tensor(2.0))
        shared = [label for label in range(1000, 18_000, 1000) if (x_labels == label).sum() > 1]
        return sum(double_sums(gaussian, x[x_labels == c], y[y_labels == c], True) for c in shared) / len(shared)

    ours = partial(fk.mmd, bandwidth=2.0, unbiased=True, x_labels=x_labels, y_labels=y_labels)
    for actual in (value_and_gradients(ours, x, y), in_float64(ours, x, y)):
        assert_within(actual, in_float64(by_hand, x, y), 2e-5)


@pytest.mark.ci
def test_memory_follows_the_classes_that_are_present():
    code = """
        import torch, fedrf_kernels as fk
        from bench.kernels.measure import peak_memory
        labels = {"x_labels": torch.arange(64) % 8, "y_labels": torch.arange(64) % 8, "num_classes": 50_000}
        for dtype in (torch.float32, torch.float64):
            for method in ("exact", "landmarks", "random"):
                x, loss = torch.randn(64, 16, dtype=dtype, requires_grad=True), fk.MMDLoss(method=method)
                loss(x, x + 1).backward()
                print(peak_memory(lambda: torch.autograd.grad(loss(x, x + 1, **labels), x), x.device))
    """
    assert max(map(float, run_python(code)[0].split())) < 30


def test_results_do_not_depend_on_which_thread_takes_a_task():
    x, y, before = torch.randn(900, 40), torch.randn(300, 40) + 1, torch.get_num_threads()
    for method in ("exact", "landmarks"):
        loss = fk.MMDLoss(method=method).eval()
        alone = value_and_gradients(loss, x, y[:100])
        torch.set_num_threads(3)
        try:
            first, *others = (value_and_gradients(loss, x, y[:100]) for _ in range(4))
        finally:
            torch.set_num_threads(before)
        assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
        assert_within(first, alone, 1e-4)
