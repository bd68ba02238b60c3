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
from fedrf.errors import InputError, listing, printable, quote
from fedrf.report.facts import facts_of

logger = logging.getLogger("fedrf")


def train(arguments: Namespace) -> None:
    clients, notes = find_clients(arguments.data)
    for note in notes:
        logger.warning("%s", note)
    # Tab completion gives the file's name, or its path.
    paths = {path: name for name, path in clients.items()}
    target = paths.get(Path(arguments.target)) or paths.get(arguments.data / arguments.target) or arguments.target
    if target not in clients:
        raise InputError(f"The target {quote(target)} is not among the clients: {listing(clients, 20)}.")

    from fedrf.run.coordinator import Job, train_locally  # Only now: a slip above should not wait for torch.

    plain = ("cache", "resume", "overwrite", "checkpoint_seconds")
    job = Job(
        clients=clients,
        target=target,
        out=arguments.out,
        config=Config(**given(arguments, Config)),
        options=ReadOptions(**given(arguments, ReadOptions)),
        progress=not getattr(arguments, "quiet", False),
        **{name: getattr(arguments, name) for name in plain if name in arguments},
    )
    if "LOCAL_RANK" in os.environ:
        from fedrf.engines import distributed

        result = distributed.train(job)
    else:
        result = train_locally(job)
    if result is not None:
        _print_summary(result, job.out)


def _print_summary(result: dict[str, Any], out: Path) -> None:
    facts = facts_of(result) | {"Report": str(out / "report.html")}
    if count := len(result["warnings"]):
        facts["Report"] += f", with {count} warning{'s' * (count > 1)}"
    width = max(map(len, facts))
    print("\n".join(f"{name:<{width}}  {printable(text)}" for name, text in facts.items()))
