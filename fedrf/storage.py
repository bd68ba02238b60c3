"""Files that survive a crash, and versioned, pickle-free formats. torch is imported only when one is used."""

import json
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrf.errors import InputError, reading

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


def clear_partials(folder: Path, idle_seconds: float) -> None:
    """Remove what killed writers left. One that was written to more lately may belong to a process that still runs."""
    for path in folder.glob(".*.partial"):
        with suppress(OSError):
            if _PARTIAL.fullmatch(path.name) and time.time() - path.stat().st_mtime >= idle_seconds:
                path.unlink()


def replacing(path: Path) -> AbstractContextManager[Path]:
    """Give a path to write to. It takes ``path``'s place once it is whole and on the disk, or else is removed."""
    from fedrf_kernels._runtime import files  # It loads torch, which a refusal of bad flags should not wait for.

    clear_partials(path.parent, idle_seconds=3600)
    return files.replacing(path)


def write(path: Path, content: bytes | str) -> None:
    """Write a whole file, or leave the old one as it was."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def make_way(path: Path, *, overwrite: bool) -> None:
    """Before any long work, see that its output can go to ``path`` and destroys nothing unasked."""
    if path.exists() and not (overwrite and path.is_file()):
        raise InputError(f"{path} exists. Pass {'--overwrite or ' * path.is_file()}another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)


def pack(tensors: dict[str, Any], **texts: str) -> bytes:
    """Tensors from any device, and texts as tensors of bytes, as safetensors."""
    import safetensors.torch
    import torch

    # safetensors refuses tensors that share storage, as tied weights do.
    own = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    own |= {name: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8) for name, text in texts.items()}
    return safetensors.torch.save(own)


@dataclass(frozen=True)
class Format:
    """One kind of file or message, with a version of its own.

    Attributes:
        kind: Its name, in the file and in errors.
        upgrades: The first converts a state of version 1 into one of version 2, and so on. To change a format, add one.
    """

    kind: str
    upgrades: tuple[Callable[[Any], Any], ...] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.upgrades)

    def upgrade(self, state: Any, version: Any, origin: Path | str) -> Any:
        """A state of any earlier version as one of today's. ``origin`` names the file or the sender in errors."""
        if type(version) is not int or not 1 <= version <= self.version:
            raise InputError(
                f"{origin} has format version {version}, and this fedrf reads up to {self.version}. Upgrade fedrf."
            )
        for step in self.upgrades[version - 1 :]:
            state = step(state)
        return state

    def encode(self, state: Any) -> bytes:
        """Nested dicts, lists and tuples of tensors and JSON values. In the JSON, a tensor stands as its number."""
        from torch import Tensor

        tensors: dict[str, Tensor] = {}

        def flatten(value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors[str(len(tensors))] = value
                return {"tensor": len(tensors) - 1}
            if isinstance(value, dict):
                # Pairs keep keys that are integers, which JSON would turn into text.
                return {"dict": [[key, flatten(item)] for key, item in value.items()]}
            if isinstance(value, tuple):
                return {"tuple": [flatten(item) for item in value]}
            return [flatten(item) for item in value] if isinstance(value, list) else value

        index = {"kind": self.kind, "format_version": self.version, "state": flatten(state)}
        return pack(tensors, index=json.dumps(index, separators=(",", ":")))

    def decode(self, content: bytes, origin: Path | str) -> Any:
        import safetensors.torch

        def rebuild(value: Any) -> Any:
            match value:
                case {"tensor": number}:
                    return tensors[str(number)]
                case {"dict": pairs}:
                    return {key: rebuild(item) for key, item in pairs}
                case {"tuple": items}:
                    return tuple(map(rebuild, items))
            return list(map(rebuild, value)) if isinstance(value, list) else value

        with reading(origin, f"a fedrf {self.kind}"):
            tensors = safetensors.torch.load(content)
            index = json.loads(tensors["index"].numpy().tobytes())
            if index["kind"] != self.kind:
                raise InputError(f"{origin} is a fedrf {index['kind']}, not a {self.kind}.")
            return self.upgrade(rebuild(index["state"]), index["format_version"], origin)

    def save(self, path: Path, state: Any) -> None:
        write(path, self.encode(state))

    def load(self, path: Path) -> Any:
        return self.decode(path.read_bytes(), path)
