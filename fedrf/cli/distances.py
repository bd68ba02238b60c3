"""``fedrf sketch`` and ``fedrf mmd``."""

import json
import math
from argparse import Namespace

from fedrf import storage
from fedrf.cli.arguments import given
from fedrf.compare import compare_data, compare_sketches, is_sketch, sketch_file
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError
from fedrf.report.facts import bytes_text
from fedrf.space import Kernel


def _refuse_kernel_flags(arguments: Namespace, reason: str) -> None:
    if names := [f"--{name.replace('_', '-')}" for name in given(arguments, Kernel)]:
        raise InputError(f"{reason}, so leave out {' and '.join(names)}.")


def sketch(arguments: Namespace) -> None:
    privacy = None
    if "epsilon" in arguments or "delta" in arguments:
        privacy = getattr(arguments, "epsilon", 0.0), getattr(arguments, "delta", 0.0)
        if not (0 < privacy[0] < math.inf and 0 < privacy[1] < 1):
            raise InputError("A private sketch needs both --epsilon, above 0, and --delta, between 0 and 1.")
    if "like" in arguments:
        _refuse_kernel_flags(arguments, "--like sets the kernel")
    if is_sketch(arguments.input):
        raise InputError(f"{arguments.input} is a sketch already.")
    storage.make_way(arguments.out, overwrite=getattr(arguments, "overwrite", False))
    kernel = getattr(arguments, "like", None) or Kernel(**given(arguments, Kernel))
    made = sketch_file(arguments.input, ReadOptions(**given(arguments, ReadOptions)), kernel, privacy)
    made.save(arguments.out)
    promise = f", private with ε = {privacy[0]:g} and δ = {privacy[1]:g}" if privacy else ""
    print(f"Wrote {arguments.out} ({bytes_text(arguments.out.stat().st_size)}) for {made.count:,} rows{promise}.")


def mmd(arguments: Namespace) -> None:
    options = ReadOptions(**given(arguments, ReadOptions))
    if is_sketch(arguments.a) or is_sketch(arguments.b):
        _refuse_kernel_flags(arguments, "A sketch sets the kernel")
        found = compare_sketches(arguments.a, arguments.b, options)
    else:
        kernel = Kernel(**given(arguments, Kernel))
        found = compare_data(arguments.a, arguments.b, options, kernel, getattr(arguments, "permutations", 999))
    if getattr(arguments, "json", False):
        print(json.dumps(found))
        return
    unbiased = "" if found["unbiased_mmd"] is None else f" (unbiased {found['unbiased_mmd']:.4g})"
    print(f"MMD²     {found['mmd']:.4g}{unbiased}{', corrected for privacy noise' * found['private']}")
    if found["p_value"] is None:
        print("p-value  none: a test needs the rows of both sides")
    else:
        sample = " of {:,} and {:,} random rows".format(*found["tested_rows"]) * (found["tested_rows"] != found["rows"])
        print(f"p-value  {found['p_value']:.3g}, from {found['permutations']:,} permutations{sample}")
    print("Rows     {:,} and {:,}".format(*found["rows"]))
    bandwidth = f"{found['bandwidth']:.4g}" if isinstance(found["bandwidth"], float) else found["bandwidth"]
    print(f"Kernel   bandwidth {bandwidth}, {found['num_frequencies']:,} frequencies, scaling {found['scaling']}")
