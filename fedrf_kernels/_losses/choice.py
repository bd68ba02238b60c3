"""Where ``method="auto"`` leaves the exact loss for an estimate in linear time."""

import torch
from torch import Tensor

from .._features.orthogonal import transform_layout
from .._landmarks.basis import landmark_count
from .._runtime.modes import readable
from .problem import Problem

METHODS = ("auto", "exact", "landmarks", "random")
_PREMIUM = 1.5  # Being exact may take so many times as long.
ALWAYS_EXACT = 512  # Pooled rows, up to which the costs below need no look.
# Pooled rows up to which a GPU stays exact. Both are estimates. Random features take about as many launches as the
# exact loss, so they win once its arithmetic shows. Landmarks are composed of many operations, and win later.
_EXACT_BEFORE_RANDOM_ON_GPU = 4096
_EXACT_ON_GPU = 6000
FIXED_LANDMARKS = 128  # A fixed side has so many for each class, since no step visits its rows with them.
_MOVING_ROWS = 100  # `against` chooses before it sees any, and assumes so many.


def fresh_rows(classes: int) -> int:
    """What a step takes of each class of a fixed side."""
    return 256 if classes == 1 else 128


def fixed_landmarks_pay(fixed: Problem) -> bool:
    """Whether a step against these rows takes longer with all of them than with landmarks."""
    rows, classes = fixed.y.shape[0], fixed.classes
    if not fixed.y.is_cpu:
        return rows > _EXACT_ON_GPU * classes
    # Features of the fresh rows are the larger part, and about a millisecond goes to calling the operations.
    met = rows if fixed.has_probabilities else rows / classes
    pairs = classes * fresh_rows(classes) * 4 * FIXED_LANDMARKS
    return _exact_nanoseconds(fixed, _MOVING_ROWS * met * 1.5) > _PREMIUM * (1e6 + _exact_nanoseconds(fixed, pairs))


def landmarks_pay(problem: Problem, kernel: str, bands: int) -> bool:
    """Each class gets landmarks of its own, over all rows unless its members can be picked out."""
    rows, dim = problem.rows, problem.x.shape[-1]
    size = landmark_count(kernel, bands)
    if not problem.x.is_cpu:
        return rows > _EXACT_ON_GPU * max(1, problem.classes)
    pairs, cliques = _pairs_and_cliques(problem)
    passes = problem.classes if problem.has_probabilities else 1
    per_row = size * (9 + 0.03 * size + 0.083 * dim)
    return _exact_nanoseconds(problem, pairs) > _PREMIUM * per_row * passes * (rows + 4 * size * cliques)


def random_features_pay(problem: Problem, count: int) -> bool:
    rows, dim = problem.rows, problem.x.shape[-1]
    if not problem.x.is_cpu:
        return rows > _EXACT_BEFORE_RANDOM_ON_GPU
    per_row = count * (0.8 + 0.022 * dim) if transform_layout(count, dim) is None else 0.95 * count + 1.8 * dim
    per_class = 0 if problem.x_labels is None else 0.07 * count * problem.classes
    return _exact_nanoseconds(problem, _pairs_and_cliques(problem)[0]) > _PREMIUM * rows * (per_row + per_class)


def _exact_nanoseconds(problem: Problem, pairs: float) -> float:
    """All costs are of forward and backward on two cores, fitted to ``python -m bench --suite choice``."""
    columns = problem.x.shape[-1] + (problem.classes / 3 if problem.has_probabilities else 0)
    return pairs * (1.25 + 0.022 * columns)


def _pairs_and_cliques(problem: Problem) -> tuple[float, int]:
    """The pairs that the exact loss visits, and the classes that have any."""
    labels = problem.x_labels, problem.y_labels
    if labels[0] is None or labels[1] is None or problem.has_probabilities:
        return problem.rows**2, 1
    if not readable(labels[0]):
        return problem.rows**2 / problem.classes, problem.classes
    sizes = _class_sizes(torch.cat([labels[0].flatten(), labels[1].flatten()]))
    sets = problem.x.shape[0] if problem.has_sets else 1
    return float(sizes @ sizes) / sets**2, len(sizes)


def _class_sizes(labels: Tensor) -> Tensor:
    # Labels out of range are refused later. Here they only must not fail, or ask for a long table.
    sizes = torch.bincount(labels.long() & 0xFFFF)
    return sizes[sizes > 0]
