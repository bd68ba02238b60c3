"""The errors that a user can put right, and the wording of their messages."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

# Control characters, Unicode's line breaks and overrides of direction, and halves of a character.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class InputError(ValueError):
    """Bad data or settings. The message names the thing, the cause and the way out."""


class MissingClients(RuntimeError):
    """The run cannot go on without these clients. The server's state is whole: save it, and resume later."""


def printable(text: str, *, keep: str = "") -> str:
    """A user's text with its line breaks, terminal codes and changes of direction spelt out, but for ``keep``."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def quote(text: object) -> str:
    """A user's text on one short line."""
    shown = printable(str(text)[:60])
    return f'"{shown}{"…" if len(str(text)) > 60 else ""}"'


def listing(names: Iterable[object], most: int = 6, show: Callable[[object], str] = quote) -> str:
    """The first few of some names, quoted."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(show, names[:most])) + rest


def gather(notes: Iterable[str]) -> list[str]:
    """One warning for each kind. Two are of a kind if they differ only in their subject, names and numbers."""
    kinds = defaultdict(list)
    for note in dict.fromkeys(notes):
        words = re.findall(r"[^\W\d]+", re.sub(r'"[^"]*"| and [\d,]+ more', "", note.split(": ", 1)[-1]))
        kinds[" ".join(words[:5])].append(note)
    warnings = []
    for same in kinds.values():
        warning = " ".join(same[:3])
        if subjects := [note.split(": ")[0] for note in same[3:]]:
            warning += f" The same holds for {listing(subjects, show=str)}."
        warnings.append(warning)
    return warnings


def optional(module: str, path: Path, extra: str = "formats") -> ModuleType:
    """A library that only some formats need."""
    try:
        return import_module(module)
    except ImportError:
        package = {"arff": "liac-arff"}.get(module, module.replace("_", "-"))
        raise InputError(f"Reading {path} needs {package}: pip install 'fedrf[{extra}]'.") from None


def check_target(target: str, clients: Collection[str]) -> None:
    if target not in clients:
        raise InputError(f"The target {quote(target)} is not among the clients: {listing(clients, 20)}.")


@contextmanager
def reading(path: Path | str, kind: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Name the file in whatever a library raises on damaged input: each has its own long list of exceptions."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except errors as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{path} cannot be read as {kind}: {cause.rstrip('.')}.") from error


def explain(error: BaseException) -> str:
    """An error as one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return " ".join(str(error).splitlines()) or type(error).__name__
