"""Small made-up federations."""

import torch
from torch.utils.data import TensorDataset

import fedrf
from fedrf.config import Config
from fedrf.data.rows import TensorRows
from fedrf.engines.local import LocalEngine
from fedrf.federation.client import Client
from fedrf.federation.server import Server
from fedrf.federation.task import Task

QUICK = {"rounds": 8, "local_steps": 3, "feature_dim": 16, "num_frequencies": 64, "device": "cpu"}


def blobs(rows, *, seed, shares=(1, 1, 1), columns=6, offset=0.0, spread=0.6):
    """Gaussian classes around the same centres for every seed."""
    centres = torch.randn(len(shares), columns, generator=torch.Generator().manual_seed(7))
    random = torch.Generator().manual_seed(seed)
    y = torch.multinomial(torch.tensor(shares, dtype=torch.float32), rows, replacement=True, generator=random)
    return centres[y] + spread * torch.randn(rows, columns, generator=random) + offset, y


def clients(rows=150, **options):
    return {name: blobs(rows, seed=seed, **options) for seed, name in enumerate(["a", "b", "target"])}


def federation(data=None, *, extractor=None, **settings):
    """A server and an engine that have not started."""
    data, config = data or clients(), Config(**QUICK | settings)
    sources = tuple(name for name in data if name != "target")
    classes = 1 + max(int(data[name][1].max()) for name in sources)
    task = Task(shape=data["target"][0].shape[1:], num_classes=classes, sources=sources, target="target")
    members = [Client(name, TensorRows(*each), task, config, extractor=extractor) for name, each in data.items()]
    return Server(task, config, extractor=extractor), LocalEngine(members)


def fit(data, *, extractor=None, **settings):
    datasets = {name: TensorDataset(*each) for name, each in data.items()}
    return fedrf.fit(datasets, target="target", extractor=extractor, config=Config(**QUICK | settings))


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
