"""report.html: one page that needs no network and runs no script.

It shows the target's own rows and what the messages carried, and nothing else of any source.
"""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from torch import Tensor

from fedrf.evaluation.scoring import View
from fedrf.evaluation.shifts import describe
from fedrf.report import figures
from fedrf.report.facts import bytes_text, facts_of

MOST_CLASSES, MOST_CLIENTS = 24, 10  # A table shows at most this many.


def _image(svg: str) -> str:
    """As the source of an <img>, where nothing in it can act on the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _largest(sizes: Any) -> list[int]:
    """The places of the largest entries, in their own order."""
    return sorted(np.argsort(-np.asarray(sizes), kind="stable")[:MOST_CLASSES].tolist())


def _class_mix(result: dict[str, Any], chosen: Tensor) -> list[dict[str, Any]]:
    predicted = np.bincount(chosen.numpy(), minlength=len(result["classes"]))
    columns = {
        "Sources": result.get("source_mix"),
        "Target, estimated": result.get("target_mix"),
        "Target, as predicted": predicted / predicted.sum(),
    }
    shares = {title: mix for title, mix in columns.items() if mix is not None}
    intervals = result.get("target_mix_interval") or [None] * len(predicted)
    return [
        {
            "name": result["classes"][place],
            "interval": intervals[place],
            "shares": {title: float(mix[place]) for title, mix in shares.items()},
        }
        for place in _largest(np.max(list(shares.values()), axis=0))
    ]


def _grid(names: Sequence[str], cells: np.ndarray, shades: np.ndarray, shown: list[int]) -> dict[str, Any]:
    rows = [[(cells[row, column].item(), float(shades[row, column])) for column in shown] for row in shown]
    return {"names": [names[place] for place in shown], "rows": rows, "left_out": len(names) - len(shown)}


def _confusion(result: dict[str, Any]) -> dict[str, Any] | None:
    if "confusion" not in (result["target_scores"] or ()):
        return None
    counts = np.array(result["target_scores"]["confusion"])
    totals = counts.sum(axis=1, keepdims=True)
    return _grid(result["classes"], counts, counts / np.maximum(totals, 1), _largest(totals[:, 0] + counts.sum(axis=0)))


def _pairwise(result: dict[str, Any]) -> dict[str, Any] | None:
    if not (pairs := result.get("pairwise_distances")):
        return None
    distances = np.array(pairs["mmd"], dtype=float).clip(min=0)
    shown = list(range(min(len(distances), MOST_CLIENTS)))
    return _grid(pairs["clients"], distances, distances / max(distances.max(), 1e-12), shown)


def _distances(result: dict[str, Any]) -> list[dict[str, Any]]:
    before, after = result.get("distances_before") or {}, result.get("distances") or {}
    names = sorted(before.keys() | after.keys(), key=lambda name: (-before.get(name, 0), name))
    return [{"name": name, "before": before.get(name), "after": after.get(name)} for name in names[:MOST_CLIENTS]]


def render(result: dict[str, Any], history: Sequence[dict[str, Any]], before: View, after: View) -> str:
    """The page for ``result``, as in result.json."""
    adapted = any(record["phase"] == "adapt" for record in history)
    views = {"Before adaptation": before, "After adaptation": after} if adapted else {"Without adaptation": after}
    return _page(
        "report.html.jinja",
        result,
        curves=_image(figures.curves(history)),
        features=_image(figures.features(views, result["classes"])),
        distances=_distances(result),
        class_mix=_class_mix(result, after.predicted),
    )


def render_one_round(result: dict[str, Any], outputs: Tensor) -> str:
    """The page of a model from summaries. ``outputs`` are its logits or numbers for a sample of the target."""
    task, scores = result["one_round"]["task"], result["target_scores"] or {}
    if task == "regression":
        figure = figures.predictions(outputs[:, 0].numpy(), "prediction", scores.get("pairs"), ("truth", "prediction"))
    else:
        shares = outputs.sigmoid().flatten() if task == "multilabel" else outputs.softmax(1).amax(1)
        title = "probability of a label" if task == "multilabel" else "probability of the predicted class"
        figure = figures.predictions(shares.numpy(), title, scores.get("calibration"), ("probability", "frequency"))
    class_mix = _class_mix(result, outputs.argmax(1)) if task == "classification" else None
    return _page("one_round.html.jinja", result, figure=_image(figure), class_mix=class_mix)


def _page(template: str, result: dict[str, Any], **parts: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedrf.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=bytes_text, describe=describe)
    shared = {"facts": facts_of(result), "pairwise": _pairwise(result), "confusion": _confusion(result)}
    return environment.get_template(template).render(result=result, **shared, **parts)
