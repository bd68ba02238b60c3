"""``fedrf mmd``."""

import json
from argparse import Namespace

from fedrf.cli.arguments import given
from fedrf.cli.sketch import refuse_kernel_flags
from fedrf.compare.distances import compare_data, compare_sketches, is_sketch
from fedrf.compare.space import Kernel
from fedrf.data.options import ReadOptions
from fedrf.errors import printable


def mmd(arguments: Namespace) -> None:
    options = ReadOptions(**given(arguments, ReadOptions))
    if is_sketch(arguments.a) or is_sketch(arguments.b):
        refuse_kernel_flags(arguments, "A sketch sets the kernel")
        found = compare_sketches(arguments.a, arguments.b, options)
    else:
        kernel = Kernel(**given(arguments, Kernel))
        found = compare_data(arguments.a, arguments.b, options, kernel, getattr(arguments, "permutations", 999))
    if getattr(arguments, "json", False):
        print(json.dumps(found))
        return
    unbiased = "" if found["unbiased_mmd"] is None else f" (unbiased {found['unbiased_mmd']:.4g})"
    corrected = ", corrected for privacy noise" if found["private"] else ""
    print(f"MMD²     {found['mmd']:.4g}{unbiased}{corrected}")
    if found["p_value"] is None:
        print("p-value  none: a test needs the rows of both sides")
    else:
        sample = " of {:,} and {:,} random rows".format(*found["tested_rows"]) * (found["tested_rows"] != found["rows"])
        print(f"p-value  {found['p_value']:.3g}, from {found['permutations']:,} permutations{sample}")
    if columns := found.get("columns"):
        most = ", ".join(f"{each['column']} ({each['distance']:.2g})" for each in columns[:5])
        print(f"Columns  that differ most, from 0 to 1: {printable(most)}")
    print("Rows     {:,} and {:,}".format(*found["rows"]))
    bandwidth = f"{found['bandwidth']:.4g}" if isinstance(found["bandwidth"], float) else found["bandwidth"]
    frequencies = f"{found['num_frequencies']:,} frequencies, scaling {found['scaling']}, sampling {found['sampling']}"
    print(f"Kernel   bandwidth {bandwidth}, {frequencies}")
    print("\n".join(f"Read     {printable(line)}" for line in found["read"]))
