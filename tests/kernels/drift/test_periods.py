import numpy as np
import pandas as pd
import pytest
import torch

import fedrf_kernels as fk
from fedrf_kernels._drift import periods, permutation

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def quick_row_scores(monkeypatch):
    monkeypatch.setattr(permutation, "_REFERENCE_ROWS", 30)


def day(random, rows=100):
    """Rows of one day share their weather. The fleet and its routes are the same on all days."""
    temperature = 60 + 15 * random.normal() + 3 * random.lognormal(sigma=0.4) * random.normal(size=rows)
    dryness = abs(10 + 3 * random.normal() + 6 * random.lognormal(sigma=0.8) * random.normal(size=rows))
    carrier = random.integers(4, size=rows)
    return pd.DataFrame(
        {
            "temperature": temperature,
            "dew point": temperature - dryness,
            "dryness": dryness + 0.3 * random.normal(size=rows),
            "soot": random.lognormal(6 + 0.8 * random.normal(), 0.4, rows),
            "balance": 3 * random.normal() + random.normal(size=rows),
            "distance": random.uniform(200, 500, rows) + 300 * carrier,
            "age": random.normal(40, 10, rows),
            "seats": random.choice([100, 150, 200], rows),
            "carrier": np.array(list("ABCD"))[carrier],
            "gate": random.integers(50, size=rows).astype(str),
            "class": random.choice(["first", "second"], rows),
        }
    )


def history(random, sizes):
    return pd.concat([day(random, rows).assign(day=number) for number, rows in enumerate(sizes)], ignore_index=True)


@pytest.fixture(scope="module")
def reference():
    """As in any real table, two days are odd. A fault must be more unusual than one of them."""
    table = history(np.random.default_rng(0), [100] * 39)
    return table.assign(seats=table["seats"].mask(table.index < 15), gate=table["gate"].mask(table.index >= 3885))


@pytest.fixture(scope="module")
def detector(reference):
    return fk.DriftDetector(reference, periods="day")


def test_an_ordinary_day_is_drift_only_to_a_detector_that_knows_no_periods(reference, detector):
    window = day(np.random.default_rng(1))
    assert fk.DriftDetector(reference.drop(columns="day")).test(window).drift
    assert not detector.test(window).drift


def test_each_of_twenty_days_takes_another_rank_among_the_rest():
    """So exactly one in twenty raises an alarm, whatever the days are like."""
    table = history(np.random.default_rng(0), [30] * 20)[["temperature", "soot", "distance", "carrier", "day"]]
    results = [
        fk.DriftDetector(table[table["day"] != number], periods="day").test(table[table["day"] == number])
        for number in range(20)
    ]
    assert sorted(result.p_value for result in results) == pytest.approx(np.arange(1, 21) / 20)
    assert sum(result.drift for result in results) == 1


@pytest.mark.parametrize("rows", [1, 8, 2000])
def test_a_window_of_another_size_than_the_periods_is_no_drift(rows):
    random = np.random.default_rng(0)
    rare = [0, 0, 0, 0, 0, 0, 0, 1, 30]
    detector = fk.DriftDetector(random.choice(rare, (1900, 8)), periods=np.arange(1900) % 19)
    assert np.mean([detector.test(random.choice(rare, (rows, 8))).p_value for _ in range(6)]) > 0.25


def test_a_tiny_period_does_not_take_the_only_rank_that_raises_an_alarm():
    random = np.random.default_rng(0)
    index = np.arange(1802) // 100
    detector = fk.DriftDetector(random.normal(size=(1802, 40)), periods=index)
    assert detector.test(random.normal(size=(100, 40)) + np.eye(40)[0] * 0.8).drift


def change(column, function):
    return column, lambda window, random: window.assign(**{column: function(window[column], random)})


FAULTS = {
    "gaps": change("soot", lambda cells, random: cells.mask(cells.index % 2 == 0)),
    "histogram": change("seats", lambda cells, random: cells.replace(150, 151)),
    "mean rank": change("age", lambda cells, random: cells + 12),
    "mean": change("balance", lambda cells, random: cells + 17),
    "mean logarithm": change("soot", lambda cells, random: cells / 1000),
    "spread": change("balance", lambda cells, random: 0.1 * cells),
    "residual": change("dryness", lambda cells, random: cells + 4),
    "categories": change("class", lambda cells, random: cells.mask(cells.index % 5 > 0, "second")),
    "new categories": change("gate", lambda cells, random: cells.mask(cells.index % 5 == 0, "new")),
    "correlations": change("distance", lambda cells, random: random.permutation(cells.to_numpy())),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_signal_finds_what_the_others_miss(detector, monkeypatch, name):
    column, plant = FAULTS[name]
    random = np.random.default_rng(1)
    window = plant(day(random), random)
    result = detector.test(window)
    assert result.drift
    assert column in result.column_scores.nlargest(3 if name in ("residual", "correlations") else 1).index
    every = periods.signals
    monkeypatch.setattr(periods, "signals", lambda *args: (each for each in every(*args) if each.name != name))
    assert not detector.test(window).drift


@pytest.mark.parametrize(("name", "factor", "shift"), [("mean rank", 1, 0.15), ("spread", 1.15, 0)])
def test_a_small_change_in_many_columns_is_found_by_their_average(monkeypatch, name, factor, shift):
    detector = fk.DriftDetector(torch.randn(19 * 60, 140), periods=torch.arange(19 * 60) % 19)
    window = factor * torch.randn(60, 140) + shift
    assert detector.test(window).drift
    monkeypatch.setattr(periods, "_AVERAGED_SIGNALS", set(periods._AVERAGED_SIGNALS) - {name})
    assert not detector.test(window).drift


@pytest.mark.parametrize(
    ("column", "plant"),
    [
        change("distance", lambda cells, random: cells * 1.609),
        change("temperature", lambda cells, random: cells * 5 / 9 + 255),
        change("temperature", lambda cells, random: None),
        change("carrier", lambda cells, random: None),
        change("carrier", lambda cells, random: cells.str.lower()),
        change("age", lambda cells, random: 0),
    ],
)
def test_a_gross_fault_is_ranked_first_despite_the_weather_and_wild_cells(reference, column, plant):
    random = np.random.default_rng(2)
    reference = reference.copy()
    reference.loc[5, ["distance", "temperature", "age"]] = [1e12, -np.inf, 1e-30]
    window = day(random)
    window.loc[5, "soot"] = 1e12
    detector = fk.DriftDetector(reference, periods="day")
    assert not detector.test(window).drift
    result = detector.test(plant(window, random))
    assert (result.drift, result.column_scores.idxmax()) == (True, column)


def test_columns_beyond_the_first_block_are_watched(detector, monkeypatch):
    monkeypatch.setattr(periods, "_MOST_RELATED_COLUMNS", 5)
    result = detector.test(day(np.random.default_rng(1)).assign(**{"class": "third"}))
    assert (result.drift, result.column_scores.idxmax()) == (True, "class")


def test_a_column_that_is_constant_in_the_reference_counts_only_once_it_changes():
    reference = np.tile([0.1, 0.0, 1e9], (190, 1))
    detector = fk.DriftDetector(reference, periods=np.arange(190) % 19)
    same = detector.test(reference[:9])
    assert (same.p_value, same.effect_size) == (1, 0)
    result = detector.test(reference[:9] + np.array([0, 5, 0]))
    assert (result.drift, result.column_scores.argmax()) == (True, 1)


def test_the_effect_size_is_in_standard_deviations_between_periods():
    index = torch.arange(2000) % 100
    detector = fk.DriftDetector(10 * torch.randn(2000, 32) + 5 * torch.randn(100, 32)[index], periods=index)
    between = (5**2 + 10**2 / 20) ** 0.5
    for rows in (20, 400):
        result = detector.test(10 * torch.randn(rows, 32) + 4 * between)
        assert result.effect_size == pytest.approx(4, rel=0.08)


@pytest.mark.parametrize(
    "spell",
    [
        lambda table: (table, table["day"]),
        lambda table: (table, table["day"].tolist()),
        lambda table: (table.drop(columns="day"), torch.tensor(table["day"].to_numpy())),
        lambda table: (table.assign(day=pd.to_datetime(table["day"], unit="D")), "day"),
        lambda table: (table.assign(day="site " + table["day"].astype(str)), "day"),
        lambda table: (table.rename(columns={"day": 0}), 0),
    ],
)
def test_periods_are_a_columns_name_or_values_of_any_kind(reference, detector, spell):
    table, named = spell(reference)
    window = day(np.random.default_rng(1))
    result, expected = fk.DriftDetector(table, periods=named).test(window), detector.test(window)
    assert result.p_value == expected.p_value
    pd.testing.assert_series_equal(result.column_scores, expected.column_scores, atol=0.1)


def test_a_window_of_several_periods_gets_a_note(reference, detector):
    with pytest.warns(UserWarning, match="2 values of 'day'"):
        detector.test(reference[50:150])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda table: {"periods": table["day"] % 18}, "0.05 takes at least 19 periods, and the reference has 18"),
        (lambda table: {"periods": "day", "level": 0.01}, "at least 99 periods, and the reference has 39"),
        (lambda table: {"periods": "date"}, "'date' names no column.*'temperature'"),
        (lambda table: {"periods": ["month", "day"]}, r"shape \(2,\).*3900 rows"),
        (lambda table: {"periods": table["day"].mask(table.index == 4)}, "gap in row 4"),
        (lambda table: {"periods": table["day"][::-1]}, "index in another order"),
        (lambda table: {"periods": "age"}, "single row"),
    ],
)
def test_periods_that_cannot_work_are_refused_with_the_way_out(reference, options, message):
    with pytest.raises(ValueError, match=message):
        fk.DriftDetector(reference, **options(reference))
