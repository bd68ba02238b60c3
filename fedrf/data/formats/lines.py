"""Text as lines and records, in such a way that a fault stays within its own row."""

import csv
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from fedrf.data.formats import layout
from fedrf.data.formats.delimited import LONGEST_LINE, open_text
from fedrf.errors import reading

_TOO_LONG = '"\ufffd"\ufffd\n'  # It stands for a line over the limit, and parses in no format.


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    """Bytes that are not of the encoding become U+FFFD."""
    with reading(path, "text"), open_text(path, encoding, errors="replace") as text:
        while line := text.readline(LONGEST_LINE):
            if len(line) < LONGEST_LINE:
                yield line.removeprefix("\ufeff")
                continue
            while line and not line.endswith("\n"):
                line = text.readline(LONGEST_LINE)
            yield _TOO_LONG


def records_of(lines: Iterator[str], delimiter: str, width: int = 0) -> Iterator[list[str] | None]:
    """The cells of each record, or None for a line that starts no sound one. An empty line is no record.

    A record spans lines only if its quotes close as RFC 4180 has it, and it then has ``width`` cells. Otherwise the
    lines after its first are read again, so that an unclosed quote swallows none of them.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 16 * LONGEST_LINE))
    if delimiter == layout.SPACES:
        lines, delimiter, width = map(layout.tabbed, lines), "\t", 0
    again: deque[str] = deque()

    def next_line() -> str:
        return again.popleft() if again else next(lines, "")

    def continued(taken: list[str]) -> Iterator[str]:
        yield taken[0]
        length = 0
        while width and length < LONGEST_LINE and (line := next_line()):
            taken.append(line)
            length += len(line)
            yield line

    while line := next_line():
        if not line.strip(" \n"):
            continue
        if '"' not in line:
            yield line.removesuffix("\n").split(delimiter)
            continue
        taken = [line]
        try:
            cells = next(csv.reader(continued(taken), delimiter=delimiter, strict=True))
        except csv.Error:
            cells = None
        if len(taken) > 1 and (cells is None or len(cells) != width):
            again.extendleft(reversed(taken[1:]))
            cells = None
        yield cells
