"""CSV and TSV files: finding the delimiter and the header, then streaming the cells as text."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedrf.data.formats.blocks import check_width
from fedrf.data.formats.cells import looks_numeric, tidy
from fedrf.data.formats.tables import TableFile
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, reading

# In order of preference: a file with semicolons and decimal commas also splits evenly at its commas.
_DELIMITERS = "\t;|,"
_HEAD_LINES = 2000
_HEAD_CHARACTERS = 1 << 20
_LONGEST_LINE = 8 << 20


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def _length(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return next((length for length in range(len(cells), 0, -1) if cells[length - 1].strip()), 0)


class DelimitedFile(TableFile):
    """A CSV or TSV file, perhaps compressed. ``names`` is its header, with "" for a column that has no name."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._encoding = path, options.encoding
        lines = self._first_lines()
        self._longest = max(map(len, lines), default=0)
        with reading(path, "a table"):
            self.delimiter, self._width, records = self._split(lines)
        check_width(path, self._width)
        header = self._find_header([cells for _, cells in records])
        self._header_line, cells = records[header]
        self._header = (cells + [""] * self._width)[: self._width]
        self.names = [tidy(cell) for cell in self._header]
        self._head = [cells for _, cells in records[header + 1 :] if len(cells) == self._width]
        super().__init__(path, options, self.names)

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        with reading(self.path, "a table"):
            try:
                with io.TextIOWrapper(pa.input_stream(self.path), self._encoding) as text:
                    yield text
            except UnicodeError:
                raise InputError(
                    f"{self.path} is not {self._encoding} text. Save it as CSV UTF-8, or name its encoding, "
                    "such as --encoding cp1252 or --encoding utf-16."
                ) from None

    def _first_lines(self) -> list[str]:
        lines: list[str] = []
        characters = 0
        with self._text() as text:
            while len(lines) < _HEAD_LINES and (characters < _HEAD_CHARACTERS or len(lines) < 12):
                if not (line := text.readline(_LONGEST_LINE)):
                    break
                if len(line) == _LONGEST_LINE:
                    raise InputError(f"{self.path}, line {len(lines) + 1}: over the limit of 8 MiB for a line.")
                if "\0" in line:
                    raise UnicodeError
                lines.append(line.removeprefix("\ufeff"))
                characters += len(line)
        return lines

    def _split(self, lines: list[str]) -> tuple[str, int, list[tuple[int, list[str]]]]:
        """The delimiter under which the most rows have one width, that width, and the rows with their last lines."""
        best = 0, ",", 1, [(number, [line.strip()]) for number, line in enumerate(lines, 1) if line.strip()]
        csv.field_size_limit(max(csv.field_size_limit(), 16 * _LONGEST_LINE))
        for delimiter in _DELIMITERS:
            reader = csv.reader(lines, delimiter=delimiter)
            records = [(reader.line_num, cells) for cells in reader if not _is_blank(cells)]
            widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
            for width, count in widths.items():
                if 2 * widths.total() > len(records) and (count, delimiter == best[1] and width) > (best[0], best[2]):
                    best = count, delimiter, width, records
        if not best[3]:
            raise InputError(f"{self.path} has no rows.")
        return best[1:]

    def _find_header(self, records: list[list[str]]) -> int:
        """The first row that names every column in use. The first column may lack a name, as a saved index does."""
        used = {place for cells in records[-200:] if len(cells) == self._width for place in _filled(cells)} - {0}
        for number, cells in enumerate(records):
            if _length(cells) <= self._width and used <= _filled(cells):
                if _is_data(cells, records[number + 1 :]):
                    break
                return number
        raise InputError(f"{self.path} has no header that names all its {self._width} columns. Add one as a first row.")

    def head(self, places: Sequence[int]) -> list[pa.Array]:
        return [pa.array([cells[place] for cells in self._head], pa.string()) for place in places]

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        """These columns of every row, less blank rows and repeats of the header."""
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

    def _pieces(self, text: io.TextIOWrapper) -> Iterator[bytes]:
        """The text in pieces of whole rows. pyarrow's own streaming reader would read ahead, on other threads."""
        size = max(4 << 20, min(256 * self._longest, 32 << 20))
        while piece := text.read(size) + text.readline():
            # An odd number of quotes means that the piece ends inside a quoted cell, or that a cell is like 15".
            for _ in range(1000 if piece.count('"') % 2 else 0):
                piece += (line := text.readline())
                if not line or line.count('"') % 2:
                    break
            yield piece.encode() + b"\n"

    def _without_filler(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for filler in ([""] * self._width, self._header):
            suspects = pa.scalar(True)
            for place, cell in enumerate(filler):
                cells = pc.utf8_trim(batch.column(place), " \t\u00a0\ufeff")
                suspects = pc.and_(suspects, pc.equal(cells, cell.strip()))
                if not pc.any(suspects).as_py():
                    break
            else:
                batch = batch.filter(pc.invert(suspects))
        return batch

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The rows that ``batches`` gives, each with its first line. Slow, and so only for errors."""
        header = [cell.strip() for cell in self._header]
        with self._text() as text:
            reader = csv.reader(islice(text, self._header_line, None), delimiter=self.delimiter)
            line = 1
            for cells in reader:
                if not _is_blank(cells) and (cells[0].strip() != header[0] or list(map(tidy, cells)) != self.names):
                    yield self._header_line + line, cells
                line = reader.line_num + 1

    def _check_quotes(self) -> None:
        """A quote that is never closed swallows the rows after it, and pyarrow lets that pass."""
        with self._text() as text:
            reader = csv.reader(islice(text, self._header_line, None), delimiter=self.delimiter, strict=True)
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
                    f"Look for a missing or extra {self.delimiter!r}, an unclosed quote, or a note below the table."
                )

    def where(self, row: int) -> str:
        line = next(islice(self._records(), row, None), None)
        return f"{self.path}, line {line[0]}" if line else super().where(row)


def _is_data(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row is no header: it has numbers, and each of its words comes again in the same column."""
    numbers = [cell.strip() for cell in cells if looks_numeric(cell)]
    # pandas names columns 0, 1, 2, and people name them by year.
    counted = all(map(str.isdigit, numbers)) and set(np.diff(np.array(numbers, float))) <= {1}
    if counted and (len(numbers) != 1 or numbers == ["0"]):
        return False
    words = ((place, cell) for place, cell in enumerate(cells) if cell.strip() and not looks_numeric(cell))
    return all(any(row[place : place + 1] == [word] and row != cells for row in below) for place, word in words)


def _has_line_breaks(table: pa.Table) -> bool:
    return any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns)


def _filled(cells: Sequence[str]) -> set[int]:
    return {place for place, cell in enumerate(cells) if cell.strip()}
