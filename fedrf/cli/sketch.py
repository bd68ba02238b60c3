"""``fedrf sketch``."""

import math
from argparse import Namespace

from fedrf.cli.arguments import given
from fedrf.cli.output import output_file, say
from fedrf.cli.public import reading_options
from fedrf.compare.distances import is_sketch, sketch_file
from fedrf.compare.private import private_sketch
from fedrf.compare.space import Kernel
from fedrf.data.options import PublicOptions, ReadOptions
from fedrf.errors import InputError
from fedrf.report.facts import bytes_text


def refuse_kernel_flags(arguments: Namespace, reason: str) -> None:
    if names := [f"--{name.replace('_', '-')}" for name in given(arguments, Kernel)]:
        raise InputError(f"{reason}, so leave out {' and '.join(names)}.")


def sketch(arguments: Namespace) -> None:
    privacy = None
    if "epsilon" in arguments or "delta" in arguments:
        privacy = getattr(arguments, "epsilon", 0.0), getattr(arguments, "delta", 0.0)
        if not (0 < privacy[0] < math.inf and 0 < privacy[1] < 1):
            raise InputError("A private sketch needs both --epsilon, above 0, and --delta, between 0 and 1.")
        if not (1e-6 <= privacy[0] <= 100 and privacy[1] >= 1e-100):
            raise InputError("--epsilon must be from 1e-6 to 100, and --delta at least 1e-100.")
    if "like" in arguments:
        refuse_kernel_flags(arguments, "--like sets the kernel")
    if is_sketch(arguments.input):
        raise InputError(f"{arguments.input} is a sketch already.")
    kernel = getattr(arguments, "like", None) or Kernel(**given(arguments, Kernel))
    options = reading_options(arguments, ReadOptions(**given(arguments, ReadOptions)), "--epsilon", bool(privacy))
    with output_file(arguments, arguments.input, options) as partial:
        if privacy and isinstance(options, PublicOptions):
            made, read = private_sketch(arguments.input, options, kernel, *privacy)
        else:
            made, read = sketch_file(arguments.input, options, kernel)
        made.save(partial)
    promise = f", private with ε = {privacy[0]:g} and δ = {privacy[1]:g}" if privacy else ""
    say(f"Read {read}.")
    say(f"Wrote {arguments.out} ({bytes_text(arguments.out.stat().st_size)}) for {made.count:,} rows{promise}.")
    say(f"It has {made.features.num_frequencies:,} frequencies, by {made.features.sampling} sampling.")
