"""The error for anything that a user can put right."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Bad data or settings. The message names the thing, the cause and the way out."""


def printable(text: str) -> str:
    """A user's text with line breaks and terminal codes spelt out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def quote(text: object) -> str:
    """A user's text on one short line."""
    shown = printable(str(text)[:60])
    return f'"{shown}{"…" if len(str(text)) > 60 else ""}"'


def listing(names: Iterable[object], most: int = 6) -> str:
    """The first few of some names, quoted."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quote, names[:most])) + rest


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


def check_unchanged(saved: Mapping[str, object], given: Mapping[str, object]) -> None:
    """Refuse to resume with other settings, naming each."""
    changes = [
        f"{name.replace('_', '-')} was {saved.get(name)!r} and is now {value!r}"
        for name, value in given.items()
        if saved.get(name) != value
    ]
    if changes:
        raise InputError(f"Cannot resume: {'; '.join(changes)}. Repeat the first settings, or pass another --out.")
