import numpy as np
import pandas as pd
import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._statistics import drift


@pytest.fixture
def small_core(monkeypatch):
    """Makes small samples take the way of large ones."""
    monkeypatch.setattr(drift, "_REFERENCE_ROWS", 30)
    monkeypatch.setattr(drift, "_WINDOW_ROWS", 20)


@pytest.mark.parametrize(
    ("n", "m", "trials"),
    [(30, 20, 300), *(pytest.param(*s, 300, marks=pytest.mark.slow) for s in ((60, 5), (25, 70), (80, 80)))],
)
def test_false_alarms_stay_at_the_level(small_core, n, m, trials):
    samples = torch.randn(trials, n + m, 3).exp().round()
    p = torch.tensor([fk.DriftDetector(z[:n], seed=seed).test(z[n:]).p_value for seed, z in enumerate(samples)])
    for level in (0.05, 0.3):
        assert abs((p <= level).float().mean() - level) < 3 * (level * (1 - level) / trials) ** 0.5


def test_rows_off_the_manifold_are_found_and_named_where_the_plain_mmd_sees_nothing():
    basis = torch.randn(2, 12)
    reference, window = (torch.randn(rows, 2) @ basis + 0.02 * torch.randn(rows, 12) for rows in (300, 50))
    window[:5] += 0.6 * torch.randn(12)
    result = fk.DriftDetector(reference).test(window)
    assert result.drift
    assert fk.two_sample_test(reference, window, method="exact").p_value > 0.2
    assert sorted(result.row_scores.topk(5).indices.tolist()) == [0, 1, 2, 3, 4]


def test_rows_beyond_the_whitened_ones_count_and_get_scores(monkeypatch):
    monkeypatch.setattr(drift, "_REFERENCE_ROWS", 200)
    monkeypatch.setattr(drift, "_WINDOW_ROWS", 20)
    window = torch.randn(400, 3) + 0.25
    window[[3, 399]] += 6
    result = fk.DriftDetector(torch.randn(600, 3)).test(window)
    assert result.p_value < 0.01
    assert sorted(result.row_scores.topk(2).indices.tolist()) == [3, 399]


def test_a_frame_keeps_its_names_whatever_its_units_and_survives_saving(tmp_path):
    random, names = np.random.default_rng(0), ["income", "dose", "flag", "constant"]
    reference, window = (
        pd.DataFrame(random.normal(size=(rows, 4)) * [1e5, 1e-3, 1, 0] + [0, 0, 0, 0.1], columns=names)
        for rows in (200, 40)
    )
    window = window.assign(dose=window["dose"] + 1.5e-3)[names[::-1]].set_axis(range(100, 140))
    fk.DriftDetector(reference, level=0.01, seed=3).save(tmp_path / "detector")
    detector = fk.DriftDetector.load(tmp_path / "detector")
    result, expected = detector.test(window), fk.DriftDetector(reference, level=0.01, seed=3).test(window)
    assert (result.drift, result.p_value, detector.level) == (True, expected.p_value, 0.01)
    assert (result.column_scores.idxmax(), result.column_scores["constant"]) == ("dose", 0)
    assert result.row_scores.equals(expected.row_scores)
    assert list(result.row_scores.index) == list(window.index)
    assert detector.test(window[names].to_numpy()).column_scores.argmax() == 1
    content = (tmp_path / "detector").read_bytes()
    (tmp_path / "detector").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ValueError, match="damaged"):
        fk.DriftDetector.load(tmp_path / "detector")


def test_a_column_score_is_its_energy_distance_over_twice_the_mean_gap():
    x, y = torch.randn(30, 2).double().round(), 2 * torch.randn(21, 2).double().round()
    xx, yy, xy = ((a[:, None] - b).abs().mean((0, 1)) for a, b in ((x, x), (y, y), (x, y)))
    torch.testing.assert_close(fk.DriftDetector(x).test(y).column_scores, 1 - (xx + yy) / (2 * xy))


def test_equal_rows_raise_no_alarm():
    result = fk.DriftDetector(torch.full((30, 2), 0.1)).test(torch.full((20, 2), 0.1))
    assert (result.drift, result.p_value, result.column_scores.tolist()) == (False, 1, [0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fk.DriftDetector(x, level=0), "level"),
        (lambda x: fk.DriftDetector(x[:3]), "3 rows"),
        (lambda x: fk.DriftDetector(x).test(x[:, :1]), "the window has shape"),
        (lambda x: fk.DriftDetector(x).test(x[:0]), "no rows"),
        (lambda x: fk.DriftDetector(x).test(x.index_fill(0, torch.tensor([4]), torch.nan)), "window has a NaN.*row 4"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(20, 2))
