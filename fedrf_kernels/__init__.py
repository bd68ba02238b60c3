"""Maximum mean discrepancy for PyTorch, on fused random-feature kernels.

>>> import torch, fedrf_kernels as fk
>>> x = torch.randn(200, 8, requires_grad=True)
>>> fk.MMDLoss()(x, torch.randn(300, 8) + 1).backward()
>>> x.grad.shape
torch.Size([200, 8])
"""

from . import _released, compat  # noqa: F401
from ._drift.detector import DriftDetector
from ._features.random_features import RandomFeatures
from ._losses.functions import mmd, rf_mmd
from ._losses.modules import MMDLoss, RFMMDLoss
from ._losses.pool import median_bandwidth
from ._runtime.backends import backend_info
from ._runtime.scratch import set_scratch_limit
from ._sketch.function import sketch
from ._statistics.kid import kid
from ._statistics.stream import Sketch
from ._statistics.suggest import suggest_num_frequencies
from ._statistics.two_sample import two_sample_test

__all__ = [
    "DriftDetector",
    "MMDLoss",
    "RFMMDLoss",
    "RandomFeatures",
    "Sketch",
    "backend_info",
    "compat",
    "kid",
    "median_bandwidth",
    "mmd",
    "rf_mmd",
    "set_scratch_limit",
    "sketch",
    "suggest_num_frequencies",
    "two_sample_test",
]
