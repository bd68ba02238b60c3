"""``fedrf train``."""

import logging
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from fedrf.cli.arguments import given
from fedrf.config import Config
from fedrf.data.discovery import find_clients
from fedrf.data.options import ReadOptions
from fedrf.errors import check_target, printable
from fedrf.folder import REPORT
from fedrf.report.facts import facts_of

logger = logging.getLogger("fedrf")


def train(arguments: Namespace) -> None:
    ranked = "LOCAL_RANK" in os.environ
    clients, notes = find_clients(
        arguments.data, getattr(arguments, "clients", ()), peek=not ranked, target=arguments.target
    )
    for note in notes:
        logger.warning("%s", note)
    # Tab completion gives the file's name, or its path.
    paths = {path: name for name, path in clients.items()}
    target = paths.get(Path(arguments.target)) or paths.get(arguments.data / arguments.target) or arguments.target
    check_target(target, clients)

    # These come only now, so that a slip above is reported without waiting for torch.
    from fedrf.engines import distributed
    from fedrf.run.coordinator import Job, run

    config, options = Config(**given(arguments, Config)), ReadOptions(**given(arguments, ReadOptions))
    found: dict[str, Any] = {"clients": clients, "target": target, "config": config, "options": options}
    job = Job(**given(arguments, Job) | found, progress=not getattr(arguments, "quiet", False))
    result = distributed.train(job) if ranked else run(job)
    if result is not None:
        print_summary(result, job.out)


def print_summary(result: dict[str, Any], out: Path) -> None:
    facts = facts_of(result) | {"Report": str(out / REPORT)}
    if count := len(result["warnings"]):
        facts["Report"] += f", with {count} warning{'s' * (count > 1)}"
    width = max(map(len, facts))
    print("\n".join(f"{name:<{width}}  {printable(text)}" for name, text in facts.items()))
