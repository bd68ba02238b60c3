"""``fedrf invite``."""

import logging
from argparse import Namespace

from fedrf import storage
from fedrf.cli.arguments import given
from fedrf.config import ONE_ROUND, Config
from fedrf.data.options import ReadOptions
from fedrf.errors import printable
from fedrf.once.invitation import FORMAT, Recipe, read_ranges
from fedrf.once.sites import Target
from fedrf.report.facts import bytes_text

logger = logging.getLogger("fedrf")


def invite(arguments: Namespace) -> None:
    out, config = arguments.out, Config(method=ONE_ROUND, **given(arguments, Config))
    storage.make_way(out, overwrite=getattr(arguments, "overwrite", False))
    ranges = read_ranges(arguments.ranges) if "ranges" in arguments else None
    recipe = Recipe(config, ReadOptions(**given(arguments, ReadOptions)), ranges)
    target = Target(arguments.target.stem, arguments.target, recipe, config.device)
    FORMAT.save(out, target.invitation.state())
    for note in target.notes:
        logger.warning("%s", note)
    print(printable(f"Read {arguments.target}: {target.files.reader.summary(target.invitation.layout.columns)}."))
    print(printable(f"Wrote {out} ({bytes_text(out.stat().st_size)}). To see what it reveals: fedrf inspect {out}"))
