"""How a run in rounds ends at its target. But for the score, this needs no label, and it sends nothing."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf.data.rows import Relabelled, Rows, rows_per_batch
from fedrf.data.schema import Schema
from fedrf.data.site_data import SiteData
from fedrf.evaluation.priors import Priors, scales_and_bias
from fedrf.evaluation.scoring import Scores, score
from fedrf.evaluation.shifts import shifted_columns
from fedrf.federation.client import Client
from fedrf.federation.local import LABEL_SMOOTHING
from fedrf.run.results import Outcome

logger = logging.getLogger("fedrf")


def conclude(client: Client, data: SiteData, schema: Schema, rows: Rows, findings: dict[str, Any]) -> Outcome:
    """``findings`` are the server's, with the ``history`` and the sources' ``moments``."""
    history = findings.pop("history")
    findings, priors = _assess(client, schema, findings, findings.pop("moments", {}))
    scores = _score(client, data, schema, rows)
    for note in scores.notes:
        logger.warning("%s", note)
    told = findings["warnings"]
    untold = [note for note in data.notes(schema) if not any(note in each for each in told)]
    return Outcome(
        target=client.name,
        model=client.model,
        config=client.config,
        schema=schema,
        options=data.shards.options,
        priors=priors,
        findings=findings | {"warnings": list(dict.fromkeys([*told, *untold, *scores.notes]))},
        history=history,
        scores=scores,
        settings=asdict(client.config) | asdict(data.shards.options),
        read=data.survey.summary,
        device=client.device,
        shown=client.before_and_after,
    )


def _score(client: Client, data: SiteData, schema: Schema, rows: Rows) -> Scores:
    """The one use of the target's labels."""
    model = client.model.eval()
    if not data.survey.labels:
        return Scores()
    if model.frozen is not None:  # The client's rows are then its features, which come without labels.
        rows = Relabelled(client.feed.rows, rows.labels())

    def logits(x: Tensor) -> Tensor:
        return model.classify(model.embed(x.to(model.device)))

    return score(logits, rows.scan(rows_per_batch(rows.shape)), "classification", schema.classes, data.survey.labels)


def _assess(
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
    found: dict[str, Any] = dict(findings) | {"shifted_columns": shifts, "warnings": [*findings["warnings"], *warnings]}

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
    scales, bias = scales_and_bias(adapted, plain, weighed, found.get("fitted_mix") or weighed, LABEL_SMOOTHING)
    return found, Priors("equal", source_mix, found["target_mix"], scales, bias)
