"""One Office target from its images, through the command line, with the backbone's last stage trained."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.tables.data import IMAGES
from bench.tables.runs import append_row

TARGET = "caltech"
BACKBONE = "timm/resnet18.a1_in1k"
# A step through the last stage costs a hundred times one on features, so the run is shorter than the default.
FLAGS = ["--finetune", "--rounds", "8", "--local-steps", "5", "--batch-size", "32"]


def _run(root: Path, method: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        command = ["train", str(root / IMAGES), "--target", TARGET, "--out", str(out), "--backbone", BACKBONE, *FLAGS]
        subprocess.run([sys.executable, "-m", "fedrf", *command, "--method", method], check=True)
        result = json.loads((out / "result.json").read_text())
    row = {"target": TARGET, "backbone": BACKBONE, "flags": " ".join(FLAGS), "method": method}
    return row | {"accuracy": round(result["target_accuracy"], 2), **result["traffic"]}


def run_on_images(root: Path, results: Path) -> None:
    done = [row["method"] for row in csv.DictReader(results.read_text().splitlines())] if results.exists() else []
    for method in ("source-only", "fedrf-plus"):
        if method not in done:
            append_row(_run(root, method), results)
