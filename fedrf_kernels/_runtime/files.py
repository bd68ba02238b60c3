"""Files that are whole or absent, and files of tensors whose damage shows."""

import hashlib
import json
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor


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


def _checksum(header: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: str | os.PathLike[str], tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    import safetensors.torch  # Only files need it.

    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    content = safetensors.torch.save(tensors, header | {"checksum": _checksum(header, tensors)})
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def reading_tensors(
    path: str | os.PathLike[str], kind: str, versions: Collection[str], what: str
) -> Iterator[tuple[dict[str, str], dict[str, Tensor]]]:
    """The header and tensors of a file of this kind. What the caller finds wrong with them is said of the file too."""
    import safetensors

    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != kind:
                raise ValueError("it holds other tensors")
            if header["format_version"] not in versions:
                raise ValueError(f"it has format version {header['format_version']}, so upgrade fedrf")
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        # The first release wrote no checksum.
        if "checksum" in header and header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("it is damaged, as its checksum shows")
        yield header, tensors
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"{os.fspath(path)} cannot be read as a fedrf {what}: {error}.") from error
