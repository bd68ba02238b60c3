"""Real processes on loopback, for the benchmarks and the tests of the engines."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PATIENCE = 600.0  # Seconds. Only a hang on a loaded machine takes this long.


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.05)


class Process:
    """A shell script in the background, with one thread, this checkout's fedrf, and its output in a file.

    Leaving its ``with`` block kills it and all that it started.
    """

    def __init__(self, script: str, log: Path, variables: Mapping[str, object] | None = None) -> None:
        self.log = log
        environment = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "NO_PROXY": "localhost,127.0.0.1",
        }
        environment |= {name: str(value) for name, value in (variables or {}).items()}
        with log.open("wb") as output:
            self._shell = psutil.Popen(
                ["bash", "-ec", script],
                cwd=log.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._shell.poll() is None

    def family(self) -> list[psutil.Process]:
        """The shell and its descendants. Flower and torchrun start theirs in new process groups."""
        return [self._shell, *self._shell.children(recursive=True)] if self.running else []

    def wait(self, patience: float = PATIENCE) -> int:
        """The exit status."""
        return self._shell.wait(patience)

    def check(self, patience: float = PATIENCE) -> str:
        """The output, once the script has ended well."""
        with self:
            if status := self.wait(patience):
                raise RuntimeError(f"Exit status {status}:\n{self.output}")
        return self.output

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Wait for something that the script should bring about, and fail at once if it ends first."""
        wait_until(lambda: condition() or not self.running, what)
        if not condition():
            raise RuntimeError(f"Ended before {what}:\n{self.output}")

    def expect(self, text: str) -> None:
        self.wait_for(lambda: text in self.output, repr(text))

    def send(self, number: signal.Signals) -> None:
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def kill(self) -> None:
        self.send(signal.SIGSTOP)  # So that none starts a child between being listed and being killed.
        self.send(signal.SIGKILL)
        self._shell.wait()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
