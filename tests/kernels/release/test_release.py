"""What the first release stored still opens, and its seeds give the same values."""

import json

import pytest
import safetensors.torch
import torch

import fedrf_kernels as fk

from .write import HERE, samples, seeded_values

PINNED = json.loads((HERE / "values.json").read_text())


def close_to(value):
    return pytest.approx(value, rel=2e-5)


def test_seeds_keep_their_values():
    assert seeded_values() == close_to(PINNED["seeds"])


def test_the_state_of_a_loss_loads_and_goes_on_resampling():
    loss = fk.RFMMDLoss(num_frequencies=16, kernel="matern32")
    loss.load_state_dict(safetensors.torch.load_file(HERE / "loss_state.safetensors"))
    assert float(loss(*samples())) == close_to(PINNED["losses"]["used"])
    loss.resample()
    assert float(loss(*samples())) == close_to(PINNED["resampled"])


def test_the_state_of_features_loads():
    features = fk.RandomFeatures(3, bandwidth=9.0, num_frequencies=16)
    features.load_state_dict(safetensors.torch.load_file(HERE / "features_state.safetensors"))
    assert features.fingerprint == PINNED["fingerprint"]


def test_plain_and_private_sketches_open_and_compare_with_new_ones():
    plain, private = (fk.Sketch.load(HERE / f"{name}.sketch") for name in ("plain", "private"))
    new = fk.Sketch(fk.RandomFeatures(3, bandwidth=1.5, num_frequencies=16, seed=7)).update(samples()[1])
    assert [plain.distance(new), private.distance(new)] == close_to(PINNED["distances"])
    assert (plain.count, plain.metadata, plain.merge(new).count) == (300, {"site": "north"}, 340)
    assert private.noise_variance == PINNED["noise_variance"]


def test_objects_saved_whole_work():
    """torch.save pickles, at its user's wish. These are this repository's own bytes."""
    x, y = samples()
    losses, (features, sketch, lmmd, test, info, functions) = torch.load(HERE / "whole.pt", weights_only=False)
    assert {name: float(loss(x, y).detach()) for name, loss in losses.items()} == close_to(PINNED["losses"])
    losses["used"].resample()
    assert float(losses["used"](x, y)) == close_to(PINNED["resampled"])
    assert features.fingerprint == PINNED["fingerprint"]
    assert sketch.distance(fk.Sketch(features).update(y)) == close_to(PINNED["distances"][0])
    assert sketch.update(y).count == 340
    labels, probabilities = torch.arange(300) % 2, torch.eye(2).repeat(20, 1)
    fresh = fk.compat.LMMDLoss(num_class=2, max_iter=10)
    fresh.curr_iter = 4
    assert lmmd(x, y, labels, probabilities) == fresh(x, y, labels, probabilities)
    assert (lmmd.curr_iter, test.p_value, info.name) == (5, 0.001, "reference")
    assert functions == [fk.sketch, fk.median_bandwidth, fk.two_sample_test, fk.suggest_num_frequencies]
