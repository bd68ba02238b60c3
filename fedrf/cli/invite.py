"""``fedrf invite``."""

from argparse import Namespace

from fedrf.cli.arguments import given
from fedrf.cli.output import output_file, say, warn
from fedrf.config import ONE_ROUND, Config
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.once.invitation import FORMAT, Recipe, read_ranges
from fedrf.report.facts import bytes_text
from fedrf.run.once_steps import Target


def invite(arguments: Namespace) -> None:
    path, out = arguments.target, arguments.out
    config, options = Config(method=ONE_ROUND, **given(arguments, Config)), ReadOptions(**given(arguments, ReadOptions))
    with output_file(arguments, path, options) as partial:
        ranges = read_ranges(arguments.ranges) if "ranges" in arguments else None
        target = Target(path.stem, Reader(path, options), Recipe(config, options, ranges), config.device)
        FORMAT.save(partial, target.invitation.state())
    warn(target.notes)
    say(f"Read {path}: {target.shards.summary(target.invitation.layout.columns)}.")
    say(f"Wrote {out} ({bytes_text(out.stat().st_size)}). To see what it reveals: fedrf inspect {out}")
