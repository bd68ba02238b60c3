"""Small networks and data of a user's own. The functions that return a dict are for ``--model``."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import fedrf
from tests.federations import QUICK, clients

NAMES = ("a", "b", "target")


def fit(data, *, settings=None, **parts):
    config = fedrf.Config(**QUICK | (settings or {}))
    return fedrf.fit(data, target="target", config=config, **{"progress": False} | parts)


def seeded(build, *arguments):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build(*arguments)


def perceptron():
    return seeded(lambda: nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1), nn.ReLU()))


def linear(inputs, outputs):
    return seeded(nn.Linear, inputs, outputs)


def datasets(rows=150):
    return {name: TensorDataset(*each) for name, each in clients(rows).items()}


def loaders(rows=150, **options):
    return {
        name: DataLoader(each, **{"batch_size": 32, "shuffle": True} | options) for name, each in datasets(rows).items()
    }


def adam(parameters):
    return torch.optim.Adam(parameters, 0.03)


def sentences(rows, seed):
    """The words 1 to 4 make class 0, and 5 to 8 class 1."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (rows,), generator=random).tolist()
    return [
        (torch.randint(1, 5, (size,), generator=random) + 4 * (row % 2), row % 2) for row, size in enumerate(lengths)
    ]


def pad(items):
    tokens = pad_sequence([each for each, _ in items], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens != 0, "labels": torch.tensor([label for _, label in items])}


def text_loaders():
    return {name: DataLoader(sentences(80, seed), 8, shuffle=True, collate_fn=pad) for seed, name in enumerate(NAMES)}


class Words(nn.Module):
    """Features ``(n, length, 8)``. Padding has large ones, so that it shows if it is counted."""

    def __init__(self):
        super().__init__()
        self.words = seeded(nn.Embedding, 9, 8)

    def forward(self, input_ids, attention_mask):
        return self.words(input_ids) + 100 * ~attention_mask[..., None]


def waves(rows, seed, steps=24):
    """Two channels in other units. The class is the frequency of the first, at any phase."""
    random = np.random.default_rng(seed)
    y = np.arange(rows) % 2
    signal = np.sin(np.arange(steps) * (0.4 + 1.2 * y[:, None]) + random.uniform(0, 7, (rows, 1)))
    x = np.stack([1e-4 * signal, 500 + 100 * random.normal(size=(rows, steps))], 1)
    return x.astype(np.float32), y


def write_arrays(folder, make):
    folder.mkdir()
    for seed, name in enumerate(NAMES):
        x, y = make(seed)
        np.savez(folder / f"{name}.npz", x=x, y=y)
    return folder


def with_schedule(parameters):
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 14], 0.5)


def for_rows():
    frozen = nn.Linear(6, 6).requires_grad_(False)
    extractor = nn.Sequential(frozen, nn.Linear(6, 16), nn.ReLU())
    return {"extractor": extractor, "head": nn.Linear(16, 3), "loss": nn.CrossEntropyLoss(), "optimizer": with_schedule}


def for_series():
    return {
        "extractor": nn.Sequential(nn.InstanceNorm1d(2, eps=1e-12), nn.Conv1d(2, 8, 5), nn.ReLU()),
        "optimizer": adam,
    }


def wider():
    return for_rows() | {"extractor": nn.Linear(6, 20), "head": nn.Linear(20, 3)}
