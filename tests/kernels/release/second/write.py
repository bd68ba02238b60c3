"""Wrote the files beside it, with commit dc4fcb6 on the path. Running it with later code would pin nothing."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

import fedrf_kernels as fk

HERE = Path(__file__).parent
# Width, N and seed: a rotation, a wide and a narrow transform, and a transform with a partial chunk.
ORTHOGONAL = [(5, 64, 0), (40, 256, 1), (300, 64, 2**32 - 1), (100, 1100, 3)]


def samples(dim=40):
    random = np.random.RandomState(0)
    sides = ((60, 0), (45, 0.5))
    return [torch.tensor(random.standard_normal((rows, dim)) + shift).float() for rows, shift in sides]


def orthogonal_features(dim, count, seed, kernel="gaussian"):
    options = {"num_frequencies": count, "kernel": kernel, "sampling": "orthogonal", "seed": seed}
    return fk.RandomFeatures(dim, bandwidth=dim**0.5, **options)


def seeded_values():
    """Some entries of a sketch for each seed, before and after ``resample()``; and the default loss by frequencies."""
    values = {}
    for dim, count, seed in ORTHOGONAL:
        for kernel in ("gaussian", "matern32"):
            features, x = orthogonal_features(dim, count, seed, kernel), samples(dim)[0]
            first = features.sketch(x)[:: count // 2].tolist()
            features.resample()
            values[f"{dim} {count} {seed} {kernel}"] = first + features.sketch(x)[:: count // 2].tolist()
    values["MMDLoss"] = [float(fk.MMDLoss(method="random", seed=seed)(*samples())) for seed in (0, 9)]
    return values


def new_losses():
    return {
        "default": fk.MMDLoss(),
        "random": fk.MMDLoss("matern52", "random", bandwidth=[4.0, 9.0], num_frequencies=256, seed=4_000_000_001),
        "learned": fk.MMDLoss("energy", "exact", bandwidth=nn.Parameter(torch.tensor(2.0)), unbiased=True),
        "geomloss": fk.compat.SamplesLoss("gaussian", blur=6.0, num_frequencies=256, sampling="orthogonal"),
    }


def main():
    x, y = samples()
    losses = new_losses()
    for loss in losses.values():
        loss(x, y)
        loss.resample()
    facts = {"losses": {name: float(loss(x, y).detach()) for name, loss in losses.items()}}
    state = nn.ModuleDict(losses).state_dict()
    safetensors.torch.save_file(state, HERE / "loss_states.safetensors")

    features = orthogonal_features(40, 256, 7)
    sketch = fk.Sketch(features).update(x)
    sketch.save(HERE / "orthogonal.sketch")
    facts["distance"] = sketch.distance(fk.Sketch(features).update(y))
    facts["fingerprint"] = sketch.fingerprint

    detector = fk.DriftDetector(x[:, :4], level=0.1, seed=3)
    detector.save(HERE / "detector.safetensors")
    shifted = y[:, :4] + torch.tensor([-0.5, 1.0, -0.5, -0.5])
    facts["kid"] = fk.kid(x, y).value
    torch.save((losses, sketch, detector, detector.test(shifted), fk.kid(x, y)), HERE / "whole.pt")

    losses["random"].resample()
    facts["resampled"] = float(losses["random"](x, y))
    facts["seeds"] = seeded_values()
    (HERE / "values.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main()
