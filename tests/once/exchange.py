"""Made-up clients, and the three commands on them."""

import json

import numpy as np
import torch
from torch.utils.data import TensorDataset

import fedrf
from tests.support import succeed

SMALL = ("--num-frequencies", 8)


def config(**settings):
    return fedrf.Config(**{"method": "fedrf-once", "num_frequencies": 8, "device": "cpu"} | settings)


def fit(arrays, **settings):
    clients = {name: TensorDataset(*map(torch.as_tensor, pair)) for name, pair in arrays.items()}
    return fedrf.fit(clients, target="target", config=config(**settings))


def wide(rows, seed, shift=0.0, classes=4, strength=0.25):
    """Classes in 256 columns. ``shift`` moves each class in a direction of its own."""
    centres, moves = np.random.default_rng(0).normal(size=(2, classes, 256))
    y = np.arange(rows) % classes
    x = strength * centres[y] + shift * moves[y] + np.random.default_rng(1 + seed).normal(size=(rows, 256))
    return x.astype(np.float32), y


def invite(target, out, *flags):
    succeed("invite", target, "--out", out, *SMALL, *flags)
    return out


def summarize(source, invitation, *flags, out=None):
    out = out or invitation.with_name(f"{source.stem}.summary")
    succeed("summarize", source, "--invitation", invitation, "--out", out, *flags)
    return out


def result_of(out):
    return json.loads((out / "result.json").read_text())
