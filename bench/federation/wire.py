"""A whole run on Flower: its time, its accuracy beside one process, and the bytes on the wire beside our count."""

import json
import socket
import socketserver
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.federation.deployment import Deployment
from fedrf.config import Config
from fedrf.data.discovery import find_clients
from fedrf.run.coordinator import Job, run

LONG_ROUNDS: dict[str, Any] = {"rounds": 12, "local_steps": 35}  # As in docs/flower.md.


class Meter(socketserver.ThreadingTCPServer):
    """A relay to a port on loopback that counts what TCP carries both ways: TLS, HTTP, polling and all."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.upstream, self.bytes, self._lock = port, 0, threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with socket.create_connection(("127.0.0.1", self.upstream)) as upstream:
            back = threading.Thread(target=self._pump, args=(upstream, request), daemon=True)
            back.start()
            self._pump(request, upstream)
            back.join()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                with self._lock:
                    self.bytes += len(chunk)
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


def measure(data: Path, target: str) -> Iterator[dict[str, Any]]:
    clients = find_clients(data.resolve())[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, settings in (("defaults", {}), ("long", LONG_ROUNDS)):
            start = time.monotonic()
            run(Job(clients=clients, target=target, out=folder / name, config=Config(**settings), progress=False))
            yield _row("one process", target, folder / name, start)
        with Deployment(folder) as deployment:
            deployment.start(clients)
            meter = deployment.enter_context(Meter(deployment.port))
            for name, path in clients.items():
                deployment.start_node(name, path, port=meter.server_address[1])
            start = time.monotonic()
            submitted = deployment.submit(sources=",".join(clients.keys() - {target}), target=target, **LONG_ROUNDS)
            if "Finished." not in submitted.check(patience=3600):
                raise RuntimeError(submitted.output)
            yield _row("Flower", target, folder / f"{target}-out", start) | {"wire_bytes": meter.bytes}


def _row(engine: str, target: str, out: Path, start: float) -> dict[str, Any]:
    result = json.loads((out / "result.json").read_text())
    return {
        "engine": engine,
        "target": target,
        "rounds": result["rounds"],
        "seconds": round(time.monotonic() - start, 1),
        "accuracy": round(result["target_accuracy"], 2),
        "counted_bytes": sum(result["traffic"].values()),
        "wire_bytes": None,
    }
