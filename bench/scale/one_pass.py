"""One whole run that passes once over every row, in a process of its own, so that its memory can be watched."""

import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench.scale.clients import NAMES

BATCH, STEPS = 12_500, 10
ROWS_PER_ROUND = len(NAMES) * BATCH * STEPS


def measure(data: Path, out: Path, rows: int) -> dict[str, Any]:
    """Seconds by phase, and the peak of private (anonymous) and of all resident memory. Needs Linux's /proc."""
    command = [sys.executable, "-m", __name__, str(data), str(out), str(rows // ROWS_PER_ROUND)]
    peaks: Counter[str] = Counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith(("RssAnon:", "VmHWM:")):
                    name, kibibytes, _ = line.split()
                    peaks[name] = max(peaks[name], int(kibibytes) // 1024)
            time.sleep(0.01)
        output = process.communicate()[0]
    if process.returncode:
        raise SystemExit(f"The run on {data} failed.")
    return json.loads(output) | {"private_mib": peaks["RssAnon:"], "resident_mib": peaks["VmHWM:"]}


def _run(data: Path, out: Path, rounds: int) -> dict[str, Any]:
    import fedrf_kernels as fk
    from fedrf.config import Config
    from fedrf.data.discovery import find_clients
    from fedrf.run import control
    from fedrf.run.coordinator import Job, run
    from fedrf.run.engine import LocalEngine
    from fedrf.run.site import Site

    seconds = {"reading": 0.0, "training": 0.0, "finishing": 0.0}

    class Timed(LocalEngine[Site]):
        def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
            request, start = next(iter(requests.values())), time.perf_counter()
            replies = super().__call__(requests)
            if control.is_control(request):
                phase = "finishing" if control.decode(request, "the server")["action"] == "finish" else "reading"
                seconds[phase] += time.perf_counter() - start
            return replies

    # Under fedrf-adapt with no warm-up, every client takes every step.
    config = Config(
        method="fedrf-adapt", rounds=rounds, local_steps=STEPS, batch_size=BATCH, warmup=0.0, feature_dim=64
    )
    job = Job(clients=find_clients(data)[0], target="target", out=out, config=config, progress=False)
    fk.backend_info("cpu")  # Builds or loads the kernel, which is no part of a pass.
    start = time.perf_counter()
    result = run(job, Timed(job.sites()))
    seconds["training"] = time.perf_counter() - start - sum(seconds.values())
    assert result is not None
    found = {f"{phase}_s": round(spent, 2) for phase, spent in seconds.items()}
    return found | {key: result[key] for key in ("target_accuracy", "method", "backend")}


if __name__ == "__main__":
    print(json.dumps(_run(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))))
