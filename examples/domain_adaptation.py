"""Deep domain adaptation: labelled digits, and unlabelled ones that are faded and overlaid with stripes."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fedrf_kernels as fk

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
source, source_labels = images[::2], labels[::2]
target, target_labels = 0.5 * images[1::2] + 0.8 * (torch.arange(64) % 2), labels[1::2]


def train(mmd_weight: float) -> nn.Module:
    torch.manual_seed(0)
    extractor = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))
    classifier, mmd = nn.Linear(32, 10), fk.MMDLoss()
    model = nn.Sequential(extractor, classifier)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(400):
        rows, target_rows = torch.randint(len(source), (128,)), torch.randint(len(target), (128,))
        features = extractor(source[rows])
        loss = nn.functional.cross_entropy(classifier(features), source_labels[rows])
        loss = loss + mmd_weight * mmd(features, extractor(target[target_rows]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def accuracy(logits: Tensor) -> float:
    return 100 * float((logits.argmax(1) == target_labels).float().mean())


before, after = accuracy(train(0)(target)), accuracy(train(3)(target))
print(f"Target accuracy: {before:.1f}% without the MMD, {after:.1f}% with it")
