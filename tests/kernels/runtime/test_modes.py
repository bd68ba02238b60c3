"""Torch's private functions have one home, and each use is tried here, so that a release which changes one shows."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fedrf_kernels._runtime import modes

from ..formulas import ROOT


def test_no_other_file_uses_a_private_name_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|from torch[\w.]* import .*\b_[a-zA-Z]|\b_dynamo")
    sources = [path for package in ("fedrf", "fedrf_kernels") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["modes.py"]


def test_every_batch_normalisation_is_known_as_one():
    layers = [torch.nn.BatchNorm1d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm, torch.nn.InstanceNorm1d]
    assert [issubclass(layer, modes.BatchNorm) for layer in layers] == [True, True, True, False]


def test_a_transform_is_noticed_and_so_is_a_gradient_inside_vmap():
    seen = []

    def look(x):
        seen.append((modes.transforming(), modes.needs_gradient(x)))
        return x

    for x in (torch.ones(2), torch.ones(2, requires_grad=True)):
        torch.vmap(look)(x)
        look(x)
    assert seen == [(True, False), (False, False), (True, True), (False, True)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_pass_is_noticed(reentrant):
    seen = []

    def square(x):
        seen.append(modes.recomputing())
        return x * x

    checkpoint(square, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [False, True]


def test_a_lasting_tensor_is_an_ordinary_one():
    def make(x):
        with modes.lasting_tensors():
            made.append(torch.ones(2) + 1)
        return x.sum()

    made = []
    torch.func.grad(make)(torch.ones(1))
    with torch.inference_mode():
        make(torch.ones(1))
    assert [(each.data_ptr() > 0, each.is_inference()) for each in made] == [(True, False)] * 2


def test_hooks_are_set_aside_and_come_back_in_their_order():
    packed, x = [], torch.ones(1, requires_grad=True)

    def hooks(name):
        return torch.autograd.graph.saved_tensors_hooks(lambda each: packed.append(name) or each, lambda each: each)

    with hooks("outer"):
        with hooks("inner"):
            with modes.no_saved_tensors_hooks():
                assert torch.func.grad(torch.sin)(torch.zeros(())) == 1
            x.sin()
        x.sin()
    assert packed == ["inner", "outer"]


@pytest.mark.ci
def test_a_marked_function_runs_once_while_compiling():
    calls = []

    @modes.constant_when_compiled
    def answer():
        calls.append(torch.rand(1).item())
        return 2

    compiled = torch.compile(lambda x: x * answer(), fullgraph=True, backend="eager")
    assert [float(compiled(torch.ones(()))) for _ in range(3)] == [2] * 3
    assert len(calls) == 1
