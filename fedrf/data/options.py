"""How to read a client's files, and the limits on them. This module imports no torch, so that ``--help`` is quick."""

import io
from dataclasses import dataclass, field, fields

from fedrf.errors import InputError

MAX_COLUMNS = 100_000
MAX_CLASSES = 5_000
MAX_CATEGORIES = 1_000
MAX_PIXELS = 80_000_000

BLOCK_BYTES = 8 << 20
"""Readers hand on about this much at a time, whatever the size of a file."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """A site's column settings. Every field is a str or a tuple of them."""

    label: str = field(
        default="", metadata={"help": "column or array of class labels (default: label, labels, class, target or y)"}
    )
    ignore: tuple[str, ...] = field(default=(), metadata={"help": "columns or arrays to leave out"})
    categorical: tuple[str, ...] = field(
        default=(), metadata={"help": "columns to read as categories although they look like numbers"}
    )
    missing: str = field(
        default="refuse",
        metadata={"help": "stop at a missing value, or fill in the column's mean", "choices": ("refuse", "mean")},
    )
    decimal: str = field(
        default="auto", metadata={"help": "decimal mark of numbers in text", "choices": ("auto", "point", "comma")}
    )
    encoding: str = field(default="utf-8", metadata={"help": "encoding of CSV and TSV files"})

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(setting.default, tuple):
                names = [value] if isinstance(value, str) else value
                if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                    raise InputError(f"{setting.name} must be a list of column names, not {value!r}.")
                object.__setattr__(self, setting.name, tuple(sorted(set(names))))
            elif not isinstance(value, str):
                raise InputError(f"{setting.name} must be text, not {value!r}.")
            elif value not in setting.metadata.get("choices", [value]):
                raise InputError(f"{setting.name} must be {' or '.join(setting.metadata['choices'])}, not {value!r}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(f"{self.encoding!r} is not an encoding. Try utf-8, utf-16 or cp1252.") from None

    @property
    def fills(self) -> bool:
        return self.missing == "mean"
