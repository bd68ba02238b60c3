"""One Office target from its images, through the command line, with the backbone's last stage trained."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.tables.data import IMAGES

TARGET = "caltech"
BACKBONE = "timm/resnet18.a1_in1k"
# A step through the last stage costs a hundred times one on features, so the run is shorter than the default.
FLAGS = ["--finetune", "--rounds", "8", "--local-steps", "5", "--batch-size", "32"]


def run_on_images(root: Path, results: Path) -> None:
    if results.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        command = ["train", str(root / IMAGES), "--target", TARGET, "--out", str(out), "--backbone", BACKBONE, *FLAGS]
        subprocess.run([sys.executable, "-m", "fedrf", *command], check=True)
        result = json.loads((out / "result.json").read_text())
    row = {"target": TARGET, "backbone": BACKBONE, "flags": " ".join(FLAGS), "method": result["method"]}
    row |= {"accuracy": round(result["target_accuracy"], 2), **result["traffic"]}
    with results.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        writer.writeheader()
        writer.writerow(row)
