"""Files that survive a crash, and versioned, pickle-free formats. torch is imported only when one is used."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedrf.errors import InputError, reading

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
# A file's header holds the SHA-256 of the whole file, taken with zeros in the digest's place.
_CHECKSUM, _BLANK = "fedrf_sha256", b"0" * 64
_HEADER_START = re.compile(rb'(?s).{8}\{"__metadata__":\{"fedrf_sha256":"(.{64})')
_ALWAYS_CHECKED_BYTES = 16 << 20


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


def as_bytes(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write(path: Path, content: bytes | str) -> None:
    """Write a whole file, or leave the old one as it was."""
    with replacing(path) as partial:
        partial.write_bytes(as_bytes(content))


def refuse_input_as_output(path: Path, inputs: Iterable[Path]) -> None:
    """By what the file is, and not by its name, which a link or another spelling would hide."""
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is an input of this command, and would be lost. Pass another --out.")


@contextmanager
def output(path: Path, inputs: Callable[[], Iterable[Path]], *, overwrite: bool) -> Iterator[Path]:
    """Hold ``path`` for a command's one output, and give a path to write that to. It destroys nothing unasked.

    All is checked before any long work. ``inputs`` lists the files that the command reads.
    """

    def check_absent() -> None:
        if path.exists() and not (overwrite and path.is_file()):
            raise InputError(f"{path} exists. Pass {'--overwrite or ' if path.is_file() else ''}another --out.")

    if path.is_file():
        refuse_input_as_output(path, inputs())
    check_absent()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another command is writing {path}.") from None
    try:
        with replacing(path) as partial:
            yield partial
            check_absent()  # Another program knows nothing of the lock.
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def fingerprint(path: Path) -> dict[str, Any]:
    """What ``all_intact`` needs to know of a file in a format that has no room for a checksum."""
    with path.open("rb") as file:
        digest, status = hashlib.file_digest(file, "sha256").hexdigest(), path.stat()
    return {"sha256": digest, "size": status.st_size, "written": status.st_mtime_ns}


def _is_intact(path: Path, known: dict[str, Any]) -> bool:
    """A large file is read only if it was written to since, because a Flower node asks this for every message."""
    if not path.exists() or (status := path.stat()).st_size != known["size"]:
        return False
    untouched = status.st_size > _ALWAYS_CHECKED_BYTES and status.st_mtime_ns == known["written"]
    return untouched or fingerprint(path)["sha256"] == known["sha256"]


def all_intact(index: Path, format: "Format") -> bool:
    """Whether an index can be read, and the files beside it match the fingerprints under its key ``files``."""
    if not index.exists():
        return False
    with suppress(InputError):
        if all(_is_intact(index.with_name(name), known) for name, known in format.load(index)["files"].items()):
            return True
    logging.getLogger("fedrf").warning("The cache in %s is damaged, and is made anew.", index.parent)
    return False


def _packable(tensors: dict[str, Any], **texts: str) -> dict[str, Any]:
    import torch

    own, storages = {}, set()
    for name, value in tensors.items():
        value = value.detach().cpu().contiguous()
        # safetensors refuses tensors that share storage, as tied weights do.
        shared = (storage := value.untyped_storage()).data_ptr() in storages or storage.nbytes() != value.nbytes
        own[name] = value.clone() if shared else value
        storages.add(own[name].untyped_storage().data_ptr())
    return own | {name: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8) for name, text in texts.items()}


def pack(tensors: dict[str, Any], **texts: str) -> bytes:
    """Tensors from any device, and texts as tensors of bytes, as safetensors."""
    import safetensors.numpy
    import safetensors.torch

    packable = _packable(tensors, **texts)
    try:  # The bytes are the same, and the way through NumPy takes a quarter of the time for each tensor.
        arrays = {name: value.numpy() for name, value in packable.items()}
    except TypeError:  # NumPy has no bfloat16.
        return safetensors.torch.save(packable)
    return safetensors.numpy.save(arrays)


def _save_with_checksum(path: Path, tensors: dict[str, Any]) -> None:
    """Straight to the disk, since a checkpoint as bytes would triple its memory."""
    import safetensors.torch

    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave the file to its owner alone.
        try:
            safetensors.torch.save_file(tensors, partial, {_CHECKSUM: _BLANK.decode()})
        except safetensors.SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise
        partial.chmod(mode)
        digest = fingerprint(partial)["sha256"]
        with partial.open("r+b") as file:
            file.seek(file.read(256).index(_BLANK))
            file.write(digest.encode())


def _check_sum(content: bytes, origin: Path | str) -> None:
    """Messages have none, and neither have the files of the first release."""
    if found := _HEADER_START.match(content):
        digest = hashlib.sha256(content[: found.start(1)] + _BLANK)
        digest.update(memoryview(content)[found.end(1) :])
        intact = digest.hexdigest().encode() == found[1]
    else:
        intact = not re.search(rb"__metadata__|fedrf_sha256", content[:64])
    if not intact:
        raise InputError(
            f"{origin} is damaged: it does not match its checksum. Restore it from a copy, or make it anew."
        )


def kind_of(content: bytes, origin: Path | str) -> tuple[str, Any]:
    """The ``Format`` that a file says it has, and its version."""
    import safetensors.torch

    _check_sum(content, origin)
    with reading(origin, "a fedrf file"):
        index = json.loads(safetensors.torch.load(content)["index"].numpy().tobytes())
        return str(index["kind"]), index["format_version"]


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
        """The state as a message. A file, which gets a checksum too, is written by ``save``."""
        return pack(self._tensors(state))

    def _tensors(self, state: Any) -> dict[str, Any]:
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
        return _packable(tensors, index=json.dumps(index, separators=(",", ":")))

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

        _check_sum(content, origin)
        with reading(origin, f"a fedrf {self.kind}"):
            tensors = safetensors.torch.load(content)
            index = json.loads(tensors["index"].numpy().tobytes())
            if index["kind"] != self.kind:
                raise InputError(f"{origin} is a fedrf {index['kind']}, not a {self.kind}.")
            return self.upgrade(rebuild(index["state"]), index["format_version"], origin)

    def save(self, path: Path, state: Any) -> None:
        _save_with_checksum(path, self._tensors(state))

    def load(self, path: Path) -> Any:
        return self.decode(path.read_bytes(), path)
