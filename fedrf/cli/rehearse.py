"""``fedrf rehearse``."""

import json
import os
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

from fedrf.cli.output import say
from fedrf.cli.train import clients_and_target, job_of


def rehearse(arguments: Namespace) -> None:
    clients, target = clients_and_target(arguments)
    sources = {name: path for name, path in clients.items() if name != target}

    # These come only now, so that a slip above is reported without waiting for torch.
    from fedrf.engines import distributed
    from fedrf.run import rehearsal

    flags = vars(arguments)
    first = rehearsal.players(list(sources))[0]
    wishes = rehearsal.Wishes(flags.get("methods", ()), flags.get("epsilon", ()), flags.get("label_range"))
    with tempfile.TemporaryDirectory(prefix="fedrf-rehearsal-") as scratch:
        job = job_of(arguments, sources, first, out=Path(scratch))
        coordinate = partial(rehearsal.rehearse, wishes=wishes)
        outcome = distributed.train(job, coordinate) if "LOCAL_RANK" in os.environ else coordinate(job)
    if outcome is not None and flags.get("json"):
        print(json.dumps(outcome))
    elif outcome is not None:
        say(*rehearsal.lines_of(outcome))
