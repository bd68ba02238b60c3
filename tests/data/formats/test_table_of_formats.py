import json

import pyarrow as pa
import pytest
import torch

from fedrf.data import formats
from fedrf.data.discovery import find_clients
from fedrf.data.formats import tables
from fedrf.errors import InputError
from tests.support import patients, read


class JsonLines(tables.TableFile):
    def __init__(self, path, options):
        self.table = pa.Table.from_pylist([json.loads(line) for line in path.read_text().splitlines()])
        super().__init__(path, options, self.table.column_names)

    def batches(self, places):
        yield [self.table.column(place).combine_chunks() for place in places]


def test_a_new_format_is_one_reader_and_one_line(tmp_path, monkeypatch):
    patients().to_csv(tmp_path / "a.csv", index=False)
    patients().to_json(tmp_path / "b.2024.ROWS", orient="records", lines=True)
    with pytest.raises(InputError, match="not of a known kind"):
        read(tmp_path / "b.2024.ROWS")
    monkeypatch.setattr(tables, "JsonLines", JsonLines, raising=False)
    monkeypatch.setitem(formats.FORMATS, "rows", formats.FileFormat("Rows", [".rows"], "tables:JsonLines"))
    clients, _ = find_clients(tmp_path, target="b.2024")
    old, new = read(clients["a"]), read(clients["b.2024"])
    assert torch.equal(new.x, old.x)
    assert new.labels == old.labels
