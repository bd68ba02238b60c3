from functools import reduce

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fedrf.data.sampling import sample_of
from fedrf.once import least_squares
from fedrf.once.features import Column, TableFeatures, VectorFeatures
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import VectorSums
from tests.once.exchange import wide


def table(rows=300):
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(rows, 3)))
    return x, TableFeatures([Column.of(column, 6) for column in x.T.numpy()], [], 8, 0)


def test_merged_and_packed_table_sums_give_the_squared_error_of_the_rows():
    x, features = table()
    rows, y = features(x), 1e9 + x[:, :2].sin()
    merged = reduce(TableSums.merge, map(TableSums.of, rows.split([1, 99, 200]), y.split([1, 99, 200])))
    sums = TableSums.from_state(merged.state(), features, 300, 2, 0.0)
    weights, bias = torch.randn(features.width, 2, dtype=torch.float64), torch.full((2,), 1e9, dtype=torch.float64)
    expected = (rows.double() @ weights + bias - y).square().sum(0)
    torch.testing.assert_close(sums.squared_error(weights, bias), expected, rtol=1e-4, atol=0)


def test_leaving_a_source_out_from_sums_equals_doing_so_with_rows():
    from sklearn.linear_model import Ridge

    x, features = table()
    rows, y = features(x).double(), x[:, :1].square()
    losses = least_squares.held_out_losses(list(map(TableSums.of, rows.chunk(2), y.chunk(2))), features)
    penalty, factor = least_squares.PENALTIES[4], least_squares.FOURIER_FACTORS[1]
    rows[:, -features.num_fourier_features :] /= factor.sqrt()
    halves = list(zip(rows.chunk(2), y.chunk(2), strict=True))
    errors = [
        np.square(Ridge(150 * float(penalty)).fit(*known).predict(unseen).ravel() - truth.numpy().ravel()).mean()
        for known, (unseen, truth) in (halves, halves[::-1])
    ]
    assert float(losses[4, 1, 0]) == pytest.approx(np.mean(errors), rel=1e-6)


def test_merged_sums_of_wide_rows_have_their_means_sketches_and_main_direction():
    x, y = map(torch.from_numpy, wide(600, 0))
    x += torch.randn(600, 1, generator=torch.Generator().manual_seed(0))
    features = VectorFeatures.of(x.double().numpy(), 8, 0)
    rows, random = features(x), features.random_features()
    parts = (VectorSums.of(rows[part], F.one_hot(y[part], 4).float(), random) for part in y.argsort().split(170))
    sums = reduce(VectorSums.merge, parts)
    means = torch.stack([rows[y == number].mean(0) for number in range(4)])
    torch.testing.assert_close(sums.means.float(), means)
    torch.testing.assert_close(sums.sketches[2].float(), random.transform(rows[y == 2]).mean(0))
    torch.testing.assert_close(sums.squares.float(), (rows - means[y]).square().sum(0))
    _, strengths, directions = torch.linalg.svd(rows - means[y], full_matrices=False)
    assert float((sums.sent_directions()[0] @ directions[0]).abs()) == pytest.approx(float(strengths[0]), rel=0.01)


def test_features_are_bounded_whatever_the_row():
    _, features = table()
    wild = features(torch.tensor([[1e38, -1e38, torch.nan], [-9999, 0, 1e-40]], dtype=torch.float64))
    low, high = features.bounds()
    assert ((wild >= low - 1e-6) & (wild <= high + 1e-6)).all()


def test_the_targets_sample_is_bounded_spread_and_blind_to_the_size_of_blocks():
    rows = torch.arange(200_000.0)[:, None]
    first, second = (sample_of(rows.split(size)) for size in (7_000, 200_000))
    assert len(first.unique()) == 65_536
    assert first.equal(second)
    assert float(first[:1000].mean()) == pytest.approx(100_000, rel=0.05)
