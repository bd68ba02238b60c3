"""The methods of adaptation, one file or folder each. This table is all that knows their names."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedrf.config import Config
    from fedrf.federation.method import Method

# They are imported on first use, since the command line lists them without loading torch.
METHODS = {
    "fedrf-plus": "plus:FedRFPlus",
    "fedrf-adapt": "adapt:FedRFAdapt",
    "fedrf-tca": "tca:FedRFTCA",
    "source-only": "source_only:SourceOnly",
}
ONE_ROUND = "fedrf-once"  # It has no rounds of gradient steps, and so is no ``Method``: see the folder ``once``.


def method_of(config: "Config") -> "Method":
    return resolve_name(f"{__name__}.{METHODS[config.method]}")(config)
