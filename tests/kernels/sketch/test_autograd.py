"""The operators and their derivatives beyond the first."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fedrf_kernels as fk
from fedrf_kernels._sketch import operator as ops

from ..formulas import assert_within, in_float64, plain_sketch, random_mmd, value_and_gradients


@pytest.mark.parametrize(("weighted", "kept_rows"), [(True, 0), (False, 128)])
@pytest.mark.ci
def test_sketch_operators_pass_opcheck(backend, device, weighted, kept_rows):
    fk.backend_info()  # Loads the extension, which holds the autograd kernel of `sketch`.
    x, omega, weights, scale = (
        torch.rand(*s, device=device, requires_grad=True) for s in ((9, 3), (5, 3), (9, 2), (5,))
    )
    inputs = (x, omega, weights if weighted else None, scale, x[0].detach() if weighted else None)
    kept_rows *= backend != "reference"
    value, phases = ops.sketch_forward(*inputs, kept_rows, backend)
    upstream = torch.randn_like(value, requires_grad=True)
    for operator, args in [
        (ops.sketch, (*inputs, kept_rows, backend)),
        (ops.sketch_forward, (*inputs, kept_rows, backend)),
        (ops.sketch_backward, (upstream, *inputs, phases, [True, True, weighted, True], backend)),
    ]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", ["exact", "landmarks", "random"])
def test_the_operators_of_each_loss_pass_opcheck(method, dtype):
    """Each is called again with the arguments that a loss gave it."""
    x, y = torch.randn(2, 70, 3, dtype=dtype).unbind()
    loss = fk.MMDLoss(method=method, num_frequencies=20 if method == "random" else None).eval()
    assert_opcheck_passes(lambda: torch.func.grad(loss)(x, y))


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("bandwidth", ["median", (1.0, 2.0)])
def test_the_operator_of_the_gpus_losses_passes_opcheck(backend, device, bandwidth):
    x, y = torch.randn(2, 9, 3, device=device).unbind()
    for loss in (fk.mmd, random_mmd):
        assert_opcheck_passes(partial(torch.func.grad(partial(loss, bandwidth=bandwidth, backend=backend)), x, y))


def assert_opcheck_passes(call):
    seen = {}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "fedrf":
                seen[operator] = args
            return operator(*args, **(kwargs or {}))

    with Watching():
        call()
    assert seen
    for operator, args in seen.items():
        detached = tuple(each.detach() if torch.is_tensor(each) else each for each in args)
        assert set(torch.library.opcheck(operator, detached).values()) == {"SUCCESS"}


def test_the_cpp_function_carries_the_gradient(backend, device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    node = fk.sketch(x, x.detach(), torch.ones(4, 1, device=device), backend=backend).grad_fn
    assert ("CppNode" in node.name()) == (backend != "reference")


def penalty_of(sketch):
    def penalty(x, omega, weights, scale):
        value = sketch(x, omega, weights, scale=scale).square().sum()
        leaves = [tensor for tensor in (x, omega, weights, scale) if tensor is not None]
        return sum(grad.square().sum() for grad in torch.autograd.grad(value, leaves, create_graph=True))

    return penalty


@pytest.mark.parametrize("weighted", [False, True])
def test_gradient_penalties_match_float64(backend, device, weighted, small_scratch):
    tensors = torch.randn(70, 4), torch.randn(300, 4), torch.randn(70, 2) if weighted else None, torch.rand(300)
    tensors = [None if tensor is None else tensor.to(device) for tensor in tensors]
    actual = value_and_gradients(penalty_of(lambda *a, **k: fk.sketch(*a, **k, backend=backend)), *tensors)
    assert_within(actual, in_float64(penalty_of(plain_sketch), *tensors), 5e-5)


def test_second_and_third_derivatives_match_finite_differences():
    tensors = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 2), (3, 2), (4, 2), (3,))]

    def sketch(x, omega, weights, scale):
        return fk.sketch(x, omega, weights, scale=scale)

    assert torch.autograd.gradcheck(sketch, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(sketch, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(penalty_of(fk.sketch), tensors, fast_mode=True)


@pytest.mark.parametrize("which", range(4))
def test_forward_mode_raises(backend, device, which):
    tensors = [torch.rand(*shape, device=device) for shape in ((4, 2), (3, 2), (4,), (3,))]
    with forward_ad.dual_level():
        tensors[which] = forward_ad.make_dual(tensors[which], torch.ones_like(tensors[which]))
        with pytest.raises((RuntimeError, NotImplementedError), match="jvp"):
            fk.sketch(*tensors[:3], scale=tensors[3], backend=backend)


def test_forward_mode_through_the_backward_pass_raises(backend, device):
    x = torch.randn(4, 2, device=device, requires_grad=True)
    value = fk.sketch(x, x.detach(), backend=backend)
    with forward_ad.dual_level(), pytest.raises((RuntimeError, NotImplementedError), match=r"jvp|forward-mode"):
        torch.autograd.grad(value, x, forward_ad.make_dual(torch.ones_like(value), torch.ones_like(value)))


def test_forward_mode_of_the_losses_raises(loss):
    x = torch.randn(4, 2)
    with pytest.raises((RuntimeError, NotImplementedError), match="jvp"):
        torch.func.jvp(lambda x: loss(x, x + 1), (x,), (x,))


def test_changing_x_before_backward_raises(backend, device):
    x = torch.randn(4, 2, device=device, requires_grad=True).clone()
    value = fk.sketch(x, torch.randn(3, 2, device=device), backend=backend).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        value.backward()


def test_backward_can_run_twice_over_kept_phases(backend, device):
    x = torch.randn(9, 320, device=device, requires_grad=True)
    value = fk.sketch(x, torch.randn(5, 320, device=device), scale=0.05, backend=backend).sum()
    assert torch.equal(*(torch.autograd.grad(value, x, retain_graph=True)[0] for _ in range(2)))


def test_func_transforms_match_the_formula(backend, device):
    x, omega = torch.randn(3, 6, 2, device=device), torch.randn(4, 2, device=device)

    def results(sketch):
        def norm(x):
            return sketch(x, omega).square().sum()

        return [
            torch.func.vmap(torch.func.grad(norm))(x),
            torch.func.grad(lambda x: torch.func.vmap(norm)(x).sum())(x),
            torch.func.jacrev(lambda x: sketch(x, omega))(x[0]),
            torch.func.jacrev(torch.func.grad(norm))(x[0, :2]),
            value_and_gradients(torch.func.vmap(norm), x)[1],
            torch.autograd.functional.jacobian(lambda x: sketch(x, omega), x[0], vectorize=True),
        ]

    assert_within(results(lambda x, omega: fk.sketch(x, omega, backend=backend)), results(plain_sketch), 5e-5)
