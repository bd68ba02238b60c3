"""Wrote the files beside it, with commit 418f199 on the path. Running it with later code would pin nothing."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

import fedrf_kernels as fk

HERE = Path(__file__).parent
KERNELS = ("gaussian", "laplacian", "matern32", "matern52", "rational_quadratic")


def samples():
    random = np.random.RandomState(0)
    return [torch.tensor(random.standard_normal((rows, 3)) + shift).float() for rows, shift in ((300, 0), (40, 0.5))]


def seeded_values():
    x, y = samples()
    values = {f"rf_mmd {k} {seed}": fk.rf_mmd(x, y, kernel=k, seed=seed) for k in KERNELS for seed in (0, 2**32 - 1)}
    test = fk.two_sample_test(x[:30], x[30:60] + 0.3, seed=5)
    return {name: float(value) for name, value in values.items()} | {
        "mmd": float(fk.mmd(x, y)),
        "median": float(fk.median_bandwidth(x, y)),
        "statistic": test.statistic,
        "p_value": test.p_value,
        "suggested": fk.suggest_num_frequencies(x, y, error=0.01),
        "compat": float(fk.compat.MMDLoss(num_frequencies=50, seed=3)(x, y)),
    }


def main():
    x, y = samples()
    loss = fk.RFMMDLoss(num_frequencies=16, bandwidth=[1.0, 2.5], kernel="matern32", seed=4_000_000_001)
    loss(x, y)
    loss.resample()
    safetensors.torch.save_file(loss.state_dict(), HERE / "loss_state.safetensors")
    features = fk.RandomFeatures(3, bandwidth=1.5, num_frequencies=16, seed=7)
    safetensors.torch.save_file(features.state_dict(), HERE / "features_state.safetensors")

    sketch = fk.Sketch(features).update(x)
    sketch.metadata["site"] = "north"
    sketch.save(HERE / "plain.sketch")
    private = sketch.privatize(epsilon=8.0, delta=1e-5)
    private.save(HERE / "private.sketch")

    losses = {
        "used": loss,
        "unused": fk.RFMMDLoss(num_frequencies=16, unbiased=True),
        "learned": fk.RFMMDLoss(num_frequencies=16, bandwidth=nn.Parameter(torch.tensor(2.0))),
        "geomloss": fk.compat.SamplesLoss("gaussian", blur=2.0, num_frequencies=16, seed=1),
        "deepda": fk.compat.MMDLoss(),
        "exact": fk.mmd,
        "function": partial(fk.rf_mmd, num_frequencies=16),
    }
    values = {name: float(each(x, y).detach()) for name, each in losses.items() if name != "unused"}
    lmmd = fk.compat.LMMDLoss(num_class=2, max_iter=10)
    lmmd.curr_iter = 4
    functions = [fk.sketch, fk.median_bandwidth, fk.two_sample_test, fk.suggest_num_frequencies]
    others = [features, sketch, lmmd, fk.two_sample_test(x, y), fk.backend_info(dtype=torch.float64), functions]
    torch.save((losses, others), HERE / "whole.pt")
    values["unused"] = float(losses["unused"](x, y))
    loss.resample()
    facts = {
        "losses": values,
        "resampled": float(loss(x, y)),
        "fingerprint": features.fingerprint,
        "distances": [each.distance(fk.Sketch(features).update(y)) for each in (sketch, private)],
        "noise_variance": private.noise_variance,
        "seeds": seeded_values(),
    }
    (HERE / "values.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main()
