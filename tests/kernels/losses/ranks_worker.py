"""One of two ranks. Each check compares it with one process that holds all rows."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fedrf_kernels as fk

from ..formulas import assert_within


class Model(nn.Module):
    def __init__(self, loss, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.loss, self.checkpointed = nn.Linear(3, 4), loss, checkpointed

    def forward(self, x, y, **options):
        def run(x, y):
            return self.loss(self.layer(x), self.layer(y), **options)

        return checkpoint(run, x, y, use_reentrant=False) if self.checkpointed else run(x, y)


def results(model, *args, **options):
    model.zero_grad()
    value = model(*args, **options)
    value.backward()
    return [value, *(p.grad for name, p in model.named_parameters() if "bias" not in name)]


def mine(tensor, first):
    return tensor[:first] if dist.get_rank() == 0 else tensor[first:]


def check_global_batch():
    world = dist.group.WORLD
    for rows, first in ((16, 5), (16, 0), (900, 200)):
        torch.manual_seed(1)
        x, y, weights, labels = torch.randn(rows, 3), torch.randn(rows, 3) + 1, torch.rand(rows), torch.arange(rows) % 3
        weights[::4] = 0
        for make, options in [
            (fk.RFMMDLoss, {}),
            (lambda **group: fk.RFMMDLoss(unbiased=True, **group), {"x_weights": weights}),
            (lambda **group: fk.RFMMDLoss(bandwidth=nn.Parameter(torch.tensor([1.0, 2.0])), **group), {}),
            (fk.RFMMDLoss, {"x_labels": labels, "y_labels": torch.rand(rows, 3)}),
            (lambda **group: fk.compat.MMDLoss(num_frequencies=200, **group), {}),
        ]:
            model = DistributedDataParallel(Model(copy.deepcopy(make(process_group=world))))
            own = {name: mine(tensor, first) for name, tensor in options.items()}
            actual = results(model, mine(x, first), mine(y, first), **own)
            assert_within(actual, results(Model(make()), x, y, **options), 5e-5)


def check_far_from_the_origin():
    torch.manual_seed(2)
    x, y = torch.randn(16, 3) + 1e5, torch.randn(16, 3) + 1e5
    assert_within([fk.rf_mmd(mine(x, 5), mine(y, 16), process_group=dist.group.WORLD)], [fk.rf_mmd(x, y)], 2e-5)


def check_the_transform():
    torch.manual_seed(5)
    x, y, options = torch.randn(16, 70) + 100, torch.randn(16, 70) + 101, {"sampling": "orthogonal"}
    x.requires_grad_()
    actual = fk.rf_mmd(mine(x, 5), mine(y, 0), process_group=dist.group.WORLD, **options)
    expected = fk.rf_mmd(x, y, **options)
    ours, theirs = (mine(torch.autograd.grad(value, x)[0], 5) for value in (actual, 2 * expected))
    assert_within([actual, ours], [expected, theirs], 2e-5)
    with pytest.raises(ValueError, match="different frequencies"):
        fk.rf_mmd(x, y, sampling=("orthogonal", "independent")[dist.get_rank()], process_group=dist.group.WORLD)


def check_gradient_penalty():
    torch.manual_seed(3)
    x, y, size = torch.randn(16, 3), torch.randn(16, 3), dist.get_world_size()

    def penalty_gradient(x, y, gain, **group):
        x = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(fk.rf_mmd(x, y, bandwidth=2.0, **group), x, create_graph=True)
        return torch.autograd.grad((grad / gain).square().sum(), x)[0]

    actual = penalty_gradient(mine(x, 5), mine(y, 9), size, process_group=dist.group.WORLD)
    assert_within([actual], [mine(penalty_gradient(x, y, 1), 5)], 5e-5)


def check_refusals():
    x, world = torch.randn(4, 3), dist.group.WORLD
    with pytest.raises(ValueError, match="different frequencies"):
        fk.rf_mmd(x, x, seed=dist.get_rank(), process_group=world)
    with pytest.raises(ValueError, match="1 row"):
        fk.rf_mmd(x[:0], x, process_group=world)


def check_everything_together():
    torch.manual_seed(4)
    x, y = torch.randn(16, 3), torch.randn(16, 3) + 1
    wrapped = DistributedDataParallel(Model(fk.RFMMDLoss(process_group=dist.group.WORLD), checkpointed=True))
    wrapped.module.compile(fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        expected = results(Model(fk.RFMMDLoss()), x, y)
        for _ in range(2):
            assert_within(results(wrapped, mine(x, 5), mine(y, 5)), expected, 2e-2)


def main(rank, store):
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(name)
    dist.barrier()
    dist.destroy_process_group()
