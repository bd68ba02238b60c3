"""A loss's launches: how many they are, and that a replay of them equals a fresh call."""

import ctypes
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fedrf_kernels as fk

from ..formulas import GPU, assert_within, in_float64, random_mmd, value_and_gradients

launch = pytest.importorskip("fedrf_kernels._triton.launch")
tape = pytest.importorskip("fedrf_kernels._triton.tape")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


class Interpreted:
    """Stands for a binary, which takes addresses in the place of tensors."""

    def __init__(self, kernel, recorded):
        self.kernel, self.dtypes = kernel, [getattr(each, "dtype", None) for each in recorded]

    def __getitem__(self, grid):
        def start(*arguments):
            given = [
                each if dtype is None else torch.frombuffer((ctypes.c_char * 8).from_address(each or 8), dtype=dtype)
                for each, dtype in zip(arguments, self.dtypes, strict=False)
            ]
            self.kernel[grid](*given, *arguments[len(given) :])

        return start


@pytest.fixture
def dispatched(monkeypatch):
    """The kernels that go through Triton's own dispatch."""
    names, run = [], launch.run

    def counted(kernel, grid, *args, **options):
        names.append(kernel.__name__)
        return run(kernel, grid, *args, **options) or Interpreted(kernel, args)

    monkeypatch.setattr(launch, "run", counted)
    monkeypatch.setattr(tape, "_tapes", {})
    return names


def with_everything(loss, x, y, x_weights, y_labels, bandwidth):
    x_labels = torch.arange(len(x), device=x.device) % 3
    return loss(x, y, bandwidth=bandwidth, unbiased=True, x_weights=x_weights, x_labels=x_labels, y_labels=y_labels)


@pytest.mark.parametrize("loss", [fk.mmd, random_mmd])
@pytest.mark.parametrize("everything", [False, True])
def test_a_replay_follows_new_tensors(backend, device, dispatched, loss, everything):
    for replayed in (False, True):
        tensors = [torch.randn(9, 11), torch.randn(14, 11) + 1]
        tensors += [torch.rand(9), torch.rand(14, 3), 2 + torch.rand(2)] * everything
        call = (
            partial(with_everything, partial(loss, backend=backend)) if everything else partial(loss, backend=backend)
        )
        dispatched.clear()
        actual = value_and_gradients(call, *(each.to(device) for each in tensors))
        assert_within(actual, in_float64(partial(with_everything, loss) if everything else loss, *tensors), 5e-5)
        assert bool(dispatched) != replayed


@pytest.mark.parametrize("loss", [fk.mmd, random_mmd])
def test_a_replay_follows_new_numbers_and_tells_apart_what_was_one_tensor(backend, device, dispatched, loss):
    x, y = torch.randn(2, 10, 4, device=device).unbind()
    assert abs(loss(x, x, bandwidth=1.0, backend=backend)) < 1e-6
    dispatched.clear()
    assert_within([loss(x, y, bandwidth=3.0, backend=backend)], [loss(x.double(), y.double(), bandwidth=3.0)], 2e-5)
    assert dispatched == []
    assert_within([loss(x, y[:7], bandwidth=3.0, backend=backend)], [loss(x.cpu(), y[:7].cpu(), bandwidth=3.0)], 2e-5)


def test_rows_that_take_several_chunks_are_not_recorded(backend, device, dispatched, monkeypatch):
    """A tape would hold all chunks' scratch memory at once."""
    monkeypatch.setattr("fedrf_kernels._triton.losses.random.kept_bytes", lambda: 1)
    tensors = [torch.randn(70, 3), torch.randn(63, 3) + 1, torch.rand(70), torch.rand(63, 3), 2 + torch.rand(2)]
    call = partial(with_everything, partial(random_mmd, backend=backend))
    actual = value_and_gradients(call, *(each.to(device) for each in tensors))
    assert_within(actual, in_float64(partial(with_everything, random_mmd), *tensors), 5e-5)
    assert (dispatched.count("fused_kernel"), tape._tapes) == (3, {})


@pytest.mark.skipif(GPU, reason="it replaces the card")
@pytest.mark.parametrize(("rows", "dim"), [(16, 16), (1024, 300), (2048, 2048)])
@pytest.mark.parametrize(("loss", "fixed", "median", "everything"), [(fk.mmd, 6, 10, 10), (random_mmd, 10, 14, 17)])
def test_the_launches_are_few_whatever_the_size(backend, monkeypatch, rows, dim, loss, fixed, median, everything):
    """The Gram formula takes about 48, with its backward pass. Ours adds one product for each gradient."""
    launches = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view and "empty" not in operator.name():
                launches.append(operator.name())
            return operator(*args, **(kwargs or {}))

    monkeypatch.setattr(launch, "run", lambda kernel, *_, **__: launches.append(kernel.__name__))
    monkeypatch.setattr(fk._losses.functions, "watch_call", lambda *_: None)  # It looks once in 128 calls.
    x, y = (torch.empty(rows, dim, requires_grad=True) for _ in "xy")
    others = {"x_weights": torch.ones(rows), "x_labels": torch.ones(rows, 3), "y_labels": torch.ones(rows, 3)}
    others |= {"bandwidth": torch.nn.Parameter(torch.ones(2))}
    others = {name: each.requires_grad_() for name, each in others.items()}
    loss(x, y, backend=backend)  # Draws the frequencies.
    for most, options in ((fixed, {"bandwidth": 1.0}), (median, {}), (everything, others)):
        launches.clear()
        with Watching():
            loss(x, y, backend=backend, **options)
        assert 0 < len(launches) <= most, launches
