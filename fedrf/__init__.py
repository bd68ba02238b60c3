"""Federated domain adaptation with random-feature MMD."""

from importlib import import_module
from typing import Any

__all__ = ["Config", "fit", "load"]

_HOMES = {"Config": "config", "fit": "api", "load": "predict"}


def __getattr__(name: str) -> Any:
    # Imported on first use: the command line must answer --help without loading torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'fedrf' has no attribute {name!r}")
    return getattr(import_module(f"fedrf.{_HOMES[name]}"), name)
