"""What the target of ``fedrf-plus`` trains towards: pseudo-labels, and a sketch weighted by its class mix."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import fedrf_kernels as fk
from fedrf.adaptation.class_mix import Estimate, estimate_mix, logit_offsets, sampling_error, unexplained
from fedrf.adaptation.neighbours import Graph
from fedrf.adaptation.pseudo_labels import Experience, label_rows, shares_of
from fedrf.federation.messages import Sketches
from fedrf.model.network import Model


class Look(NamedTuple):
    """Some rows as a model sees them: features on its device, and on the CPU probabilities and neighbours."""

    features: Tensor
    probabilities: Tensor
    graph: Graph


class Plan(NamedTuple):
    """What the target trains towards.

    Attributes:
        labels: Soft pseudo-labels of the target's sample, ``(rows, classes)``.
        offsets: What is added to the logits while they are learned, ``(classes,)``.
        class_weights: The labels' class shares, by which the sources' rows are weighted, ``(classes,)``.
        goal: The sources' sketch under those weights, ``(2N,)``.
        changed: The share of the predictions that the labels change, ``()``.
    """

    labels: Tensor
    offsets: Tensor
    class_weights: Tensor
    goal: Tensor
    changed: Tensor


@torch.no_grad()
def look_at(model: Model, batches: Iterable[Tensor]) -> Look:
    """The model must be in evaluation mode."""
    features, logits, points = map(torch.cat, zip(*map(model.read_and_represent, batches), strict=True))
    return Look(features, logits.float().softmax(1).cpu(), Graph(points.float().cpu(), logits.shape[1]))


def _per_class(sources: Sketches, features: Tensor, scores: Tensor, random: fk.RandomFeatures) -> Tensor:
    """A class that no source could sketch is represented by the target's own rows, and so is left where it is."""
    predicted = F.one_hot(scores.argmax(1), scores.shape[1]).float()
    own = random.sketch(features, (predicted / predicted.sum(0).clamp(min=1)).to(features.device)).cpu()
    return torch.where(sources.counts[:-1, None] > 0, sources.sketch[:-1], own)


def find_mix(look: Look, sources: Sketches, random: fk.RandomFeatures) -> Estimate:
    """``estimate_mix`` of the target. The model must still be the sources', or its sketch would fit too well."""
    per_class = _per_class(sources, look.features, look.probabilities, random)
    rows = random.transform(look.features).cpu()
    return estimate_mix(per_class, sources.counts[:-1], rows, shares_of(look.probabilities))


def shift_of(look: Look, sources: Sketches, random: fk.RandomFeatures) -> float:
    """The distance from the target's sketch to the nearest mix of the sources' classes, over what sampling gives."""
    distance = unexplained(sources.sketch[sources.counts > 0], random.sketch(look.features).cpu())
    # Random features have length 1, so what a class's sketch lacks of that is their variance within it.
    variance = float(sources.counts / sources.counts.sum() @ (1 - sources.sketch.square().sum(1)))
    return distance / (max(variance, 1e-3) * sampling_error(sources.counts, len(look.features)))


def make_plan(look: Look, sources: Sketches, experience: Experience, random: fk.RandomFeatures) -> Plan:
    error_rate = float(1 - look.probabilities.amax(1).mean())
    labels, mix, changed = label_rows(look.probabilities, look.graph, experience, error_rate)
    goal = mix @ _per_class(sources, look.features, labels, random)
    return Plan(labels, logit_offsets(labels, experience.mix), mix, goal, torch.tensor(changed))
