"""What the commands print and write. Any line may hold a user's names, so none reaches a terminal unescaped."""

import logging
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TextIO

from fedrf import storage
from fedrf.data.options import ReadOptions
from fedrf.errors import printable


def say(*lines: str, file: TextIO | None = None) -> None:
    print(*map(printable, lines), sep="\n", file=file)


def say_table(rows: Mapping[str, str]) -> None:
    width = max(len(printable(name)) for name in rows)
    say(*(f"{printable(name):<{width}}  {text}" for name, text in rows.items()))


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        logging.getLogger("fedrf").warning("%s", note)


def named_files(arguments: Namespace) -> list[Path]:
    """Every path among the arguments, but for the output."""
    values = (value for name, value in vars(arguments).items() if name != "out")
    paths = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return [path for path in paths if isinstance(path, Path)]


def output_file(arguments: Namespace, data: Path, options: ReadOptions, *also: Path) -> AbstractContextManager[Path]:
    """``storage.output`` for ``--out``. The inputs are the arguments, the files of ``data``, and ``also``."""

    def inputs() -> Iterator[Path]:
        from fedrf.data.reader import Reader

        yield from (*named_files(arguments), *also)
        yield from Reader(data, options).all_files()

    return storage.output(arguments.out, inputs, overwrite=getattr(arguments, "overwrite", False))
