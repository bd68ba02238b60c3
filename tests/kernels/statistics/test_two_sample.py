import numpy as np
import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._statistics.two_sample import _shuffle


def test_far_apart_samples_give_the_smallest_p_value():
    x, y = torch.randn(40, 3), torch.randn(30, 3) + 10
    result = fk.two_sample_test(x, y)
    assert result.p_value == 0.001
    assert result.statistic == pytest.approx(float(fk.rf_mmd(x, y, bandwidth=result.bandwidth)), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_ties_count(dtype):
    same, x = torch.full((13, 3), 7.3, dtype=dtype), torch.randn(2, 3).to(dtype)
    assert fk.two_sample_test(same, same[:5]).p_value == 1
    assert fk.two_sample_test(x[:1], x[1:]).p_value == 1
    assert fk.two_sample_test(x, x).p_value == 1


def test_the_null_is_rejected_at_the_nominal_rate():
    p = torch.tensor(
        [
            fk.two_sample_test(z[:12], z[12:], permutations=39, num_frequencies=32, seed=seed).p_value
            for seed, z in enumerate(torch.randn(600, 40, 2).exp())
        ]
    )
    for level in (0.05, 0.25, 0.5):
        assert abs((p <= level + 1e-6).float().mean() - level) < 3 * (level * (1 - level) / len(p)) ** 0.5


def test_chunks_and_passes_give_the_same_answer(small_scratch):
    x, y = torch.randn(900, 2), torch.randn(700, 2) + 0.06
    chunked = fk.two_sample_test(x, y, num_frequencies=64)
    fk.set_scratch_limit(2**28)
    whole = fk.two_sample_test(x, y, num_frequencies=64)
    assert chunked.statistic == pytest.approx(whole.statistic, rel=1e-4)
    assert 0.01 < whole.p_value == pytest.approx(chunked.p_value, abs=0.07)


def test_shuffling_in_chunks_is_uniform():
    parts = _shuffle(list(torch.zeros(5, 1).split(2)), 2, 20_000, np.random.default_rng(0))
    chosen = np.concatenate([mask for _, mask in parts])
    subsets, counts = np.unique(chosen, axis=1, return_counts=True)
    assert subsets.sum(0).tolist() == [2] * 10
    assert np.abs(counts - 2000).max() < 150


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_is_refused_by_row(bad):
    x, y = torch.randn(9, 2), torch.randn(9, 2)
    y[6, 1] = bad
    with pytest.raises(ValueError, match="y has a NaN or an infinity in row 6"):
        fk.two_sample_test(x, y)


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian", "energy", "linear", "polynomial"])
def test_the_exact_mode_gives_the_exact_loss_and_counts_all_permutations(kernel, monkeypatch, small_scratch):
    monkeypatch.setattr(fk._exact.tiles, "TILE", 3)
    z, options = torch.randn(7, 2).double(), {"kernel": kernel, "bandwidth": [1.0, 2.0]}
    splits = [torch.isin(torch.arange(7), chosen) for chosen in torch.combinations(torch.arange(7), 3)]
    values = torch.stack([fk.mmd(z[in_x], z[~in_x], **options) for in_x in splits])
    result = fk.two_sample_test(z[:3], z[3:], method="exact", permutations=4999, **options)
    assert result.statistic == pytest.approx(float(values[0]), rel=1e-9)
    assert result.p_value == pytest.approx(float((values >= values[0]).double().mean()), abs=0.025)
    assert fk.two_sample_test(z[:3] * 0, z[3:] * 0, method="exact", kernel=kernel).p_value == 1


def test_too_many_permutations_are_refused():
    with pytest.raises(ValueError, match="at most 100,000"):
        fk.two_sample_test(torch.ones(3, 1), torch.ones(3, 1), permutations=10**9)
