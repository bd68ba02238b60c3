"""AdaBN (Li et al., 2016): the target replaces every normalisation statistic by its own."""

from typing import Any

import torch
from torch.optim.swa_utils import update_bn

from fedrf.federation.local import Local
from fedrf.methods.source_only import SourceOnly
from fedrf.model.scaling import Scaler, moments_of


class AdaBN(SourceOnly):
    def conclude(self, local: Local) -> dict[str, Any]:
        """One pass over the target. On features, the only normalisation layer is the input's scaler."""
        batches = [batch.x for batch in local.feed.rows.scan(256) if len(batch.x) > 1]
        if isinstance(local.model.scaler, Scaler):
            local.model.scaler.fit([moments_of(torch.cat(batches)).cpu()], [1])
        update_bn(batches, local.model.extractor, local.device)
        return {}
