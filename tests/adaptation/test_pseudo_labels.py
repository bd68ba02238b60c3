"""Each step of the pseudo-labels, and each guard on a step, beside the same case without the guard."""

import pytest
import torch
from torch.nn import functional as F

from fedrf.adaptation.neighbours import Graph
from fedrf.adaptation.pseudo_labels import Experience, label_rows, pull_by_errors

EVEN = Experience(torch.full((4,), 0.25), mix_spread=0.0, neighbour_cost=0.0, neighbour_agreement=1.0)


def clusters(sizes):
    y = torch.arange(4).repeat_interleave(torch.tensor(sizes))
    points = 10 * torch.eye(4)[y] + torch.randn(len(y), 4, generator=torch.Generator().manual_seed(0))
    return Graph(points, 4), y


def accuracy(logits, graph, y, experience, error_rate=0.0):
    return float((label_rows(logits.softmax(1), graph, experience, error_rate).labels.argmax(1) == y).float().mean())


def one_cluster_astray():
    graph, y = clusters([60] * 4)
    logits = 3.0 * F.one_hot(y)
    logits[y == 1, 0] = 4.0
    return logits, graph, y


def test_a_cluster_that_a_shift_has_led_astray_comes_back_whole():
    assert accuracy(*one_cluster_astray(), EVEN) == 1


@pytest.mark.parametrize(
    "experience",
    [
        pytest.param(EVEN._replace(mix_spread=0.3), id="the sources' own mixes differ by as much"),
        pytest.param(EVEN._replace(neighbour_agreement=0.5), id="their classes are no clusters"),
        pytest.param(EVEN._replace(mix=torch.tensor([0.3, 0.33, 0.32, 0.05])), id="one class is rare"),
    ],
)
def test_the_sources_experience_can_forbid_that(experience):
    assert accuracy(*one_cluster_astray(), experience) == 0.75


def test_a_target_that_really_has_other_shares_keeps_them(monkeypatch):
    graph, y = clusters([150, 30, 30, 30])
    logits = 2.0 * F.one_hot(y) + 0.3 * torch.randn(len(y), 4, generator=torch.Generator().manual_seed(1))
    assert accuracy(logits, graph, y, EVEN) == 1
    monkeypatch.setattr("fedrf.adaptation.pseudo_labels.strain", lambda *_: 0.0)
    assert accuracy(logits, graph, y, EVEN) < 0.95


def test_only_a_gap_that_the_classifiers_errors_could_explain_is_closed():
    assert pull_by_errors(gap=0.1, error_rate=0.4) == pytest.approx(0.75)
    assert pull_by_errors(gap=0.1, error_rate=0.05) == 0
    logits, graph, _ = one_cluster_astray()
    unclustered = EVEN._replace(neighbour_agreement=0.0)
    assert label_rows(logits.softmax(1), graph, unclustered, 0.5).mix[1] == pytest.approx(0.125)


def test_neighbours_are_asked_only_if_they_change_twice_what_they_cost_the_sources():
    graph, y = clusters([60] * 4)
    logits = F.one_hot(torch.where(torch.arange(240) % 10 == 0, (y + 1) % 4, y)).float()
    assert accuracy(logits, graph, y, EVEN._replace(neighbour_cost=0.04)) > 0.98
    assert accuracy(logits, graph, y, EVEN._replace(neighbour_cost=0.06)) == pytest.approx(0.9)


def test_the_cost_of_neighbours_is_what_they_take_from_true_labels():
    graph, y = clusters([60] * 4)
    scattered = torch.where(torch.arange(240) % 10 == 0, (y + 1) % 4, y)
    probabilities = F.one_hot(scattered).float().softmax(1)
    assert graph.cost(probabilities, scattered) == pytest.approx(0.1, abs=0.02)
    assert graph.cost(probabilities, y) == 0


def test_the_labels_are_sharper_than_the_probabilities():
    graph, y = clusters([60] * 4)
    probabilities = F.one_hot(y).float().softmax(1)
    assert label_rows(probabilities, graph, EVEN, 0.0).labels.amax(1).min() > 0.85 > 0.5 > probabilities.max()


def test_the_spread_is_a_sources_distance_from_the_others():
    assert Experience.of(torch.tensor([[0.7, 0.3], [0.5, 0.5]]), 0.0, 1.0).mix_spread == pytest.approx(0.2)
