"""Labels are data too: codes for gaps, other units, ids, and lists that were taken for one name."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from fedrf.config import ONE_ROUND
from fedrf.data.checks import Verdicts
from fedrf.data.checks.columns import FEW_ROWS, totals_among
from fedrf.data.formats.cells import is_missing, looks_numeric
from fedrf.data.moments import Sample
from fedrf.errors import listing, printable, quote

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
# What instruments and surveys write for a gap: nines and their neighbours, and the ends of the types of integer.
_GAP_CODE = re.compile(r"-1|-100|-?(9+(\.9+)?|99+[0-8]|888+|777+)|-?3276[78]|65535|-?214748364[78]")
_FILL_VALUE = 1e20  # NumPy's masked arrays and netCDF fill with this much, or more.
_OTHER_SCALE = 10  # Two groups of labels are on different scales if this many widths of the nearer lie between them.
_WITNESSES = 8


def way_out_of_code(code: str) -> str:
    return f"If it stands for no label, pass --unlabelled={shlex.quote(printable(code))}, or remove those rows"


def are_measurements(names: Collection[str], rows: int) -> bool:
    """Whether the distinct values of so many rows are too many fractions to be classes."""
    return sum(looks_numeric(name) and "." in name for name in names) >= FEW_ROWS and 4 * len(names) > rows


def are_amounts(counts: Mapping[str, int]) -> bool:
    """Whether many classes are numbers that behave like a quantity: neighbours are about equally common, yet some
    stretches are far commoner than others. The codes of real classes are evenly filled, or in no order.
    """
    if len(counts) < 2 * FEW_ROWS or not all(map(_NUMBER.fullmatch, counts)):
        return False
    sizes = np.log([counts[name] for name in sorted(counts, key=float)])
    is_smooth = sizes.std() > 0.5 and np.diff(sizes).std() < sizes.std()
    return sum("." in name for name in counts) >= FEW_ROWS or bool(is_smooth)


def _codes_among_classes(names: Collection[str]) -> list[str]:
    """The classes that may stand for no label. Beside 1 alone, -1 is a class."""
    if set(names) == {"-1", "1"}:
        return []
    others = [float(name) for name in names if _NUMBER.fullmatch(name) and not _GAP_CODE.fullmatch(name)]
    least, greatest = min(others, default=0), max(others, default=0)
    codes = [name for name in names if _GAP_CODE.fullmatch(name) and len(names) > 2]
    far = [name for name in codes if float(name) < 0 <= least or float(name) > max(2 * greatest, 90)]
    return far + [name for name in names if is_missing(name) and name.lower() != "none"]


def _composites(names: Collection[str], marks: str) -> list[str]:
    """The names that are two or more of the others, joined by one of these marks."""
    parted = {name: [part.strip() for part in re.split(f"[{marks}]+", name)] for name in names}
    return [name for name, parts in parted.items() if len(parts) > 1 and all(part in names for part in parts)]


def judge_classes(verdicts: Verdicts, path: Path | str, label: str, counts: Mapping[str, int]) -> None:
    """``counts`` are a source's rows by class."""
    rows = sum(counts.values())
    if totals := totals_among(counts):
        verdicts.refuse(f"{path}: the row labelled {listing(totals)} looks like a sum. Remove it.")
    to_regression = f"pass --method {ONE_ROUND} --task regression, or invite with that task"
    if are_measurements(counts, rows) or len(counts) == rows >= 5 * FEW_ROWS:
        verdicts.refuse(
            f"{path}: {quote(label)} holds measurements or ids, such as {listing(counts, 3)}. "
            f"Name the column of classes with --label, or {to_regression}."
        )
    elif are_amounts(counts):
        verdicts.warn(
            f"{path}: the {len(counts):,} classes of {quote(label)} look like measurements. "
            f"To predict a number, {to_regression}."
        )
    for code in _codes_among_classes(counts):
        verdicts.warn(
            f"{path}: the label {quote(code)} of {counts[code]:,} rows is taken as a class. {way_out_of_code(code)}."
        )
    lists = [name for name in counts if name.startswith("[") and name.endswith("]") and "'" in name.replace('"', "'")]
    if lists := lists or _composites(counts, ";|,"):
        verdicts.warn(
            f"{path}: {listing(lists, 3)} looks like a list of labels, and is taken as one class. "
            f"To predict each label, pass --method {ONE_ROUND} --task multilabel."
        )


def judge_single_labels(verdicts: Verdicts, path: Path | str, names: Collection[str]) -> None:
    """For lists of labels, of which none had more than one."""
    way_out = "Part several labels by ; or |"
    if joined := _composites(names, r" /+&\t"):
        verdicts.refuse(f"{path}: {listing(joined, 3)} seems to be several labels, but would count as one. {way_out}.")
    else:
        verdicts.warn(f"{path}: no row has more than one label, such as {listing(names, 3)}. {way_out}.")


class NumberChecks:
    """Watches a regression's labels. A squared error lets a few wrong ones outweigh all the others."""

    def __init__(self) -> None:
        self._sample = Sample(1)
        self._extremes: dict[float, Callable[[], str]] = {}

    @property
    def extremes(self) -> list[float]:
        """The least label and the greatest, if there are any."""
        return sorted(self._extremes)

    def add(self, values: np.ndarray, where: Callable[[int], str]) -> None:
        """``values`` is ``(n, 1)``, with NaN for a row without a label."""
        if np.isnan(values).all():
            return
        self._sample.add(values)
        for row in (int(np.nanargmin(values)), int(np.nanargmax(values))):
            self._extremes.setdefault(float(values[row, 0]), partial(where, row))
        self._extremes = {value: self._extremes[value] for value in (min(self._extremes), max(self._extremes))}

    def judge(self, verdicts: Verdicts, path: Path | str, label: str) -> None:
        values = self._sample.rows()[:, 0]
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        named = self._judge_codes(verdicts, path, label, distinct, counts)
        if named or not len(distinct):
            return
        fences = self._sample.fences()
        for value, where in self._extremes.items():
            if fences.wild(np.array([value]))[0]:
                verdicts.warn(
                    f"{where()}, column {quote(label)}: the label {value:.10g} lies far from the rest, and outweighs "
                    f"them. If it is in another unit, convert it. {way_out_of_code(f'{value:.10g}')}."
                )
                return
        if groups := _two_scales(distinct):
            low, high = (f"{group[0]:.4g} to {group[-1]:.4g}" for group in groups)
            verdicts.warn(
                f"{path}: {quote(label)} runs from {low} and from {high}, with nothing between. "
                "If those are two units, convert one."
            )

    def _judge_codes(
        self, verdicts: Verdicts, path: Path | str, label: str, distinct: np.ndarray, counts: np.ndarray
    ) -> bool:
        """Name the labels that look like codes for a gap, and lie outside the others. Returns whether any does."""
        texts = [f"{value:.10g}" for value in distinct]
        is_code = np.array([_GAP_CODE.fullmatch(text) is not None for text in texts], dtype=bool)
        is_code |= np.abs(distinct) >= _FILL_VALUE
        others, their_counts = distinct[~is_code], counts[~is_code]
        if len(others) < 2:
            return False
        low, high = others[0], others[-1]
        named = False
        for place in np.flatnonzero(is_code & ((distinct < low) | (distinct > high))):
            code = distinct[place]
            neighbours = their_counts[:5] if code < low else their_counts[-5:]
            is_far = max(low - code, code - high) > high - low or (code <= -9 and low >= 0)
            is_spike = counts[place] >= max(5, 3 * neighbours.max())
            if not (is_far or is_spike):
                continue
            where = self._extremes[code]() if code in self._extremes else path
            # A price may well be 999, but no measurement is -999 and far from all the others.
            is_certain = is_far and (code <= -99 or code >= _FILL_VALUE)
            say = verdicts.refuse if is_certain else verdicts.warn
            say(
                f"{where}, column {quote(label)}: the label {texts[place]} looks like a code for a gap, since the "
                f"others run from {low:.4g} to {high:.4g}. {way_out_of_code(texts[place])}."
            )
            named = True
        return named


def _two_scales(distinct: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The sorted values on both sides of their widest gap, if that dwarfs the narrower side."""
    if len(distinct) < 2 * _WITNESSES:
        return None
    cut = int(np.diff(distinct).argmax()) + 1
    below, above = distinct[:cut], distinct[cut:]
    if min(len(below), len(above)) < _WITNESSES:
        return None
    is_apart = above[0] - below[-1] > _OTHER_SCALE * min(np.ptp(below), np.ptp(above))
    return (below, above) if is_apart else None
