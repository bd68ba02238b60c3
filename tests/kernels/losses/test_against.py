"""Steps against fixed rows, or against their sketch."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fedrf_kernels as fk
from fedrf_kernels._features.kernels import NAMES

from ..formulas import assert_within, clustered, error, in_float64, value_and_gradients
from .test_engine import compare, random_problem
from .test_landmarks import errors

pytestmark = pytest.mark.filterwarnings("ignore:fedrf. the bandwidth")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(3 * len(NAMES)))
def test_an_exact_step_equals_the_whole_loss_for_any_mix_of_options(seed, dtype, small_scratch):
    def step(x, y, bandwidth, kernel, unbiased, y_weights=None, y_labels=None, **options):
        loss = fk.MMDLoss(kernel, "exact", bandwidth=bandwidth, unbiased=unbiased)
        return loss.against(y.to(dtype), y_weights, y_labels)(x, **options)

    tensors, options = random_problem(seed, 170)
    options |= {name: tensors.pop(name) for name in list(tensors) if not name.startswith("x")}
    compare(step, fk.mmd, tensors, options, "cpu", 5e-5)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("labels", [None, "hard", "soft"])
@pytest.mark.parametrize(("kernel", "bound"), [("gaussian", 0.03), ("energy", 0.2)])
def test_with_landmarks_a_step_is_close_and_has_no_bias(kernel, bound, labels, unbiased):
    x, y, weights = clustered(60, shift=0.3), clustered(2000), torch.rand(60)
    y_options, x_options = {"y_weights": torch.rand(2000)}, {}
    if labels:
        y_options["y_labels"] = 2 * torch.randint(2, (2000,)) if labels == "hard" else torch.rand(2000, 4)
        x_options["x_labels"] = torch.arange(60) % 4
    options = {"kernel": kernel, "bandwidth": 12.0, "unbiased": unbiased}
    fixed = fk.MMDLoss(method="landmarks", **options).against(y, **y_options)
    exact = value_and_gradients(lambda x, w: fk.mmd(x, y, x_weights=w, **options, **x_options, **y_options), x, weights)
    draws = [value_and_gradients(lambda x, w: fixed(x, x_weights=w, **x_options), x, weights) for _ in range(25)]
    rms, of_mean = errors(draws, exact)
    assert max(rms) < bound
    assert of_mean[1] < rms[1] / 3.5
    assert fixed.last_method == "landmarks"


def test_with_landmarks_no_operation_of_a_step_makes_anything_as_long_as_y():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not operator.is_view:
                self.size = max(self.size, *result.shape, 0)
            return result

    labels = torch.arange(30_000) % 2
    fixed = fk.MMDLoss().against(torch.randn(30_000, 64), y_labels=labels)
    with Largest() as largest:
        value_and_gradients(partial(fixed, x_labels=labels[:50]), torch.randn(50, 64, dtype=torch.float64))
    assert (fixed.last_method, 0 < largest.size < 1000) == ("landmarks", True)


def test_many_moving_rows_get_landmarks_for_their_own_pairs_too():
    x, y = clustered(2500, shift=0.3), clustered(1500)
    actual = value_and_gradients(fk.MMDLoss(method="landmarks", bandwidth=12.0).against(y), x)
    assert_within(actual, value_and_gradients(partial(fk.mmd, y=y, bandwidth=12.0), x), 0.05)


def test_the_median_is_taken_once_among_the_fixed_rows():
    x, y = torch.randn(20, 3) * 9, torch.randn(30, 3)
    fixed = fk.MMDLoss().against(y)
    assert fixed.bandwidth == float(fk.median_bandwidth(y))
    assert (error(fixed(x), fk.mmd(x, y, bandwidth=fixed.bandwidth)) < 1e-5, fixed.last_method) == (True, "exact")


def test_random_frequencies_and_a_learned_bandwidth_give_the_whole_loss():
    x, y = torch.randn(20, 3), torch.randn(30, 3) + 1
    random, learned = fk.MMDLoss(method="random", bandwidth=2.0), fk.MMDLoss(bandwidth=nn.Parameter(torch.tensor(2.0)))
    fixed = random.against(y)
    fixed.resample()
    assert fixed(x) == random(x, y) != fk.MMDLoss(method="random", bandwidth=2.0)(x, y)
    fixed = learned.against(y)
    (sigma,) = fixed.parameters()
    sigma.data += 1
    assert torch.autograd.grad(fixed(x), sigma) == torch.autograd.grad(learned(x, y), sigma)


def test_it_draws_in_training_mode_only_and_resumes_from_its_state():
    x, y = clustered(30, shift=0.3), clustered(900)
    fixed, resumed = (fk.MMDLoss(method="landmarks", seed=3).against(y) for _ in range(2))
    assert fixed(x) != fixed(x)
    resumed.load_state_dict(fixed.state_dict())
    assert resumed(x) == copy.deepcopy(fixed).half()(x) == fixed(x)
    assert fixed.eval()(x) == fixed(x)
    assert sum(each.numel() for each in fixed.state_dict().values()) < 20


@pytest.mark.parametrize("kind", ["exact", "landmarks", "sketch"])
def test_a_step_compiles_whole(kind):
    torch.compiler.reset()
    x, y = clustered(30, shift=0.3), clustered(500)
    if kind == "sketch":
        y = fk.Sketch(fk.RandomFeatures(48, bandwidth=9.0, num_frequencies=64)).update(y)
    ours, twin = (fk.MMDLoss(method="auto" if kind == "sketch" else kind).against(y) for _ in range(2))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_within(value_and_gradients(compiled, x), value_and_gradients(twin, x), 1e-4)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("sampling", ["independent", "orthogonal"])
def test_a_sketch_stands_for_its_rows(unbiased, sampling):
    x, y, weights = clustered(30, shift=0.3) + 100, clustered(200) + 100, torch.rand(30)
    options = {"bandwidth": 9.0, "num_frequencies": 256, "sampling": sampling, "seed": 2}
    sketch = fk.Sketch(fk.RandomFeatures(48, **options)).update(y)
    fixed = fk.MMDLoss(unbiased=unbiased).against(sketch)
    sketch.update(y + 1)  # The loss keeps the sketch as it was.
    expected = in_float64(lambda x, w: fk.rf_mmd(x, y, x_weights=w, unbiased=unbiased, **options), x, weights)
    assert_within(value_and_gradients(lambda x, w: fixed(x, x_weights=w), x, weights), expected, 2e-5)


@pytest.mark.parametrize("unbiased", [False, True])
def test_a_private_sketch_gives_the_distance_less_its_noise(unbiased):
    pytest.importorskip("opendp")
    features = fk.RandomFeatures(3, bandwidth=2.0, num_frequencies=64)
    x, private = (
        torch.randn(30, 3) + 1,
        fk.Sketch(features).update(torch.randn(200, 3)).privatize(epsilon=4, delta=1e-5),
    )
    expected = fk.Sketch(features).update(x).distance(private, unbiased=unbiased)
    assert float(fk.MMDLoss(unbiased=unbiased).against(private)(x)) == pytest.approx(expected, abs=1e-6)


Y, LABELS = torch.arange(12.0).view(6, 2), torch.arange(6) % 2
SKETCH = fk.Sketch(fk.RandomFeatures(2, bandwidth=2.0, num_frequencies=8)).update(Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.MMDLoss().against(Y[:0]), "empty"),
        (lambda: fk.MMDLoss().against(Y, -torch.ones(6)), "not negative"),
        (lambda: fk.MMDLoss().against(Y, torch.zeros(6)), "nonzero weight"),
        (lambda: fk.MMDLoss().against(Y, torch.ones(5)), "y_weights has shape"),
        (lambda: fk.MMDLoss().against(Y)(torch.ones(3, 5)), r"\(3, 5\).*\(6, 2\)"),
        (lambda: fk.MMDLoss().against(Y, y_labels=LABELS)(Y), "both x_labels and y_labels"),
        (lambda: fk.MMDLoss().against(Y)(Y, x_labels=LABELS), "both x_labels and y_labels"),
        (lambda: fk.MMDLoss().against(Y, y_labels=LABELS)(Y, x_labels=-LABELS), "x_labels must lie"),
        (lambda: fk.MMDLoss(bandwidth=torch.ones(2, 1)).against(Y), "each set"),
        (lambda: fk.MMDLoss(bandwidth=3.0).against(SKETCH), "bandwidth=2.0, but this loss has 3.0"),
        (lambda: fk.MMDLoss("energy").against(SKETCH), "kernel='gaussian'"),
        (lambda: fk.MMDLoss(method="exact").against(SKETCH), "no rows"),
        (lambda: fk.MMDLoss().against(SKETCH, y_labels=LABELS), "one sketch and loss for each"),
        (lambda: fk.MMDLoss().against(fk.Sketch(SKETCH.features)), "empty"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
