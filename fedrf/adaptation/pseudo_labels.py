"""The labels that a target gives its own rows. Each step is taken only as far as the evidence for it goes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedrf.adaptation.class_mix import has_rare_class
from fedrf.adaptation.neighbours import Graph
from fedrf.evaluation.priors import bias_for

TEMPERATURE = 0.3  # Propagation blurs the probabilities, and this makes them sharp again.
CLUSTERED = 0.8  # From this agreement between neighbours on, classes are clusters with gaps between them.
# Clusters are balanced in full up to the first strain, and not at all from the second.
HARMLESS_STRAIN, HARMFUL_STRAIN = 0.05, 0.09


class Experience(NamedTuple):
    """What the sources' labelled rows say about adapting.

    Attributes:
        mix: The mean of their class shares, ``(classes,)``.
        mix_spread: How far a source's shares lie from the others', in total variation.
        neighbour_cost: The accuracy, from 0 to 1, that label propagation takes from their own rows.
        neighbour_agreement: Cohen's κ between the true classes of neighbours.
    """

    mix: Tensor
    mix_spread: float
    neighbour_cost: float
    neighbour_agreement: float

    @classmethod
    def of(cls, mixes: Tensor, neighbour_cost: float, neighbour_agreement: float) -> "Experience":
        """From each source's class shares, ``(sources, classes)``."""
        mix = mixes.mean(0).float()
        # A source is part of that mean. Its distance from the mean of the others is larger by this factor.
        factor = len(mixes) / max(len(mixes) - 1, 1)
        spread = factor * sum(total_variation(own, mix) for own in mixes) / len(mixes)
        return cls(mix, spread, neighbour_cost, neighbour_agreement)


class PseudoLabels(NamedTuple):
    """Soft labels ``(rows, classes)``, their class shares, and the share of rows whose class they change."""

    labels: Tensor
    mix: Tensor
    changed: float


def total_variation(first: Tensor, second: Tensor) -> float:
    """The share of the rows that must change class to turn one mix into the other."""
    return float((first - second).abs().sum() / 2)


def shares_of(scores: Tensor) -> Tensor:
    """The shares of the classes that these scores predict."""
    return torch.bincount(scores.argmax(1), minlength=scores.shape[1]) / len(scores)


def label_rows(probabilities: Tensor, graph: Graph, experience: Experience, error_rate: float) -> PseudoLabels:
    """Ask the neighbours, sharpen, and balance. ``error_rate`` is what the classifier expects of itself here."""
    predicted = probabilities.argmax(1)
    labels = graph.propagate(probabilities)
    if not neighbours_pay(float((labels.argmax(1) != predicted).float().mean()), experience.neighbour_cost):
        labels.copy_(probabilities)
    labels = labels.clamp_(min=1e-9).log_().div_(TEMPERATURE).softmax(1)
    mix = shares_of(labels)
    # A classifier that treats all classes alike rightly predicts a rare class more often than it occurs.
    if not has_rare_class(experience.mix):
        gap = total_variation(mix, experience.mix)
        if pull := max(pull_by_errors(gap, error_rate), pull_by_clusters(labels, graph, experience)):
            mix = mix.lerp(experience.mix, pull)
            labels = balanced(labels, mix)
    return PseudoLabels(labels, mix, float((labels.argmax(1) != predicted).float().mean()))


def neighbours_pay(changed: float, cost: float) -> bool:
    """Neighbours spoil about as many rows here as at the sources, and can have mended only the others that changed."""
    return changed - cost > cost


def pull_by_errors(gap: float, error_rate: float) -> float:
    """How far, from 0 to 1, to close the ``gap`` between the predicted shares and the sources'.

    A classifier that errs on a share e of the rows misjudges the mix by up to e. The further the gap lies below that,
    the likelier it is the classifier's bias.
    """
    return max(0.0, 1 - gap / max(error_rate, 1e-6))


def pull_by_clusters(labels: Tensor, graph: Graph, experience: Experience) -> float:
    """The same for a gap of any size, where classes are clusters. It leaves as much as the sources differ by."""
    mix = shares_of(labels)
    gap = total_variation(mix, experience.mix)
    if experience.neighbour_agreement < CLUSTERED or gap <= experience.mix_spread:
        return 0.0
    furthest = 1 - experience.mix_spread / gap
    felt = strain(labels, mix.lerp(experience.mix, furthest), graph)
    return furthest * min(1.0, max(0.0, (HARMFUL_STRAIN - felt) / (HARMFUL_STRAIN - HARMLESS_STRAIN)))


def strain(labels: Tensor, mix: Tensor, graph: Graph) -> float:
    """How much the rows resist this mix: the share that stays in the wrong classes, plus that of the links it cuts.

    If a shift has led whole clusters astray, balancing brings them back whole. If the target really has other shares,
    balancing must tear clusters apart, or fails to move them.
    """
    moved = balanced(labels, mix)
    return total_variation(shares_of(moved), mix) + graph.cut(moved.argmax(1)) - graph.cut(labels.argmax(1))


def balanced(labels: Tensor, mix: Tensor) -> Tensor:
    """Soft labels with one factor for each class, so that their mean is ``mix``."""
    logits = labels.clamp(min=1e-8).log_()
    return logits.add_(bias_for(logits, mix)).softmax(1)
