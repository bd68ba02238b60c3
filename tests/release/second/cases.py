"""The runs behind the files in ``files/``. write.py and the tests share them, so they use only public names."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

FILES = Path(__file__).with_name("files")
KINDS = ("table", "wide")
PRIVACY = ("exact", "private")
# Each checkpoint's method, kind of data and rounds done: in the warm-up, and while adapting.
CUTS = [("fedrf-plus", "table", 2), ("fedrf-plus", "table", 4), ("fedrf-plus", "wide", 4), ("fedrf-adapt", "table", 4)]


def wide_rows(client):
    """Three classes in 256 columns. ``RandomState`` is the one generator whose streams NumPy promises to keep."""
    labels = np.arange(300) % 3
    centres = np.random.RandomState(9).normal(size=(3, 256))
    rows = 0.5 * centres[labels] + np.random.RandomState(client).normal(size=(300, 256)) + 0.1 * client
    return rows.astype(np.float32), labels


def table_rows(client):
    random, sick = np.random.RandomState(client), np.arange(300) % 2
    return pd.DataFrame(
        {
            "dose": (random.normal(size=300) + 2.5 * sick + 0.3 * client).round(1),
            "visits": random.randint(5, size=300),
            "ward": random.choice(["east", "west", "Zürich"], 300),
            "label": np.array(["well", "sick"])[sick],
        }
    )


def write_clients(kind, folder):
    """The files of the clients a, b and c, by name. The last is the target."""
    folder.mkdir(parents=True)
    paths = {name: folder / f"{name}.{'csv' if kind == 'table' else 'npz'}" for name in "abc"}
    for client, path in enumerate(paths.values()):
        if kind == "table":
            table_rows(client).to_csv(path, index=False, lineterminator="\n")
        else:
            rows, labels = wide_rows(client)
            np.savez(path, x=rows, y=labels)
    return paths


def train_command(method, data, out):
    flags = ["--rounds=6", "--warmup=0.5", "--local-steps=3", "--learning-rate=0.02", "--feature-dim=8"]
    flags += ["--num-frequencies=16", "--device=cpu", "--checkpoint-seconds=0"]
    return ["train", data, "--target=c", f"--out={out}", f"--method={method}", *flags]


@torch.no_grad()
def logits_of(model, kind):
    """On the target's first rows."""
    return model(table_rows(2).head(6) if kind == "table" else torch.from_numpy(wide_rows(2)[0][:6])).tolist()
