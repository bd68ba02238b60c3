"""The flags that stand in for guesses, where a file must not depend on any one row."""

import math
from argparse import Namespace
from typing import Any

from fedrf.data.options import PublicOptions, ReadOptions
from fedrf.errors import InputError


def reading_options(arguments: Namespace, options: ReadOptions, switch: str, is_public: bool) -> ReadOptions:
    """``PublicOptions`` if the file ``is_public``, which the flag ``switch`` decides."""
    given: dict[str, Any] = {
        name: getattr(arguments, name) for name in ("columns", "white", "class_level") if name in arguments
    }
    if not is_public:
        for name in given:
            raise InputError(f"--{name.replace('_', '-')} is for use with {switch}. Otherwise the rows tell.")
        return options
    if not 0 < given.get("white", 1) < math.inf or given.get("class_level", 1) < 1:
        raise InputError("--white must be above 0, and --class-level at least 1.")
    if len(given.get("columns", ())) == 1 and given["columns"][0].isdecimal():
        given["width"] = int(given.pop("columns")[0])
    return PublicOptions.of(options, **given)
