"""Writing a file so that it is whole or absent."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write to. It takes ``path``'s place once it is whole and on the disk, or else is removed."""
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # Two writers of one file must not share it.
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        if os.name == "posix":
            _flush(path.parent)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
