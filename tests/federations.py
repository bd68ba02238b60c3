"""Small made-up federations."""

import torch
from torch.utils.data import TensorDataset

import fedrf
from bench.federation.bare import federate
from fedrf.config import Config
from fedrf.data.rows import TensorRows
from fedrf.methods import method_of

QUICK = {"rounds": 8, "local_steps": 3, "feature_dim": 16, "num_frequencies": 64, "device": "cpu"}


def blobs(rows, *, seed, shares=(1, 1, 1), columns=6, offset=0.0, spread=0.6):
    """Gaussian classes around the same centres for every seed."""
    centres = torch.randn(len(shares), columns, generator=torch.Generator().manual_seed(7))
    random = torch.Generator().manual_seed(seed)
    y = torch.multinomial(torch.tensor(shares, dtype=torch.float32), rows, replacement=True, generator=random)
    return centres[y] + spread * torch.randn(rows, columns, generator=random) + offset, y


def clients(rows=150, **options):
    return {name: blobs(rows, seed=seed, **options) for seed, name in enumerate(["a", "b", "target"])}


SHIFTED = clients(200) | {"target": blobs(200, seed=2, offset=torch.tensor([2.0, -2, 2, 2, -2, 2]))}


def stripes(rows, seed):
    """Noisy images with lines across (class 0) or down (class 1)."""
    random = torch.Generator().manual_seed(seed)
    y = torch.arange(rows) % 2
    lines = (torch.arange(32) // 4 % 2 * 150).expand(32, 32)
    x = torch.stack([lines.T, lines])[y][:, None] + torch.randint(100, (rows, 3, 32, 32), generator=random)
    return x.byte(), y


IMAGES = {name: stripes(44, seed) for seed, name in enumerate(["a", "target"])}


def rows_of(data):
    return {name: TensorRows(*each) for name, each in data.items()}


def federation(data=None, *, extractor=None, kind=method_of, **settings):
    """A server and an engine that have not started. ``kind`` makes the method from the settings."""
    data = data or clients()
    classes = 1 + max(int(each[1].max()) for name, each in data.items() if name != "target")
    return federate(rows_of(data), "target", classes, kind(Config(**QUICK | settings)), extractor)


def fit(data, *, extractor=None, **settings):
    datasets = {name: TensorDataset(*each) for name, each in data.items()}
    return fedrf.fit(datasets, target="target", extractor=extractor, config=Config(**QUICK | settings))


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
