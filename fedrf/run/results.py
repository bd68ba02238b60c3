"""The one writer of results: the model, result.json, the metrics and the report, for every method."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf import folder, storage
from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.options import ReadOptions
from fedrf.data.schema import Schema
from fedrf.evaluation import trained_rows
from fedrf.evaluation.priors import Priors
from fedrf.evaluation.scoring import Scores
from fedrf.model.network import Model, View
from fedrf.once.network import OneRoundModel
from fedrf.predict import save_model

REHEARSAL = "rehearsal"  # Among the findings, it marks a run whose target is a source that only plays that part.
_LARGEST_CONFUSION = 200  # With more classes, result.json leaves the matrix out, since it grows with their square.


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a run leaves at its target.

    Attributes:
        findings: JSON values, under the keys of result.json, with the ``traffic`` and all ``warnings``.
        history: A record of each round.
        settings: The flags that had an effect.
        read: What was read of the target's data, and what was not.
        device: Where the sketches were computed.
        shown: Gives a sample of the target's rows for the report's figure: before and after adaptation, or as the
            outputs of a model from summaries.
        trained_rows: Digests of the target's rows whose labels the model has learned.
    """

    target: str
    model: Model | OneRoundModel
    config: Config
    schema: Schema
    options: ReadOptions
    priors: Priors | None
    findings: dict[str, Any]
    history: list[dict[str, Any]]
    scores: Scores
    settings: dict[str, Any]
    read: str
    device: torch.device
    shown: Callable[[], tuple[View, View] | Tensor]
    trained_rows: Tensor | None = None

    def result(self, most_classes: int | None = _LARGEST_CONFUSION) -> dict[str, Any]:
        """As in result.json. docs/formats.md lists the keys."""
        scores, schema = self.scores, self.schema
        return {
            "format_version": folder.RESULT_FORMAT.version,
            "method": self.config.method,
            "backend": fk.backend_info(self.device).name,
            "target": self.target,
            "target_accuracy": (scores.values or {}).get("accuracy"),
            **self.findings,
            "target_scores": scores.as_json(most_classes),
            "target_labelled": bool(scores.values or scores.notes),
            "classes": schema.classes,
            "input": {
                "shape": list(schema.shape),
                "numbers": len(schema.numbers),
                "categories": {name: len(values) for name, values in schema.categories.items()},
                "read": self.read,
            },
            "settings": self.settings,
        }

    def in_brief(self) -> dict[str, Any]:
        """All that the target of a rehearsal tells. It is no more than a source's held-out score and its classes."""
        values = self.scores.values or {}
        scores = {name: values[name] for name in ("accuracy", "r2", "micro_f1") if name in values}
        if values.get("rows", 0) < SMALLEST_GROUP:
            scores = {}
        return {"scores": scores, "bytes": sum(self.findings["traffic"].values()), "classes": self.schema.classes}

    def write(self, out: Path) -> dict[str, Any]:
        """Write all the files or none, and return the result."""
        from fedrf.report.page import render  # Only the target pays for importing the report.

        result = self.result()
        texts = {
            folder.METRICS: folder.metric_lines(self.history),
            folder.REPORT: render(result, self.history, self.scores, self.shown()),
            folder.RESULT: json.dumps(result, indent=2) + "\n",
        }
        with folder.replacing_results(out) as paths:
            save_model(paths[folder.MODEL], self.model, self.config, self.schema, self.options, self.priors)
            for name, text in texts.items():
                paths[name].write_bytes(storage.as_bytes(text))
            if self.trained_rows is None:
                (out / folder.TRAINED_ROWS).unlink(missing_ok=True)
            else:
                trained_rows.FORMAT.save(out / folder.TRAINED_ROWS, {"digests": self.trained_rows})
        return result
