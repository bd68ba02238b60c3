"""Tables as text, such as CSV and TSV files: streaming their cells."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedrf.data.formats import PACKINGS, layout
from fedrf.data.formats.blocks import check_width
from fedrf.data.formats.cells import looks_numeric, tidy
from fedrf.data.formats.tables import TableFile
from fedrf.data.options import MAX_COLUMNS, ReadOptions
from fedrf.errors import InputError, reading

if TYPE_CHECKING:
    from _csv import Reader

_HEAD_LINES = 2000
_HEAD_CHARACTERS = 1 << 20
LONGEST_LINE = 8 << 20
_VERY_WIDE = 10_000  # pyarrow's reader takes 10 kB for each column, so wider tables go through Python's.


def open_text(path: Path, encoding: str, errors: str = "strict") -> TextIO:
    return io.TextIOWrapper(pa.input_stream(path, compression=PACKINGS.get(path.suffix.lower())), encoding, errors)


@contextmanager
def reading_text(path: Path, encoding: str) -> Iterator[None]:
    with reading(path, "a table"):
        try:
            yield
        except UnicodeError:
            raise InputError(
                f"{path} is not {encoding} text. Save it as CSV UTF-8, or name its encoding, "
                "such as --encoding cp1252 or --encoding utf-16."
            ) from None


class DelimitedFile(TableFile):
    """A table as text, perhaps compressed. Without a header, its columns are named 0, 1, 2, …"""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._encoding = path, options.encoding
        lines = self._first_lines()
        self._longest = max(map(len, lines), default=0)
        csv.field_size_limit(max(csv.field_size_limit(), 16 * LONGEST_LINE))
        with reading(path, "a table"):
            table = self._split(lines, options)
        if not table.whole_rows:
            raise InputError(f"{path} has no rows.")
        self._spaced, self._width = table.delimiter == layout.SPACES, table.width
        self.delimiter = "\t" if self._spaced else table.delimiter
        if self.delimiter == ";":  # There, a point groups thousands as often as not.
            self.lone_point = "unknown"
        if self._width > 2 * MAX_COLUMNS:  # No label or --ignore will bring it within the limit.
            check_width(path, self._width)
        above, header = layout.find_header(path, table, options.header)
        self._header_line = table.records[above - 1][0] if above else 0
        self._head = [cells for _, cells in table.records[above:] if len(cells) == self._width]
        # Where files were joined, the header comes again. But a row equal to a header of numbers is data.
        self._repeats = [header] if header and not all(looks_numeric(cell) or not cell for cell in header) else []
        if header is None:
            used = {place for cells in self._head for place, cell in enumerate(cells) if cell.strip()}
            # A delimiter after each row makes no column.
            names = [str(place) if place in used or place < self._width - 1 else "" for place in range(self._width)]
            self.remarks, self.by_place = ["no header"], True
        else:
            names = [tidy(cell) for cell in header]
            if not names[0] and any(cells[0].strip() for cells in self._head):
                names[0] = _name_of_index(names)
        if titles := above - (header is not None):
            skipped = "1 line" if titles == 1 else f"{titles:,} lines"
            self.remarks = [*self.remarks, f"{skipped} above the table skipped"]
        super().__init__(path, options, names)

    def missing_labels(self, wanted: str) -> str:
        if self.by_place:
            return f"has no header. Give --label a column's number, from 0 to {(self.others or '0')[-1]}."
        return super().missing_labels(wanted)

    def _open(self) -> TextIO:
        return open_text(self.path, self._encoding)

    def _split(self, lines: list[str], options: ReadOptions) -> layout.Split:
        return layout.split(lines, options.decimal)

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        with reading_text(self.path, self._encoding), self._open() as text:
            yield text

    def _within_limit(self, line: str) -> str:
        if len(line) >= LONGEST_LINE:
            raise InputError(f"{self.path} is over the limit of 8 MiB for a line.")
        return line.removeprefix("\ufeff")

    def _rows(self, text: TextIO, *, strict: bool = False) -> "Reader":
        lines = map(self._within_limit, islice(iter(lambda: text.readline(LONGEST_LINE), ""), self._header_line, None))
        return csv.reader(map(layout.tabbed, lines) if self._spaced else lines, delimiter=self.delimiter, strict=strict)

    def _first_lines(self) -> list[str]:
        lines: list[str] = []
        characters = 0
        with self._text() as text:
            while len(lines) < _HEAD_LINES and (characters < _HEAD_CHARACTERS or len(lines) < 12):
                if not (line := text.readline(LONGEST_LINE)):
                    break
                if len(line) == LONGEST_LINE:
                    raise InputError(f"{self.path}, line {len(lines) + 1}: over the limit of 8 MiB for a line.")
                if "\0" in line:
                    raise UnicodeError
                lines.append(line.removeprefix("\ufeff"))
                characters += len(line)
        return lines

    def head(self, places: Sequence[int]) -> list[pa.Array]:
        return self._columns([pa.array(cells, pa.string()) for cells in self._head], places)

    def _columns(self, rows: list[pa.Array], places: Sequence[int]) -> list[pa.Array]:
        """Slices of one array, which cost far less than an array each."""
        order = np.add.outer(np.array(places, np.int64), np.arange(len(rows)) * self._width).ravel()
        cells = pa.concat_arrays(rows or [pa.array([], pa.string())]).take(order)
        return [cells.slice(number * len(rows), len(rows)) for number in range(len(places))]

    def _wide_batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        records = (cells for _, cells in self._records(strict=True))
        while rows := [pa.array(cells, pa.string()) for cells in islice(records, max(1, (4 << 20) // self._width))]:
            if any(len(row) != self._width for row in rows):
                self._refuse_ragged()
            yield self._columns(rows, places)

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        """These columns of every row, less blank rows and repeats of the header."""
        if self._width > _VERY_WIDE:
            yield from self._wide_batches(places)
            return
        names = [str(place) for place in range(self._width)]
        ragged: list[pa.csv.InvalidRow] = []
        quotes_checked = False

        def on_ragged(row: pa.csv.InvalidRow) -> str:
            if not row.text.replace(self.delimiter, "").replace('"', "").strip():
                return "skip"
            ragged.append(row)
            return "error"

        with self._text() as text:
            for _ in range(self._header_line):
                text.readline()
            for piece in self._pieces(text):
                try:
                    table = pa.csv.read_csv(
                        pa.BufferReader(piece),
                        pa.csv.ReadOptions(column_names=names, block_size=len(piece) + 1, use_threads=False),
                        pa.csv.ParseOptions(
                            delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
                        ),
                        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
                    )
                except pa.ArrowInvalid:
                    if ragged:
                        self._refuse_ragged()
                    raise
                if not quotes_checked and b'"' in piece and _has_line_breaks(table):
                    self._check_quotes()
                    quotes_checked = True
                for batch in table.to_batches():
                    batch = self._without_filler(batch)
                    if len(batch):
                        yield [batch.column(place) for place in places]

    def _pieces(self, text: TextIO) -> Iterator[bytes]:
        """The text in pieces of whole rows. pyarrow's own streaming reader would read ahead, on other threads."""
        size = max(4 << 20, min(256 * self._longest, 32 << 20))
        # A quote opens a cell only at its start. Elsewhere it is a mark, as in 15".
        inside = f"[^{self.delimiter}\n]"
        closed = re.compile(f'(?:[^"]++|(?<={inside})"|"[^"]*+(?:""[^"]*+)*+")*+')
        while piece := text.read(size) + text.readline(LONGEST_LINE):
            if len(piece) >= LONGEST_LINE:
                self._within_limit(max(piece.split("\n"), key=len))
            piece = piece.removeprefix("\ufeff")
            if self._spaced:
                piece = "".join(map(layout.tabbed, piece.split("\n")))
            whole = 0
            while not self._spaced and (match := closed.match(piece, whole)) and (whole := match.end()) < len(piece):
                if len(piece) - whole > LONGEST_LINE or not (more := text.read(1 << 16) + text.readline(size)):
                    break
                piece += more
            yield piece.encode() + b"\n"

    def _without_filler(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for filler in ([""] * self._width, *self._repeats):
            suspects = pa.scalar(True)
            for place, cell in enumerate(filler):
                cells = pc.utf8_trim(batch.column(place), " \t\u00a0\ufeff")
                suspects = pc.and_(suspects, pc.equal(cells, cell.strip()))
                if not pc.any(suspects).as_py():
                    break
            else:
                batch = batch.filter(pc.invert(suspects))
        return batch

    def _records(self, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """The rows that ``batches`` gives, each with its first line. Slow, and so only for errors and wide tables."""
        repeats = [[cell.strip() for cell in header] for header in self._repeats]
        with self._text() as text:
            reader = self._rows(text, strict=strict)
            line = 1
            for cells in reader:
                if not layout.is_blank(cells) and [cell.strip(" \t\u00a0\ufeff") for cell in cells] not in repeats:
                    yield self._header_line + line, cells
                line = reader.line_num + 1

    def _check_quotes(self) -> None:
        """A quote that is never closed swallows the rows after it, and pyarrow lets that pass."""
        with self._text() as text:
            reader = self._rows(text, strict=True)
            last = 0
            try:
                for _ in reader:
                    last = reader.line_num
            except csv.Error:
                line = self._header_line + last + 1
                raise InputError(f"{self.path}, line {line}: a quote is not closed where its cell ends.") from None

    def _refuse_ragged(self) -> None:
        for line, cells in self._records():
            if len(cells) != self._width:
                raise InputError(
                    f"{self.path}, line {line}: the table has {self._width} columns, but this row has {len(cells)}. "
                    f"Look for a missing or extra {'space' if self._spaced else repr(self.delimiter)}, "
                    "an unclosed quote, or a note below the table."
                )

    def where(self, row: int) -> str:
        line = next(islice(self._records(), row, None), None)
        return f"{self.path}, line {line[0]}" if line else super().where(row)


def _has_line_breaks(table: pa.Table) -> bool:
    return any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns)


def _name_of_index(names: Sequence[str]) -> str:
    """What pandas would call a first column without a name. An index that it saved earlier has that name already."""
    candidates = ("Unnamed: 0", *(f"Unnamed: 0.{number}" for number in range(1, len(names))))
    return next(name for name in candidates if name not in names)
