"""AdaBN (Li et al., 2016): the target replaces every normalisation statistic by its own."""

import torch
from torch.optim.swa_utils import update_bn

from bench.tables.federation import Federation
from fedrf.model.scaling import Scaler, moments_of
from fedrf.train import train


def adabn(federation: Federation) -> None:
    """Source-only training, then one pass. On features, the only normalisation layer is the input's scaler."""
    for _ in train(*federation):
        pass
    target = federation.engine.clients[federation.server.task.target]
    batches = [batch.x for batch in target.feed.rows.scan(256) if len(batch.x) > 1]
    if isinstance(target.model.scaler, Scaler):
        target.model.scaler.fit([moments_of(torch.cat(batches))], [1])
    update_bn(batches, target.model.extractor)
