import pytest
import torch
from scipy.stats import binomtest
from torch.nn import functional as F

from fedrf.evaluation import intervals
from fedrf.evaluation.priors import Priors, scales_and_bias


def scored(outputs, labels, task, classes):
    return intervals.score_with_intervals(lambda x: x, [(outputs, labels)], task, classes).values


@pytest.mark.parametrize("right", [40, 50])
def test_accuracy_has_wilsons_interval(right):
    labels = torch.arange(50) % 2
    predicted = labels.where(torch.arange(50) < right, 1 - labels)
    found = scored(F.one_hot(predicted).float(), labels, "classification", ["a", "b"])["intervals"]
    expected = binomtest(right, 50).proportion_ci(method="wilson")
    assert found["accuracy"] == pytest.approx([100 * expected.low, 100 * expected.high], abs=0.01)
    assert found.keys() == {"accuracy", "balanced_accuracy", "auroc", "calibration_error"}
    assert found["balanced_accuracy"][0] < 2 * right


@pytest.mark.parametrize("kept", [4000, 400])
def test_the_bias_has_the_width_of_its_standard_error_however_few_rows_are_kept(kept, monkeypatch):
    monkeypatch.setattr(intervals, "_MOST_ROWS", kept)
    labels, errors = torch.randn(2, 4000, 1, generator=torch.Generator().manual_seed(0)).double()
    found = scored(labels + errors, labels, "regression", ["y"])["intervals"]
    assert found["bias"][1] - found["bias"][0] == pytest.approx(2 * 1.96 / 4000**0.5, rel=0.2)
    assert found.keys() == {"r2", "rmse", "mae", "bias"}


def test_calibration_takes_back_the_confidence_that_self_training_adds():
    plain = torch.randn(2000, 3, generator=torch.Generator().manual_seed(0))
    even = [1 / 3] * 3
    scales, bias = scales_and_bias(4 * plain, plain, even, even, smoothing=1e-3)
    calibrated = Priors("equal", even, None, scales, bias).apply(4 * plain, "sources")
    assert (calibrated.softmax(1) - plain.softmax(1)).abs().mean() < 0.03
