"""A card proves each configuration on first use. These tests plant wrong kernels."""

import collections
import linecache
import re
import sys
import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fedrf_kernels as fk
from fedrf_kernels._runtime import proofs

from ..formulas import GPU, assert_within, random_mmd, value_and_gradients

launch = pytest.importorskip("fedrf_kernels._triton.launch")
tape = pytest.importorskip("fedrf_kernels._triton.tape")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def launched(seeded_and_poisoned, monkeypatch, tmp_path):
    """A machine that has proven nothing. The list gets the name of each kernel that runs."""
    fk.backend_info()
    monkeypatch.setenv("FEDRF_CACHE_DIR", str(tmp_path))
    for name, value in {"_verdicts": {}, "_warned": set(), "_unguarded": False}.items():
        monkeypatch.setattr(proofs, name, value)
    monkeypatch.setattr(tape, "_tapes", {})
    names = []
    plant(monkeypatch, None, lambda kernel, *_: names.append(kernel.__name__))
    return names


def plant(monkeypatch, name, fault):
    run = launch.run

    def faulty(kernel, grid, *args, **options):
        run(kernel, grid, *args, **options)
        if name in (None, kernel.__name__):
            fault(kernel, dict(zip(kernel.arg_names, args, strict=False)))

    monkeypatch.setattr(launch, "run", faulty)


def sketch(device, dim, backend):
    torch.manual_seed(1)
    x, omega = torch.randn(70, dim, device=device), torch.randn(20, dim, device=device)
    return value_and_gradients(partial(fk.sketch, omega=omega, scale=dim**-0.5, backend=backend), x)


def exact(device, dim, backend):
    torch.manual_seed(1)
    x, y = torch.randn(2, 20, dim, device=device)
    return value_and_gradients(partial(fk.mmd, bandwidth=dim**0.5, backend=backend), x, y + 1)


def random(device, dim, backend):
    torch.manual_seed(1)
    x, y = torch.randn(2, 20, dim, device=device)
    return value_and_gradients(partial(random_mmd, bandwidth=dim**0.5, backend=backend), x, y + 1)


def fails_to_compile(kernel, arguments):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.parametrize(
    ("call", "dim", "kernel", "fault", "cause"),
    [
        (sketch, 5, "sketch_kernel", lambda _, given: given["sums"].mul_(1.45), "45.0% off"),
        (sketch, 5, "fused_kernel", lambda _, given: given["x_grad"][-1].zero_(), "off the reference"),
        (sketch, 320, "sketch_kernel", fails_to_compile, "shared memory"),
        (sketch, 320, "sketch_kernel", lambda _, given: given["phases"].zero_(), "off the reference"),
        (sketch, 320, "slopes_kernel", lambda _, given: given["out"][3, 3].fill_(torch.nan), "nan% off"),
        (sketch, 320, "product_kernel", lambda _, given: given["x_grad"][:, -1].zero_(), "off the reference"),
        pytest.param(
            exact, 5, "pulls_kernel", lambda _, given: given["y_grad"].zero_(), "100.0%", marks=pytest.mark.ci
        ),
        (random, 5, "difference_kernel", lambda _, given: given["value"].mul_(1.01), "1.0% off"),
    ],
)
def test_a_wrong_kernel_gives_one_warning_and_right_results(
    backend, device, monkeypatch, call, dim, kernel, fault, cause
):
    plant(monkeypatch, kernel, fault)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_within(call(device, dim, backend), call(device, dim, "reference"), 2e-5)
    assert [cause in str(each.message) for each in caught if "fedrf" in str(each.message)] == [True]
    assert cause in proofs.summary(torch.empty(0, device=device).device)


def test_a_pass_is_remembered_and_costs_nothing_later(backend, device, launched, monkeypatch):
    def launches():
        launched.clear()
        sketch(device, 5, backend)
        return len(launched)

    first, later = launches(), launches()
    proofs._verdicts.clear()  # As in a new process.
    assert (first, launches()) == (2 * later, later)
    proofs._verdicts.clear()
    monkeypatch.setattr(proofs, "_identity", lambda device: "another driver")
    assert launches() == first


def test_a_proof_leaves_the_generator_alone_and_needs_no_cache(backend, device, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDRF_CACHE_DIR", str(tmp_path / "file"))
    x = torch.randn(9, 3, device=device)
    before = torch.get_rng_state()
    with torch.inference_mode():
        fk.sketch(x, x, backend=backend)
        random_mmd(x, x + 1, backend=backend)
    assert torch.equal(before, torch.get_rng_state())
    assert list(proofs._verdicts.values()) == [True, True]


def test_a_graph_is_captured_without_a_proof_or_an_unproven_kernel(backend, device, launched, monkeypatch):
    monkeypatch.setattr(proofs, "capturing", lambda device: True)
    for call in (sketch, exact, random):
        assert_within(call(device, 320, backend), call(device, 320, "reference"), 2e-5)
    assert (launched, proofs._verdicts) == ([], {})


@pytest.mark.filterwarnings("ignore:fedrf. a Triton kernel")
def test_a_compiled_graph_falls_back_too(backend, device, monkeypatch):
    plant(monkeypatch, "fused_kernel", fails_to_compile)
    x, omega = torch.randn(2, 20, 5, device=device)
    compiled = torch.compile(partial(fk.sketch, omega=omega, backend=backend), fullgraph=True, backend="aot_eager")
    expected = value_and_gradients(partial(fk.sketch, omega=omega, backend="reference"), x)
    assert_within(value_and_gradients(compiled, x), expected, 2e-5)
    assert list(proofs._verdicts.values()) == [True, False]


@pytest.mark.filterwarnings("ignore:fedrf. a Triton kernel")
@pytest.mark.parametrize("fault", [None, fails_to_compile])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_proves_itself_or_falls_back_under_a_checkpoint(backend, device, monkeypatch, compiled, fault):
    if fault:
        plant(monkeypatch, "groups_kernel", fault)
    x, y = torch.randn(2, 20, 5, device=device)
    loss = partial(random_mmd, backend=backend)
    loss = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    expected = value_and_gradients(partial(random_mmd, backend="reference"), x, y + 1)
    assert_within(value_and_gradients(partial(checkpoint, loss, use_reentrant=False), x, y + 1), expected, 2e-5)
    assert proofs.has_failed() == bool(fault)


@pytest.mark.ci
@pytest.mark.skipif(GPU, reason="only the interpreter shows a loop's turns")
def test_each_loop_whose_length_depends_on_the_call_repeats_within_a_proof(backend, monkeypatch):
    """A wrongly pipelined loop is right in its first turn. Loops of a fixed length are as long as in any call."""
    from bench.kernels import variants
    from fedrf_kernels._losses import on_gpu  # noqa: F401
    from fedrf_kernels._sketch import proven  # noqa: F401

    turns = collections.Counter()

    def counted(*bounds):
        frame = sys._getframe(1)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if proofs.proving() and re.search(r"\b(end|rows|groups|classes|columns|steps|used)\b", line):
            turns[frame.f_code.co_name, line] = max(turns[frame.f_code.co_name, line], len(range(*bounds)))
        return range(*bounds)

    for name, module in list(sys.modules.items()):
        if name.startswith("fedrf_kernels._triton.") and hasattr(module, "tl"):
            monkeypatch.setattr(module, "range", counted, raising=False)
    for variant in (
        variants.SketchVariant(13, torch.float32, groups=17),
        variants.LossVariant(13, "gaussian", options="soft labels"),
    ):
        variants.value_and_gradients(variant, variant.inputs(30, 20, "cpu"), backend)
    assert {"sketch_kernel", "long_product", "pulls_kernel", "potentials_kernel"} <= {name for name, _ in turns}
    # These two only count rows, several hundred at a turn.
    assert {name for (name, _), count in turns.items() if count < 2} == {"count_active", "_pick_side"}
