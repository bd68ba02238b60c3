"""Federated domain adaptation with random-feature MMD."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedrf.api import fit
    from fedrf.config import Config
    from fedrf.predict import load

__all__ = ["Config", "fit", "load"]


def _forward(**homes: str) -> Callable[[str], Any]:
    """A module's ``__getattr__`` that imports each of these names from its home on first use."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"fedrf has no attribute {name!r}")
        return getattr(import_module(f"fedrf.{homes[name]}"), name)

    return find


# The command line must answer --help without loading torch.
__getattr__ = _forward(Config="config", fit="api", load="predict")

# A model that was saved whole with torch.save names its classes by the modules that held them then.
_MOVED = {
    "scaling": {"Scaler": "model.scaling"},
    "backbones": dict.fromkeys(["Contrast", "Jitter", "Pixels"], "model.backbones"),
    "model.priors": {"Priors": "evaluation.priors"},
    "methods.once": {},
    "methods.once.features": dict.fromkeys(["Column", "TableFeatures", "VectorFeatures"], "once.features"),
    "methods.once.layout": dict.fromkeys(["Layout", "Placed"], "data.layout"),
    "methods.once.network": {"OneRoundModel": "once.network"},
}
for _old, _homes in _MOVED.items():
    _module = sys.modules[f"fedrf.{_old}"] = ModuleType(f"fedrf.{_old}")
    vars(_module)["__getattr__"] = _forward(**_homes)
