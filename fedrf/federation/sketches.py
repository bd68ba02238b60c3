"""Making, pooling and comparing the sketches that clients send."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

import fedrf_kernels as fk
from fedrf.config import SMALLEST_GROUP, Config
from fedrf.federation.messages import Sketches

BANDWIDTH = 1.0  # Features lie on the unit sphere, so one σ suits all data.
SKETCH_ROWS = 4096  # More would shrink a sketch's sampling error far below that of its random features.


def random_features(config: Config) -> fk.RandomFeatures:
    """The frequencies that all sites of a run share."""
    size = config.num_frequencies
    return fk.RandomFeatures(config.feature_dim, bandwidth=BANDWIDTH, num_frequencies=size, seed=config.seed)


def num_groups(num_classes: int, by_class: bool) -> int:
    """Sketches by class have a last group for the rows that have no class, or too small a one."""
    return num_classes + 1 if by_class else 1


def sketch_groups(random: fk.RandomFeatures, features: Tensor, labels: Tensor | None, groups: int) -> Sketches | None:
    """Sketches of distinct rows, or None if there are too few to hide one among them.

    Each row is in one group at most, so no difference of sketches isolates a small class.
    """
    rest = torch.full((len(features),), groups - 1)
    if labels is not None and groups > 1:
        rest = torch.where(torch.bincount(labels)[labels] >= SMALLEST_GROUP, labels, rest)
    members = F.one_hot(rest, groups)
    members *= members.sum(0) >= SMALLEST_GROUP
    counts = members.sum(0)
    if not counts.any():
        return None
    weights = (members / counts.clamp(min=1)).to(features.device)
    return Sketches(random.sketch(features, weights).cpu(), counts)


def pool(by_client: Mapping[str, Sketches]) -> Sketches | None:
    """Each group's sketch over several clients' rows. It gives the target the gradient of the paper's sum over them."""
    if not (sketches := list(by_client.values())):
        return None
    counts = torch.stack([each.counts for each in sketches]).sum(0)
    total = torch.zeros_like(sketches[0].sketch, dtype=torch.float64)
    for each in sketches:
        total += each.counts[:, None] * each.sketch.double()
    return Sketches((total / counts.clamp(min=1)[:, None]).float(), counts)


def distance(first: Sketches, second: Sketches) -> float:
    """RF-MMD between two clients."""
    return float((first.whole() - second.whole()).square().sum())
