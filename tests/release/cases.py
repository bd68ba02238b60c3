"""The runs behind the files in ``files/``. write.py and the tests share them, so they use only public names."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.utils.data import TensorDataset

import fedrf

FILES = Path(__file__).with_name("files")
METHODS = ("fedrf-plus", "fedrf-adapt", "fedrf-tca", "source-only")
SETTINGS = {
    "rounds": 6,
    "warmup": 0.5,
    "local_steps": 3,
    "learning_rate": 0.02,
    "feature_dim": 8,
    "num_frequencies": 16,
    "device": "cpu",
}
# Each checkpoint's method and rounds done: before the first, in the warm-up, at its end, adapting, and after the last.
CUTS = [("fedrf-plus", done) for done in (0, 2, 3, 4, 6)] + [(method, 4) for method in METHODS[1:]]
SEEDED = [(method, kind, seed) for method in METHODS for kind, seed in (("narrow", 0), ("narrow", 1), ("wide", 2))]
SEEDED += [("fedrf-plus", "images", 0)]
SAVED_WHOLE = [("fedrf-plus", "narrow", 0), ("fedrf-tca", "narrow", 0), ("fedrf-plus", "images", 0)]


def name_of(case):
    return "-".join(map(str, case))


def train_command(method, out):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--protocol=II", "--holdout=0.2", "--checkpoint-seconds=0", "--quiet"]
    return ["train", str(FILES / "data"), "--target=c", f"--out={out}", f"--method={method}", *flags]


@torch.no_grad()
def logits_of(model):
    """Of a loaded model, on the target's first rows."""
    return model(pd.read_csv(FILES / "data/c.csv").head(6)).tolist()


def samples(kind, client):
    """Two classes. ``RandomState`` is the one generator whose streams NumPy promises to keep."""
    shape = {"narrow": (5,), "wide": (256,), "images": (3, 32, 32)}[kind]
    y = np.arange(60) % 2
    x = np.random.RandomState(9).normal(size=(2, *shape))[y] + np.random.RandomState(client).normal(size=(60, *shape))
    x = (128 + 30 * x).clip(0, 255).astype(np.uint8) if kind == "images" else (x + 0.4 * client).astype(np.float32)
    return torch.from_numpy(x), torch.from_numpy(y)


def fit(method, kind, seed):
    clients = {name: TensorDataset(*samples(kind, number)) for number, name in enumerate("abc")}
    shorter = {"rounds": 2, "local_steps": 2, "batch_size": 16, "learning_rate": 0.001} if kind == "images" else {}
    return fedrf.fit(clients, target="c", config=fedrf.Config(**SETTINGS | shorter, method=method, seed=seed))


@torch.no_grad()
def values_of(result, kind):
    return {
        "logits": result.model(samples(kind, 2)[0][:4]).tolist(),
        "losses": [[record[key] for key in ("source_loss", "target_loss", "mmd")] for record in result.history],
        "traffic": result.summary["traffic"],
    }
