"""report.html: one page that needs no network and runs no script.

It shows the target's own rows and what the messages carried, and nothing else of any source.
"""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from torch import Tensor

from fedrf.errors import printable
from fedrf.evaluation.scoring import Scores
from fedrf.evaluation.shifts import describe
from fedrf.model.network import View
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


def _grid(names: Sequence[str], shown: list[int], cells: np.ndarray, shades: np.ndarray) -> dict[str, Any]:
    """``cells`` and ``shades`` are those of the rows and columns ``shown``."""
    rows = [list(zip(*row, strict=True)) for row in zip(cells.tolist(), shades.tolist(), strict=True)]
    return {"names": [names[place] for place in shown], "rows": rows, "left_out": len(names) - len(shown)}


def _confusion(classes: Sequence[str], counts: np.ndarray | None) -> dict[str, Any] | None:
    if counts is None:
        return None
    totals = counts.sum(axis=1)
    shown = _largest(totals + counts.sum(axis=0))
    cells = counts[np.ix_(shown, shown)]
    return _grid(classes, shown, cells, cells / np.maximum(totals[shown, None], 1))


def _pairwise(result: dict[str, Any]) -> dict[str, Any] | None:
    if not (pairs := result.get("pairwise_distances")):
        return None
    distances = np.array(pairs["mmd"], dtype=float).clip(min=0)
    shown = list(range(min(len(distances), MOST_CLIENTS)))
    cells = distances[np.ix_(shown, shown)]
    return _grid(pairs["clients"], shown, cells, cells / max(distances.max(), 1e-12))


def _distances(result: dict[str, Any]) -> list[dict[str, Any]]:
    before, after = result.get("distances_before") or {}, result.get("distances") or {}
    names = sorted(before.keys() | after.keys(), key=lambda name: (-before.get(name, 0), name))
    return [{"name": name, "before": before.get(name), "after": after.get(name)} for name in names[:MOST_CLIENTS]]


def render(
    result: dict[str, Any], history: Sequence[dict[str, Any]], scores: Scores, shown: tuple[View, View] | Tensor
) -> str:
    """The page for ``result``, as in result.json. For ``shown``, see ``Outcome``."""
    if isinstance(shown, Tensor):
        template, parts = "one_round.html.jinja", _of_outputs(result, scores, shown)
        if not result.get("one_round"):  # A regression, or several labels, from rounds.
            parts |= {"curves": _image(figures.curves(history)), "distances": _distances(result)}
    else:
        template, parts = "report.html.jinja", _of_rounds(result, history, *shown)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedrf.report", "."),
        autoescape=True,
        finalize=_without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=bytes_text, describe=describe)
    parts |= {"facts": facts_of(result), "pairwise": _pairwise(result)}
    parts |= {"confusion": _confusion(result["classes"], scores.confusion)}
    return environment.get_template(template).render(result=result, **parts)


def _without_controls(value: object) -> object:
    """Every value on the page passes through here. What a macro has made is markup, whose values have passed."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _of_rounds(result: dict[str, Any], history: Sequence[dict[str, Any]], before: View, after: View) -> dict[str, Any]:
    adapted = any(record["phase"] == "adapt" for record in history)
    views = {"Before adaptation": before, "After adaptation": after} if adapted else {"Without adaptation": after}
    return {
        "curves": _image(figures.curves(history)),
        "features": _image(figures.features(views, result["classes"])),
        "distances": _distances(result),
        "class_mix": _class_mix(result, after.predicted),
    }


def _of_outputs(result: dict[str, Any], scores: Scores, outputs: Tensor) -> dict[str, Any]:
    task = (result.get("one_round") or result["settings"])["task"]
    if task == "regression":
        pairs = None if scores.pairs is None else scores.pairs.tolist()
        figure = figures.predictions(outputs[:, 0].numpy(), "prediction", pairs, ("truth", "prediction"))
    else:
        shares = outputs.sigmoid().flatten() if task == "multilabel" else outputs.softmax(1).amax(1)
        title = "probability of a label" if task == "multilabel" else "probability of the predicted class"
        curve = (scores.values or {}).get("calibration")
        figure = figures.predictions(shares.numpy(), title, curve, ("probability", "frequency"))
    class_mix = _class_mix(result, outputs.argmax(1)) if task == "classification" else None
    return {"figure": _image(figure), "class_mix": class_mix}
