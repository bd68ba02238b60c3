"""A pretrained ResNet-18, whose last stage is fine-tuned through an augmenting loader. It needs the extra [timm].

    python examples/clients/images.py DATA TARGET

DATA has the images as CLIENT/CLASS/*.jpg, with the same classes at each client.
"""

import sys
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import fedrf

folder, target = Path(sys.argv[1]), sys.argv[2]
SIZE = 96  # Small enough for a CPU. The weights were trained at 224.

normalise = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
augment = v2.Compose([v2.RandomResizedCrop(SIZE, scale=(0.6, 1)), v2.RandomHorizontalFlip(), *normalise])
plain = v2.Compose([v2.Resize(SIZE), v2.CenterCrop(SIZE), *normalise])
images = {path.name: ImageFolder(path, plain if path.name == target else augment) for path in sorted(folder.iterdir())}
clients = {name: DataLoader(each, batch_size=32, shuffle=True) for name, each in images.items()}

network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).requires_grad_(False)
network.layer4.requires_grad_(True)

for method in ("source-only", "fedrf-plus"):
    result = fedrf.fit(
        clients,
        target=target,
        extractor=network,
        num_classes=len(images[target].classes),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-3),
        config=fedrf.Config(method=method, rounds=8, local_steps=4),
    )
    print(f"{method}: {result.target_accuracy:.1f}%")
