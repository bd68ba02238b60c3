"""What the text in a cell means: a number, a missing value or a name."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "none", "?", "-", ".", "–", "—"})
_TRUTH = ("true", "false")
_SPACES = " '’\u00a0\u202f"
_EXPONENT = r"([eE][+-]?\d+)?"
# Numbers however they are dressed: 1,234.5, (12), 5%, $3, 12.5 kg, <0.5. As categories, they would lose their order.
_NUMBER_LIKE = re.compile(
    rf"[-+−(<>~$€£¥ ]*[.,]?\d[\d.,{_SPACES}]*{_EXPONENT}[-%)$€£¥ \u00a0]*|[-+]?\d+[.,]\d+\s*[^\W\d]{{1,4}}"
)
_WHOLE = re.compile(rf"[+-]?\d+[.,]\d*{_EXPONENT}")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},000")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    rf"(\w+,? )?(\d{{1,4}}([-/.])\d\d?\3\d{{1,4}}|(19|20)\d\d[-/]\d\d|\d\d?[- ]{_MONTH}[-, ]+\d{{2,4}}"
    rf"|{_MONTH}[- ](\d\d?,? )?\d{{2,4}}|\d\d?:\d\d)(?!\d)([T :,].*)?",
    re.IGNORECASE,
)
QUANTITY = re.compile(r"[-+]?\d+([.,]\d+)? ?(?!(st|nd|rd|th)$)(°|[^\W\d_])[^\s\d]{0,9}\d?")


def _number_pattern(decimal: str, groups: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{groups}]\d{{3}})+"
    return rf"^[+-]?((\d+|{grouped})([{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}$"


_PATTERNS = {
    "point": _number_pattern(".", "," + _SPACES),
    "comma": _number_pattern(",", "." + _SPACES),
    # With nothing to show which mark is which, 1,234 must not pass.
    "auto": _number_pattern(".", _SPACES),
}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def looks_numeric(cell: str) -> bool:
    return len(cell) < 400 and _NUMBER_LIKE.fullmatch(cell.strip()) is not None


def says_something(cell: str) -> bool:
    """Whether a cell that is no number still tells of a value, as a code (V57), a bound (<LOD) or an answer does."""
    cell = cell.strip()
    if is_missing(cell) or re.fullmatch("#.*[!?]", cell):  # A spreadsheet's errors, such as #DIV/0!, tell nothing.
        return False
    return cell.lower() in ("yes", "no") or re.search(r"\d|^[<>≤≥]", cell) is not None


def mostly_numbers(cells: Iterable[str]) -> bool | None:
    """Whether at least half of the distinct values look like numbers; None if all are missing.

    Distinct values, so that a column of measurements stays one however often it says "unknown".
    """
    votes = [looks_numeric(cell) or cell.strip().lower() in _TRUTH for cell in set(cells) if not is_missing(cell)]
    return 2 * sum(votes) >= len(votes) if votes else None


def readable_with(cells: pa.Array, decimal: str) -> np.ndarray:
    """Which cells are numbers under this decimal mark."""
    matches = pc.match_substring_regex(pc.utf8_trim_whitespace(cells), _PATTERNS[decimal])
    return matches.fill_null(False).to_numpy(zero_copy_only=False)


def parse_numbers(cells: pa.Array, decimal: str) -> np.ndarray:
    """Cells of text as float64, with NaN for each that is no number."""
    if decimal != "comma":
        try:
            return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            pass  # Some cell needs the slower way below.
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")
    cells = pc.if_else(pc.equal(cells, "true"), "1", pc.if_else(pc.equal(cells, "false"), "0", cells))
    cells = pc.if_else(pc.match_substring_regex(cells, _PATTERNS[decimal]), cells, None)
    cells = pc.replace_substring_regex(cells, f"[{'.' if decimal == 'comma' else ','}{_SPACES}]", "")
    return pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)


def tidy(name: str) -> str:
    """A name without the differences that cannot be seen: padding, kinds of space, composed or separate accents."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").replace("\u200b", "").split())


def value_name(value: object) -> str:
    """The name of a class or category, the same in every format: 3, 3.0 and "3" are one. Empty if it is missing."""
    if value is None or value != value:
        return ""
    name = tidy(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))
    if name.lower() in _TRUTH:
        return name.capitalize()
    if _WHOLE.fullmatch(name) and not _THOUSANDS.fullmatch(name):
        number = float(name.replace(",", "."))
        return str(int(number)) if number.is_integer() else name.replace(",", ".")
    return name


def class_name(name: str) -> str:
    """A class that is a number has one name however it is written: 0.50, .5 and 5.0e-1; +1 and 1."""
    if not re.fullmatch(rf"\+[1-9]\d{{0,14}}|[+-]?\d{{0,9}}\.\d+{_EXPONENT}", name) or abs(float(name)) > 1e15:
        return name
    number = float(name)
    if number.is_integer():
        return str(int(number))
    return np.format_float_positional(np.float32(number) if float(np.float32(number)) == number else number)


def class_key(name: str) -> str:
    """What two names of one class have in common. As among the columns, true is 1 and false is 0."""
    name = class_name(value_name(name))
    return {"True": "1", "False": "0"}.get(name, name)


def natural(name: str) -> tuple[float, list[str], str]:
    """A sort key under which 2 precedes 10, and f2 precedes f10."""
    number = float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else np.inf
    return number, [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name
