"""A 1-D network with its own optimiser, on windows of sensor readings. Each rank opens only its own clients' files.

    torchrun --standalone --nproc-per-node 2 examples/clients/series.py DATA TARGET

DATA has a file NAME.npz for each client, with windows ``x`` (n, channels, steps) and classes ``y``.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedrf

folder, target = Path(sys.argv[1]), sys.argv[2]
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
files = {path.stem: np.load(path) for path in sorted(folder.glob("*.npz"))[rank::ranks]}
clients = {
    name: TensorDataset(torch.tensor(each["x"]).float(), torch.tensor(each["y"])) for name, each in files.items()
}

torch.manual_seed(0)
network = nn.Sequential(
    *(nn.LazyConv1d(32, 5, stride=2), nn.BatchNorm1d(32), nn.ReLU()),
    *(nn.Conv1d(32, 64, 5, stride=2), nn.BatchNorm1d(64), nn.ReLU()),
    *(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
)


def optimizer(parameters):
    adamw = torch.optim.AdamW(parameters, 3e-3, weight_decay=0.05)
    return adamw, torch.optim.lr_scheduler.CosineAnnealingLR(adamw, 400)  # 40 rounds of 10 steps.


for method in ("source-only", "fedrf-plus"):
    config = fedrf.Config(method=method)
    result = fedrf.fit(clients, target=target, extractor=network, optimizer=optimizer, config=config)
    if rank == 0:
        print(f"{method}: {result.target_accuracy:.1f}%")
