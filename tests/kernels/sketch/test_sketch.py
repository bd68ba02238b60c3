"""Every back end against the plain formula in float64."""

import random
from functools import partial

import pytest
import torch

import fedrf_kernels as fk

from ..formulas import GPU, assert_within, error, in_float64, plain_sketch, value_and_gradients


def inputs(n, dim, count, groups, device, omega_dtype=torch.float32):
    weights = None if groups is None else torch.randn(n, *groups)
    tensors = (
        torch.randn(n, dim),
        torch.randn(count, dim).to(omega_dtype),
        weights,
        (0.5 + torch.rand(count)) / dim**0.5,
    )
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def fused(backend):
    return lambda x, omega, weights, scale: fk.sketch(x, omega, weights, scale=scale, backend=backend)


def plain(x, omega, weights, scale):
    return plain_sketch(x, omega, weights, scale=scale)


def float32_bound(x, omega, weights, scale):
    largest_phase = ((x @ omega.T) * scale).square().mean(0).sqrt().max()
    return max(2e-5, 5e-6 * float(largest_phase))


def check_x_gradient(backend, x, omega, weights, scale, bound=2e-5):
    """Asking for x's gradient alone takes the fastest path."""
    rest = [None if tensor is None else tensor.cpu().double() for tensor in (omega, weights, scale)]
    actual = value_and_gradients(lambda x: fused(backend)(x, omega, weights, scale), x)
    assert_within(actual, in_float64(lambda x: plain(x, *rest), x), bound)


@pytest.mark.parametrize(
    ("n", "dim", "count", "groups"),
    [
        (1, 3, 100, None),
        (37, 1, 1000, ()),
        (300, 17, 1, (1,)),
        (257, 16, 100, None),
        (130, 64, 133, (10,)),
        (70, 200, 49, ()),
        (67, 320, 140, (3,)),
        (9, 2049, 20, None),
        (40, 5, 30, (70,)),
    ],
)
def test_value_and_all_gradients_match_float64(backend, device, n, dim, count, groups):
    tensors = inputs(n, dim, count, groups, device)
    bound = float32_bound(*tensors)
    assert_within(value_and_gradients(fused(backend), *tensors), in_float64(plain, *tensors), bound)
    check_x_gradient(backend, tensors[0], tensors[1].bfloat16(), *tensors[2:], bound)


@pytest.mark.parametrize("which", range(4))
def test_each_gradient_can_be_asked_for_alone(backend, device, which):
    tensors = inputs(50, 9, 40, (), device)
    expected = in_float64(plain, *tensors)[1 + which]
    actual = value_and_gradients(lambda t: fused(backend)(*tensors[:which], t, *tensors[which + 1 :]), tensors[which])
    assert error(actual[1], expected) < 2e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "groups"), [(16, None), (70, (3,)), (320, ())])
def test_half_precision_errs_at_most_twice_as_much_as_plain_pytorch(backend, device, dtype, dim, groups):
    tensors = [None if t is None else t.to(dtype) for t in inputs(100, dim, 70, groups, device)]
    exact, rounded = in_float64(plain, *tensors), value_and_gradients(plain, *tensors)
    only_x = value_and_gradients(lambda x: fused(backend)(x, *tensors[1:]), tensors[0])
    for actual in (value_and_gradients(fused(backend), *tensors), only_x):
        assert [each.dtype for each in actual[:2]] == [torch.float32, dtype]
        for ours, theirs, truth in zip(actual, rounded, exact, strict=False):
            assert error(ours, truth) <= 2 * error(theirs, truth)


@pytest.mark.parametrize("dim", [16, 320])
@pytest.mark.parametrize("phase", [1e-3, 30.0, 3e3])
def test_error_follows_the_size_of_the_phases(backend, device, dim, phase):
    x, omega, _, scale = inputs(150, dim, 64, None, device)
    scale = scale * phase
    check_x_gradient(backend, x, omega, None, scale, float32_bound(x, omega, None, scale))


def test_small_slopes_of_the_cosines_keep_their_precision(backend):
    if backend == "triton" and GPU:
        pytest.skip("sin.approx has a fixed absolute error")
    x, omega = 1e-4 * torch.randn(20, 4), torch.randn(16, 4)
    actual = value_and_gradients(lambda x: fk.sketch(x, omega, backend=backend)[:16], x)
    assert_within(actual, in_float64(lambda x: plain_sketch(x, omega.double())[:16], x), 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.T.contiguous().T,
        lambda t: t.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
        lambda t: t[:1].expand_as(t),
        lambda t: t[:, :1].expand_as(t),
    ],
    ids=["transposed", "sliced", "unaligned", "expanded rows", "expanded columns"],
)
def test_strides_change_nothing(backend, device, view, dtype):
    x, omega, weights, scale = inputs(70, 16, 20, (2,), device)
    tensors = [view(x.to(dtype)), view(omega.to(dtype)), view(weights), scale.repeat_interleave(2)[::2]]
    dense = value_and_gradients(fused(backend), *(tensor.contiguous() for tensor in tensors))
    assert_within(value_and_gradients(fused(backend), *tensors), dense, 1e-5 if dtype == torch.float32 else 4e-3)


def test_offsets_beyond_32_bits(backend, device, tmp_path):
    step = 2**29 + 8
    if device == "cuda":
        storage = torch.empty(5 * step, dtype=torch.bfloat16, device=device)
    else:  # A sparse file, of which only the rows in use are touched.
        storage = torch.from_file(str(tmp_path / "rows"), shared=True, size=5 * step, dtype=torch.bfloat16)
    if backend == "triton" and not GPU:
        pytest.skip("the interpreter may copy the whole storage")
    x = storage.as_strided((5, 7), (step, 1)).copy_(torch.randn(5, 7))
    check_x_gradient(backend, x, torch.randn(9, 7, device=device), None, torch.ones(9, device=device), 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * GPU])
def test_more_than_2_to_the_31_elements(device):
    row, omega = torch.randn(1, 2049).bfloat16().to(device), torch.randn(2, 2049, device=device) / 45
    x = row.expand(2**20 + 1, -1).requires_grad_()
    value = fk.sketch(x, omega)
    (grad,) = torch.autograd.grad(value.sum(), x)
    one = row.double().requires_grad_()
    expected = plain_sketch(one, omega.double())
    (expected_grad,) = torch.autograd.grad(expected.sum() / len(x), one)
    assert error(value, expected) < 2e-5
    assert_within([grad[:1], grad[-1:]], [expected_grad] * 2, 8e-3)


@pytest.mark.parametrize(("dim", "groups"), [(7, ()), (128, None), (320, (2,))])
def test_chunks_and_partly_kept_phases_give_the_same_result(backend, device, monkeypatch, dim, groups):
    monkeypatch.setattr(fk._runtime.scratch, "_limit", 2**15)  # Chunks of 64 rows, and the phases of 128 kept.
    tensors = inputs(200, dim, 40, groups, device)
    assert_within(value_and_gradients(fused(backend), *tensors), in_float64(plain, *tensors), 2e-5)
    check_x_gradient(backend, *tensors)


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize(("n", "dim"), [(30, 500), (130, 400), (2000, 20), (6500, 5), (15_001, 3), (4300, 130)])
def test_any_number_of_threads(threads, n, dim):
    tensors = inputs(n, dim, 300, (2,), "cpu")
    expected, before = in_float64(plain, *tensors), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        first, second = (value_and_gradients(fused("cpp"), *tensors) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    assert_within(first, expected, 2e-5)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("seed", range(40))
def test_cpu_kernel_at_any_shape(seed):
    choose = random.Random(seed)
    n, dim, count = (round(low * (high / low) ** choose.random()) for low, high in ((2, 400), (1, 600), (4, 300)))
    groups = choose.choice([None, (), (2,), (13,)])
    torch.manual_seed(0)
    tensors = inputs(n, dim, count, groups, "cpu")
    assert_within(value_and_gradients(fused("cpp"), *tensors), in_float64(plain, *tensors), 2e-5)


def test_equal_inputs_give_equal_bits(backend, device):
    tensors = inputs(300, 20, 70, (), device)
    assert all(map(torch.equal, *(value_and_gradients(fused(backend), *tensors) for _ in range(2))))


def test_signed_weights_give_the_difference_of_sketches(backend, device):
    x, y, omega = (torch.randn(rows, 6, device=device) for rows in (30, 45, 64))
    weights = torch.cat([torch.full((30,), 1 / 30), torch.full((45,), -1 / 45)]).to(device)
    sketch = partial(fk.sketch, omega=omega, backend=backend)
    joint = value_and_gradients(lambda x, y: sketch(torch.cat([x, y]), weights=weights), x, y)
    assert_within(joint, value_and_gradients(lambda x, y: sketch(x) - sketch(y), x, y), 2e-5)


@pytest.mark.parametrize("filler", [0.0, 3e38, torch.nan, torch.inf])
@pytest.mark.parametrize(("dim", "groups"), [(5, ()), (5, (2,)), (320, ())])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_of_weight_zero_add_nothing(backend, device, filler, dim, groups):
    x, omega, weights, scale = inputs(20, dim, 16, groups, device)
    padded, padded_weights = torch.cat([x, x[:3] * 0 + filler]), torch.cat([weights, weights[:3] * 0])
    expected = value_and_gradients(fused(backend), x, omega, weights, scale)
    value, x_grad, omega_grad, weights_grad, scale_grad = value_and_gradients(
        fused(backend), padded, omega, padded_weights, scale
    )
    assert_within([value, x_grad[:20], omega_grad, weights_grad[:20], scale_grad], expected, 1e-5)
    _, alone = value_and_gradients(lambda x: fused(backend)(x, omega, padded_weights, scale), padded)
    assert x_grad[20:].eq(0).all()
    assert alone[20:].eq(0).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_bad_value_makes_the_sketch_nan(backend, device, bad):
    x, omega, _, _ = inputs(70, 5, 16, None, device)
    x[33, 2] = bad
    assert fk.sketch(x, omega, backend=backend).isnan().all()


def test_huge_phases_stay_bounded(backend, device):
    x, omega, _, _ = inputs(70, 5, 16, None, device)
    assert fk.sketch(x, omega, scale=1e12, backend=backend).norm() <= 1.0001


def test_no_rows_with_weights_give_zeros(backend, device):
    results = value_and_gradients(fused(backend), *inputs(0, 5, 8, (2,), device))
    assert results[0].shape == (2, 16)
    assert all(result.eq(0).all() for result in results)


def test_scale_may_be_a_number_or_a_scalar_tensor(backend, device):
    x, omega, _, _ = inputs(20, 5, 8, None, device)
    actual = value_and_gradients(lambda s: fk.sketch(x, omega, scale=s, backend=backend), torch.tensor(0.3))
    expected = in_float64(lambda s: plain_sketch(x.cpu().double(), omega.cpu().double(), scale=s), torch.tensor(0.3))
    assert_within(actual, expected, 2e-5)
    assert torch.equal(fk.sketch(x, omega, scale=0.3, backend=backend), actual[0])


def test_float64_stays_float64():
    tensors = [tensor.double() for tensor in inputs(50, 5, 8, (2,), "cpu")]
    assert_within(value_and_gradients(fused("auto"), *tensors), in_float64(plain, *tensors), 1e-13)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(4)}, r"x must have shape \(rows, dim\)"),
        ({"x": torch.zeros(0, 3)}, "0 rows"),
        ({"x": torch.zeros(4, 3, dtype=torch.long)}, "int64"),
        ({"x": [[1.0, 2.0, 3.0]]}, "not list"),
        ({"omega": torch.zeros(5, 2)}, r"\(4, 3\) and omega \(5, 2\)"),
        ({"omega": torch.zeros(5, 3, device="meta")}, "cpu but omega is on meta"),
        ({"weights": torch.zeros(3)}, r"weights has shape \(3,\)"),
        ({"scale": torch.zeros(3)}, r"scale has shape \(3,\)"),
        ({"backend": "fast"}, "'fast'"),
        ({"x": torch.zeros(4, 3).double(), "backend": "cpp"}, "float64"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fk.sketch(**{"x": torch.zeros(4, 3), "omega": torch.zeros(5, 3)} | change)


def test_training_follows_the_reference_curve():
    def curve(backend):
        torch.manual_seed(0)
        model, noise, omega = torch.nn.Linear(4, 4), torch.randn(200, 4), torch.randn(128, 4)
        goal = fk.sketch(torch.randn(200, 4) * 0.5 + 1, omega, backend=backend)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
        for _ in range(80):
            loss = (fk.sketch(model(noise), omega, backend=backend) - goal).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses)

    ours = curve("cpp")
    torch.testing.assert_close(ours, curve("reference"), rtol=1e-3, atol=0)
    assert ours[-1] < ours[0] / 10
