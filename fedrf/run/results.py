"""What the target's site writes at the end of a run: the model, result.json, the metrics and the report."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import fedrf_kernels as fk
from fedrf import folder, storage
from fedrf.data.client_data import ClientData
from fedrf.data.formats.cells import class_name
from fedrf.data.rows import Relabelled
from fedrf.data.schema import Schema, shifted
from fedrf.data.store import StoredRows
from fedrf.errors import listing
from fedrf.evaluation.scoring import score
from fedrf.federation.assessment import assess
from fedrf.federation.client import Client
from fedrf.predict import save_model
from fedrf.report.page import render

_LARGEST_CONFUSION = 200  # With more classes the matrix is left out, since it grows with their square.

logger = logging.getLogger("fedrf")


def _score(
    client: Client, data: ClientData, schema: Schema, rows: StoredRows
) -> tuple[dict[str, Any] | None, list[str]]:
    """The one use of the target's labels. A row of a class that no source has counts as wrong."""
    labels = dict(data.survey.labels)
    if "-1" not in schema.classes:
        labels.pop("-1", None)  # scikit-learn's mark for a row without a label.
    classes = set(map(class_name, schema.classes))
    foreign = {name: count for name, count in labels.items() if name not in classes}
    if len(foreign) == len(labels):
        note = f"The target is not scored: its labels ({listing(labels)}) match none of {listing(schema.classes)}."
        return None, [note] * bool(labels)
    # The client's rows are a frozen backbone's features, where there is one, and it has never seen their labels.
    scored = Relabelled(client.feed.rows, rows.labels)
    scores = score(client.model, scored, lambda x: client.model.classify(client.model.embed(x)))
    assert scores is not None
    known, total = scores["rows"], sum(labels.values())
    scores["rows"] = total
    scores["accuracy"] *= known / total
    scores["balanced_accuracy"] *= 1 - len(foreign) / len(labels)
    note = f"No source has the class {listing(foreign)}: {total - known:,} of the target's rows count as wrong."
    if shifted(labels, classes):
        note += " One side numbers its classes from 0 and the other from 1, and they are matched by value."
    return scores, [note] * bool(foreign)


def write_results(
    out: Path, client: Client, data: ClientData, schema: Schema, rows: StoredRows, findings: dict[str, Any]
) -> dict[str, Any]:
    """``findings`` are the server's. result.json comes last, so that it marks a run as complete."""
    findings, priors = assess(client, schema, findings, findings.pop("moments", {}))
    scores, notes = _score(client, data, schema, rows)
    for note in notes:
        logger.warning("%s", note)
    history, told = findings["history"], findings["warnings"]
    untold = [note for note in data.notes(schema) if not any(note in each for each in told)]
    result = {
        "format_version": folder.RESULT_FORMAT.version,
        "method": client.config.method,
        "backend": fk.backend_info(client.device).name,
        "target": client.name,
        "target_accuracy": scores and scores["accuracy"],
        **{key: value for key, value in findings.items() if key != "history"},
        "warnings": list(dict.fromkeys([*told, *untold, *notes])),
        "target_scores": scores,
        "target_labelled": bool(scores or notes),
        "classes": schema.classes,
        "input": {
            "shape": list(schema.shape),
            "numbers": len(schema.numbers),
            "categories": {name: len(values) for name, values in schema.categories.items()},
            "read": data.survey.summary,
        },
        "settings": asdict(client.config) | asdict(data.reader.options),
    }
    out.mkdir(parents=True, exist_ok=True)
    save_model(out, client.model, client.config, schema, data.reader.options, priors)
    return finish_folder(out, result, history, render(result, history, *client.before_and_after()))


def finish_folder(out: Path, result: dict[str, Any], history: list[dict[str, Any]], report: str) -> dict[str, Any]:
    """Write all that stands beside the model."""
    storage.write(out / folder.METRICS, folder.metric_lines(history))
    storage.write(out / folder.REPORT, report)
    if "confusion" in (result["target_scores"] or ()) and len(result["classes"]) > _LARGEST_CONFUSION:
        result["target_scores"]["confusion"] = None
    storage.write(out / folder.RESULT, json.dumps(result, indent=2) + "\n")
    return result
