"""Which columns differ between sites, and whether a unit could be the cause. It needs means and variances alone."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fedrf.config import SMALLEST_GROUP
from fedrf.data.moments import Moments
from fedrf.errors import listing, quote

SHOWN = 8
MOST_SITES = 32  # All pairs are compared, so only the largest sources are.
_MANY_COLUMNS = 64  # Among so many, some sparse column always has another spread by chance.
_EVIDENT_RATIO, _SUSPECT_RATIO, _FAR_GAP = 50.0, 8.0, 6.0
_GAP_WITH_RATIO = 2.0, 1.5  # Pounds for kilograms, or Fahrenheit for Celsius, move the mean and the spread together.


def _majority(values: np.ndarray) -> np.ndarray:
    """The largest value that more than half of the other sites reach, so that one odd site accuses no other."""
    return np.sort(values, axis=0)[(len(values) - 1) // 2]


def _gap_and_ratio(
    mean: np.ndarray, spread: np.ndarray, their_mean: np.ndarray, their_spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How many pooled deviations lie between two means, and the ratio of the wider spread to the narrower."""
    pooled = np.sqrt((spread**2 + their_spread**2) / 2)
    narrower = np.minimum(spread, their_spread)
    gap = np.abs(mean - their_mean) / np.where(pooled > 0, pooled, np.inf)
    return gap, np.maximum(spread, their_spread) / np.where(narrower > 0, narrower, np.inf)


def _has_moved(gap: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    return (gap >= _FAR_GAP) | ((gap >= _GAP_WITH_RATIO[0]) & (ratio >= _GAP_WITH_RATIO[1]))


def _is_another_unit(gap: np.ndarray, ratio: np.ndarray, dense: np.ndarray, scaled: np.ndarray) -> np.ndarray:
    """``scaled`` says where mean and spread differ by about the same factor, as they do between two units."""
    evident = ratio >= _EVIDENT_RATIO
    likely = evident | (dense & (ratio >= _SUSPECT_RATIO)) | _has_moved(gap, ratio)
    if gap.shape[1] < _MANY_COLUMNS:
        return likely
    return np.where(likely.mean(1, keepdims=True) > 0.9, likely, evident & dense & scaled)


def shifted_columns(
    moments: Mapping[str, np.ndarray], rows: Mapping[str, int], numbers: Sequence[str], categories: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], list[str]]:
    """The columns that differ most, each with the site where it does, and warnings about units.

    A shift is in standard deviations: √(Δmean² + Δdeviation²) over the pooled deviation, or Cohen's h for a category.

    Args:
        moments: Each site's means and variances, ``(2, inputs)``: the ``numbers``, then each category one-hot.
            The target comes first, and is the one that is named when two sites disagree.
        categories: The values of each text column.
    """
    sites, count = list(moments), len(numbers)
    inputs = [(name, None) for name in numbers] + [(name, v) for name, values in categories.items() for v in values]
    if len(sites) < 2 or not inputs:
        return [], []
    means, variances = np.stack([each[:, : len(inputs)] for each in moments.values()], 1)
    spreads = np.sqrt(variances.clip(0))
    spreads[spreads <= 1e-6 * np.abs(means)] = 0
    sizes = np.array([rows.get(name, 0) for name in sites])[:, None]
    # A sparse column's spread rests on its few other values, and so does the error of its mean.
    dense = (sizes * means**2 >= 25 * spreads**2)[:, :count]
    angles = 2 * np.arcsin(np.sqrt(means[:, count:].clip(0, 1)))
    shifts, odd = np.zeros_like(means), np.zeros((len(sites), count), dtype=bool)
    for own in range(len(sites)):
        others = np.arange(len(sites)) != own
        mean, spread, their_spreads = means[own, :count], spreads[own, :count], spreads[others, :count]
        pooled = np.sqrt((spread**2 + their_spreads**2) / 2)
        unit = np.where(pooled > 0, pooled, np.inf)
        gap, ratio = _gap_and_ratio(mean, spread, means[others, :count], their_spreads)
        shifts[own, :count] = _majority(np.hypot(gap, (spread - their_spreads) / unit))
        shifts[own, count:] = _majority(np.abs(angles[own] - angles[others]))
        first, second = np.abs(mean) * their_spreads, np.abs(means[others, :count]) * spread
        scaled = np.maximum(first, second) <= 2 * np.minimum(first, second)
        odd[own] = _majority(_is_another_unit(gap, ratio, dense[own] & dense[others], scaled))
    if len(sites) == 2:
        odd[1] = False

    def entry(site: int, place: int) -> dict[str, Any]:
        others = [other for other in np.argsort(means[:, place]) if other != site]
        typical, (name, value) = others[len(others) // 2], inputs[place]
        here, there = ([float(means[each, place]), float(spreads[each, place])] for each in (site, typical))
        found = {"column": name, "site": sites[site], "shift": float(shifts[site, place]), "category": value}
        return found | {"here": here, "elsewhere": there}

    largest: dict[str, dict[str, Any]] = {}
    for place in np.argsort(-shifts.max(0), kind="stable"):
        if len(largest) < SHOWN and inputs[place][0] not in largest:
            largest[inputs[place][0]] = entry(int(shifts[:, place].argmax()), place)
    warnings = []
    for site in np.flatnonzero(odd.any(1)):
        places = sorted(np.flatnonzero(odd[site]).tolist(), key=lambda place: -shifts[site, place])
        here, there = describe(entry(int(site), places[0]))
        also = f" So it is with {listing(numbers[place] for place in places[1:])}." if len(places) > 1 else ""
        warnings.append(
            f"Column {quote(numbers[places[0]])} may be in another unit at {sites[site]}: it is {here} there, and "
            f"{there} elsewhere.{also} Convert it, or leave it out."
        )
    return list(largest.values()), warnings


def comparable(moments: Mapping[str, Moments]) -> dict[str, np.ndarray]:
    """Each site's means and variances. Where a site has too few values, it has the others' mean and no spread."""
    known = {
        site: each._replace(present=each.present * (each.present >= SMALLEST_GROUP)) for site, each in moments.items()
    }
    pooled = reduce(Moments.merge, known.values()).mean
    return {
        site: np.where(each.present > 0, [each.mean, each.variance], [pooled, np.zeros_like(pooled)])
        for site, each in known.items()
    }


def label_unit_notes(labels: Mapping[str, tuple[float, float]]) -> list[str]:
    """A warning if a regression's label seems to have two units, from its mean and variance at each source."""
    sites = list(labels)
    means, variances = np.array(list(labels.values())).reshape(-1, 2).T
    spreads = np.sqrt(variances.clip(0))
    gap, ratio = _gap_and_ratio(means[:, None], spreads[:, None], means, spreads)
    differs = (ratio >= _SUSPECT_RATIO) | _has_moved(gap, ratio)
    if not differs.any():
        return []
    odd = int(differs.sum(axis=1).argmax())
    other = int(differs[odd].argmax())
    here, there = (f"{means[site]:.4g} ± {spreads[site]:.3g} at {sites[site]}" for site in (odd, other))
    return [f"The label may be in two units: it is {here}, and {there}. Convert one, or the model is of no use."]


def describe(shift: Mapping[str, Any]) -> tuple[str, str]:
    """A shifted column's values at its site, and at a typical other one."""
    here, there = (
        f"{mean:.4g} ± {spread:.3g}" if shift["category"] is None else f"{mean:.0%} {quote(shift['category'])}"
        for mean, spread in (shift["here"], shift["elsewhere"])
    )
    return here, there
