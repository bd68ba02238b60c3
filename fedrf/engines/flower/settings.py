"""Flower's run and node configs, whose keys are the command line's flags."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from fedrf.config import TYPE_NAMES, Settings
from fedrf.errors import InputError, listing

Options = TypeVar("Options", bound=Settings)


def read_settings(
    given: Mapping[str, Any], origin: str, kind: type[Options], own: Mapping[str, Any]
) -> tuple[Options, dict[str, Any]]:
    """The fields of ``kind``, and the app's ``own`` settings.

    Each of those is given as its default, or as its type if it has none. Flower has no lists, so a tuple is written
    with commas.
    """
    defaults = {field.name: field.default for field in fields(kind)} | dict(own)
    values = {key.replace("-", "_"): value for key, value in given.items()}
    if unknown := sorted(values.keys() - defaults.keys()):
        known = ", ".join(name.replace("_", "-") for name in defaults)
        raise InputError(f"The {origin} has the unknown setting {listing(unknown)}. It takes {known}.")
    for name, default in defaults.items():
        wanted = default if isinstance(default, type) else type(default)
        value = values.setdefault(name, default)
        if (value == "" and default is wanted) or value is wanted:
            raise InputError(f"The {origin} must set {name}.")
        if wanted is tuple and isinstance(value, str):
            values[name] = tuple(part.strip() for part in value.split(",") if part.strip())
        elif name in own and type(value) is not wanted and (wanted, type(value)) != (float, int):
            words = TYPE_NAMES[wanted] if wanted in (bool, float) else "text in quotes"
            raise InputError(f"In the {origin}, {name} must be {words}, not {value!r}.")
    chosen = {name: values.pop(name) for name in own}
    return kind(**values), chosen
