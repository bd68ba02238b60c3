"""``fedrf train``."""

import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrf.cli.arguments import given
from fedrf.cli.output import say_table, warn
from fedrf.config import Config
from fedrf.data.discovery import find_clients
from fedrf.data.options import ReadOptions
from fedrf.errors import check_target
from fedrf.folder import REPORT
from fedrf.report.facts import facts_of

if TYPE_CHECKING:
    from fedrf.run.coordinator import Job


def clients_and_target(arguments: Namespace) -> tuple[dict[str, Path], str]:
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
    return clients, target


def job_of(arguments: Namespace, clients: dict[str, Path], target: str, **more: Any) -> "Job":
    # These come only now, so that a slip in the clients' names is reported without waiting for torch.
    from fedrf.model.parts import parts_and_config
    from fedrf.run.coordinator import Job

    imported, config = parts_and_config(getattr(arguments, "model", ""), given(arguments, Config), Path.cwd())
    options = ReadOptions(**given(arguments, ReadOptions))
    found: dict[str, Any] = {"clients": clients, "target": target, "config": config, "options": options}
    found |= {"own": imported.parts, "on_round": imported.on_round}
    return Job(**given(arguments, Job) | found | more, progress=not getattr(arguments, "quiet", False))


def train(arguments: Namespace) -> None:
    job = job_of(arguments, *clients_and_target(arguments))

    from fedrf.engines import distributed
    from fedrf.run.coordinator import run

    result = distributed.train(job) if "LOCAL_RANK" in os.environ else run(job)
    if result is not None:
        print_summary(result, job.out)


def print_summary(result: dict[str, Any], out: Path) -> None:
    facts = facts_of(result) | {"Report": str(out / REPORT)}
    if count := len(result["warnings"]):
        facts["Report"] += ", with 1 warning" if count == 1 else f", with {count} warnings"
    say_table(facts)
