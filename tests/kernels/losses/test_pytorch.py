"""The losses under PyTorch's compiler, transforms and modes."""

import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fedrf_kernels as fk

from ..formulas import assert_within, error, value_and_gradients

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def widened(loss):
    """Wide enough for the fast transform."""
    return lambda x, y: loss(x.repeat(1, 8), y.repeat(1, 8))


LOSSES = {
    "module": fk.RFMMDLoss,
    "options": lambda: fk.RFMMDLoss(bandwidth=[1.0, 2.0], kernel="matern32", unbiased=True),
    "transform": lambda: widened(fk.RFMMDLoss(sampling="orthogonal", num_frequencies=256)),
    "transform function": lambda: widened(partial(fk.rf_mmd, sampling="orthogonal", unbiased=True)),
    "function": lambda: partial(fk.rf_mmd, seed=11),
    "exact": lambda: fk.mmd,
    "deepda": fk.compat.MMDLoss,
    "geomloss": lambda: fk.compat.SamplesLoss("gaussian", blur=2.0, num_frequencies=64),
}


@pytest.fixture(params=LOSSES)
def make(request):
    return LOSSES[request.param]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def samples(n=20, m=30, device="cpu"):
    return torch.randn(n, 5, device=device), torch.randn(m, 5, device=device) + 1


def test_compiles_whole_once_for_all_batch_sizes(make):
    compiled = torch.compile(make(), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n, m in ((20, 30), (300, 7), (64, 5000)):
            x, y = samples(n, m)
            assert_within(value_and_gradients(compiled, x, y), value_and_gradients(make(), x, y), 2e-5)


@pytest.mark.parametrize("sampling", ["independent", "orthogonal"])
def test_one_compilation_serves_every_instance_seed_and_resample(sampling):
    x, y = torch.randn(20, 40), torch.randn(30, 40) + 1
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed in range(10):
            ours, eager = (fk.RFMMDLoss(num_frequencies=64, sampling=sampling, seed=seed) for _ in range(2))
            ours.compile(fullgraph=True, backend="aot_eager")
            for _ in range(2):
                assert_within(value_and_gradients(ours, x, y), value_and_gradients(eager, x, y), 2e-5)
                ours.resample()
                eager.resample()


@pytest.mark.parametrize("method", ["exact", "landmarks", "random"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiles_where_nothing_needs_a_gradient(method, dtype):
    torch.compiler.reset()
    loss = fk.MMDLoss(method=method).eval()
    x, y = torch.randn(90, 3, dtype=dtype, requires_grad=True), torch.randn(80, 3, dtype=dtype)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(loss, fullgraph=True, backend="eager")(x, y), loss(x, y))


@pytest.mark.ci
def test_compiles_with_weights_and_labels(loss):
    def call(x, y, weights, soft):
        return loss(x, y, x_weights=weights, x_labels=torch.arange(x.shape[0]) % 3, y_labels=soft, unbiased=True)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (20, 400):
        tensors = (*samples(n), torch.rand(n), torch.rand(30, 3))
        assert_within(value_and_gradients(compiled, *tensors), value_and_gradients(call, *tensors), 2e-5)
    assert compiled(tensors[0], tensors[1], -tensors[2], tensors[3]).isnan()


def test_the_sketch_compiles_on_every_back_end(backend, device):
    x, omega = torch.randn(70, 320, device=device), torch.randn(20, 320, device=device)
    sketch = partial(fk.sketch, scale=0.05, backend=backend)
    compiled = torch.compile(sketch, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_within(value_and_gradients(compiled, x, omega), value_and_gradients(sketch, x, omega), 1e-6)


@pytest.mark.ci
def test_inductor_draws_landmarks_as_the_eager_loss_does():
    ours, eager = fk.MMDLoss(method="landmarks"), fk.MMDLoss(method="landmarks")
    ours.compile(fullgraph=True)
    x, y = torch.randn(300, 20, requires_grad=True), torch.randn(200, 20) + 1
    gradients = [[torch.autograd.grad(loss(x, y), x)[0] for _ in range(2)] for loss in (ours, eager)]
    torch.testing.assert_close(*gradients)
    assert not torch.equal(*gradients[0])


@pytest.mark.ci
def test_inductor_follows_resampling_and_never_warns():
    ours, eager = fk.RFMMDLoss(bandwidth=1e4), fk.RFMMDLoss(bandwidth=1e4)
    both = torch.compile(lambda x, y: ours(x, y) * 1e7 + fk.mmd(x, y) + fk.rf_mmd(x, y), fullgraph=True, dynamic=True)
    x, y = samples()
    for _ in range(3):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "fedrf")
            actual = value_and_gradients(both, x, y)
        with warnings.catch_warnings(action="ignore"):
            expected = value_and_gradients(lambda x, y: eager(x, y) * 1e7 + fk.mmd(x, y) + fk.rf_mmd(x, y), x, y)
        assert_within(actual, expected, 1e-4)
        ours.resample()
        eager.resample()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_autocast_gives_a_float32_loss_and_changes_nothing(make, dtype, device):
    loss, scaler = make(), torch.amp.GradScaler(device, init_scale=1024.0)
    for x, y in (samples(device=device), [tensor.to(dtype) for tensor in samples(device=device)]):
        expected = loss(x.requires_grad_(), y)
        (expected_grad,) = torch.autograd.grad(expected * 1024, x)
        with torch.autocast(device, dtype):
            value = loss(x, y)
            scaler.scale(value).backward()
        assert (value.dtype, x.grad.dtype) == (torch.float32, x.dtype)
        assert value == expected
        assert torch.equal(x.grad, expected_grad)


def test_func_transforms_work_from_the_first_call(make):
    loss, x, y = make(), torch.randn(3, 20, 5), torch.randn(30, 5)
    actual = torch.func.vmap(torch.func.grad_and_value(loss), (0, None))(x, y)
    outer = torch.func.grad(lambda x: torch.func.vmap(loss, (0, None))(x, y).sum())(x)
    values = torch.stack([loss(each, y) for each in x.requires_grad_()])
    (grad,) = torch.autograd.grad(values.sum(), x)
    assert_within([*actual, outer], [grad, values, grad], 2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradient(make, reentrant):
    x, y = samples()
    checkpoint(make(), x.requires_grad_(), y, use_reentrant=reentrant).backward()
    assert torch.equal(x.grad, torch.autograd.grad(make()(x, y), x)[0])


def test_training_can_follow_a_first_call_in_inference_mode(make):
    fk._features.frequencies._recent_draw.cache_clear()
    loss, (x, y) = make(), samples()
    with torch.inference_mode():
        expected = loss(x, y)
    assert value_and_gradients(loss, x, y)[0] == expected


def test_meta_tensors_need_no_values(make):
    """Nothing can be read from a meta tensor, so nothing in a loss waits for a device."""
    x, y = samples(300, device="meta")
    value, x_grad, _ = value_and_gradients(make(), x, y)
    assert (value.shape, x_grad.shape) == ((), x.shape)


@needs_gpu
def test_a_cuda_graph_replays_the_loss_without_a_sync():
    loss, (x, y) = fk.RFMMDLoss(), samples(device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.autograd.grad(loss(x.requires_grad_(), y), x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        (grad,) = torch.autograd.grad(loss(x, y), x)
    y.add_(1)
    loss.resample()
    graph.replay()
    assert error(grad, torch.autograd.grad(loss(x, y), x)[0]) < 1e-6


@needs_gpu
def test_side_streams_and_the_last_device(make):
    x, y = samples()
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    side = torch.cuda.Stream(device)
    with torch.cuda.stream(side):
        actual = value_and_gradients(make(), x.to(device), y.to(device))
    side.synchronize()
    on_default_stream = value_and_gradients(make(), x.to(device), y.to(device))
    assert_within(actual + on_default_stream, value_and_gradients(make(), x, y) * 2, 1e-4)
