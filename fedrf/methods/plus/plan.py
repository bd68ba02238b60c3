"""What the target of ``fedrf-plus`` trains towards: pseudo-labels, and a sketch that respects its class mix."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import fedrf_kernels as fk
from fedrf.federation.messages import Sketches
from fedrf.methods.plus.class_mix import balanced, estimate_mix, logit_offsets, pull_to_sources
from fedrf.methods.plus.neighbours import propagate
from fedrf.model.network import Model

OVERCONFIDENCE = 2.0  # On images from another domain, a deep network errs about this much more than it expects to.
TEMPERATURE = 0.3  # Propagation blurs the probabilities, and this makes them sharp again.


class Plan(NamedTuple):
    """What the target trains towards.

    Attributes:
        labels: Soft pseudo-labels of the target's sample, ``(rows, classes)``.
        offsets: What is added to the logits while they are learned, ``(classes,)``.
        goal: The sketch that the sources would have with the target's class mix, ``(2N,)``.
        mix: The estimate of that mix, ``(classes,)``.
    """

    labels: Tensor
    offsets: Tensor
    goal: Tensor
    mix: Tensor


@torch.no_grad()
def make_plan(model: Model, sample: list[Tensor], sources: Sketches, random: fk.RandomFeatures) -> Plan:
    """From what the model, in evaluation mode, makes of batches of the target's rows, and the sources' sketches."""
    features = torch.cat([model.embed(x) for x in sample])
    probabilities = model.classify(features).softmax(1).cpu()
    labels = propagate(probabilities, torch.cat([model.represent(x) for x in sample]).cpu())
    predicted = F.one_hot(labels.argmax(1), labels.shape[1]).float()

    # A class that no source could sketch is represented by the target's own rows, and so is left where it is.
    own = random.sketch(features, (predicted / predicted.sum(0).clamp(min=1)).to(features.device)).cpu()
    counts = sources.counts[:-1]
    per_class = torch.where(counts[:, None] > 0, sources.sketch[:-1], own)
    mix = estimate_mix(per_class, predicted.mean(0) @ own, predicted.mean(0), counts > 0)

    labels = (labels.log() / TEMPERATURE).softmax(1)
    assumed = mix
    error_rate = float(1 - probabilities.amax(1).mean()) * (OVERCONFIDENCE if sample[0].ndim == 4 else 1)
    if pull := pull_to_sources(mix, counts, error_rate, len(labels)):
        labels = labels.lerp(balanced(labels, counts / counts.sum()), pull)
        assumed = mix.lerp(counts / counts.sum(), pull)
    return Plan(labels, logit_offsets(labels, counts), assumed @ per_class, mix)
