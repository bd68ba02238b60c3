"""The methods that train in rounds, one file or folder each. ``config.METHODS`` has their names."""

from pkgutil import resolve_name

from fedrf.config import METHODS, Config
from fedrf.federation.method import Method


def method_of(config: Config) -> Method:
    return resolve_name(f"{__name__}.{METHODS[config.method]}")(config)
