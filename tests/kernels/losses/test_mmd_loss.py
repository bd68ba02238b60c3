"""The one class for newcomers: its choice of method, batches, groups and further kernels."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn

import fedrf_kernels as fk

from ..formulas import PROFILES, assert_within, distances, double_sums, error, in_float64, value_and_gradients

KERNELS = {
    "energy": lambda a, b: -distances(a, b),
    "linear": lambda a, b: a @ b.T,
    "polynomial": lambda a, b: (a @ b.T / a.shape[1] + 1) ** 3,
}
pytestmark = pytest.mark.filterwarnings("ignore:fedrf. with the Laplacian")


def test_auto_takes_the_exact_loss_for_few_rows_and_landmarks_for_many():
    loss, x, y = fk.MMDLoss(), torch.randn(6000, 40), torch.randn(6000, 40) + 0.3
    assert (loss(x[:128], y[:128]), loss.last_method) == (fk.mmd(x[:128], y[:128]), "exact")
    assert error(loss.last_bandwidth, fk.median_bandwidth(x[:128], y[:128])) < 1e-6
    assert (loss(x, y), loss.last_method) == (fk.MMDLoss(method="landmarks")(x, y), "landmarks")
    for kernel, method in (("laplacian", "landmarks"), ("energy", "landmarks"), ("linear", "exact")):
        other = fk.MMDLoss(kernel)
        other(x, y)
        assert other.last_method == method


def test_auto_takes_random_frequencies_if_their_number_is_named():
    loss, x, y = fk.MMDLoss(num_frequencies=1024), torch.randn(6000, 40), torch.randn(6000, 40) + 0.3
    assert (loss(x[:128], y[:128]), loss.last_method) == (fk.mmd(x[:128], y[:128]), "exact")
    assert (loss(x, y), loss.last_method) == (fk.rf_mmd(x, y, sampling="orthogonal"), "random")


def test_auto_counts_the_pairs_within_classes():
    loss, x, rows = fk.MMDLoss(), torch.randn(4000, 8), torch.arange(4000)
    for labels, method in ((rows % 100, "exact"), (rows % 2, "landmarks"), (rows * (rows < 100), "landmarks")):
        loss(x, x + 1, x_labels=labels, y_labels=labels, num_classes=5000)
        assert loss.last_method == method


def test_the_number_of_frequencies_follows_the_width_and_survives_saving():
    loss, x = fk.MMDLoss("rbf", "random", seed=4), torch.randn(9, 700)
    fresh = fk.MMDLoss(method="random")
    fresh.load_state_dict(loss.state_dict())
    assert loss(x, x + 1) == fresh(x, x + 1) == fk.rf_mmd(x, x + 1, num_frequencies=4096, sampling="orthogonal", seed=4)


@pytest.mark.ci
def test_a_compiled_loss_chooses_as_the_eager_one_does():
    torch.compiler.reset()
    loss, eager = fk.MMDLoss(num_frequencies=32), fk.MMDLoss(num_frequencies=32)
    loss.compile(fullgraph=True, backend="aot_eager")
    for shape, method in (((20, 5), "exact"), ((1000, 5), "random"), ((3, 20, 5), "exact")):
        x, y = torch.randn(shape), torch.randn(shape) + 1
        assert_within(value_and_gradients(loss, x, y), value_and_gradients(eager, x, y), 2e-5)
        assert loss.last_method == method


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_without_a_bandwidth_equal_the_double_sums(backend, device, kernel, unbiased, small_scratch):
    tensors = torch.randn(70, 3) + 1, torch.randn(45, 3) + 1.5, torch.rand(70)
    tensors[1][0] = tensors[0][0]

    def ours(x, y, w):
        return fk.mmd(x, y, x_weights=w, kernel=kernel, unbiased=unbiased, backend=backend)

    expected = in_float64(lambda x, y, w: double_sums(KERNELS[kernel], x, y, unbiased, w), *tensors)
    assert_within(value_and_gradients(ours, *(tensor.to(device) for tensor in tensors)), expected, 2e-5)
    x, y = tensors[:2]
    assert (
        error(fk.MMDLoss(kernel, bandwidth=2.0)(x, y), double_sums(KERNELS[kernel], x.double() / 2, y.double() / 2))
        < 2e-5
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_without_random_features_are_refused_by_name(kernel):
    for make in (partial(fk.MMDLoss, method="random"), fk.RFMMDLoss, partial(fk.RandomFeatures, 3, bandwidth=1.0)):
        with pytest.raises(ValueError, match=f"'{kernel}' has no random features"):
            make(kernel=kernel)


@pytest.mark.parametrize("kernel", [*PROFILES, *KERNELS])
@pytest.mark.parametrize("options", [{}, {"unbiased": True, "bandwidth": [1.0, 3.0]}])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_batch_equals_its_sets_one_at_a_time(kernel, options, weighted):
    x, y, weights = torch.randn(3, 37, 5), torch.randn(3, 50, 5) + 0.7, torch.rand(3, 37) if weighted else None
    x, y = x * torch.tensor([1, 2, 0.5])[:, None, None], y
    y[0, 0] = x[0, 0]
    loss = fk.MMDLoss(kernel, **options)

    def in_turn(x, y, w):
        return torch.stack([loss(x[i], y[i], x_weights=None if w is None else w[i]) for i in range(3)])

    actual = value_and_gradients(lambda x, y, w: loss(x, y, x_weights=w), x, y, weights)
    assert_within(actual, in_float64(in_turn, x, y, weights), 2e-5)


def test_batches_with_padding_labels_many_rows_and_a_learned_bandwidth():
    x, y, real = torch.randn(2, 200, 3) + 1e3, torch.randn(2, 120, 3) + 1001, torch.rand(2, 200) > 0.1
    loss, padded = fk.MMDLoss(), x.where(real[..., None], torch.nan)
    value, x_grad, _ = value_and_gradients(partial(loss, x_weights=real), padded, y)
    assert_within(
        [loss.last_bandwidth], [torch.stack([fk.median_bandwidth(x[i][real[i]], y[i]) for i in range(2)])], 1e-6
    )
    assert error(value, torch.stack([loss(x[i][real[i]], y[i]) for i in range(2)])) < 2e-5
    assert x_grad[~real].eq(0).all()
    labels = {"x_labels": torch.randint(3, (2, 200)), "y_labels": torch.randint(3, (2, 120))}
    for each in (loss, fk.MMDLoss(method="random")):
        assert each(x, y, **labels)[1] == each(x[1], y[1], **{name: tensor[1] for name, tensor in labels.items()})

    def learned(x, y, sigma):
        return fk.MMDLoss(bandwidth=sigma)(x, y)

    small = [torch.randn(2, 4, 2), torch.randn(2, 3, 2), 1 + torch.rand(2)]
    assert torch.autograd.gradcheck(learned, [t.double().requires_grad_() for t in small], fast_mode=True)
    assert torch.autograd.gradgradcheck(learned, [t.double().requires_grad_() for t in small], fast_mode=True)
    x[1, 5, 0] = torch.inf
    assert loss(x, y).isnan().tolist() == [False, True]


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"kernel": "matern32"}, {"kernel": "energy"}, {"kernel": "linear"}, {"method": "random"}]
)
@pytest.mark.parametrize("rows", [50, 600])
def test_between_is_the_mean_over_the_pairs_of_groups_that_are_present(options, unbiased, rows):
    groups = torch.tensor([7, 0, 3, 4])[torch.randint(4, (rows,))]
    groups[5] = 9  # A group of one row.
    x, loss = (
        torch.randn(rows, 4) + groups[:, None] / 4,
        fk.MMDLoss(**{"method": "exact"} | options, bandwidth=2.0, unbiased=unbiased),
    )
    pairs = list(itertools.combinations([0, 3, 4, 7, *[9] * (not unbiased)], 2))
    expected = in_float64(lambda x: sum(loss(x[groups == a], x[groups == b]) for a, b in pairs) / len(pairs), x)
    for count in (None, 12):
        assert_within(value_and_gradients(partial(loss.between, groups=groups, num_groups=count), x), expected, 2e-5)
    assert all(each.eq(0).all() for each in value_and_gradients(partial(loss.between, groups=groups * 0), x))


def test_between_two_groups_is_the_loss_with_second_derivatives_too():
    x, groups, loss = torch.randn(30, 4), torch.arange(30) >= 12, fk.MMDLoss()

    def penalty(function):
        return lambda x: torch.autograd.grad(function(x), x, create_graph=True)[0].square().sum()

    ours, by_hand = partial(loss.between, groups=groups), lambda x: loss(x[:12], x[12:])
    assert_within(value_and_gradients(ours, x), in_float64(by_hand, x), 2e-5)
    assert_within(value_and_gradients(penalty(ours), x), in_float64(penalty(by_hand), x), 1e-4)


def test_a_list_of_tensors_is_a_bandwidth(loss):
    x, y = torch.randn(20, 3), torch.randn(20, 3) + 1
    listed = value_and_gradients(lambda s: loss(x, y, bandwidth=[s / 4, s, 5.0]), torch.tensor(2.0))
    joined = value_and_gradients(lambda s: loss(x, y, bandwidth=torch.stack([s / 4, s, s * 0 + 5])), torch.tensor(2.0))
    assert_within(listed, joined, 1e-6)


def test_a_module_learns_a_list_of_parameters():
    def make():
        return fk.MMDLoss(bandwidth=[nn.Parameter(torch.tensor(1.0)), 3.0])

    loss, fresh, x, y = make(), make(), torch.randn(20, 3), torch.randn(20, 3) + 1
    optimizer = torch.optim.SGD(loss.parameters(), 1.0)
    for _ in range(2):
        loss(x, y).backward()
        optimizer.step()
    fresh.load_state_dict(loss.state_dict())
    assert loss.bandwidth[0] != 1
    assert fresh(x, y) == copy.deepcopy(loss)(x, y) == fk.mmd(x, y, bandwidth=loss.bandwidth)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.MMDLoss(method="fast"), "'fast'"),
        (lambda: fk.MMDLoss(num_frequencies=0), "num_frequencies"),
        (lambda: fk.MMDLoss(method="landmarks", num_frequencies=8), "has none"),
        (lambda: fk.MMDLoss(method="landmarks", process_group=object()), "one place"),
        (lambda: fk.MMDLoss(method="exact", process_group=object()), "one place"),
        (lambda: fk.MMDLoss()(torch.ones(4, 2, 3, 3), torch.ones(4, 2, 3, 3)), r"flatten\(1\)"),
        (lambda: fk.MMDLoss()(torch.ones(4, 2, 3), torch.ones(5, 2, 3)), "batch sizes"),
        (lambda: fk.MMDLoss()(torch.ones(4, 2, 3), torch.ones(4, 3)), "batch sizes"),
        (
            lambda: fk.MMDLoss()(torch.ones(2, 2, 3), torch.ones(2, 2, 3), x_weights=torch.eye(2)[:1].T.expand(2, 2)),
            "above 0",
        ),
        (lambda: fk.MMDLoss().between(torch.ones(4, 2), torch.ones(4)), "one integer"),
        (lambda: fk.MMDLoss().between(torch.randn(4, 2), torch.arange(4), num_groups=3), "between 0 and 2"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
