"""Ordinary days of real tables, and the same days with a planted fault, against 60 other days. See ``drift.py``."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import fedrf_kernels as fk

_REFERENCE_DAYS = 60
_ORDINARY_DAYS = 4  # For each reference.


class PlantedFault(NamedTuple):
    name: str
    column: str
    change: Callable[[pd.Series, np.random.Generator], Any]


def _convert(name: str, column: str, factor: float, offset: float = 0.0) -> PlantedFault:
    return PlantedFault(name, column, lambda values, random: values * factor + offset)


def _new_category(column: str, share: float) -> PlantedFault:
    def change(values: pd.Series, random: np.random.Generator) -> pd.Series:
        return values.mask(random.random(len(values)) < share, "new")

    return PlantedFault(f"new category in {share:.0%} of rows", column, change)


def _empty(column: str) -> PlantedFault:
    return PlantedFault("empty", column, lambda values, random: None)


def _shuffled(column: str) -> PlantedFault:
    """The column keeps its values, and loses its correlations."""
    return PlantedFault("shuffled within the day", column, lambda values, random: random.permutation(values.to_numpy()))


_FLIGHT_FAULTS = [
    _convert("miles to km", "distance", 1.609),
    _convert("°F to K", "temp", 5 / 9, 255.37),
    _convert("°F to °C", "temp", 5 / 9, -17.78),
    _new_category("carrier", 0.1),
    _empty("temp"),
    _shuffled("distance"),
    _shuffled("humid"),
]
_AIR_FAULTS = [
    _convert("µg to mg", "CO", 0.001),
    _convert("°C to °F", "TEMP", 1.8, 32),
    _new_category("wd", 0.5),
    _empty("TEMP"),
]


def _read_flights(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path).drop(columns="late")
    return table.assign(day=100 * table["month"] + table["day"]).drop(columns="month")


def _read_air(path: Path) -> pd.DataFrame:
    """The rows are hours in order, so a day ends where the hour falls."""
    table = pd.read_parquet(path).drop(columns="month")
    return table.assign(day=(table["hour"].diff() < 0).cumsum())


def table_rows(data: Path, trials: int, random: np.random.Generator) -> Iterator[dict[str, Any]]:
    """A trial draws one site and its reference days, and tests other days."""
    for name, read, faults in (("flights", _read_flights, _FLIGHT_FAULTS), ("air", _read_air, _AIR_FAULTS)):
        sites = [read(path) for path in sorted((data / "tables" / name).glob("*.parquet"))]
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        effects = defaultdict(list)
        for trial in range(trials):
            for case, column, result in _trial(sites[trial % len(sites)], faults, random):
                blamed = result.drift and result.column_scores.idxmax() == column
                counts[case].update(windows=1, alarms=int(result.drift), ranked_first=int(blamed))
                effects[case].append(result.effect_size)
        for case, count in counts.items():
            yield {"table": name, "case": case, **count, "median_effect_size": f"{np.median(effects[case]):.2f}"}


def _trial(
    table: pd.DataFrame, faults: list[PlantedFault], random: np.random.Generator
) -> Iterator[tuple[str, str | None, Any]]:
    """Each case's name, its faulty column, and the detector's result."""
    calendar = np.sort(table["day"].unique())
    days = random.permutation(calendar)
    reference = table[table["day"].isin(days[:_REFERENCE_DAYS])]
    detector = fk.DriftDetector(reference, periods="day")
    windows = [table[table["day"] == day] for day in days[_REFERENCE_DAYS : _REFERENCE_DAYS + _ORDINARY_DAYS]]
    for window in windows:
        yield "ordinary day", None, detector.test(window)

    window = windows[0]
    yield "a tenth of an ordinary day", None, detector.test(window.sample(1 + len(window) // 10, random_state=random))
    yield "four ordinary days at once", None, detector.test(pd.concat(windows).drop(columns="day"))
    without_periods = fk.DriftDetector(reference.drop(columns="day"))
    yield "ordinary day, without periods", None, without_periods.test(window.drop(columns="day"))
    start = random.integers(len(calendar) - _REFERENCE_DAYS)
    recent = fk.DriftDetector(table[table["day"].isin(calendar[start : start + _REFERENCE_DAYS])], periods="day")
    next_day = table[table["day"] == calendar[start + _REFERENCE_DAYS]]
    yield "the day after 60 days in a row", None, recent.test(next_day)
    any_day = table[table["day"] == random.choice(np.delete(calendar, np.s_[start : start + _REFERENCE_DAYS]))]
    yield "any other day, against 60 in a row", None, recent.test(any_day)

    for fault in faults:
        faulty = window.assign(**{fault.column: fault.change(window[fault.column], random)})
        yield f"{fault.column}: {fault.name}", fault.column, detector.test(faulty)
