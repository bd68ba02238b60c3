import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._drift import permutation

from ..formulas import run_page


@pytest.fixture
def small_core(monkeypatch):
    """Makes small samples take the way of large ones."""
    monkeypatch.setattr(permutation, "_REFERENCE_ROWS", 30)
    monkeypatch.setattr(permutation, "_WINDOW_ROWS", 20)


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
    monkeypatch.setattr(permutation, "_REFERENCE_ROWS", 200)
    monkeypatch.setattr(permutation, "_WINDOW_ROWS", 20)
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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("periods", [None, torch.arange(200) % 20])
def test_narrow_dtypes_under_autocast_give_the_result_of_float64(dtype, periods):
    reference, window = ((3 * torch.randn(rows, 3)).to(dtype) for rows in (200, 10))
    expected = fk.DriftDetector(reference.double(), periods=periods).test(window.double())
    with torch.autocast("cpu"):
        result = fk.DriftDetector(reference, periods=periods).test(window)
    assert (result.p_value, result.effect_size) == (expected.p_value, expected.effect_size)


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


@pytest.mark.parametrize("wild", [999_999, -9_999_999_999, 1e300])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("column", [0, 1])
def test_one_wild_cell_neither_hides_a_shift_nor_moves_its_blame(wild, side, column):
    random = np.random.default_rng(0)
    samples = [random.normal(size=(150, 4)), random.normal(size=(40, 4)) + np.array([1.5, 0, 0, 0])]
    clean = fk.DriftDetector(samples[0]).test(samples[1])
    samples[side][5, column] = wild
    result = fk.DriftDetector(samples[0]).test(samples[1])
    assert result.p_value < 0.005
    assert result.column_scores == pytest.approx(clean.column_scores, abs=0.05)
    assert result.effect_size == pytest.approx(clean.effect_size, rel=0.3)


def test_a_wild_cell_does_not_hide_a_change_in_a_sparse_or_constant_column():
    reference, window = np.zeros((150, 3)), np.zeros((40, 3))
    reference[:6, 0] = window[:20, :2] = 1
    reference[9] = 1e9
    result = fk.DriftDetector(reference).test(window)
    assert result.drift
    assert result.column_scores == pytest.approx([0.42, 0.5, 0], abs=0.03)


def test_rows_that_nearly_coincide_beside_a_far_cluster_do_not_break_the_factorisation():
    random = np.random.default_rng(0)
    for scale in (1e-5, 1e-6, 1e-7, 1e-8):
        # The far cluster holds 28% of the rows, which is too many to be wild.
        rows = scale * random.normal(size=(190, 2)) + (np.arange(190) % 25 < 7)[:, None]
        assert fk.DriftDetector(rows[:150]).test(rows[150:]).p_value > 0.01


@pytest.mark.parametrize("rows", [30, 300, 3000])
def test_the_effect_size_is_the_shift_in_standard_deviations_at_any_number_of_rows(monkeypatch, rows):
    monkeypatch.setattr(permutation, "_REFERENCE_ROWS", 50)
    units = torch.logspace(-3, 3, 32)
    detector = fk.DriftDetector(torch.randn(1000, 32) * units)
    for shift in (0, 0.5, 100):
        result = detector.test((torch.randn(rows, 32) + shift) * units)
        assert result.effect_size == pytest.approx(shift, rel=0.05, abs=0.6 / rows**0.5 + 0.03)


def test_the_effect_size_sees_a_change_of_correlation_alone():
    x = torch.randn(400, 1) + 0.2 * torch.randn(400, 2)
    detector = fk.DriftDetector(x[:200])
    assert detector.test(x[200:] * torch.tensor([1, -1])).effect_size > 0.4
    assert detector.test(x[200:]).effect_size < 0.15


@pytest.mark.ci
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("reference", "window"),
    [
        ((100, 10_000), (20, 10_000)),
        pytest.param((1001, 4096), (20, 4096), marks=pytest.mark.slow),
        pytest.param((1001, 4), (501, 4), marks=pytest.mark.slow),
    ],
)
def test_memory_does_not_grow_with_the_permutations(reference, window):
    peak = "int(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1]) // 1024"
    call = f"fk.DriftDetector(torch.randn{reference}, level=0.001).test(torch.randn{window})"
    script = f"import torch, fedrf_kernels as fk; before = {peak}; {call}; print({peak} - before)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert int(run.stdout) < 600


def test_the_page_on_drift_runs_and_finds_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page("drift.md")
    assert page["result"].drift
    assert not page["ordinary"].drift
    assert page["faulty"].column_scores.idxmax() == "distance"
    assert page["loaded"].test(page["today"]).p_value == page["ordinary"].p_value
