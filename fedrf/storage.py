"""Files that survive a crash, and one versioned, pickle-free encoding for nested state."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fedrf.errors import InputError, reading

FORMAT_VERSION = 1
_INDEX = "index"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to. It takes ``path``'s place once it is whole and on the disk, or else is removed."""
    partial = path.with_name(f".{path.name}.partial")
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


def write(path: Path, content: bytes | str) -> None:
    """Write a whole file, or leave the old one as it was."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def make_way(path: Path, *, overwrite: bool) -> None:
    """Before any long work, see that its output can go to ``path`` and destroys nothing unasked."""
    if path.exists() and not (overwrite and path.is_file()):
        raise InputError(f"{path} exists. Pass {'--overwrite or ' * path.is_file()}another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)


def check_version(version: object, origin: Path | str) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {version}, and this fedrf reads version {FORMAT_VERSION}. Upgrade fedrf."
        )


def encode(kind: str, state: Any) -> bytes:
    """Nested dicts, lists and tuples of tensors and JSON values, as safetensors.

    The nesting is JSON in a tensor of bytes, where each tensor stands as its number.
    """
    tensors: dict[str, torch.Tensor] = {}

    def flatten(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": len(tensors) - 1}
        if isinstance(value, dict):
            # Pairs, since an optimiser's state has integer keys, which JSON would turn into text.
            return {"dict": [[key, flatten(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [flatten(item) for item in value]}
        return [flatten(item) for item in value] if isinstance(value, list) else value

    index = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, "state": flatten(state)}, separators=(",", ":"))
    tensors[_INDEX] = torch.frombuffer(bytearray(index.encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def decode(kind: str, content: bytes, origin: Path | str) -> Any:
    """The inverse of :func:`encode`. ``origin`` names the file or the sender in errors."""

    def rebuild(value: Any) -> Any:
        match value:
            case {"tensor": number}:
                return tensors[str(number)]
            case {"dict": pairs}:
                return {key: rebuild(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(rebuild, items))
            case list():
                return list(map(rebuild, value))
        return value

    with reading(origin, f"a fedrf {kind}"):
        tensors = safetensors.torch.load(content)
        index = json.loads(tensors[_INDEX].numpy().tobytes())
        check_version(index["format_version"], origin)
        if index["kind"] != kind:
            raise InputError(f"{origin} is a fedrf {index['kind']}, not a {kind}.")
        return rebuild(index["state"])


def save(path: Path, kind: str, state: Any) -> None:
    write(path, encode(kind, state))


def load(path: Path, kind: str) -> Any:
    return decode(kind, path.read_bytes(), path)
