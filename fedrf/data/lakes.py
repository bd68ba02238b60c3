"""Folders of shards whose names, or whose log, say more than the shards do."""

import os
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from fedrf.data.formats.cells import tidy
from fedrf.errors import InputError, listing, optional, reading

_DELTA_LOG = "_delta_log"
_NULL = "__HIVE_DEFAULT_PARTITION__"
_HARMLESS_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "v2Checkpoint", "typeWidening"}
_EXPORT = "Export its current rows as Parquet"


def partition_of(file: Path, root: Path) -> dict[str, str]:
    """The columns that the folders between ``root`` and a shard stand for, as year=2024 does."""
    folders = file.parent.relative_to(root).parts if root != file else ()
    pairs = (folder.partition("=") for folder in folders)
    return {
        tidy(unquote(name)): "" if value == _NULL else unquote(value) for name, sign, value in pairs if name and sign
    }


def live_files(folder: Path) -> set[Path] | None:
    """The files that count now, if the folder is a Delta table or one of its partitions, and else None.

    A table keeps the files that its log has removed. Those of other kinds are refused, since the same holds for them.
    """
    root = Path(os.path.abspath(folder))
    while "=" in root.name and not (root / _DELTA_LOG).is_dir():
        root = root.parent
    iceberg = root.parent if root.name == "data" else root
    if (root / ".hoodie").is_dir() or any(iceberg.glob("metadata/*.metadata.json")):
        raise InputError(
            f"{folder} is an Iceberg or Hudi table, whose folder also holds files that no longer count. {_EXPORT}."
        )
    if not (root / _DELTA_LOG).is_dir():
        return None
    return _delta_files(root, max((each.name for each in (root / _DELTA_LOG).glob("*.json")), default=""))


@lru_cache(maxsize=1)  # Each partition asks. The newest entry of the log is a key, so that a change shows.
def _delta_files(root: Path, newest_entry: str) -> set[Path]:
    deltalake = optional("deltalake", root / _DELTA_LOG, "delta")
    with reading(root, "a Delta table"):
        table = deltalake.DeltaTable(root)
        features = set(table.protocol().reader_features or ()) - _HARMLESS_FEATURES
        settings = table.metadata().configuration
        partitions = table.metadata().partition_columns
        files = {Path(name).resolve() for name in table.file_uris()}
    if settings.get("delta.columnMapping.mode", "none") == "none":
        features.discard("columnMapping")
    else:
        features.add("columnMapping")
    if features:
        raise InputError(
            f"{root} is a Delta table with {listing(sorted(features))}, so its files are not its rows. {_EXPORT}."
        )
    home = root.resolve()
    for file in files:
        if not (file.is_relative_to(home) and file.exists() and set(partitions) <= partition_of(file, home).keys()):
            raise InputError(f"{root} is a Delta table, but its file {file} is gone or lies elsewhere. {_EXPORT}.")
    return files
