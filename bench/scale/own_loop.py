"""Samples a second of a whole call of ``fit``, beside a user's own loop on the same network and data."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedrf

CLASSES, SOURCES = 19, 3


def convolutions() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv1d(15, 32, 5, padding=2), nn.BatchNorm1d(32), nn.ReLU()),
        *(nn.Conv1d(32, 64, 5, stride=2, padding=2), nn.BatchNorm1d(64), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
    )


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU())


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    width: int


class Setting(NamedTuple):
    """``rows`` are those of each client. A source passes over them four times."""

    method: str
    batch: int
    rounds: int
    steps: int

    @property
    def rows(self) -> int:
        return self.batch * self.rounds * self.steps // 4


WORKLOADS = {"1-D CNN": Workload(convolutions, (15, 64), 64), "MLP": Workload(perceptron, (256,), 256)}
SETTINGS = [
    Setting("source-only", 64, 40, 10),
    Setting("source-only", 1024, 8, 10),
    Setting("fedrf-adapt", 1024, 8, 10),
]


def _clients(shape: tuple[int, ...], rows: int) -> list[tuple[Tensor, Tensor]]:
    """Gaussian classes. The target comes last."""
    random = torch.Generator().manual_seed(0)
    centres = 0.2 * torch.randn(CLASSES, *shape, generator=random)
    labels = torch.randint(CLASSES, (SOURCES + 1, rows), generator=random)
    return [(centres[y] + torch.randn(rows, *shape, generator=random), y) for y in labels]


def plain_loop(workload: Workload, setting: Setting, x: Tensor, y: Tensor) -> int:
    """Train on the pooled sources, and return the samples seen. Indexing tensors is faster than any ``DataLoader``."""
    model = nn.Sequential(workload.build(), nn.Linear(workload.width, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    seen = 0
    while seen < SOURCES * setting.rounds * setting.steps * setting.batch:
        for index in torch.randperm(len(x)).split(setting.batch):
            optimizer.zero_grad()
            F.cross_entropy(model(x[index]), y[index]).backward()
            optimizer.step()
        seen += len(x)
    return seen


def fit_call(workload: Workload, setting: Setting, clients: list[tuple[Tensor, Tensor]], *, own_head: bool) -> int:
    """Every round of ``fedrf-adapt`` aligns here, and so its target trains too."""
    datasets = {str(number): TensorDataset(*each) for number, each in enumerate(clients[:-1])}
    datasets["target"] = TensorDataset(clients[-1][0])
    config = fedrf.Config(
        method=setting.method, rounds=setting.rounds, local_steps=setting.steps, batch_size=setting.batch, warmup=0.0
    )
    parts: dict[str, Any] = {"head": nn.Linear(workload.width, CLASSES), "loss": F.cross_entropy} if own_head else {}
    fedrf.fit(datasets, target="target", extractor=workload.build(), config=config, progress=False, **parts)
    trainers = SOURCES + (setting.method != "source-only")
    return trainers * setting.rounds * setting.steps * setting.batch


def _rate(call: Callable[..., int], *arguments: Any, **options: Any) -> float:
    start = time.process_time()
    samples = call(*arguments, **options)
    return samples / (time.process_time() - start)


def compare(name: str, setting: Setting, repeats: int) -> dict[str, Any]:
    """The three alternate, so that all meet the same machine. A short run of each comes first, and is not counted."""
    workload = WORKLOADS[name]
    clients = _clients(workload.shape, setting.rows)
    x, y = (torch.cat(each) for each in zip(*clients[:-1], strict=True))
    short = setting._replace(rounds=1, steps=1)
    plain_loop(workload, short, x[: setting.batch], y[: setting.batch])
    fit_call(workload, short, [(each[:64], labels[:64]) for each, labels in clients], own_head=False)
    runs = [
        (
            _rate(fit_call, workload, setting, clients, own_head=True),
            _rate(plain_loop, workload, setting, x, y),
            _rate(fit_call, workload, setting, clients, own_head=False),
        )
        for _ in range(repeats)
    ]
    return {
        "network": name,
        "method": setting.method,
        "batch": setting.batch,
        "plain_per_s": round(statistics.median(plain for _, plain, _ in runs)),
        "own_head_ratio": round(statistics.median(own / plain for own, plain, _ in runs), 3),
        "default_head_ratio": round(statistics.median(default / plain for _, plain, default in runs), 3),
        "repeats": repeats,
    }


def measure(repeats: int) -> Iterator[dict[str, Any]]:
    for name in WORKLOADS:
        for setting in SETTINGS:
            yield compare(name, setting, repeats)
