"""Samples a second of a whole call of ``fit``, beside a user's own loop on the same network and data."""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedrf

CLASSES, SOURCES = 19, 3


def convolutions() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv1d(15, 16, 5, stride=2), nn.BatchNorm1d(16), nn.ReLU()),
        *(nn.Conv1d(16, 32, 5, stride=2), nn.BatchNorm1d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
    )


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU())


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    width: int


class Training(NamedTuple):
    """``rows`` are those of each client. A source passes over them four times."""

    method: str
    batch: int
    rounds: int
    steps: int

    @property
    def rows(self) -> int:
        return self.batch * self.rounds * self.steps // 4


WORKLOADS = {"1-D CNN": Workload(convolutions, (15, 64), 32), "MLP": Workload(perceptron, (256,), 256)}
SETTINGS = [
    Training("source-only", 64, 40, 10),
    Training("source-only", 1024, 8, 10),
    Training("fedrf-adapt", 1024, 8, 10),
]


def _clients(shape: tuple[int, ...], rows: int) -> list[tuple[Tensor, Tensor]]:
    """Gaussian classes. The target comes last."""
    random = torch.Generator().manual_seed(0)
    centres = 0.2 * torch.randn(CLASSES, *shape, generator=random)
    labels = torch.randint(CLASSES, (SOURCES + 1, rows), generator=random)
    return [(centres[y] + torch.randn(rows, *shape, generator=random), y) for y in labels]


class UnitHead(nn.Module):
    """The layers of fedrf's default head, as a user would write them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.features, self.classes = nn.Linear(width, 128), nn.Linear(128, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.classes(8 * F.normalize(self.features(x), dim=1))


def plain_loop(model: nn.Module, batch: int, x: Tensor, y: Tensor) -> Iterator[None]:
    """Train on the pooled sources, and yield after each step. Indexing tensors is faster than any ``DataLoader``."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    while True:
        for index in torch.randperm(len(x)).split(batch):
            optimizer.zero_grad()
            F.cross_entropy(model(x[index]), y[index]).backward()
            optimizer.step()
            yield


def race(workload: Workload, setting: Training, clients: list[tuple[Tensor, Tensor]], head: str) -> dict[str, float]:
    """Samples a CPU second of ``fit``, of a plain loop with the same head, and of one with a linear head.

    The plain loops take their steps between ``fit``'s rounds, so that all meet the same machine, and that time is
    taken off the call's. Every round of ``fedrf-adapt`` aligns here, and its target trains too.
    """
    datasets = {str(number): TensorDataset(*each) for number, each in enumerate(clients[:-1])}
    datasets["target"] = TensorDataset(clients[-1][0])  # The plain loop scores nothing either.
    method, batch, rounds, steps = setting
    config = fedrf.Config(method=method, rounds=rounds, local_steps=steps, batch_size=batch, warmup=0.0)
    heads: dict[str, nn.Module] = {"linear": nn.Linear(workload.width, CLASSES)}
    heads |= {"same": UnitHead(workload.width)} if head == "default" else {}
    x, y = (torch.cat(each) for each in zip(*clients[:-1], strict=True))
    loops = {name: plain_loop(nn.Sequential(workload.build(), each), batch, x, y) for name, each in heads.items()}
    seconds = dict.fromkeys(loops, 0.0)

    def plain_steps(record: object) -> None:
        for name, loop in loops.items():
            start = time.process_time()
            for _ in range(steps):
                next(loop)
            seconds[name] += time.process_time() - start

    parts: dict[str, Any] = {"extractor": workload.build(), "on_round": plain_steps}
    if head == "own":
        parts |= {"head": nn.Linear(workload.width, CLASSES), "loss": F.cross_entropy}
    start = time.process_time()
    fedrf.fit(datasets, target="target", config=config, progress=False, **parts)
    ours = (time.process_time() - start - sum(seconds.values())) / (SOURCES + (method != "source-only"))
    times = {"same": seconds["linear"]} | seconds | {"fit": ours}
    return {name: rounds * steps * batch / each for name, each in times.items()}


def compare(name: str, setting: Training, head: str, repeats: int) -> dict[str, Any]:
    workload = WORKLOADS[name]
    clients = _clients(workload.shape, setting.rows)
    race(workload, setting._replace(rounds=1, steps=1), [(x[:64], y[:64]) for x, y in clients], head)  # The imports.
    rates = [race(workload, setting, clients, head) for _ in range(repeats)]
    return {
        "network": name,
        "method": setting.method,
        "batch": setting.batch,
        "head": head,
        "fit_per_s": round(statistics.median(each["fit"] for each in rates)),
        "of_same_model": round(statistics.median(each["fit"] / each["same"] for each in rates), 3),
        "of_linear_head": round(statistics.median(each["fit"] / each["linear"] for each in rates), 3),
        "repeats": repeats,
    }


def measure(repeats: int) -> Iterator[dict[str, Any]]:
    for name, setting, head in product(WORKLOADS, SETTINGS, ("own", "default")):
        yield compare(name, setting, head, repeats)
