"""What each of two ranks runs for test_ranks.py. It writes its findings into the folder that is its argument."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.federations import clients
from tests.own.parts import fit, for_rows, loaders, seeded

if __name__ == "__main__":
    rank, out = int(os.environ["RANK"]), Path(sys.argv[1])
    own = {name: loaders()[name] for name in (["a"], ["b", "target"])[rank]}
    parts = seeded(for_rows)
    fit(own, **parts, checkpoint=out / "run", on_round=lambda record: record["round"] < 3)
    results = {"spread": fit(own, **parts, checkpoint=out / "run")}
    results["one holds all"] = fit(loaders() if rank else {}, **parts)
    results["each alone"] = fit(loaders(), **parts, settings={"seed": rank})
    with pytest.raises(ValueError, match='Ranks 0 and 1 both hold "a"'):
        fit(own | {"a": loaders()["a"]}, **parts)
    logits = {name: result.model(clients()["target"][0]).detach() for name, result in results.items()}
    torch.save(logits, out / f"{rank}.pt")
