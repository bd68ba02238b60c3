"""A run's result in a few lines of text, for the terminal and the top of the report."""

from functools import partial
from typing import Any

from fedrf.errors import listing

_few = partial(listing, show=str)


def bytes_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} GB"


def scores_text(scores: dict[str, Any]) -> str:
    rows = f" on {scores['rows']:,} rows"
    if "rmse" in scores:
        r2 = "" if scores["r2"] is None else f"R² {scores['r2']:.3f}, "
        return f"{r2}RMSE {scores['rmse']:.4g}, mean absolute error {scores['mae']:.4g}{rows}"
    auroc = "" if scores["auroc"] is None else f", AUROC {scores['auroc']:.3f}"
    if "labels" in scores:
        f1 = f"F1 {scores['micro_f1']:.3f} (macro {scores['macro_f1']:.3f})"
        return f"{f1}{auroc}, all labels right in {scores['exact_match']:.1f}%{rows}"
    return f"{scores['accuracy']:.1f}% (balanced {scores['balanced_accuracy']:.1f}%{auroc}){rows}"


def _input_text(result: dict[str, Any]) -> str:
    shape, numbers, categories = (result["input"][key] for key in ("shape", "numbers", "categories"))
    if len(shape) > 1:
        return f"images at {shape[1]} × {shape[2]}"
    texts = _few(f"{name} ({count})" for name, count in categories.items())
    return f"{numbers:,} columns of numbers" + (f", categories in {texts}" if texts else "")


def facts_of(result: dict[str, Any]) -> dict[str, str]:
    """Headings with their text. What a run did not measure is left out."""
    traffic, scores = result["traffic"], result["target_scores"]
    once, settings = result.get("one_round"), result["settings"]
    task, count = settings.get("task", "classification"), len(result["classes"])
    outputs = {"regression": "a number to predict", "multilabel": f"{count:,} labels"}.get(task, f"{count:,} classes")
    rounds = "1 round" if result["rounds"] == 1 else f"{result['rounds']:,} rounds"
    facts = {
        "Run": f"{result['method']} to {result['target']}, {rounds}, back end {result['backend']}",
        "Data": f"{sum(result['rows'].values()):,} training rows at {len(result['rows']):,} clients, "
        f"{outputs}, {_input_text(result)}",
    }
    if read := result["input"].get("read"):
        facts["Read at the target"] = read
    why = "the target's labels match no class" if result.get("target_labelled") else "the target has no labels to score"
    facts["Target accuracy" if task == "classification" else "Target score"] = (
        scores_text(scores) if scores else f"unknown: {why}"
    )
    if taught := result.get("target_labels"):
        facts["Target labels"] = (
            f"{taught['rows']:,} trained the model at weight {taught['weight']:g}, so the score is by cross-validation"
        )
    if "calibration_error" in (scores or ()):
        assumed = "" if once or task != "classification" else ", for --prior equal"
        facts["Calibration error"] = f"{scores['calibration_error']:.3f}{assumed}"
    if once:
        facts["Sources' shares"] = _few(f"{name} {share:.0%}" for name, share in once["source_weights"].items())
    elif (drawn := result.get("source_steps", 0) * settings["batch_size"]) and drawn < max(
        rows for name, rows in result["rows"].items() if name != result["target"]
    ):
        facts["Rows used"] = f"at most {drawn:,} of each source's; for more, pass --epochs"
    if result.get("holdout"):
        facts["Sources, held out"] = scores_text(result["holdout"])
    if before := result.get("distances_before"):
        after = result.get("distances") or {}
        facts["MMD to the target"] = _few(
            f"{name} {before[name]:.3f}" + (f" → {after[name]:.3f}" if name in after else "")
            for name in sorted(before, key=before.get, reverse=True)
        )
    if shifts := result.get("shifted_columns"):
        facts["Shifted most"] = ", ".join(f"{each['column']} at {each['site']}" for each in shifts[:3])
    if result.get("target_mix_from") == "sources":
        facts["Estimated class mix"] = "the data cannot tell it from the sources'"
    elif mix := result.get("target_mix"):
        ranges = [f" ({low:.0%} to {high:.0%})" for low, high in result.get("target_mix_interval") or ()]
        shares = sorted(zip(mix, result["classes"], ranges or [""] * len(mix), strict=True), key=lambda row: -row[0])
        facts["Estimated class mix"] = _few(f"{name}: {share:.0%}{span}" for share, name, span in shares)
    if result.get("changed_predictions") is not None:
        facts["Adaptation changed"] = f"{result['changed_predictions']:.1%} of the target's predictions"
    if skipped := result.get("skipped_checks"):
        facts["Checks skipped"] = " ".join(skipped)
    kinds = ", ".join(f"{kind} {bytes_text(size)}" for kind, size in traffic.items() if size)
    return facts | {"Sent": f"{bytes_text(sum(traffic.values()))} ({kinds})"}
