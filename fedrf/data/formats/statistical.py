"""The files of Stata, SPSS and SAS, through ReadStat. Their own kinds of missing value are gaps."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedrf.data.formats.cells import tidy, value_name
from fedrf.data.formats.tables import TableFile
from fedrf.data.options import PublicOptions, ReadOptions
from fedrf.errors import InputError, optional, reading

# A compressed file is unpacked from its start for each batch, so batches are larger than other formats'.
_BATCH_CELLS = 1 << 22
_HEAD_ROWS = 2000


class _StatisticalFile(TableFile):
    """``kind`` names the program, and ``function`` is pyreadstat's for its files."""

    kind: str
    function: str

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._options = path, options
        _, about = self._read(metadataonly=True)
        self._names, self._count = about.column_names, about.number_rows
        self.value_names = {
            tidy(column): {value_name(code): value_name(name) for code, name in names.items()}
            for column, names in about.variable_value_labels.items()
        }
        # pandas saves a frame's index under this name, unless it is told not to.
        index = ["index"] if self.kind == "Stata" and self._names[:1] == ["index"] and self._numbers_the_rows() else []
        super().__init__(path, options, list(map(tidy, self._names)), index)

    def _read(self, **which: Any) -> tuple[dict[str, list[Any]], Any]:
        read = getattr(optional("pyreadstat", self.path), self.function)
        if self._options.encoding != ReadOptions.encoding:  # Otherwise the file says which it has.
            which["encoding"] = self._options.encoding
        with reading(self.path, self.kind):
            return read(str(self.path), output_format="dict", **which)

    def _numbers_the_rows(self) -> bool:
        """Whether the first column holds distinct whole numbers, as the numbers of rows are."""
        if isinstance(self._options, PublicOptions):
            return "index" not in self._options.columns
        head = self.head([0])[0]
        return pa.types.is_integer(head.type) and len(head.unique()) == len(head)

    def _batch(self, places: Sequence[int], start: int, rows: int) -> list[pa.Array]:
        names = [self._names[place] for place in places]
        try:
            columns, _ = self._read(usecols=names, row_offset=start, row_limit=rows)
        except InputError:
            if not isinstance(self._options, PublicOptions):
                raise
            return self._around_faults(places, start, rows)
        return [_plain(pa.array(columns[name], from_pandas=True)) for name in names]

    def _around_faults(self, places: Sequence[int], start: int, rows: int) -> list[pa.Array]:
        """ReadStat gives up on a whole batch for one impossible date or byte. Halving finds that row."""
        if self._count is not None:
            rows = min(rows, self._count - start)
        if rows <= 1:
            self.note_unreadable(self.where(start))
            if len(self.unreadable) > self.path.stat().st_size:  # A damaged file that does not tell its rows.
                raise InputError(f"{self.path} cannot be read as {self.kind}.")
            return [pa.nulls(max(rows, 0), pa.float64())] * len(places)
        half = rows // 2
        halves = zip(self._batch(places, start, half), self._batch(places, start + half, rows - half), strict=True)
        return [_joined(first, second) for first, second in halves]

    def head(self, places: Sequence[int]) -> list[pa.Array]:
        return self._batch(places, 0, _HEAD_ROWS)

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        rows = max(1, _BATCH_CELLS // max(len(places), 16))
        for start in count(0, rows):
            batch = self._batch(places, start, rows)
            if len(batch[0]):
                yield batch
            if len(batch[0]) < rows:
                return


def _joined(first: pa.Array, second: pa.Array) -> pa.Array:
    """A part that has only gaps does not show its column's type."""
    kind = pa.string() if pa.string() in (first.type, second.type) else pa.float64()
    return pa.concat_arrays([first.cast(kind, safe=False), second.cast(kind, safe=False)])


def _plain(column: pa.Array) -> pa.Array:
    """Dates and times become text, as in every other format."""
    if pa.types.is_null(column.type):
        return column.cast(pa.float64())
    return column.cast(pa.string()) if pa.types.is_temporal(column.type) else column


class StataFile(_StatisticalFile):
    kind, function = "Stata", "read_dta"


class SpssFile(_StatisticalFile):
    kind = "SPSS"

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.function = "read_por" if path.suffix.lower() == ".por" else "read_sav"
        super().__init__(path, options)


class SasFile(_StatisticalFile):
    kind, function = "SAS", "read_sas7bdat"


class XportFile(_StatisticalFile):
    kind, function = "SAS transport", "read_xport"
