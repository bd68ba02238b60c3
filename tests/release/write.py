"""Wrote ``files/``. It runs only on the first release, whose private names it uses, and its output never changes.

git worktree add ../released 418f199
PYTHONPATH=../released python tests/release/write.py
"""

import contextlib
import io
import json
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import cases
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from cases import FILES, name_of

import fedrf
from fedrf.cli import main


def released(module):
    return import_module(f"fedrf.{module}")


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([str(argument) for argument in arguments]) == 0
    return out.getvalue()


def write_data():
    (FILES / "data").mkdir(parents=True)
    for number, name in enumerate("abc"):
        random, sick = np.random.RandomState(number), np.arange(70) % 2
        columns = {
            "dose": (random.normal(size=70) + 2.5 * sick + 0.5 * number).round(2),
            "cost": random.normal(2500, 400, 70).round(),
            "ward": random.choice(["east", "west", "Zürich"], 70),
            "label": np.array(["well", "sick"])[sick],
        }
        pd.DataFrame(columns).to_csv(FILES / f"data/{name}.csv", index=False)


def write_runs(scratch):
    """An unbroken run of each method, with copies of its checkpoints."""
    folder, found = released("run_folder"), {}
    save = folder.save_checkpoint
    (FILES / "checkpoints").mkdir()
    for method in cases.METHODS:

        def save_and_copy(out, state, method=method):
            save(out, state)
            if (cut := (method, state["server"]["round"])) in cases.CUTS:
                shutil.copy(out / "checkpoint.safetensors", FILES / f"checkpoints/{name_of(cut)}.safetensors")

        folder.save_checkpoint = save_and_copy
        command(*cases.train_command(method, out := scratch / method))
        (FILES / method).mkdir()
        for name in ("model.safetensors", "result.json", "metrics.jsonl"):
            shutil.copy(out / name, FILES / method)
        found[method] = cases.logits_of(fedrf.load(out))
    folder.save_checkpoint = save
    return found


def write_messages(scratch):
    """Every message of a run under Flower's rules, and the target's state on its disk before the last round."""
    node, messages = released("engines.flower.node"), {}
    exchanges = 0

    class Tap:
        def __call__(self, requests):
            nonlocal exchanges
            if exchanges == 5:
                shutil.copy(scratch / "c/site.safetensors", FILES)
            replies = {}
            for name, request in requests.items():
                own = {"data": str(FILES / f"data/{name}.csv"), "out": str(scratch / name), "device": "cpu"}
                replies[name] = node.answer(name, request, own)
                for way, content in (("request", request), ("reply", replies[name])):
                    messages[f"{exchanges} {name} {way}"] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            exchanges += 1
            return replies

        def state_dict(self):
            return {}

    config = fedrf.Config(**cases.SETTINGS | {"rounds": 2}, holdout=0.2)
    released("run").run(Tap(), ["a", "c"], "c", config, scratch / "server", progress=False)
    safetensors.torch.save_file(messages, FILES / "messages.safetensors")


def write_whole_models():
    (FILES / "whole").mkdir()
    for case in cases.SAVED_WHOLE:
        torch.save(cases.fit(*case), FILES / f"whole/{name_of(case)}.pt")
    torch.save(fedrf.load(FILES / "fedrf-plus"), FILES / "whole/loaded.pt")
    # A pretrained backbone is too large to keep, and this layer is all that it has of ours.
    torch.save(released("backbones").Pixels((0.5, 0.4, 0.3), (0.2, 0.2, 0.25)), FILES / "whole/pixels.pt")


if __name__ == "__main__":
    released("run_folder")  # Fails on any later release, before anything is removed.
    shutil.rmtree(FILES, ignore_errors=True)
    write_data()
    with tempfile.TemporaryDirectory() as scratch:
        expected = {"logits": write_runs(Path(scratch))}
        write_messages(Path(scratch))
    write_whole_models()
    command("sketch", FILES / "data/a.csv", "--out", FILES / "a.sketch", "--num-frequencies", 32, "--seed", 5)
    expected["mmd"] = json.loads(command("mmd", FILES / "a.sketch", FILES / "data/c.csv", "--json"))
    expected["seeds"] = {name_of(case): cases.values_of(cases.fit(*case), case[1]) for case in cases.SEEDED}
    (FILES / "expected.json").write_text(json.dumps(expected) + "\n")
