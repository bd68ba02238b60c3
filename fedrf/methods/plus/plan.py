"""What the target of ``fedrf-plus`` trains towards: pseudo-labels, and a sketch that respects its class mix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import fedrf_kernels as fk
from fedrf.adaptation.class_mix import (
    Estimate,
    balanced,
    estimate_mix,
    logit_offsets,
    pull_to_sources,
    sampling_error,
    unexplained,
)
from fedrf.adaptation.neighbours import agreement, propagate
from fedrf.federation.messages import Sketches
from fedrf.model.network import Model
from fedrf.model.scaling import is_measured

TEMPERATURE = 0.3  # Propagation blurs the probabilities, and this makes them sharp again.
FEWEST_DIRECTIONS = 8  # By the participation ratio. Most tables of measurements vary in fewer.


class Plan(NamedTuple):
    """What the target trains towards.

    Attributes:
        labels: Soft pseudo-labels of the target's sample, ``(rows, classes)``.
        offsets: What is added to the logits while they are learned, ``(classes,)``.
        goal: The sketch that the sources would have with the target's class mix, ``(2N,)``.
    """

    labels: Tensor
    offsets: Tensor
    goal: Tensor


def _per_class(sources: Sketches, features: Tensor, predicted: Tensor, random: fk.RandomFeatures) -> Tensor:
    """A class that no source could sketch is represented by the target's own rows, and so is left where it is."""
    own = random.sketch(features, (predicted / predicted.sum(0).clamp(min=1)).to(features.device)).cpu()
    return torch.where(sources.counts[:-1, None] > 0, sources.sketch[:-1], own)


@torch.no_grad()
def find_mix(model: Model, sample: Sequence[Tensor], sources: Sketches, random: fk.RandomFeatures) -> Estimate:
    """``estimate_mix`` of the target. The model must still be the sources', or its sketch would fit too well."""
    features, logits = model.read_all(sample)
    predicted = F.one_hot(logits.argmax(1).cpu(), len(sources.counts) - 1).float()
    per_class = _per_class(sources, features, predicted, random)
    return estimate_mix(per_class, sources.counts[:-1], random.transform(features).cpu(), predicted.mean(0))


@torch.no_grad()
def worth_planning(model: Model, rows: Tensor, sources: Sketches, random: fk.RandomFeatures) -> bool:
    """Whether narrow rows are like pixels or embeddings, have drifted, and mostly agree with their neighbours.

    Among a few measurements, or between two classes, neighbours know nothing that the classifier does not, and
    they spread the larger class. Without drift, the sources' labels are the better guide.
    """
    points, features = model.scaler(rows).cpu(), model.embed(rows)
    variances = torch.linalg.svdvals((points - points.mean(0))[:, is_measured(rows).cpu()]).square()
    distance = unexplained(sources.sketch[sources.counts > 0], random.sketch(features).cpu())
    return bool(
        (sources.counts[:-1] > 0).sum() > 2
        and variances.sum().square() > FEWEST_DIRECTIONS * variances.square().sum()
        and distance > sampling_error(sources.counts, len(rows))
        and agreement(model.classify(features).cpu(), points) > 1 / 2
    )


@torch.no_grad()
def make_plan(model: Model, sample: Sequence[Tensor], sources: Sketches, random: fk.RandomFeatures) -> Plan:
    """From what the model, in evaluation mode, makes of batches of the target's rows, and the sources' sketches."""
    features, logits = model.read_all(sample)
    probabilities = logits.float().softmax(1).cpu()
    labels = propagate(probabilities, torch.cat([model.represent(x) for x in sample]).cpu())
    predicted = F.one_hot(labels.argmax(1), labels.shape[1]).float()
    counts, mix = sources.counts[:-1], predicted.mean(0)

    labels = (labels.log() / TEMPERATURE).softmax(1)
    if pull := pull_to_sources(mix, counts, float(1 - probabilities.amax(1).mean())):
        labels = labels.lerp(balanced(labels, counts / counts.sum()), pull)
        mix = mix.lerp(counts / counts.sum(), pull)
    return Plan(labels, logit_offsets(labels, counts), mix @ _per_class(sources, features, predicted, random))
