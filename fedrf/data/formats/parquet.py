"""Parquet files, streamed. A column of lists, such as embeddings, is read as the columns name[0], name[1], …"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedrf.data.formats.blocks import check_width
from fedrf.data.formats.cells import tidy
from fedrf.data.formats.tables import TableFile
from fedrf.data.options import BLOCK_BYTES, ReadOptions
from fedrf.errors import InputError, quote, reading


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


class ParquetFile(TableFile):
    """A file at ``path``, or its ``content`` in memory."""

    def __init__(self, path: Path, options: ReadOptions, content: bytes | None = None) -> None:
        self.path, self._content = path, content
        names: list[str] = []
        self._sources: list[tuple[str, int | None]] = []
        self._lengths: dict[str, int] = {}
        with reading(path, "Parquet"), self._open() as file:
            schema = file.schema_arrow
            check_width(path, len(schema))
            if len(set(schema.names)) < len(schema):
                raise InputError(f"{path} has two columns of one name.")
            index = {name for name in (schema.pandas_metadata or {}).get("index_columns", []) if type(name) is str}
            lists = [field.name for field in schema if _is_list(field.type) and field.name not in options.ignore]
            first = next(file.iter_batches(1, columns=lists), None) if lists else None
            for name in schema.names:
                if first is not None and name in lists:
                    self._lengths[name] = length = max(1, len(first[name][0].as_py() or ()))
                    check_width(path, len(names) + length)
                    self._sources += [(name, place) for place in range(length)]
                    names += [f"{tidy(name)}[{place}]" for place in range(length)]
                else:
                    self._sources.append((name, None))
                    names.append(tidy(name))
        super().__init__(path, options, names, index)

    def _open(self) -> pa.parquet.ParquetFile:
        source = self.path if self._content is None else pa.BufferReader(self._content)
        # Without these two, pyarrow holds a whole row group, which may be the whole file.
        return pa.parquet.ParquetFile(source, pre_buffer=False, buffer_size=1 << 16)

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        sources = [self._sources[place] for place in places]
        names = list(dict.fromkeys(name for name, _ in sources))
        fitting = BLOCK_BYTES // (8 * len(places) or 1)
        # Each column of each batch costs some Python, so a wide table gets larger blocks.
        size = min(65536, max(fitting, min(2048, 4 * fitting)))
        start = 0
        with reading(self.path, "Parquet"), self._open() as file:
            for batch in file.iter_batches(size, columns=names, use_threads=False):
                columns = {name: self._plain(name, batch[name], start) for name in names}
                yield [columns[name][place or 0] for name, place in sources]
                start += len(batch)

    def _plain(self, name: str, column: pa.Array, start: int) -> list[pa.Array]:
        length = self._lengths.get(name, 0)
        if length:
            odd = pc.index(pc.not_equal(pc.list_value_length(column).fill_null(0), length), True).as_py()
            if odd >= 0:
                raise InputError(f"{self.where(start + odd)}, column {quote(name)}: not a list of {length} values.")
            column = column.flatten()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if pa.types.is_nested(kind):
            raise InputError(f"{self.path}, column {quote(name)}: {kind} is neither number nor text. Pass --ignore.")
        if pa.types.is_float16(kind) or pa.types.is_decimal(kind):
            column = column.cast(pa.float64())
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            with reading(f"{self.path}, column {quote(name)},", "text"):
                column = column.cast(pa.string())
        if not length:
            return [column]
        return [pa.array(values, from_pandas=True) for values in column.to_numpy(False).reshape(-1, length).T]
