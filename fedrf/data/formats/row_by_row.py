"""The readers of text under ``PublicOptions``. The columns come from a header or a setting, and never from a row.

Each reader names its columns before it has seen a row, and then parses the rows one at a time. A row that cannot be
parsed becomes a row of gaps. So no row changes another, the number of rows, or whether the file can be read.
"""

import io
import json
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedrf.data.formats import format_of, is_image, layout
from fedrf.data.formats.blocks import LABEL_NAMES, Block, DataFile, Names, Numbers, Selection, are_sparse
from fedrf.data.formats.blocks import several_labels as label_columns
from fedrf.data.formats.cells import DATE, is_missing, looks_numeric, natural, tidy, value_name
from fedrf.data.formats.excel import only_sheet
from fedrf.data.formats.json_lines import flatten
from fedrf.data.formats.lines import lines_of, records_of
from fedrf.data.formats.tables import TableFile
from fedrf.data.formats.text import LISTED_IMAGE, image_folders, parse_arff
from fedrf.data.options import BLOCK_BYTES, PublicOptions
from fedrf.errors import InputError, optional, quote, reading

_BATCH_CELLS = 1 << 18

Row = Sequence[str | None] | None
"""A cell of text for each column, or None for a row that cannot be parsed."""


def _needs_columns(path: Path, what: str, value: str) -> InputError:
    return InputError(
        f"{path}: only its rows show {what}, and a private file may not depend on that. Pass --columns {value}."
    )


class _RowByRow(TableFile):
    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        rows = enumerate(self.rows())
        while batch := list(islice(rows, max(1, _BATCH_CELLS // len(self._places)))):
            for number, row in batch:
                if row is None:
                    self.note_unreadable(self.where(number))
            yield [pa.array([row[place] if row else None for _, row in batch], pa.string()) for place in places]


class _Cells(_RowByRow):
    """A table whose ``first`` record is its header, unless the options say that it has none."""

    def __init__(self, path: Path, options: PublicOptions, first: Sequence[str] | None) -> None:
        self._has_header = options.header != "no"
        if not self._has_header:
            names = _numbered_names(path, options)
            self.remarks, self.by_place = ["no header"], True
        elif not first:
            raise InputError(f"{path} has no header.")
        else:
            names = [tidy(cell) for cell in first]
            if options.header == "auto":
                _check_header(path, names, options)
        self._width = len(names)
        super().__init__(path, options, names)

    @abstractmethod
    def records(self) -> Iterator[list[str] | None]: ...

    def rows(self) -> Iterator[Row]:
        for cells in islice(self.records(), int(self._has_header), None):
            fits = cells is not None and len(cells) >= self._width and layout.is_blank(cells[self._width :])
            yield cells if fits else None


def _numbered_names(path: Path, options: PublicOptions) -> list[str]:
    width = options.width
    if options.columns and not width:
        named = [*options.columns, *options.ignore, options.label, *label_columns(options)]
        width = 1 + max((int(name) for name in named if name.isdecimal()), default=-1)
    if not width:
        raise _needs_columns(path, "how many columns it has", "with their number")
    return [str(place) for place in range(width)]


def _check_header(path: Path, names: list[str], options: PublicOptions) -> None:
    """A header is released as it is. So refuse one that, judged by itself, may be a row."""
    values = {"true", "false", *(name.lower() for name in options.categories)}

    def may_be_value(cell: str) -> bool:
        return looks_numeric(cell) or is_missing(cell) or cell.lower() in values or bool(DATE.fullmatch(cell))

    if any(is_image(Path(name)) for name in names):
        raise InputError(f"{path} seems to list images. Give their folder, or --like with a sketch of images.")
    doubtful = list(filter(may_be_value, names))
    if len(doubtful) < len(names):
        # Beside a word, these reveal nothing: no name, as a saved index has, pandas' numbers, and public names.
        counting = map(str, range(len(doubtful))) if set(names) & {*LABEL_NAMES, options.label} else ()
        public = {"", *counting, *options.columns, *options.ignore, options.label, *label_columns(options)}
        doubtful = [cell for cell in doubtful if cell not in public]
    if doubtful:
        raise InputError(
            f"{path}: its first line has {quote(doubtful[0])}, and so may be a row, which must not be released as "
            "the names of columns. Pass --header yes, or --no-header and --columns with their number."
        )


class DelimitedRows(_Cells):
    def __init__(self, path: Path, options: PublicOptions) -> None:
        self.path, self._encoding = path, options.encoding
        first = None
        if options.header == "no":
            self._delimiter = ""  # Each row is parted at whichever gives it the right number of cells.
        else:
            line = next((line for line in lines_of(path, options.encoding) if line.strip()), "")
            if "\0" in line or "\ufffd" in line:
                raise InputError(f"{path} is not {options.encoding} text. Name its encoding with --encoding.")
            spaces = layout.SPACES if format_of(path, options.format) == "text" else ""
            widths = {each: layout.split_at([line], each).width for each in layout.DELIMITERS}
            best = max(widths, key=widths.__getitem__)
            self._delimiter = best if widths[best] > 1 else spaces or "\t"
            first = next(records_of(iter([line]), self._delimiter), None)
        if self._delimiter == ";" and options.decimal == "auto":
            raise InputError(
                f"{path}: between semicolons either decimal mark is common, and a private file may not take it from "
                "the rows. Pass --decimal point or --decimal comma."
            )
        super().__init__(path, options, first)

    def records(self) -> Iterator[list[str] | None]:
        lines = lines_of(self.path, self._encoding)
        if self._delimiter:
            return records_of(lines, self._delimiter, self._width)
        return (self._parted(line) for line in lines if line.strip())

    def _parted(self, line: str) -> list[str] | None:
        for delimiter in (*layout.DELIMITERS, layout.SPACES):
            cells = next(records_of(iter([line]), delimiter), None)
            if cells and len(cells) >= self._width and layout.is_blank(cells[self._width :]):
                return cells
        return None


class ExcelRows(_Cells):
    def __init__(self, path: Path, options: PublicOptions) -> None:
        rows, _, sheets = only_sheet(path, options)
        self._cells = [row for row in rows if not layout.is_blank(row)]
        first = self._cells[0] if self._cells else []
        filled = [place for place, cell in enumerate(first) if cell.strip()]
        # A sheet is as wide as its widest row, so the header alone says where the table starts and ends.
        self._span = slice(filled[0], filled[-1] + 1) if filled and options.header != "no" else slice(None)
        super().__init__(path, options, first[self._span])
        self.ignored |= set(sheets) & set(options.ignore)

    def records(self) -> Iterator[list[str] | None]:
        return (row[self._span] + [""] * self._width for row in self._cells)


class JsonRows(_RowByRow):
    """Under no ``--label``, a row's label is that of the usual keys which it has."""

    def __init__(self, path: Path, options: PublicOptions) -> None:
        if not options.columns:
            raise _needs_columns(path, "which keys it has", "with their names")
        self._labels = label_columns(options) or [options.label or "label"]
        self._names = list(dict.fromkeys([*sorted(options.columns, key=natural), *self._labels]))
        super().__init__(path, options, self._names)
        self.ignored |= set(options.ignore)

    def rows(self) -> Iterator[Row]:
        return (self._row(line) for line in lines_of(self.path, self._options.encoding) if line.strip())

    def _row(self, line: str) -> Row:
        try:
            content = json.loads(line)
            if not self._options.label:
                keys = {key.lower(): key for key in content if key not in (self.columns or ())}
                content["label"] = next((content[keys[name]] for name in LABEL_NAMES if name in keys), None)
            row = flatten(content, self._labels)
            return [_as_text(row.get(name), self._options.decimal) for name in self._names]
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None


def _as_text(value: Any, decimal: str) -> str | None:
    if value is None or value != value:
        return None
    if isinstance(value, float):
        return repr(value).replace(".", "," if decimal == "comma" else ".")
    return value.encode(errors="replace").decode() if isinstance(value, str) else json.dumps(value)


def each_alone(lines: list[str], parse: Callable[[list[str]], list[Any]]) -> list[Any]:
    """What a library parses from each line, or None where it fails. Halving finds those lines in few calls."""
    try:
        if len(rows := parse(lines)) == len(lines):
            return rows
    except Exception:  # Each library has its own long list.
        pass
    if len(lines) <= 1:
        return [None] * len(lines)
    middle = len(lines) // 2
    return each_alone(lines[:middle], parse) + each_alone(lines[middle:], parse)


class ArffRows(_RowByRow):
    def __init__(self, path: Path, options: PublicOptions) -> None:
        self._arff = optional("arff", path)
        lines = list(lines_of(path, options.encoding))
        start = next((number + 1 for number, line in enumerate(lines) if line.strip().lower().startswith("@data")), 0)
        self._header = "".join(lines[:start])
        self._lines = [line for line in lines[start:] if line.strip() and not line.lstrip().startswith("%")]
        with reading(path, "ARFF"):
            attributes = parse_arff(self._arff, self._header)["attributes"]
        super().__init__(path, options, [tidy(name) for name, _ in attributes])

    def rows(self) -> Iterator[Row]:
        parsed = each_alone(self._lines, lambda lines: parse_arff(self._arff, self._header + "".join(lines))["data"])
        return (row and [_as_text(cell, self._options.decimal) for cell in row] for row in parsed)


class LibsvmRows(DataFile):
    """Its columns are the public ones, or "1:" to "N:". A row's other cells are not read."""

    def __init__(self, path: Path, options: PublicOptions) -> None:
        names = [f"{place}:" for place in range(1, options.width + 1)] or sorted(options.columns, key=natural)
        if not are_sparse(names):
            raise _needs_columns(path, "how many columns it has", "with the largest index")
        self._lines = lambda: filter(str.strip, (line.split("#")[0] for line in lines_of(path, options.encoding)))
        self.path, self.label, self.ignored = path, "label", set(options.ignore) & set(names)
        self.columns = [name for name in names if name not in self.ignored]

    def blocks(self, selection: Selection) -> Iterator[Block]:
        from sklearn.datasets import load_svmlight_file

        places = [int(name[:-1]) for name in selection.numbers]

        def parse(lines: list[str]) -> list[tuple[np.ndarray, tuple[float, ...]]]:
            x, labels = load_svmlight_file(io.BytesIO("\n".join(lines).encode()), zero_based=True, multilabel=True)
            x.resize(x.shape[0], max(places, default=0) + 1)
            return list(zip(x[:, places].toarray(), labels, strict=True))

        lines, start = self._lines(), 0
        while batch := list(islice(lines, max(1, BLOCK_BYTES // (8 * len(places) or 1)))):

            def where(row: int, start: int = start) -> str:
                return f"{self.path}, row {start + row}"

            values, names = np.full((len(batch), len(places)), np.nan), [""] * len(batch)
            for row, parsed in enumerate(each_alone(batch, parse)):
                if parsed is None:
                    self.note_unreadable(where(row))
                    continue
                values[row], own = parsed
                if selection.task == "multilabel":
                    names[row] = ";".join(map(value_name, own)) + ";"
                elif len(own) == 1:
                    names[row] = value_name(own[0])
            yield Block(values, [], _labels_of(np.array(names, dtype=object), selection.task), None, where)
            start += len(batch)


def _labels_of(names: np.ndarray, task: str) -> Names | Numbers | None:
    if task == "regression":
        return Numbers.of(["label"], names)
    return Names.of(names, verbatim=task == "multilabel") if task else None


def any_text(path: Path, options: PublicOptions) -> DataFile:
    """A .txt file holds what the other side has: images, libsvm's columns, or else a table."""
    if options.holds == "images":
        return _image_list(path, options)
    return LibsvmRows(path, options) if are_sparse(options.columns) else DelimitedRows(path, options)


def _image_list(path: Path, options: PublicOptions) -> DataFile:
    from fedrf.data.images import ImageFiles  # torchvision takes seconds to import.

    files, labels = [], []
    for line in map(str.strip, lines_of(path, options.encoding)):
        if line and not line.startswith("#"):
            match = LISTED_IMAGE.fullmatch(line)
            name = (match[1] if match else line).replace("\\", "/")
            candidates = [folder / name for folder in image_folders(path)]
            files.append(next(filter(os.path.isfile, candidates), candidates[0]))
            labels.append((match[2] or "") if match else "")
    return ImageFiles(path, files, list(map(str, files)), labels, options=options)
