"""What the second release stored still opens, and its seeds give the same values."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

import fedrf_kernels as fk

from ..test_release import close_to
from .write import HERE, new_losses, orthogonal_features, samples, seeded_values

PINNED = json.loads((HERE / "values.json").read_text())


def check_losses(losses):
    x, y = samples()
    assert {name: float(loss(x, y).detach()) for name, loss in losses.items()} == close_to(PINNED["losses"])
    losses["random"].resample()
    assert float(losses["random"](x, y)) == close_to(PINNED["resampled"])


def check_sketch(sketch):
    new = fk.Sketch(orthogonal_features(40, 256, 7)).update(samples()[1])
    assert sketch.fingerprint == new.fingerprint == PINNED["fingerprint"]
    assert sketch.distance(new) == close_to(PINNED["distance"])
    assert sketch.merge(new).count == 105


def check_detector(detector):
    unshifted = samples()[1][:, :4] - 0.5
    result = detector.test(unshifted + torch.tensor([0, 1.5, 0, 0]))
    assert (detector.level, result.drift, int(result.column_scores.argmax())) == (0.1, True, 1)
    assert not detector.test(unshifted).drift


def test_orthogonal_seeds_keep_their_frequencies():
    found = seeded_values()
    assert found == {name: pytest.approx(values, rel=2e-5, abs=1e-7) for name, values in PINNED["seeds"].items()}


def test_the_states_of_losses_load_and_go_on_resampling():
    losses = nn.ModuleDict(new_losses())
    losses["geomloss"].resample()  # Like GeomLoss's own, it has no state.
    losses.load_state_dict(safetensors.torch.load_file(HERE / "loss_states.safetensors"))
    check_losses(losses)


def test_an_orthogonal_sketch_opens_and_compares_with_a_new_one():
    check_sketch(fk.Sketch.load(HERE / "orthogonal.sketch"))


def test_a_drift_detector_opens_and_finds_a_shift():
    check_detector(fk.DriftDetector.load(HERE / "detector.safetensors"))


def test_objects_saved_whole_work():
    """torch.save pickles, at its user's wish. These are this repository's own bytes."""
    losses, sketch, detector, drift, kid = torch.load(HERE / "whole.pt", weights_only=False)
    check_losses(losses)
    check_sketch(sketch)
    check_detector(detector)
    assert (drift.drift, int(drift.column_scores.argmax())) == (True, 1)
    assert kid.value == PINNED["kid"] == close_to(fk.kid(*samples()).value)
