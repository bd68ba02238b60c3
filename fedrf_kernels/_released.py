"""Keeps objects that users saved whole with ``torch.save`` loadable: a pickle names the module of each class."""

import sys
from types import ModuleType

from ._drift.detector import DriftDetector, DriftResult
from ._features.frequencies import Frequencies
from ._features.random_features import RandomFeatures
from ._losses.advice import BandwidthWatch
from ._losses.functions import mmd, rf_mmd
from ._losses.modules import RFMMDLoss
from ._losses.pool import median_bandwidth
from ._runtime.backends import BackendInfo, backend_info
from ._runtime.scratch import set_scratch_limit
from ._sketch.function import sketch
from ._statistics.stream import Sketch
from ._statistics.suggest import suggest_num_frequencies
from ._statistics.two_sample import TwoSampleResult, two_sample_test

_RELEASED_MODULES: dict[str, list[object]] = {
    "_advice": [BandwidthWatch],
    "_backends": [BackendInfo, backend_info],
    "_exact": [mmd],
    "_features": [RandomFeatures],
    "_frequencies": [Frequencies],
    "_loss": [RFMMDLoss, rf_mmd],
    "_pool": [median_bandwidth],
    "_scratch": [set_scratch_limit],
    "_sketch": [sketch],
    "_statistics.drift": [DriftDetector, DriftResult],
    "_stream": [Sketch],
    "_suggest": [suggest_num_frequencies],
    "_two_sample": [TwoSampleResult, two_sample_test],
}

for _name, _members in _RELEASED_MODULES.items():
    _module = sys.modules.setdefault(f"{__package__}.{_name}", ModuleType(f"{__package__}.{_name}"))
    vars(_module).update({member.__name__: member for member in _members})  # type: ignore[attr-defined]
