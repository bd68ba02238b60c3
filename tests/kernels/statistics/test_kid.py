import numpy as np
import pandas as pd
import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._exact import tiles

from ..formulas import double_sums


def test_the_value_is_the_unbiased_cubic_mmd_across_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 16)
    x, y = torch.rand(50, 12), torch.rand(37, 12) + 0.1
    expected = double_sums(lambda a, b: (a @ b.T / 12 + 1) ** 3, x.double(), y.double(), unbiased=True)
    result = fk.kid(x, y)
    assert result.value == pytest.approx(float(expected), rel=1e-5)
    monkeypatch.undo()
    assert fk.kid(y, x).standard_error == pytest.approx(result.standard_error, rel=1e-4)


def test_the_value_is_that_of_torchmetrics():
    from torchmetrics.image.kid import poly_mmd

    x, y = torch.rand(60, 8).double(), torch.rand(60, 8).double() + 0.1
    assert fk.kid(x, y).value == pytest.approx(float(poly_mmd(x, y)), rel=1e-9)


@pytest.mark.parametrize(("n", "m", "shift"), [(100, 100, 0.0), (200, 40, 0.0), (100, 60, 0.1), (100, 60, 0.5)])
def test_the_standard_error_is_the_spread_over_fresh_samples(n, m, shift):
    results = [fk.kid(torch.randn(n, 32).relu(), (torch.randn(m, 32) + shift).relu()) for _ in range(200)]
    spread = np.std([each.value for each in results])
    assert np.mean([each.standard_error for each in results]) == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize(("offset", "dtype"), [(100, torch.float64), (10_000, torch.float32), (1e8, torch.float64)])
@pytest.mark.filterwarnings("error")
def test_the_standard_error_holds_for_features_far_from_zero(offset, dtype):
    results = [fk.kid(*(torch.randn(rows, 64, dtype=dtype) + offset for rows in (100, 60))) for _ in range(200)]
    spread = np.std([each.value for each in results])
    assert np.mean([each.standard_error for each in results]) == pytest.approx(spread, rel=0.2)


@pytest.mark.filterwarnings("ignore:fedrf. real has heavy tails")
@pytest.mark.parametrize(("offset", "wild"), [(100, 100), (0, 1e6)])
def test_float32_keeps_the_value_far_from_zero_and_beside_a_wild_cell(offset, wild):
    x, y = torch.randn(80, 8) + offset, torch.randn(60, 8) + offset
    x[3, 0] = wild
    expected = double_sums(lambda a, b: (a @ b.T / 8 + 1) ** 3, x.double(), y.double(), unbiased=True)
    assert fk.kid(x, y).value == pytest.approx(float(expected), rel=1e-4)


def test_heavy_tails_are_named_with_their_largest_row():
    heavy = torch.randn(300, 16).mul(1.5).exp()
    row = int(heavy.norm(dim=1).argmax())
    with pytest.warns(UserWarning, match=f"generated has heavy tails.*row {row} .*too narrow") as caught:
        fk.kid(torch.randn(300, 16).relu(), heavy)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    "call", [lambda x, y: fk.kid(x, y).value, lambda x, y: fk.two_sample_test(x, y, permutations=9).statistic]
)
def test_arrays_and_frames_are_read_and_columns_matched_by_name(call):
    x, y = (torch.randint(9, (rows, 3)) for rows in (20, 25))
    first, second = (pd.DataFrame(each.numpy(), columns=["a", "b", "c"]) for each in (x, y))
    expected = call(x.double(), y.double())
    assert (
        call(x.numpy(), y.numpy()[::-1].copy()[::-1])
        == call(first, second[["c", "a", "b"]].convert_dtypes())
        == expected
    )
    gap = second.convert_dtypes()
    gap.loc[7, "b"] = pd.NA
    for other, message in [
        (gap, r"row 7 \(counting from 0\), column 'b'"),
        (np.ma.masked_equal(np.arange(30).reshape(10, 3), 16), "row 5"),
        (second.rename(columns={"a": "z"}), "lacks 'a' and also has 'z'"),
        (second.assign(b="1"), "column 'b' does not hold numbers"),
        (second.assign(b=pd.Timestamp(0)), "column 'b' does not hold numbers"),
        (second.set_axis(["a", "a", "c"], axis=1), "several columns named 'a'"),
        (np.ones((5, 3, 2, 2)), r"flatten\(1\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call(first, other)
