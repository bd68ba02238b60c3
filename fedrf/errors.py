"""The errors that a user can put right, and the wording of their messages."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Bad data or settings. The message names the thing, the cause and the way out."""


class MissingClients(RuntimeError):
    """The run cannot go on without these clients. The server's state is whole: save it, and resume later."""


def printable(text: str) -> str:
    """A user's text with line breaks and terminal codes spelt out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def quote(text: object) -> str:
    """A user's text on one short line."""
    shown = printable(str(text)[:60])
    return f'"{shown}{"…" if len(str(text)) > 60 else ""}"'


def listing(names: Iterable[object], most: int = 6, show: Callable[[object], str] = quote) -> str:
    """The first few of some names, quoted."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(show, names[:most])) + rest


def check_target(target: str, clients: Collection[str]) -> None:
    if target not in clients:
        raise InputError(f"The target {quote(target)} is not among the clients: {listing(clients, 20)}.")


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Name the file in whatever a library raises on damaged input: each has its own long list of exceptions."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{path} cannot be read as {kind}: {cause.rstrip('.')}.") from error


def explain(error: BaseException) -> str:
    """An error as one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return " ".join(str(error).splitlines()) or type(error).__name__
