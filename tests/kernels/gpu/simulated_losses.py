"""The losses on a second device, with the reference back end and with the Triton kernels in their interpreter."""

import functools
from functools import partial

import pytest
import torch
from torch import nn

import fedrf_kernels as fk
from fedrf_kernels._runtime import backends, proofs
from fedrf_kernels._sketch.hadamard import dense
from fedrf_kernels._triton import launch
from tests.simulated_device import NAME, on_host

from ..formulas import PROFILES, assert_within, value_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:fedrf. with the Laplacian")


@pytest.fixture
def triton(card, monkeypatch):
    """Gives the card the Triton back end. A launch, or a product in cuBLAS, counts as one operation."""
    backend, run, mm = backends._backend, launch.run, launch.mm

    def choose(device, dtype):
        fused = device.type == NAME and dtype != torch.float64
        return backends.BackendInfo("triton", "simulated") if fused else backend(device, dtype)

    def counted_run(kernel, grid, *args, **options):
        card.operations.append(kernel.__name__)
        run(kernel, grid, *on_host(args), **options)

    def counted_mm(a, b, out=None):
        card.operations.append("mm")
        out = a.new_empty((len(a), b.shape[1]), dtype=torch.float32) if out is None else out
        mm(*on_host((a, b, out)))
        return out

    monkeypatch.setattr(backends, "_backend", choose)
    monkeypatch.setattr(launch, "run", counted_run)
    monkeypatch.setattr(launch, "mm", counted_mm)
    return card


@pytest.fixture(params=["card", "triton"])
def either(request):
    return request.getfixturevalue(request.param)


def batch(n=20, m=31, dim=5, dtype=torch.float32):
    weights = torch.rand(n)
    weights[::7] = 0
    return {
        "x": torch.randn(n, dim).to(dtype),
        "y": (torch.randn(m, dim) + 0.5).to(dtype),
        "x_weights": weights,
        "y_weights": torch.rand(m),
        "x_labels": torch.arange(n) % 3,
        "y_labels": torch.randn(m, 4).softmax(1),
        "soft": torch.randn(n, 4).softmax(1),
        "hard": 1 + torch.arange(m) % 3,
        "bandwidth": torch.tensor([0.7, 1.0, 2.0]) * dim**0.5,
    }


def option(*names, **settings):
    """Calls a loss with these of the batch's tensors."""
    renamed = {"soft": "x_labels", "hard": "y_labels"}
    return lambda loss, data: loss(data["x"], data["y"], **{renamed.get(n, n): data[n] for n in names}, **settings)


OPTIONS = {
    "fixed": option(bandwidth=3.0),
    "median": option(),
    "list": option(bandwidth=[2.0 + j for j in range(18)], kernel="matern32"),
    "learned": option("bandwidth"),
    "unbiased": option(unbiased=True),
    "weights": option("x_weights", unbiased=True),
    "classes": option("x_labels", "hard", num_classes=20),
    "everything": option("x_weights", "y_weights", "soft", "y_labels", "bandwidth", unbiased=True),
}
RANDOM = partial(fk.rf_mmd, num_frequencies=50)
LOSSES = {"random": RANDOM, "exact": fk.mmd}


def drop_ins(**random):
    kernels = [fk.compat.GaussianKernel(alpha=2.0**k) for k in range(-2, 3)]
    lmmd = fk.compat.LMMDLoss(4, max_iter=3, **random)
    lmmd.curr_iter = 3
    return {
        "geomloss": (fk.compat.SamplesLoss("gaussian", blur=2.0, **random), ("x_weights", "x", "y_weights", "y")),
        "deepda": (fk.compat.MMDLoss(**random), ("x", "y")),
        "lmmd": (lmmd, ("x", "y", "x_labels", "y_labels")),
        "tllib": (fk.compat.MultipleKernelMaximumMeanDiscrepancy(kernels, **random), ("x", "y")),
    } | ({} if random else {"energy": (fk.compat.SamplesLoss("energy"), ("x_weights", "x", "y_weights", "y"))})


def step(call, data, device, dtype=None):
    """Value and gradients as training gets them, with the card's records from this step alone."""
    data = {name: tensor.to(device, dtype if tensor.is_floating_point() else None) for name, tensor in data.items()}
    leaves = [tensor.detach().requires_grad_() for tensor in data.values() if tensor.is_floating_point()]
    data |= dict(zip([name for name, tensor in data.items() if tensor.is_floating_point()], leaves, strict=True))

    def run():
        value = call(data)
        value.backward()
        return [value, *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    return run


def check(card, call, data, bound=2e-5):
    """Compare with float64 on the CPU. Returns the operations of a call after the first."""
    step(call, data, card.device)()
    run = step(call, data, card.device)
    card.reset()
    actual, operations = run(), list(card.operations)
    assert card.waits == []
    assert_within(actual, step(call, data, "cpu", torch.float64)(), bound)
    return operations


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("loss", LOSSES)
def test_each_option_is_right_never_waits_and_takes_few_operations(either, request, loss, options):
    operations = check(either, partial(OPTIONS[options], LOSSES[loss]), batch())
    if "triton" in request.node.name:
        assert len(operations) <= {"fixed": 12, "median": 16}.get(options, 25), operations


@pytest.mark.parametrize(
    ("name", "random"), [(name, random) for random in ({}, {"num_frequencies": 50}) for name in drop_ins(**random)]
)
def test_the_drop_ins_too(triton, name, random):
    loss, names = drop_ins(**random)[name]
    operations = check(triton, lambda data: loss(*(data[each] for each in names)), batch(24, 24), 1e-4)
    assert len(operations) <= 40, operations


@pytest.mark.parametrize(("dim", "dtype"), [(300, torch.float32), (128, torch.bfloat16), (130, torch.float16)])
@pytest.mark.parametrize("sampling", ["independent", "orthogonal"])
def test_wide_and_half_precision_samples_take_few_operations(triton, dim, dtype, sampling):
    loss = fk.RFMMDLoss(num_frequencies=40, bandwidth=dim**0.5, sampling=sampling)
    bound = max(2e-5, torch.finfo(dtype).eps)
    assert len(check(triton, partial(option(), loss), batch(dim=dim, dtype=dtype), bound)) <= 14


@pytest.mark.parametrize("kernel", PROFILES)
def test_the_exact_reference_never_waits_over_several_tiles(card, kernel, small_scratch):
    data = batch(60, 50)
    data["y"][0], data["y"][1] = data["x"][0], data["x"][1] + 1e-5
    check(card, partial(option("bandwidth", kernel=kernel), fk.mmd), data)


@pytest.mark.parametrize("options", ["fixed", "median", "weights", "classes", "everything"])
def test_landmarks_never_wait_and_draw_what_the_cpu_draws(card, options):
    def loss(x, y, bandwidth="median", unbiased=False, **others):
        return fk.MMDLoss(method="landmarks", bandwidth=bandwidth, unbiased=unbiased).eval()(x, y, **others)

    # Only a CPU can pick out a class's rows without waiting, so there the two estimates differ.
    check(card, partial(OPTIONS[options], loss), batch(150, 131), 0.02 if options == "classes" else 2e-3)


@pytest.mark.parametrize("method", ["exact", "landmarks", "random", "sketch"])
def test_a_step_against_fixed_data_never_waits(either, method):
    y, features = torch.randn(300, 5) + 0.5, fk.RandomFeatures(5, bandwidth=3.0, num_frequencies=50)

    @functools.cache
    def fixed(device, dtype):
        if method == "sketch":
            return fk.MMDLoss().against(fk.Sketch(features).update(y)).to(device)
        count = 50 if method == "random" else None
        return fk.MMDLoss(method=method, num_frequencies=count).against(y.to(device, dtype)).eval()

    check(either, lambda data: fixed(data["x"].device, data["x"].dtype)(data["x"]), batch(), 2e-3)


@pytest.mark.parametrize(("dim", "count"), [(40, 256), (70, 33), (190, 256), (100, 1030)])
def test_orthogonal_frequencies_are_expanded_by_one_kernel_and_are_those_of_the_cpu(triton, dim, count):
    here, there = (fk.RFMMDLoss(num_frequencies=count, sampling="orthogonal") for _ in range(2))
    here._frequencies.get(dim, torch.device("cpu")), there._frequencies.get(dim, triton.device)
    triton.reset()
    here.resample(), there.resample()
    assert (triton.waits, sorted(triton.operations)) == ([], ["_to_copy", "_to_copy", "expand_kernel"])
    expected, actual = here._frequencies.draws[dim], there._frequencies.draws[dim]
    assert torch.equal(actual.omega.cpu(), dense(expected.omega, count, dim))
    assert torch.equal(actual.tail.cpu(), expected.tail)


def test_independent_frequencies_are_copied_without_waiting(card):
    loss, x = fk.RFMMDLoss(num_frequencies=50), torch.randn(9, 40).to(card.device)
    loss(x, x)
    card.reset()
    loss.resample()
    assert (card.waits, card.operations) == ([], ["_to_copy"] * 2)


def test_auto_stays_exact_for_longer_than_on_a_cpu(card):
    def choice(loss, rows, device):
        x = torch.empty(rows // 2, 256).to(device)
        return loss._estimator_for(loss._problem(x, x))

    for loss, estimate in ((fk.MMDLoss(), "landmarks"), (fk.MMDLoss(num_frequencies=1024), "random")):
        assert [choice(loss, 3000, "cpu"), choice(loss, 3000, card.device)] == [estimate, "exact"]
        assert choice(loss, 16_384, card.device) == estimate


@pytest.mark.parametrize("padded", [False, True])
def test_the_fused_median_takes_the_same_rows(triton, padded):
    data, loss = batch(290, 131, 3), fk.RFMMDLoss(num_frequencies=16)
    weights = {"x_weights": data["x_weights"]} if padded else {}
    data["x"][50:90] = data["x"][50]
    loss(
        data["x"].to(triton.device), data["y"].to(triton.device), **{k: v.to(triton.device) for k, v in weights.items()}
    )
    assert_within([loss.last_bandwidth], [fk.median_bandwidth(data["x"], data["y"], **weights)], 2e-7)


@pytest.mark.parametrize("loss", LOSSES)
def test_padding_offsets_and_equal_rows(triton, loss):
    data = batch()
    data["x"], data["y"] = data["x"] + 1e4, data["y"] + 1e4
    data["x"][0], data["x"][7] = torch.nan, 3e38
    weights = data.pop("x_weights")
    moved = {device: weights.to(device) for device in (triton.device, torch.device("cpu"))}
    check(triton, lambda d: LOSSES[loss](d["x"], d["y"], x_weights=moved[d["x"].device]), data)
    same = [torch.full((rows, 5), 123.456).to(triton.device) for rows in (7, 13)]
    assert all(result.eq(0).all() for result in value_and_gradients(LOSSES[loss], *same))


@pytest.mark.parametrize("loss", LOSSES)
def test_bad_values_give_nan(either, loss):
    for name, value, call in [
        ("x", torch.nan, OPTIONS["median"]),
        ("y", torch.inf, OPTIONS["fixed"]),
        ("x_weights", -1.0, OPTIONS["weights"]),
        ("y_labels", -1.0, OPTIONS["everything"]),
        ("x_labels", 20, OPTIONS["classes"]),
    ]:
        data = batch()
        data[name][3] = value
        assert step(partial(call, LOSSES[loss]), data, either.device)()[0].isnan(), name
    data = batch() | {"x_weights": torch.eye(20)[0]}
    assert step(partial(OPTIONS["weights"], LOSSES[loss]), data, either.device)()[0].isnan()


@pytest.mark.parametrize("loss", LOSSES)
def test_a_gradient_penalty_where_one_side_comes_from_the_other(triton, loss):
    def penalty(data):
        value = LOSSES[loss](data["x"], 2 * data["x"] + 1, x_weights=data["x_weights"])
        return torch.autograd.grad(value, data["x"], create_graph=True)[0].square().sum()

    data = batch()
    assert_within(step(penalty, data, triton.device)(), step(penalty, data, "cpu", torch.float64)(), 1e-4)


def test_a_bandwidth_tensor_follows_its_module_or_is_read_on_the_host(either):
    sigma = torch.tensor([2.0, 3.0])
    model = nn.ModuleDict({"loss": fk.RFMMDLoss(bandwidth=sigma, num_frequencies=50)}).to(either.device)
    assert model.loss.bandwidth.device == either.device
    for loss in (partial(RANDOM, bandwidth=sigma), partial(fk.mmd, bandwidth=sigma)):
        check(either, partial(option(), loss), batch())


def test_the_schedule_of_lmmd_advances_in_place_on_the_device(card):
    """A captured graph replays what happens on the device, and nothing else."""
    loss, data = fk.compat.LMMDLoss(4), {name: tensor.to(card.device) for name, tensor in batch().items()}
    arguments = [data[name] for name in ("x", "y", "x_labels", "y_labels")]
    loss(*arguments)
    counter = loss._iteration
    loss(*arguments)
    assert (counter.device, int(counter), loss.curr_iter) == (card.device, 2, 2)


@pytest.mark.parametrize("kernel", ["gaussian", "energy", "polynomial"])
def test_batches_and_groups_never_wait(either, kernel):
    loss, data = fk.MMDLoss(kernel), batch(24, 24)
    groups = {device: data["x_labels"].to(device) for device in (either.device, torch.device("cpu"))}
    check(
        either,
        lambda d: loss(d["x"].view(2, 12, 5), d["y"].view(3, 8, 5)[:2], x_weights=d["x_weights"].view(2, 12)).sum(),
        data,
    )
    check(either, lambda d: loss.between(d["x"], groups[d["x"].device], num_groups=4), data)


def test_streams_and_tests_give_what_the_cpu_gives(either):
    x, y = torch.randn(30, 40), torch.randn(20, 40) + 0.3
    features = fk.RandomFeatures(40, bandwidth=9.0, num_frequencies=64, sampling="orthogonal")
    here, there = fk.Sketch(features).update(x), fk.Sketch(features).update(x.to(either.device))
    assert there.features.fingerprint == features.fingerprint
    assert here.distance(there) < 1e-9
    test = partial(fk.two_sample_test, permutations=19, num_frequencies=32)
    assert test(x.to(either.device), y.to(either.device)).p_value == test(x, y).p_value


def test_the_fused_loss_proves_itself_and_falls_back(triton, monkeypatch, tmp_path):
    monkeypatch.setenv("FEDRF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(proofs, "_unguarded", False)
    for loss, options in (("random", "everything"), ("exact", "everything"), ("random", "median")):
        assert "columns_kernel" in check(triton, partial(OPTIONS[options], LOSSES[loss]), batch())
    assert "3 kernel configurations have passed" in fk.backend_info(triton.device).reason

    run = launch.run

    def wrong(kernel, grid, *args, **options):
        run(kernel, grid, *args, **options)
        if kernel.__name__ == "difference_kernel":
            args[4][:50].mul_(1.01)  # The gradient alone.

    monkeypatch.setattr(launch, "run", wrong)
    with pytest.warns(RuntimeWarning, match="1.0% off"):
        assert "columns_kernel" not in check(triton, partial(OPTIONS["fixed"], RANDOM), batch())
    assert "1 failed\n  5, gaussian" in fk.backend_info(triton.device).reason
