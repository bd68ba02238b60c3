"""``fedrf train``."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from fedrf.cli.arguments import given
from fedrf.cli.output import say_table, warn
from fedrf.config import Config
from fedrf.data.discovery import find_clients
from fedrf.data.options import ReadOptions
from fedrf.errors import check_target
from fedrf.folder import REPORT
from fedrf.report.facts import facts_of


def train(arguments: Namespace) -> None:
    ranked = "LOCAL_RANK" in os.environ
    options, chosen = ReadOptions(**given(arguments, ReadOptions)), getattr(arguments, "clients", ())
    clients, notes = find_clients(
        arguments.data, chosen, peek=not ranked, target=arguments.target, format=options.format
    )
    warn(notes)
    # Tab completion gives the file's name, or its path.
    paths = {path: name for name, path in clients.items()}
    target = paths.get(Path(arguments.target)) or paths.get(arguments.data / arguments.target) or arguments.target
    check_target(target, clients)

    # These come only now, so that a slip above is reported without waiting for torch.
    from fedrf.engines import distributed
    from fedrf.model.parts import parts_and_config
    from fedrf.run.coordinator import Job, run

    imported, config = parts_and_config(getattr(arguments, "model", ""), given(arguments, Config), Path.cwd())
    found: dict[str, Any] = {"clients": clients, "target": target, "config": config, "options": options}
    found |= {"own": imported.parts, "on_round": imported.on_round}
    job = Job(**given(arguments, Job) | found, progress=not getattr(arguments, "quiet", False))
    result = distributed.train(job) if ranked else run(job)
    if result is not None:
        print_summary(result, job.out)


def print_summary(result: dict[str, Any], out: Path) -> None:
    facts = facts_of(result) | {"Report": str(out / REPORT)}
    if count := len(result["warnings"]):
        facts["Report"] += f", with {count} warning{'s' * (count > 1)}"
    say_table(facts)
