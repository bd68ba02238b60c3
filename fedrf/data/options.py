"""How to read a client's files, and the limits on them. This module imports no torch, so that ``--help`` is quick."""

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from fedrf.config import Settings, setting
from fedrf.data.formats import FORMATS, format_named
from fedrf.errors import InputError

MAX_COLUMNS = 100_000
MAX_CLASSES = 5_000
MAX_CATEGORIES = 1_000
MAX_PIXELS = 80_000_000

NO_LABEL = "\0"
"""As ``label``, it names no column, and so keeps any from being guessed."""

BLOCK_BYTES = 8 << 20
"""Readers hand on about this much at a time, whatever the size of a file."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Settings):
    """A site's column settings. Every field is a str or a tuple of them."""

    label: str = setting("", "column or array of class labels (default: label, labels, class, target or y)")
    ignore: tuple[str, ...] = setting((), "columns or arrays to leave out")
    categorical: tuple[str, ...] = setting((), "columns to read as categories although they look like numbers")
    unlabelled: tuple[str, ...] = setting((), "labels that stand for no label, such as -999; their rows are left out")
    missing: str = setting(
        "refuse", "stop at a missing value, or fill in the column's mean", choices=("refuse", "mean")
    )
    decimal: str = setting("auto", "decimal mark of numbers in text", choices=("auto", "point", "comma"))
    header: str = setting("auto", "whether a table's first row names its columns", choices=("auto", "yes", "no"))
    encoding: str = setting("utf-8", "encoding of text files")
    format: str = setting("", f"format of files whose suffix says nothing: {', '.join(FORMATS)}")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(f"{self.encoding!r} is not an encoding. Try utf-8, utf-16 or cp1252.") from None
        if self.format and not format_named(self.format):
            raise InputError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}.")

    @property
    def fills(self) -> bool:
        return self.missing == "mean"


@dataclass(frozen=True, kw_only=True)
class PublicOptions(ReadOptions):
    """The options for a file that must not depend on any one row: a private one, or an invitation from ranges.

    Under these, a row is read from that row, the file's header and these settings alone, and no row is refused.
    A format is opened only by its ``public_reader``. docs/privacy.md has what stands in for each guess.

    Attributes:
        holds: "images" or "columns", if the other side tells; else "".
        columns: The names of all the columns, if the other side or the user tells.
        width: How many columns there are, where they are numbered; or 0.
        categories: Values that rows are known to have, which no header has.
        classes: The public names of the classes.
        white: The value of a white pixel, or 0 for that of the pixels' type.
        class_level: Which level of folders, from 1, holds the classes; or 0.
    """

    holds: str = ""
    columns: tuple[str, ...] = ()
    width: int = 0
    categories: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    white: float = 0.0
    class_level: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.width <= MAX_COLUMNS:
            raise InputError(f"--columns is at most {MAX_COLUMNS:,}, not {self.width:,}.")

    @classmethod
    def of(cls, options: ReadOptions, **public: Any) -> "PublicOptions":
        return cls(**asdict(options) | public)

    def expecting(self, columns: Sequence[str] | None, *, needs_label: bool = False) -> "PublicOptions":
        """With the other side's columns, or None for images. Those settle whether a table has a header."""
        if columns is None:
            return replace(self, holds="images")
        labels = self.label.split(",") if self.label or needs_label else []
        are_numbered = all(name.strip().isdecimal() for name in (*columns, *labels))
        header = self.header if self.header != "auto" else "no" if are_numbered else "yes"
        return replace(self, holds="columns", columns=tuple(columns), header=header)
