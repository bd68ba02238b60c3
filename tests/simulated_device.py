"""A second device for machines that have none.

It computes real values on the CPU, refuses to mix with CPU tensors as CUDA does, and records each operation and each
time that the host would wait. Registering it changes ``torch.accelerator`` for good, so its tests run in a process of
their own: put them into a file named ``simulated_*.py``, use the ``card`` fixture, and call ``run_isolated`` on it.
"""

import functools
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

ROOT = Path(__file__).parents[1]
NAME = "simulated"
aten = torch.ops.aten
# Their results' values or shapes go to the host.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # These take indices from the host.


@dataclass
class Card:
    device: torch.device
    operations: list = field(default_factory=list)
    waits: list = field(default_factory=list)

    def reset(self):
        self.operations.clear()
        self.waits.clear()

    def wait(self, cause):
        ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(str(ROOT / "fedrf"))]
        self.waits.append(f"{cause} at {ours[-1].filename}:{ours[-1].lineno}" if ours else cause)


@functools.cache
def _card():
    class Module(backend_registration._DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.bfloat16, torch.float16]

    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    return Card(torch.device(NAME, 0))


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = (host.shape, host.stride(), host.storage_offset())
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=_card().device)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def tolist(self):
        _card().wait("tolist")
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self):
        return f"OnCard({self.host})"


def on_host(values):
    """The same memory as CPU tensors, for a kernel that takes pointers."""
    return _pytree.tree_map_only(OnCard, lambda tensor: tensor.host, values)


def _check(operator, args, kwargs, tensors, to_card):
    """Record what the operator would cost, or refuse it."""
    card, name = _card(), operator.overloadpacket.__name__
    from_card = isinstance(args[operator is aten.copy_.default], OnCard) if args else False
    if name in ("copy_", "_to_copy"):
        if from_card != to_card and not (kwargs.get("non_blocking") or (args[2:] and args[2])):
            card.wait("copy")
    elif name in _INDEXING and from_card:
        if any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1]):
            card.wait(name)
    elif {isinstance(each, OnCard) for each in tensors if each.ndim or isinstance(each, OnCard)} == {True, False}:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME} and cpu.")
    if name in _READS:
        card.wait(name)
    if not operator.is_view and "empty" not in name and name != "_unsafe_view":
        card.operations.append(name)


def _dispatch(operator, args, kwargs):
    if operator.namespace == "fedrf":  # What runs inside our own operators counts too.
        with _Mode():
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    any_on_card, device = any(isinstance(tensor, OnCard) for tensor in tensors), kwargs.get("device")
    to_card = any_on_card if device is None else torch.device(device).type == NAME
    if not any_on_card and not to_card:
        return operator(*args, **kwargs)
    if operator is aten.copy_.default:
        to_card = isinstance(args[0], OnCard)
    _check(operator, args, kwargs, tensors, to_card)

    host_args, host_kwargs = on_host((args, kwargs if device is None else kwargs | {"device": torch.device("cpu")}))
    result = operator(*host_args, **host_kwargs)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, OnCard(result))
    changed = {id(on_host(tensor)): tensor for tensor in tensors} if operator._schema.is_mutable else {}
    return _pytree.tree_map_only(
        torch.Tensor,
        lambda host: changed[id(host)] if id(host) in changed else OnCard(host) if to_card else host,
        result,
    )


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


@contextmanager
def simulated():
    """The card, with empty records. Tensors and modules can be moved to ``card.device`` in here."""
    card, make = _card(), torch.tensor

    def tensor(data, *, device=None, **options):  # torch.tensor hides its copy from dispatch modes.
        return make(data, **options) if device is None else make(data, device="cpu", **options).to(device)

    card.reset()
    with (
        mock.patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True),
        mock.patch.object(torch.Tensor, "pin_memory", lambda self, *_: self),
        mock.patch.object(torch, "tensor", tensor),
        _Mode(),
    ):
        yield card


@pytest.fixture
def card():
    with simulated() as device:
        yield device


def run_isolated(path, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.simulated_device", str(path), *options]
    # Its tensors lie in the host's memory, so a real card must not get its kernels.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
