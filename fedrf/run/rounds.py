"""How a run in rounds ends at its target. But for the score, this needs no label, and it sends nothing."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf.adaptation.few_labels import ModelSample
from fedrf.data.rows import Relabelled, Rows, rows_per_batch
from fedrf.data.schema import Schema
from fedrf.data.site_data import SiteData
from fedrf.evaluation.priors import Priors, scales_and_bias
from fedrf.evaluation.scoring import Pairs, Scores, score
from fedrf.evaluation.shifts import shifted_columns
from fedrf.federation.client import Client
from fedrf.federation.objective import LABEL_SMOOTHING, Loss
from fedrf.model.network import FREE_LABELS, LOGIT_SCALE
from fedrf.model.scaling import Regressor
from fedrf.run.results import Outcome
from fedrf.run.target_labels import Taught, learn_from_labels

logger = logging.getLogger("fedrf")


def conclude(client: Client, data: SiteData, schema: Schema, rows: Rows, findings: dict[str, Any]) -> Outcome:
    """``findings`` are the server's, with the ``history`` and the sources' ``moments``."""
    history = findings.pop("history")
    taught = _learn_from_labels(client, data, schema, rows) if client.config.target_labels == "train" else None
    findings, priors = _assess(client, schema, findings, findings.pop("moments", {}))
    scores = taught.scores if taught else _score(client, data, schema, rows)
    if taught:
        findings["target_labels"] = taught.findings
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
        shown=client.before_and_after if client.feed.has_classes else client.logits,
        trained_rows=taught.digests if taught else None,
    )


@torch.no_grad()
def _learn_from_labels(client: Client, data: SiteData, schema: Schema, rows: Rows) -> Taught:
    """Correct the model's last layer in place. If the request comes twice, it starts from the same layer again."""
    model, memory = client.model.eval(), client.local.memory
    is_scaled = isinstance(model.classifier, Regressor)
    layer = model.classifier.linear if is_scaled else model.classifier
    for name, value in layer.named_parameters():
        value.copy_(memory.setdefault(f"untaught.{name}", value.detach().clone()))

    def last_input(features: Tensor) -> Tensor:
        return LOGIT_SCALE * model.projection(features)

    def read(x: Tensor) -> tuple[Tensor, Tensor]:
        features = model.features(x).to(client.device)
        return last_input(features), model.classify(features)

    embedded = torch.cat([model.embed(x) for x in client.local.batches])
    sample = ModelSample(last_input(embedded), model.classify(embedded))
    batches = rows.scan(client.feed.inference_rows)
    taught = learn_from_labels(read, batches, sample, model.task, schema.classes, data.survey.labels)
    unit = model.classifier.deviation.cpu() if is_scaled else 1.0
    layer.weight += (taught.correction.weights / unit).T.to(layer.weight)
    layer.bias += (taught.correction.bias / unit).to(layer.bias)
    return taught


@torch.no_grad()
def _score(client: Client, data: SiteData, schema: Schema, rows: Rows) -> Scores:
    """The one use of the target's labels, unless they are to train."""
    model, counts = client.model.eval(), Counter(data.survey.labels)
    if not data.shards.first.label or (client.feed.has_classes and not counts and client.feed.loader is None):
        return Scores()
    if model.frozen is not None:  # The client's rows are then its features, which come without labels.
        rows = Relabelled(client.feed.rows, rows.labels())
    size = min(client.feed.inference_rows, rows_per_batch((len(schema.classes),)))
    batches = (batch for batch in rows.scan(size) if batch.y is not None)
    pairs: Any = ((model.outputs(batch.x.to(client.device)).cpu(), batch.y) for batch in batches)
    if model.task == FREE_LABELS:
        return _of_free_labels(pairs, client.local.plain_loss, client.device)
    if not client.feed.has_classes:
        pairs = ((outputs.reshape(len(y), -1), y.double().reshape(len(y), -1)) for outputs, y in pairs)
    elif client.feed.loader is not None:  # No earlier pass has counted all its classes.
        counts.clear()
        pairs = _counting(pairs, counts)
    return score(lambda outputs: outputs, pairs, model.task, schema.classes, counts)


def _counting(pairs: Pairs, counts: Counter[str]) -> Pairs:
    for outputs, y in pairs:
        counts.update(str(label) for label in y.tolist() if label >= 0)
        yield outputs, y


def _of_free_labels(pairs: Pairs, loss: Loss, device: torch.device) -> Scores:
    """The mean loss. With a class for each position, as in segmentation, also accuracy and mean IoU."""
    rows, total = 0, 0.0
    sums: Tensor | None = None  # For each class: positions that are of it, are taken for it, and both.
    for outputs, y in pairs:
        rows += len(y)
        total += len(y) * float(loss(outputs.to(device), y.to(device)))
        classes = outputs.shape[1] if outputs.ndim > 2 else 0
        if classes > 1 and not y.is_floating_point() and y.shape == outputs[:, 0].shape:
            known = (y >= 0) & (y < classes)  # Other numbers, such as 255, mark positions to ignore.
            truth, predicted = y[known].long(), outputs.argmax(1)[known]
            found = [each.bincount(minlength=classes) for each in (truth, predicted, truth[truth == predicted])]
            sums = torch.stack(found) + (0 if sums is None else sums)
    values = {"rows": rows, "loss": total / rows}
    if sums is not None and sums.any():
        actual, taken, both = sums.double()
        values["accuracy"] = 100 * float(both.sum() / actual.sum())
        values["mean_iou"] = 100 * float((both / (actual + taken - both)).nanmean())
    return Scores(values)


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
    if source_mix is None or not client.local.balances:
        return found, None
    plain = adapted = client.logits()
    if client.unadapted:
        with client.unadapted_model(statistics=False):
            plain = client.logits()
    # Each source took its own shares out of the logits, so the average of their models lacks the average of those.
    weighed = found.get("weighed_mix", source_mix)
    scales, bias = scales_and_bias(adapted, plain, weighed, found.get("fitted_mix") or weighed, LABEL_SMOOTHING)
    return found, Priors("equal", source_mix, found["target_mix"], scales, bias)
