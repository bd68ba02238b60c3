"""Parquet and Arrow files, streamed. A column of lists or tensors is read as the columns name[0], name[1], …"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedrf.data.formats.blocks import Block, Selection, check_width
from fedrf.data.formats.cells import tidy, value_name
from fedrf.data.formats.tables import TableFile, label_of_table
from fedrf.data.options import BLOCK_BYTES, MAX_COLUMNS, PublicOptions, ReadOptions
from fedrf.errors import InputError, listing, quote, reading

_IMAGES_PER_BATCH = 64
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _is_list(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_image(kind: pa.DataType) -> bool:
    """Hugging Face keeps an image file's bytes, or else its path."""
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _stored(column: pa.Array) -> pa.Array:
    return getattr(column, "storage", column)


def _nesting(column: pa.Array) -> list[int]:
    """The length of the first list at each level."""
    if not _is_list(column.type):
        return []
    inner = _stored(column)[:1]
    return [max(1, pc.list_value_length(inner).sum().as_py() or 0), *_nesting(inner.flatten())]


def _public_length(path: Path, field: pa.Field, options: PublicOptions) -> int:
    """How many values a column of lists has in a row, from its type or from the settings."""
    kind, length = getattr(field.type, "storage_type", field.type), 1
    while pa.types.is_fixed_size_list(kind):
        kind, length = getattr(kind.value_type, "storage_type", kind.value_type), length * kind.list_size
    if not _is_list(kind):
        return length
    if options.columns:
        named = [name.removeprefix(f"{tidy(field.name)}[").removesuffix("]") for name in options.columns if "[" in name]
        return 1 + max((int(place) for place in named if place.isdecimal()), default=-1)
    if not options.width:
        raise InputError(
            f"{path}: only its rows show how long the lists in {quote(field.name)} are, and a private file may not "
            "depend on that. Pass --columns with their length."
        )
    return options.width


def _values_by_row(column: pa.Array, length: int) -> tuple[pa.Array, np.ndarray]:
    """``length`` values for each row of lists, and whether the row has just so many. If not, they are all null."""
    rows = len(column)
    owners = np.arange(rows)
    while _is_list(column.type):
        owners = np.repeat(owners, pc.list_value_length(_stored(column)).fill_null(0).to_numpy())
        column = _stored(column).flatten()
    counts = np.bincount(owners, minlength=rows)
    places = np.add.outer(counts.cumsum() - counts, np.arange(length)).ravel()
    return _stored(column).take(pa.array(places, mask=np.repeat(counts != length, length))), counts == length


def _as_text(column: pa.Array) -> pa.Array:
    """Each cell by itself, whatever bytes it has."""
    if "binary" in str(column.type):
        cells = [None if cell is None else cell.decode(errors="replace") for cell in column.to_pylist()]
        return pa.array(cells, pa.string())
    return column.cast(pa.string())


def _class_names(feature: Any) -> dict[str, str]:
    """The names of a column's codes, from Hugging Face's description of it. To that library, -1 is no label."""
    if isinstance(feature, list) and len(feature) == 1:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return {}
    if not isinstance(feature.get("names"), list):
        return _class_names(feature.get("feature"))
    return {str(code): value_name(name) for code, name in enumerate(feature["names"])} | {"-1": ""}


def _value_names(schema: pa.Schema) -> dict[str, dict[str, str]]:
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    return {tidy(column): names for column, feature in features.items() if (names := _class_names(feature))}


class ParquetFile(TableFile):
    """A file at ``path``, or its ``content`` in memory."""

    kind = "Parquet"

    def __init__(self, path: Path, options: ReadOptions, content: bytes | None = None) -> None:
        self.path, self._content = path, content
        names: list[str] = []
        self._sources: list[tuple[str, int | None]] = []
        self._lengths: dict[str, list[int]] = {}
        self._public = options if isinstance(options, PublicOptions) else None
        with reading(path, self.kind):
            schema = self._read_schema()
            if len(set(schema.names)) < len(schema):
                raise InputError(f"{path} has two columns of one name.")
            index = {name for name in (schema.pandas_metadata or {}).get("index_columns", []) if type(name) is str}
            used = [field for field in schema if field.name not in options.ignore]
            self._images = [field.name for field in used if _is_image(field.type)]
            self.value_names = _value_names(schema)
            label = label_of_table(path, schema.names, options)
            self._label_list = label if label and _is_list(schema.field(label).type) else ""
            lists = [field.name for field in used if _is_list(field.type) and field.name != label and not self._images]
            if isinstance(options, PublicOptions):
                self._lengths = {name: [_public_length(path, schema.field(name), options)] for name in lists}
            elif lists and (first := next(self._read(1, lists), None)) is not None:
                self._lengths = {name: _nesting(first[name]) for name in lists}
            for name in schema.names:
                if name in self._lengths:
                    length = int(np.prod(self._lengths[name]))
                    check_width(path, length if len(names) < 2 * MAX_COLUMNS else len(names) + length)
                    self._sources += [(name, place) for place in range(length)]
                    names += [f"{tidy(name)}[{place}]" for place in range(length)]
                else:
                    self._sources.append((name, None))
                    names.append(tidy(name))
        if len(self._images) > 1:
            raise InputError(f"{path}: any of {listing(self._images)} could hold the images. --ignore the others.")
        super().__init__(path, options, names, index)
        durations = [field.name for field in used if pa.types.is_duration(field.type)]
        if durations and not self._images:
            self.notes = [*self.notes, f"{path}: the durations in {listing(durations)} are read as seconds."]

    def _assign_roles(self) -> None:
        super()._assign_roles()
        if self._images:
            self.unused = [*self.unused, *(name for name in self.columns or () if name not in self._images)]
            self.columns, self.others = None, self.unused

    def _open(self) -> pa.parquet.ParquetFile:
        source = self.path if self._content is None else pa.BufferReader(self._content)
        # Without these two, pyarrow holds a whole row group, which may be the whole file.
        return pa.parquet.ParquetFile(source, pre_buffer=False, buffer_size=1 << 16)

    def _read_schema(self) -> pa.Schema:
        with self._open() as file:
            return file.schema_arrow

    def _read(self, rows: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            yield from file.iter_batches(rows, columns=names, use_threads=False)

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        sources = [self._sources[place] for place in places]
        names = list(dict.fromkeys(name for name, _ in sources))
        fitting = BLOCK_BYTES // (8 * len(places) or 1)
        # Each column of each batch costs some Python, so a wide table gets larger blocks.
        size = _IMAGES_PER_BATCH if self._images else min(65536, max(fitting, min(2048, 4 * fitting)))
        start = 0
        with reading(self.path, self.kind):
            for batch in self._read(size, names):
                columns = {name: self._plain(name, batch[name], start) for name in names}
                yield [columns[name][place or 0] for name, place in sources]
                start += len(batch)

    def _plain(self, name: str, column: pa.Array, start: int) -> list[pa.Array]:
        if name in self._images:  # It is read only to count the rows.
            return [column.is_valid()]
        if name == self._label_list:
            lists = _stored(column).to_pylist()
            return [pa.array([None if each is None else json.dumps(each) for each in lists], pa.string())]
        if getattr(column.type, "extension_name", "") == "pandas.period":
            column = pa.array(column.to_pandas().astype(str), pa.string())  # Its numbers count days, months or years.
        width, column = self._flattened(name, _stored(column), start)
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if pa.types.is_nested(kind):
            raise InputError(f"{self.path}, column {quote(name)}: {kind} is neither number nor text. Pass --ignore.")
        if pa.types.is_duration(kind):
            ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
            column = pc.divide(ticks, float(_TICKS_PER_SECOND[kind.unit]))
        elif pa.types.is_float16(kind) or pa.types.is_decimal(kind):
            column = column.cast(pa.float64())
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            with reading(f"{self.path}, column {quote(name)},", "text"):
                column = _as_text(column) if self._public else column.cast(pa.string())
        if name not in self._lengths:
            return [column]
        return [pa.array(values, from_pandas=True) for values in column.to_numpy(False).reshape(-1, width).T]

    def _flattened(self, name: str, column: pa.Array, start: int) -> tuple[int, pa.Array]:
        """How many values each row has, and all those values."""
        if self._public and name in self._lengths:
            (width,) = self._lengths[name]
            column, fits = _values_by_row(column, width)
            for row in np.flatnonzero(~fits).tolist():
                self.note_unreadable(self.where(start + row))
            return width, column
        width = 1
        for length in self._lengths.get(name, ()):
            odd = pc.index(pc.not_equal(pc.list_value_length(column).fill_null(0), length), True).as_py()
            if odd >= 0:
                place = self.where(start + odd // width)
                raise InputError(f"{place}, column {quote(name)}: not a list of {length} values.")
            width, column = width * length, _stored(column.flatten())
        return width, column

    def text_columns(self) -> set[str]:
        return set() if self._images else super().text_columns()

    def blocks(self, selection: Selection) -> Iterator[Block]:
        if self._label_list and selection.task not in ("", "multilabel"):
            raise InputError(f"{self.path}: {quote(self.label)} holds lists of labels. Pass --task multilabel.")
        return self._image_blocks(selection) if self._images else super().blocks(selection)

    def _image_blocks(self, selection: Selection) -> Iterator[Block]:
        """The table's labels and ids, beside its images."""
        from fedrf.data.images import read_each_alone, read_images  # torchvision takes seconds to import.

        (name,) = self._images
        with reading(self.path, self.kind):
            batches = self._read(_IMAGES_PER_BATCH, [name])
            for block in super().blocks(selection):
                if selection.decode:
                    cells = [cell or {} for cell in next(batches)[name].to_pylist()]
                    files = [cell.get("bytes") or self.path.parent / (cell.get("path") or "") for cell in cells]
                    if self._public:
                        images = read_each_alone(files, selection.image_size, self._public, self, block.where)
                    else:
                        images = read_images(files, selection.image_size, block.where)
                    block = block._replace(values=images)
                yield block


class ArrowFile(ParquetFile):
    """Arrow's file format, also called Feather, or its stream format, which Hugging Face saves under the same name."""

    kind = "Arrow"

    def _reader(self) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
        source = pa.memory_map(str(self.path))
        return (pa.ipc.open_file if source.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(source)

    def _read_schema(self) -> pa.Schema:
        return self._reader().schema

    def _read(self, rows: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        file = self._reader()
        for batch in map(file.get_batch, range(file.num_record_batches)) if hasattr(file, "get_batch") else file:
            batch.validate(full=True)  # The format's offsets are otherwise trusted.
            yield from (batch.select(names).slice(start, rows) for start in range(0, len(batch), rows))
