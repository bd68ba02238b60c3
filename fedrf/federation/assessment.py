"""What the target finds out at the end from its own rows. It needs no label, and sends none of it."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf.data.schema import Schema
from fedrf.evaluation.priors import Priors, calibrate
from fedrf.evaluation.shifts import shifted_columns
from fedrf.federation.client import Client
from fedrf.federation.local import LABEL_SMOOTHING

logger = logging.getLogger("fedrf")


def assess(
    client: Client, schema: Schema, findings: Mapping[str, Any], moments: Mapping[str, Tensor]
) -> tuple[dict[str, Any], Priors | None]:
    """The server's ``findings`` with the target's own, and the model's priors. ``moments`` are the sources'."""
    shifts, warnings = list[dict[str, Any]](), list[str]()
    if schema.columns and moments:
        own = client.moments()
        sites = {} if own is None else {client.name: own[:2].numpy()}
        sites |= {name: each.numpy().copy() for name, each in moments.items()}
        for each in sites.values():
            each[0, : len(schema.numbers)] += schema.offset
        shifts, warnings = shifted_columns(sites, findings["rows"], schema.numbers, schema.categories)
    for warning in warnings:
        logger.warning("%s", warning)
    found = {key: value for key, value in findings.items() if key != "moments"}
    found |= {"shifted_columns": shifts, "warnings": [*findings["warnings"], *warnings]}

    source_mix, interval = found["source_mix"], client.local.memory.get("mix_interval")
    found |= {"target_mix_interval": None, "target_mix_from": found["target_mix"] and "sketches"}
    if interval is not None and found["target_mix"] is None and source_mix is not None:
        found |= {"target_mix": source_mix, "target_mix_from": "sources"}
    if interval is not None and (mix := found["target_mix"]) is not None:
        low, high = interval.double().cpu().numpy()
        found["target_mix_interval"] = np.stack([np.minimum(low, mix), np.maximum(high, mix)], 1).tolist()
    if source_mix is None:
        return found, None
    with torch.no_grad():
        adapted = client.logits()
        with client.unadapted_model(statistics=False):
            plain = client.logits()
    # Each source took its own shares out of the logits, so the average of their models lacks the average of those.
    weighed = found.get("weighed_mix", source_mix)
    scales, bias = calibrate(adapted, plain, weighed, found.get("fitted_mix") or weighed, LABEL_SMOOTHING)
    return found, Priors("equal", source_mix, found["target_mix"], scales, bias)
