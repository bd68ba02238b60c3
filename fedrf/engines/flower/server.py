"""The ServerApp: the coordinator of a run. It holds the checkpoint, and no data."""

import math
from dataclasses import asdict, replace
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedrf.config import Config
from fedrf.engines.flower.grid import FlowerEngine
from fedrf.engines.flower.settings import read_settings
from fedrf.errors import InputError, MissingClients, explain, printable, quote
from fedrf.model.parts import parts_and_config
from fedrf.run import rehearsal
from fedrf.run.coordinator import Job, run

_SETTINGS = {"sources": tuple, "target": str, "out": str, "resume": False, "overwrite": False, "timeout": 300.0}
_SETTINGS["model"] = ""  # The coordinator's own. No node reads it.
_SETTINGS |= {"rehearse": False, "methods": "", "epsilon": ""}

app = ServerApp()


@app.main()
def coordinate(grid: Grid, context: Context) -> None:
    config, own = read_settings(context.run_config, "run config", Config, _SETTINGS)
    sources, target, out = own["sources"], own["target"], Path(own["out"]).expanduser()
    if not 0 < own["timeout"] < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {own['timeout']}.")
    if not sources or target in sources:
        raise InputError(f"sources must name the labelled sites, and not the target {quote(target)}.")
    clients, flags = dict.fromkeys(sorted({*sources, target})), {name: own[name] for name in ("resume", "overwrite")}
    # Beside an exchange, a checkpoint costs nothing, so every round has one.
    flags["checkpoint_seconds"] = 0
    named = {key.replace("-", "_") for key in context.run_config}
    given = {key: value for key, value in asdict(config).items() if key in named}
    try:
        imported, config = parts_and_config(own["model"], given)
        flags |= {"own": imported.parts, "on_round": imported.on_round}
        job = Job(clients=clients, target=target, out=out, config=config, **flags)
        if own["rehearse"]:
            job = replace(job, clients=dict.fromkeys(sorted(sources)))
            methods, epsilons = (own[name].replace(",", " ").split() for name in ("methods", "epsilon"))
            wishes = rehearsal.Wishes(methods, epsilons)
            engine = FlowerEngine(grid, sources[1:], sources[0], own["timeout"])
            print(*map(printable, rehearsal.lines_of(rehearsal.rehearse(job, engine, wishes=wishes))), sep="\n")
            return
        run(job, FlowerEngine(grid, sources, target, own["timeout"]))
    except (ValueError, OSError, MissingClients) as error:
        raise InputError(_in_run_config_terms(explain(error))) from None
    print(f"Finished. The model and its report are at {target}.")


def _in_run_config_terms(message: str) -> str:
    for flag, setting in {"--resume": "resume = true", "--overwrite": "overwrite = true", "--out": "out"}.items():
        message = message.replace(flag, setting)
    return message
