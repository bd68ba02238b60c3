"""Three small sites, and what one process makes of them."""

import json

import numpy as np
import pandas as pd
import safetensors.torch
import torch

import fedrf
from fedrf.data.discovery import find_clients
from fedrf.run.coordinator import Job, run

SOURCES, TARGET = ("north", "south"), "clinic"
CLASSES = np.array(["mild", "none", "severe"])


def table(name, rows=240):
    """Three clusters, moved a little at each site."""
    place = (*SOURCES, TARGET).index(name)
    random, labels = np.random.default_rng(place), np.arange(rows) % 3
    x = random.normal(size=(rows, 6)) + 5 * np.eye(3, 6)[labels] + 0.3 * place
    return pd.DataFrame(x.round(4), columns=list("abcdef")).assign(label=CLASSES[labels])


def write_sites(folder):
    folder.mkdir(exist_ok=True)
    for name in SOURCES:
        table(name).to_csv(folder / f"{name}.csv", index=False)
    table(TARGET).drop(columns="label").to_csv(folder / f"{TARGET}.csv", index=False)
    return folder


def train_in_one_process(data, out, **settings):
    run(Job(clients=find_clients(data)[0], target=TARGET, out=out, config=fedrf.Config(**settings), progress=False))
    return out


def result_of(out):
    return json.loads((out / "result.json").read_text())


def rounds_of(out):
    """The record of each round so far. A line that is still being written is left out."""
    path = out / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def accuracy_of(out):
    rows = table(TARGET)
    with torch.no_grad():
        predicted = fedrf.load(out)(torch.tensor(rows.drop(columns="label").to_numpy())).argmax(1)
    return float((CLASSES[predicted.numpy()] == rows["label"]).mean())


def assert_same_model(first, second, tolerance=1e-4):
    """To rounding, since the processes may have had different numbers of threads."""
    models = [safetensors.torch.load_file(out / "model.safetensors") for out in (first, second)]
    weights = [{key: value for key, value in model.items() if value.is_floating_point()} for model in models]
    assert weights[0]
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)
