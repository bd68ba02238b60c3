"""Standardising the target by its own statistics, as far as that helps.

It undoes an offset between sites. But it also moves a target that holds mostly one class onto the boundary between
classes, which makes the classifier less sure. And it can push a drifted class into its neighbour, which makes the
classifier surer, but leaves the sketch as far from any mix of the sources' classes as it was. So both must agree.

Neither can tell a table's offset from a target that was selected, such as a clinic for the old, whose rows must stay
where they are. But a selection changes the spread of the columns that it moves, and an offset does not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

import fedrf_kernels as fk
from fedrf.adaptation.class_mix import sampling_error, unexplained
from fedrf.federation.messages import Sketches
from fedrf.model.network import BATCH_NORMS, Model
from fedrf.model.scaling import Scaler, moments_of

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
CURED = 0.05  # A move that leaves this share of the distance has found its cause.
SAME_SPREAD = 0.15  # Standard deviations count as equal while their logarithms differ by less than this.


def keeps_its_spread(scaler: Scaler, x: Tensor) -> bool:
    """Whether the columns have the sources' spread, on an average in which those that moved most count most."""
    weights, ratios = scaler.shift_of(x).cpu().square(), moments_of(x)[1].sqrt() * scaler.gain.cpu()
    return bool((weights * ratios.clamp_min(1e-2).log().abs()).sum() < SAME_SPREAD * weights.sum())


@torch.no_grad()
def restandardise(model: Model, sample: Sequence[Tensor], sources: Sketches, random: fk.RandomFeatures) -> bool:
    """Move the scaler's and the batch norms' statistics part of the way from the sources' to the sample's.

    Returns whether they moved.
    """
    statistics = [model.scaler.mean] if isinstance(model.scaler, Scaler) else []
    for module in model.extractor.modules():
        if isinstance(module, BATCH_NORMS) and module.running_mean is not None and module.running_var is not None:
            statistics += [module.running_mean, module.running_var] if module.track_running_stats else []
    batches = [x for x in sample if len(x) > 1]
    if not statistics or not batches:
        return False
    theirs = [each.clone() for each in statistics]
    if isinstance(model.scaler, Scaler):
        rows = torch.cat(list(sample))
        if not model.scaler.is_wide and not keeps_its_spread(model.scaler, rows):
            return False
        model.scaler.recentre(rows)
    elif model.pooling is not None:  # The user's batches may differ in length, and each mixes the classes.
        update_bn(batches, model)
    else:
        # Every batch gets one vote, so they must be alike in size and, if the rows are sorted, in their classes.
        rows = model.scaler(torch.cat(batches))
        update_bn([rows[start :: len(batches)] for start in range(len(batches))], model.extractor)
    own = [each.clone() for each in statistics]

    def move(share: float) -> None:
        for each, start, end in zip(statistics, theirs, own, strict=True):
            each.copy_(start.lerp(end, share))

    distance, sureness = {}, {}
    for share in SHARES:
        move(share)
        features, logits = model.read_all(sample)
        distance[share] = unexplained(sources.sketch[sources.counts > 0], random.sketch(features).cpu())
        sureness[share] = float(logits.softmax(1).amax(1).mean())
    # An offset is the cause only if undoing it removes most of the distance, and more than sampling could have made.
    enough = distance[0] / 2 - sampling_error(sources.counts, len(features))
    candidates = [share for share in SHARES[1:] if distance[share] < enough]
    # An offset can collapse a deep network onto one class, of which it is then very sure.
    is_cured = any(distance[share] < CURED * distance[0] for share in candidates)
    if isinstance(model.scaler, Scaler) or not is_cured:
        candidates.insert(0, 0.0)
    best = max(candidates, key=sureness.__getitem__)
    move(best)
    return best > 0
