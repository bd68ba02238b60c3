"""``fedrf invite``."""

from argparse import Namespace
from dataclasses import replace

from fedrf.cli.arguments import given
from fedrf.cli.output import output_file, say, warn
from fedrf.cli.public import reading_options
from fedrf.config import ONE_ROUND, Config
from fedrf.data.options import PublicOptions, ReadOptions
from fedrf.data.reader import Reader
from fedrf.once.invitation import EVERY_COLUMN, FORMAT, InvitationSettings, read_ranges
from fedrf.report.facts import bytes_text
from fedrf.run.once_steps import Target


def invite(arguments: Namespace) -> None:
    path, out = arguments.target, arguments.out
    config, options = Config(method=ONE_ROUND, **given(arguments, Config)), ReadOptions(**given(arguments, ReadOptions))
    ranges = read_ranges(arguments.ranges) if "ranges" in arguments else None
    reading = reading_options(arguments, options, "--ranges", ranges is not None)
    if ranges and isinstance(reading, PublicOptions):
        categories = [value for values in ranges.values() for value in values if isinstance(value, str)]
        columns = reading.columns or (() if EVERY_COLUMN in ranges else tuple(ranges))
        reading = replace(reading, holds="columns", columns=columns, categories=tuple(categories))
    with output_file(arguments, path, reading) as partial:
        target = Target(path.stem, Reader(path, reading), InvitationSettings(config, options, ranges), config.device)
        FORMAT.save(partial, target.invitation.state())
    warn(target.notes)
    say(f"Read {path}: {target.shards.summary(target.invitation.layout.columns)}.")
    say(f"Wrote {out} ({bytes_text(out.stat().st_size)}). To see what it reveals: fedrf inspect {out}")
