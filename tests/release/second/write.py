"""Wrote ``files/``. It runs only on the second release, whose private names it uses, and its output never changes.

git worktree add ../released dc4fcb6
PYTHONPATH=../released python tests/release/second/write.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import cases
import torch
from cases import FILES

import fedrf
from fedrf import storage
from fedrf.cli import main


def command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def write_one_round(kind, clients, scratch):
    """An invitation, and for exact and for private summaries: one from each source, and the model that they give."""
    invitation, logits = FILES / f"{kind}.invitation", {}
    command("invite", clients["c"], "--num-frequencies", 8, "--out", invitation)
    classes = ["sick", "well"] if kind == "table" else [0, 1, 2]
    budgets = {"exact": [], "private": ["--epsilon", 50, "--delta", 1e-6, "--classes", *classes]}
    for privacy, budget in budgets.items():
        summaries = [FILES / f"{kind}-{privacy}-{source}.summary" for source in "ab"]
        for source, summary in zip("ab", summaries, strict=True):
            command("summarize", clients[source], "--invitation", invitation, "--out", summary, *budget)
        run = scratch / f"{kind}-{privacy}"
        command("adapt", clients["c"], *summaries, "--out", run)
        (FILES / run.name).mkdir()
        for name in ("model.safetensors", "result.json"):
            shutil.copy(run / name, FILES / run.name)
        logits[run.name] = cases.logits_of(fedrf.load(run), kind)
    torch.save(fedrf.load(scratch / f"{kind}-exact"), FILES / f"{kind}-whole.pt")
    return logits


def write_checkpoints(method, kind, scratch):
    """Copies of an unbroken run's checkpoints, and what that run ends in."""
    run, save = scratch / f"{method}-{kind}", storage.Format.save

    def save_and_copy(self, path, state):
        save(self, path, state)
        if path.name == "checkpoint.safetensors" and (method, kind, done := state["server"]["round"]) in cases.CUTS:
            shutil.copy(path, FILES / f"{method}-{kind}-{done}.checkpoint")

    with mock.patch.object(storage.Format, "save", save_and_copy):
        command(*cases.train_command(method, scratch / kind, run), "--quiet")
    return {run.name: cases.logits_of(fedrf.load(run), kind)}


if __name__ == "__main__":
    assert not FILES.exists(), "The files of a release never change."
    FILES.mkdir()
    logits = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for kind in cases.KINDS:
            logits |= write_one_round(kind, cases.write_clients(kind, scratch / kind), scratch)
        for method, kind in dict.fromkeys(cut[:2] for cut in cases.CUTS):
            logits |= write_checkpoints(method, kind, scratch)
    (FILES / "logits.json").write_text(json.dumps(logits) + "\n")
