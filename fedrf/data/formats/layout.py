"""How a text file is laid out, from its first lines: what parts the cells, and which row is the header."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedrf.data.formats.blocks import LABEL_NAMES
from fedrf.data.formats.cells import is_missing, looks_numeric, mostly_numbers, parse_numbers
from fedrf.errors import InputError

SPACES = " "  # As a delimiter: any run of spaces and tabs.
# In order of preference: a file with semicolons and decimal commas also splits evenly at its commas.
DELIMITERS = "\t;|,"
_SPACED_CELL = re.compile(r'"[^"]*"|[^ \t\r\n]+')
_COMMA_NUMBER = re.compile(r"[-+]?\d+(,\d+)?")
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}( \d{3})+([.,]\d+)?")


class Split(NamedTuple):
    """Lines as cells. ``records`` are the rows that are not blank, each with the number of its last line."""

    delimiter: str
    width: int
    records: list[tuple[int, list[str]]]

    @property
    def whole_rows(self) -> list[list[str]]:
        return [cells for _, cells in self.records if len(cells) == self.width]


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def tabbed(line: str) -> str:
    """A line whose cells are parted by spaces, with one tab between them. NumPy starts its header with #."""
    return "\t".join(_SPACED_CELL.findall(line.removeprefix("#"))) + "\n"


def split_at(lines: list[str], delimiter: str) -> Split:
    """Its width is the one that most rows have, or 1 unless most rows have the delimiter."""
    reader = csv.reader(map(tabbed, lines) if delimiter == SPACES else lines, delimiter=delimiter.replace(SPACES, "\t"))
    records = [(reader.line_num, cells) for cells in reader if not is_blank(cells)]
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    width = max(widths, key=lambda width: (widths[width], width)) if 2 * widths.total() > len(records) else 1
    return Split(delimiter, width, records)


def split(lines: list[str], decimal: str) -> Split:
    """The lines parted at the delimiter under which the most rows have one width."""
    filled = [line.strip() for line in lines if line.strip()]
    if filled and all(map(_COMMA_NUMBER.fullmatch, filled[1:])) and not set(filled[0]) & set(DELIMITERS):
        return split_at(lines, "\t")  # One column, under its name.
    if decimal == "comma" and all(map(_COMMA_NUMBER.fullmatch, filled)):
        return split_at(lines, "\t")
    tables = [found for delimiter in DELIMITERS if (found := split_at(lines, delimiter)).width > 1]
    best = max(tables, key=lambda found: len(found.whole_rows), default=None)
    if best is None or best.delimiter == "\t":
        spaced = split_at(lines, SPACES)
        better = best is None or (len(spaced.whole_rows), spaced.width) > (len(best.whole_rows), best.width)
        if better and _is_table(spaced, filled):
            return spaced
    return best or split_at(lines, ",")


def _is_table(spaced: Split, lines: list[str]) -> bool:
    """Whether spaces part columns, and not the words or thousands in one."""
    if spaced.width == 1:
        return False
    numbers = sum(map(looks_numeric, spaced.whole_rows[-1]))
    if len(spaced.records[0][1]) == spaced.width:
        return numbers > 0 or len(spaced.whole_rows) == len(spaced.records) > 2
    return numbers > 1 and not _GROUPED_NUMBER.fullmatch(lines[-1])


def find_header(path: Path, table: Split, header: str) -> tuple[int, list[str] | None]:
    """How many records precede the data, and the header's cells, or None without one. ``header`` is the flag."""
    records, width = [cells for _, cells in table.records], table.width
    first = next(number for number, cells in enumerate(records) if len(cells) == width)
    if header == "no":
        return first, None
    # The header names every column in use. The first may lack a name, as a saved index does.
    used = {place for cells in records[-200:] if len(cells) == width for place in _filled(cells)} - {0}
    for number, cells in enumerate(records):
        if not used <= _filled(cells) or max(_filled(cells)) >= width:
            continue
        verdict = header == "yes" or _is_header(cells, [row for row in records[number + 1 :] if len(row) == width])
        if verdict:
            return number + 1, (cells + [""] * width)[:width]
        above = records[number - 1] if number else []
        if len(above) == width - 1 > 1 and not any(map(looks_numeric, above)) and table.delimiter in (SPACES, "\t"):
            return number, ["", *above]  # R writes no cell above its row names.
        if verdict is False and number == first:
            return number, None
        break
    raise InputError(
        f"{path} seems to have no header that names all its {width} columns. If it has none, pass --no-header, which "
        "numbers the columns from 0. If it has one, name every column, or pass --header yes."
    )


def _is_header(cells: list[str], below: list[list[str]]) -> bool | None:
    """True if this row names the columns, False if it is data, and None if it may be either."""
    others = [row for row in below[:500] if row != cells]
    numbers = [cell.strip() for cell in cells if looks_numeric(cell)]
    may_be_names = 2 * len(numbers) <= len(cells) or _in_order(numbers)
    recurs = []
    for place, cell in enumerate(cells[: len(below[0]) if below else None]):
        if not is_missing(cell) and not looks_numeric(cell):
            column = {row[place] for row in (below if len(cells) == 1 else others)}
            if all(row[place] != cell for row in others):
                above_numbers = mostly_numbers(column - {cell}) and not mostly_numbers([cell])
                # One word among measurements may be a gap or a code.
                if (above_numbers and may_be_names) or (cell.strip().lower() in LABEL_NAMES and len(cell) > 1):
                    return True
            recurs.append(cell in column)
    if recurs and all(recurs):
        return False
    if any(recurs):
        return None
    if not numbers or (_are_names(numbers, bool(recurs)) and not (others and _are_names(others[0], False, 5))):
        return True
    return None if recurs else False


def _are_names(numbers: list[str], beside_words: bool, fewest: int = 1) -> bool:
    """Whether numbers count as pandas names columns, or rise as years or wavelengths do."""
    try:
        values = np.array(numbers, float)
    except ValueError:
        return False
    steps = np.diff(values)
    if len(values) >= fewest and all(map(str.isdigit, numbers)) and (steps == 1).all():
        return values[0] == 0 or (len(values) > 1 and (beside_words or values[0] == 1 or 1800 < values[0] < 2200))
    return len(values) >= 8 and _in_order(numbers)


def _in_order(numbers: list[str]) -> bool:
    steps = np.diff(parse_numbers(pa.array(numbers, pa.string()), "comma" if "," in "".join(numbers) else "point"))
    return bool((steps > 0).all() or (steps < 0).all())


def _filled(cells: Sequence[str]) -> set[int]:
    return {place for place, cell in enumerate(cells) if cell.strip()}
