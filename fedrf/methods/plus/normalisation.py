"""Standardising the target by its own statistics, as far as that helps.

It undoes an offset between sites. But it also moves a target that holds mostly one class onto
the boundary between classes. The first makes the classifier surer and the second less sure, which tells them apart.
"""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from fedrf.model.network import Model
from fedrf.model.scaling import Scaler

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
PRICE = 0.1  # Going all the way must cut the classifier's doubt by about this share.


@torch.no_grad()
def restandardise(model: Model, sample: list[Tensor]) -> None:
    """Move the scaler's and the batch norms' statistics part of the way from the sources' to the sample's."""
    statistics = [model.scaler.mean] if isinstance(model.scaler, Scaler) else []
    for module in model.extractor.modules():
        if isinstance(module, _BatchNorm) and module.running_mean is not None and module.running_var is not None:
            statistics += [module.running_mean, module.running_var] * module.track_running_stats
    batches = [x for x in sample if len(x) > 1]
    if not statistics or not batches:
        return
    theirs = [each.clone() for each in statistics]
    if isinstance(model.scaler, Scaler):
        model.scaler.recentre(torch.cat(sample))
    else:
        # Every batch gets one vote, so they must be alike in size and, if the rows are sorted, in their classes.
        rows = model.scaler(torch.cat(batches))
        update_bn([rows[start :: len(batches)] for start in range(len(batches))], model.extractor)
    own = [each.clone() for each in statistics]

    def move(share: float) -> None:
        for each, start, end in zip(statistics, theirs, own, strict=True):
            each.copy_(start.lerp(end, share))

    def cost(share: float) -> float:
        move(share)
        sureness = torch.cat([model.classify(model.embed(x)).softmax(1).amax(1) for x in sample]).mean()
        return float((1 - sureness).clamp(min=1e-6).log()) + PRICE * share

    move(min(SHARES, key=cost))
