import datetime
import io
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch

import fedrf_kernels as fk

pytestmark = pytest.mark.filterwarnings("error")


def table(rows, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"order-{seed}-{row}" for row in range(rows)],
            "price": random.lognormal(size=rows).round(1),
            "weight": np.where(random.random(rows) < 0.2, np.nan, random.normal(size=rows)),
            "city": random.choice(["Oslo", "Lima", "Pune", None], size=rows),
            "shop": pd.Categorical(random.integers(30, size=rows)),
            "paid": random.random(rows) < 0.7,
            "wait": pd.to_timedelta(random.integers(600, size=rows), unit="s"),
        }
    )


REFERENCE = table(160, 0)
WINDOW = table(60, 1)


def assert_same(result, expected):
    assert result.p_value == expected.p_value
    assert result.effect_size == pytest.approx(expected.effect_size, abs=1e-4)
    pd.testing.assert_series_equal(result.column_scores, expected.column_scores, atol=1e-5)


def test_false_alarms_on_tables_stay_at_the_level():
    results = [fk.DriftDetector(table(40, 2 * seed)).test(table(20, 2 * seed + 1)) for seed in range(60)]
    assert 8 <= sum(result.p_value <= 0.3 for result in results) <= 28
    assert all(result.column_scores["id"] < 1e-9 for result in results)


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("city", lambda cells: cells.mask(cells.index % 3 == 0, "Kyiv")),
        ("city", lambda cells: cells.str.upper()),
        ("city", lambda cells: np.nan),
        ("shop", lambda cells: cells.astype(int) + 100),
        ("shop", lambda cells: [f"new {row}" for row in cells.index]),
        ("price", lambda cells: None),
        ("price", lambda cells: cells.mask(cells.index % 3 == 0)),
        ("price", lambda cells: cells.mask(cells.index % 2 == 0, np.inf)),
        ("weight", lambda cells: cells + 2),
        ("weight", lambda cells: cells.fillna(0)),
        ("paid", lambda cells: False),
        ("wait", lambda cells: cells * 3),
    ],
)
def test_a_fault_is_found_and_scored_under_its_columns_name(column, change):
    detector = fk.DriftDetector(REFERENCE)
    result = detector.test(WINDOW.assign(**{column: change(WINDOW[column])}))
    assert result.drift
    assert list(result.column_scores.index) == list(REFERENCE.columns)
    assert result.column_scores.idxmax() == column
    assert result.effect_size > detector.test(WINDOW).effect_size


def test_a_change_in_how_two_columns_of_categories_go_together_is_found():
    pairs = pd.DataFrame({"a": list("xy") * 60, "b": list("uv") * 60})
    assert fk.DriftDetector(pairs).test(pairs[:30].assign(b=list("vu") * 15)).drift


def test_a_column_of_many_rare_categories_is_seen_to_be_renamed_or_emptied():
    codes = pd.DataFrame({"code": np.random.default_rng(0).integers(400, size=400)}).astype(str)
    detector = fk.DriftDetector(codes[:250])
    assert not detector.test(codes[250:]).drift
    # The window is as large as the reference, so that its categories are no rarer.
    assert fk.DriftDetector(codes[:200]).test("new " + codes[200:]).drift
    assert detector.test(codes[250:].assign(code=None)).effect_size > 1


def test_an_empty_column_that_fills_is_drift_and_one_that_stays_empty_is_not():
    detector = fk.DriftDetector(REFERENCE.assign(note=np.nan))
    assert not detector.test(WINDOW.assign(note=None)).drift
    result = detector.test(WINDOW.assign(note="late"))
    assert (result.drift, result.column_scores.idxmax()) == (True, "note")


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object).assign(shop=frame["shop"]),
        lambda frame: frame.astype({"city": "category", "price": "float32"}),
        lambda frame: frame.assign(price=np.nextafter(frame["price"], np.inf)),
        lambda frame: frame.assign(price=[Decimal(str(each)) for each in frame["price"]]),
        lambda frame: frame.assign(city=frame["city"].fillna(" "), paid=frame["paid"].astype(str)),
        lambda frame: frame.astype({"weight": str}).assign(shop=frame["shop"].astype(str)),
        lambda frame: frame.assign(
            wait=[(datetime.datetime.min + each.to_pytimedelta()).time() for each in frame["wait"]]
        ),
    ],
)
def test_the_dtype_that_a_column_comes_in_changes_nothing(convert):
    expected = fk.DriftDetector(REFERENCE).test(WINDOW)
    assert_same(fk.DriftDetector(REFERENCE).test(convert(WINDOW)), expected)
    assert_same(fk.DriftDetector(convert(REFERENCE)).test(WINDOW), expected)


def test_a_window_from_a_csv_file_is_read_as_the_reference_was():
    """Its one gap turns the shops into floats."""
    detector = fk.DriftDetector(REFERENCE.drop(columns="wait"))
    window = WINDOW.drop(columns="wait")
    window.loc[3, "shop"] = np.nan
    assert_same(detector.test(pd.read_csv(io.StringIO(window.to_csv(index=False)))), detector.test(window))


def test_a_word_among_numbers_is_a_gap_with_a_note():
    stray = [
        frame.assign(price=frame["price"].astype(str).mask(frame.index == 7, "?")) for frame in (REFERENCE, WINDOW)
    ]
    gaps = [frame.assign(price=frame["price"].mask(frame.index == 7)) for frame in (REFERENCE, WINDOW)]
    with pytest.warns(UserWarning, match=r"reference's column 'price'.*'\?' in row 7"):
        detector = fk.DriftDetector(stray[0])
    with pytest.warns(UserWarning, match="window's column 'price'") as caught:
        result = detector.test(stray[1])
    assert caught[0].filename == __file__
    assert_same(result, fk.DriftDetector(gaps[0]).test(gaps[1]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda times: times,
        lambda times: times.tz_localize("UTC"),
        lambda times: times.date,
        lambda times: times.to_period("D"),
        lambda times: pd.Categorical(times),
        lambda times: pd.array(times, dtype="timestamp[us][pyarrow]"),
        *(lambda times, form=form: times.strftime(form) for form in ("%F", "%FT%TZ", "%d.%m.%Y", "%D %R", "%d-%b-%Y")),
    ],
)
def test_a_column_of_dates_is_left_out_with_a_note(convert):
    times = pd.date_range("2024-01-01", periods=220, freq="5h")
    with pytest.warns(UserWarning, match="Left out.*dates: 'when'") as caught:
        detector = fk.DriftDetector(REFERENCE.assign(when=convert(times[:160])))
    assert caught[0].filename == __file__
    assert detector.columns == list(REFERENCE.columns)
    assert_same(detector.test(WINDOW.assign(when=convert(times[160:]))), detector.test(WINDOW))


def test_a_saved_detector_keeps_categories_dates_and_periods_but_no_text(tmp_path):
    reference = REFERENCE.assign(day=np.arange(160) % 20, when=pd.Timestamp(0))
    with pytest.warns(UserWarning, match="when"):
        detector = fk.DriftDetector(reference, periods="day")
    window = WINDOW.assign(day=21, when=pd.Timestamp(1), city="Kyiv")
    detector.save(tmp_path / "file")
    torch.save(detector, tmp_path / "whole")
    for loaded in (fk.DriftDetector.load(tmp_path / "file"), torch.load(tmp_path / "whole", weights_only=False)):
        assert_same(loaded.test(window), detector.test(window))
    assert b"Oslo" not in (tmp_path / "file").read_bytes()
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata()["format_version"] == "2"
        assert json.loads(file.metadata()["details"])["categorical"] == [0, 3, 4]


def test_a_categorys_code_never_changes():
    """Saved detectors hold these codes."""
    detector = fk.DriftDetector(pd.DataFrame({"text": ["Oslo"] * 10, "number": pd.Categorical([7.0] * 10)}))
    assert detector._rows[0].tolist() == [189491782972062, 193394755715080]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.DriftDetector(REFERENCE.assign(tags=[["a"]] * 160)), "'tags' holds a list in row 0"),
        (lambda: fk.DriftDetector(REFERENCE.assign(z=1j)), "'z' holds a complex"),
        (lambda: fk.DriftDetector(pd.DataFrame({"when": [pd.Timestamp(0)] * 20})), "no column to compare"),
        (lambda: fk.DriftDetector(REFERENCE).test(WINDOW.drop(columns="city")), "lacks 'city'"),
        (lambda: fk.DriftDetector(REFERENCE).test(WINDOW.assign(more=1)), "also has 'more'"),
        (lambda: fk.DriftDetector(REFERENCE).test(WINDOW[:0]), "no rows"),
        (lambda: fk.DriftDetector(REFERENCE).test(np.ones((5, 7))), "must be a DataFrame.*'id', 'city', 'shop'"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.ci
def test_a_table_needs_no_pandas():
    script = """
import sys
sys.modules["pandas"] = None
import fedrf_kernels as fk

class Frame(dict):
    columns = property(list)
    def __len__(self):
        return len(self["kind"])

detector = fk.DriftDetector(Frame(size=[1.0, None, 2.0] * 20, kind=["a", "b"] * 30))
result = detector.test(Frame(size=[1.0, None, 2.0] * 5, kind=["c"] * 15))
assert result.drift and result.column_scores.argmax() == 1
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
