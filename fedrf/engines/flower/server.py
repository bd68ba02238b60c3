"""The ServerApp: the coordinator of a run. It holds the checkpoint, and no data."""

import math
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedrf.config import Config
from fedrf.engines.flower.grid import FlowerEngine
from fedrf.engines.flower.settings import read_settings
from fedrf.errors import InputError, MissingClients, explain, quote
from fedrf.run.coordinator import run

_SETTINGS = {"sources": tuple, "target": str, "out": str, "resume": False, "overwrite": False, "timeout": 300.0}

app = ServerApp()


@app.main()
def coordinate(grid: Grid, context: Context) -> None:
    config, own = read_settings(context.run_config, "run config", Config, _SETTINGS)
    sources, target, out = own["sources"], own["target"], Path(own["out"]).expanduser()
    if not 0 < own["timeout"] < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {own['timeout']}.")
    if not sources or target in sources:
        raise InputError(f"sources must name the labelled sites, and not the target {quote(target)}.")
    engine = FlowerEngine(grid, sources, target, own["timeout"])
    try:
        # Beside an exchange, a checkpoint costs nothing, so every round has one.
        run(
            engine,
            sorted({*sources, target}),
            target,
            config,
            out,
            resume=own["resume"],
            overwrite=own["overwrite"],
            checkpoint_seconds=0,
        )
    except (ValueError, OSError, MissingClients) as error:
        raise InputError(_in_run_config_terms(explain(error))) from None
    print(f"Finished. The model and its report are at {target}.")


def _in_run_config_terms(message: str) -> str:
    for flag, setting in {"--resume": "resume = true", "--overwrite": "overwrite = true", "--out": "out"}.items():
        message = message.replace(flag, setting)
    return message
