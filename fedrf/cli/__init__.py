"""The ``fedrf`` command. Nothing here imports torch before the arguments are known to be sound."""

import io
import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from importlib import import_module

from fedrf.cli.arguments import parse
from fedrf.errors import MissingClients, explain, printable

__all__ = ["main"]

logger = logging.getLogger("fedrf")
# What the extra [train] brings, as it is imported.
_TRAINING_MODULES = {
    "torchvision",
    "PIL",
    "imagecodecs",
    "sklearn",
    "scipy",
    "pandas",
    "pyarrow",
    "matplotlib",
    "jinja2",
    "tqdm",
}


class _Lines(logging.Handler):
    """One line for each warning, clear of the progress bar. Those that keep coming, round after round, are counted."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: Counter[str] = Counter()
        self._last: dict[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        kind = record.getMessage() if record.msg == "%s" else record.msg
        self._seen[kind] += 1
        if record.levelno == logging.ERROR:
            self.sum_up()
        elif self._seen[kind] > 1:
            self._last[kind] = record.getMessage()
            return
        self._write(record.levelname.lower(), record.getMessage())

    def sum_up(self) -> None:
        for kind, last in self._last.items():
            if kind != last:
                self._write("warning", f"{self._seen[kind] - 1:,} more of one kind, the last of them: {last}")
        self._last.clear()

    def _write(self, level: str, text: str) -> None:
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        write(f"{level}: {printable(text)}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status: 1 for bad input, 2 for bad flags, 130 if it was stopped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # Names come in every script.
    handler = _Lines()
    logger.addHandler(handler)
    try:
        arguments = parse(argv)
        getattr(import_module(f"fedrf.cli.{arguments.command}"), arguments.command)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as head, has had enough. Python must not try to flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("FEDRF_TRACEBACK") or (line := _as_line(error)) is None:
            raise
        logger.error("%s", line)
        return 1
    finally:
        handler.sum_up()
        logger.removeHandler(handler)
    return 0


def _as_line(error: Exception) -> str | None:
    """The message for an error that a user can cause. Any other is a fault of ours, and keeps its traceback."""
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in _TRAINING_MODULES:
        return f"This command needs {error.name}: pip install 'fedrf[train]'."
    if (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "t allocate memory" in str(error)
    ):
        return "Out of memory. Try a smaller --batch-size, --feature-dim or --num-frequencies."
    if isinstance(error, ValueError | OSError | ImportError | MissingClients):
        return explain(error)
    return None
