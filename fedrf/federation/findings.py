"""What the server can tell the user from the messages alone, as JSON values."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from fedrf.adaptation.pseudo_labels import Experience
from fedrf.config import SMALLEST_GROUP
from fedrf.evaluation.tally import is_no_better_than_chance, scores_of
from fedrf.evaluation.warnings import MOST_CLIENTS_COMPARED, chance_note, change_notes
from fedrf.federation.averaging import Update, average
from fedrf.federation.messages import Reply
from fedrf.federation.server import Server
from fedrf.federation.sketches import pool

logger = logging.getLogger("fedrf")


def at_start(server: Server, replies: Mapping[str, Reply]) -> dict[str, Any]:
    method = server.method
    if server.config.protocol == "III" and "classifier" not in method.averaged(server.model, is_target=False):
        logger.warning(
            "Under %s, protocol III is the same as II: it spaces out the averages of the classifier while the "
            "clients align, and this method has none. classifier-interval has no effect.",
            server.config.method,
        )
    return {
        "rows": {name: int(reply.rows) for name, reply in replies.items()},
        "distances": {},
        "pairwise_distances": None,
        "source_mix": server.findings.get("source_mix"),
    }


def after_warmup(server: Server) -> dict[str, Any]:
    """Distances while all clients still share one model, so that they compare the data alone."""
    found: dict[str, Any] = {"distances_before": server.distances()}
    names = sorted(server.sketches, key=lambda name: (name != server.task.target, name))[:MOST_CLIENTS_COMPARED]
    if names:
        wholes = torch.stack([server.sketches[name].whole() for name in names]).double()
        found["pairwise_distances"] = {"clients": names, "mmd": (wholes - wholes[:, None]).square().sum(2).tolist()}
    if trials := [server.trials[name] for name in server.task.sources if name in server.trials]:
        mixes, outcomes = map(torch.stack, zip(*trials, strict=True))
        experience = Experience.of(mixes, *outcomes.mean(0).tolist())
        found["experience"] = experience._asdict() | {"mix": experience.mix.tolist()}
    sources = pool(server.source_sketches())
    # Sites of the first release send no class counts, so the rows behind their sketches must do.
    lacks_mix = server.findings["source_mix"] is None and server.method.sketches_by_class
    if lacks_mix and sources and (counts := sources.counts[:-1]).all():
        found["source_mix"] = (counts.double() / counts.sum()).tolist()
    return found


def at_end(server: Server, replies: Mapping[str, Reply]) -> dict[str, Any]:
    target = replies[server.task.target]
    by_source = {name: reply.tally for name, reply in replies.items() if reply.tally is not None}
    tallies = list(by_source.values())
    changed = None if target.changed is None else float(target.changed)
    warnings = change_notes(changed, "label a few rows, and compare with source-only")
    if server.method.adapts and not server.findings["distances_before"]:
        warnings.append(
            f"The target, or every source, has fewer than {SMALLEST_GROUP} rows to sketch, so their distance is "
            "unknown and adaptation had little or nothing to go on."
        )
    if server.config.holdout and not any(tally.any() for tally in tallies):
        warnings.append("The sources have too few rows to hold any out, so there is no held-out score.")
    elif tallies and is_no_better_than_chance(total := torch.stack(tallies).sum(0)):
        balanced = (scores_of(total) or {})["balanced_accuracy"]
        warnings.append(chance_note(f"the sources' held-out rows: its balanced accuracy is {balanced:.1f}%"))
    for warning in warnings:
        logger.warning("%s", warning)
    sources = [replies[name] for name in sorted(server.task.sources) if name in replies]
    fitted = [Update({"mix": each.mix}, int(each.rows)) for each in sources if each.mix is not None and each.rows > 0]
    return {
        "fitted_mix": average(fitted, server.config.weight_cap)["mix"].tolist() if fitted else None,
        "distances_before": server.findings.get("distances_before", {}),
        "distances": server.distances(),
        "target_mix": None if target.mix is None or not target.mix.any() else target.mix.tolist(),
        "changed_predictions": changed,
        "source_steps": server.schedule.source_steps * server.schedule.source_rounds,
        "holdout": scores_of(torch.stack(tallies).sum(0)) if tallies else None,
        "holdout_by_source": {name: scores for name, tally in by_source.items() if (scores := scores_of(tally))},
        "warnings": warnings,
    }
