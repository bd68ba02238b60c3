"""Frequencies and bandwidth: the same everywhere, and whole after saving, copying and casting."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import fedrf_kernels as fk

from ..formulas import PROFILES, distances

FINGERPRINTS = {
    "gaussian": ("2b96a7af4ad0d6029e1743a397a7bfad", "9cf7db0945b9336806ad628645730bf2"),
    "laplacian": ("ba70a23bf37b53f07af11ad750bed812", "d15ac6f895386fc1cb827e8d02887945"),
    "matern32": ("b83aeedf00635d1ba8a9aed44a9c6122", "d2f0e0e7efb2d8a0a6f0ce903d0400f8"),
    "matern52": ("9e22cfdabbd5184c44e2fa45af47bed3", "09ffc1b4ccb67c4123fb0082bda789a1"),
    "rational_quadratic": ("02d1918aaa76041e7d879b0d87a5b72a", "49722999d677ac52901d065100185b47"),
}


@pytest.mark.parametrize("kernel", FINGERPRINTS)
def test_one_seed_gives_these_frequencies_on_every_machine(kernel):
    features = fk.RandomFeatures(64, bandwidth=2.0, kernel=kernel, seed=7)
    first = features.fingerprint
    features.resample()
    assert (first, features.fingerprint) == FINGERPRINTS[kernel]


def test_the_fingerprint_tells_all_settings_apart():
    changes = [
        {},
        {"seed": 1},
        {"bandwidth": 2.0},
        {"bandwidth": [1.0, 2.0]},
        {"kernel": "matern32"},
        {"num_frequencies": 9},
    ]
    assert len({fk.RandomFeatures(3, **{"bandwidth": 1.0} | change).fingerprint for change in changes}) == len(changes)


@pytest.mark.parametrize("kernel", PROFILES)
def test_features_approximate_their_kernel(kernel):
    x = torch.randn(10, 3)
    phi = fk.RandomFeatures(3, bandwidth=1.7, kernel=kernel, num_frequencies=2**16).transform(x)
    torch.testing.assert_close(phi @ phi.T, PROFILES[kernel](distances(x, x) / 1.7), atol=0.012, rtol=0)


def test_drawing_leaves_the_global_generators_alone():
    before = torch.get_rng_state()
    fk.RFMMDLoss(seed=5)(torch.zeros(3, 2), torch.ones(3, 2))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("bandwidth", ["median", 0.7123456789, [0.7, 1.3]])
def test_a_used_loss_survives_saving_casting_and_copying(bandwidth):
    x, y = torch.randn(9, 3), torch.randn(8, 3)
    used = nn.ModuleDict({"loss": fk.RFMMDLoss(bandwidth=bandwidth, seed=1)})
    first = used.loss(x, y)
    used.loss.resample()
    expected = used.loss(x, y)
    fresh = nn.ModuleDict({"loss": fk.RFMMDLoss(bandwidth=5.0, seed=2)})
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(used.state_dict())))
    assert first != expected
    for other in (fresh, copy.deepcopy(used), copy.deepcopy(used).half().to("cpu"), copy.deepcopy(used).double()):
        assert other.loss(x, y) == expected
    fresh.loss.resample()
    used.loss.resample()
    assert fresh.loss(x, y) == used.loss(x, y)


def test_features_survive_loading_and_casting():
    saved, fresh = (
        fk.RandomFeatures(3, bandwidth=0.3, kernel="matern32"),
        fk.RandomFeatures(3, bandwidth=1.0, kernel="matern32", seed=4),
    )
    fresh.load_state_dict(saved.state_dict())
    assert fresh.half().fingerprint == saved.fingerprint
    assert torch.equal(fresh.scale, saved.scale)
    assert fresh.to("meta").omega.is_meta


def test_a_parameter_bandwidth_is_learned_saved_and_never_cast():
    loss = fk.RFMMDLoss(bandwidth=nn.Parameter(torch.tensor(1.2345678)))
    (sigma,) = loss.half().parameters()
    loss(torch.randn(9, 3), torch.randn(8, 3)).backward()
    assert sigma.dtype == torch.float32
    assert sigma.grad != 0
    for fresh in (fk.RFMMDLoss(), fk.RFMMDLoss(bandwidth=nn.Parameter(torch.tensor(1.0)))):
        fresh.load_state_dict(loss.state_dict())
        assert fresh.bandwidth == sigma


@pytest.mark.parametrize(
    ("other", "message"),
    [({"dim": 4}, "dim"), ({"num_frequencies": 8}, "1024 gaussian"), ({"kernel": "matern32"}, "matern32")],
)
def test_loading_other_features_is_refused(other, message):
    with pytest.raises(RuntimeError, match=message):
        fk.RandomFeatures(**{"dim": 3, "bandwidth": 1.0} | other).load_state_dict(
            fk.RandomFeatures(3, bandwidth=1.0).state_dict()
        )


def test_a_newer_format_is_refused():
    state = fk.RFMMDLoss().state_dict()
    state["recipe"][0] = 4
    with pytest.raises(RuntimeError, match="format version 4"):
        fk.RFMMDLoss().load_state_dict(state)


def test_the_median_can_be_read_and_fixed():
    loss, x, y = fk.RFMMDLoss(), torch.randn(9, 3), torch.randn(8, 3)
    expected = loss(x, y)
    assert loss.last_bandwidth == fk.median_bandwidth(x, y)
    loss.bandwidth = loss.last_bandwidth
    assert loss(x, y) == expected
    assert loss(3 * x, 3 * y) == fk.rf_mmd(3 * x, 3 * y, bandwidth=fk.median_bandwidth(x, y))


def test_one_loss_serves_several_widths_as_the_function_does():
    loss = fk.RFMMDLoss(seed=3)
    for dim in (3, 5, 3):
        x, y = torch.randn(9, dim), torch.randn(8, dim)
        assert loss(x, y) == fk.rf_mmd(x, y, seed=3)


def test_resampling_leaves_a_pending_backward_pass_intact():
    loss, x, y = fk.RFMMDLoss(), torch.randn(9, 3, requires_grad=True), torch.randn(8, 3)
    (expected,) = torch.autograd.grad(loss(x, y), x)
    value = loss(x, y)
    loss.resample()
    assert torch.equal(torch.autograd.grad(value, x)[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bandwidth": "median"}, "median_bandwidth"),
        ({"num_frequencies": 0}, "num_frequencies"),
        ({"num_frequencies": 1, "bandwidth": [1, 2]}, "2 bandwidths"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_settings_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        fk.RandomFeatures(3, **{"bandwidth": 1.0} | options)


def holder(**options):
    return nn.ModuleDict({"loss": fk.RFMMDLoss(**options), "head": nn.Linear(3, 2)})


@pytest.mark.parametrize("bandwidth", ["median", 2.0, [1.0, 3.0]])
def test_the_state_keeps_its_keys_and_survives_averaging(bandwidth):
    from flwr.app import ArrayRecord
    from timm.utils import ModelEmaV3

    x, y, model = torch.randn(9, 3), torch.randn(8, 3), holder(bandwidth=bandwidth, seed=2**32 - 3)
    keys, average = list(model.state_dict()), ModelEmaV3(model)
    expected, state = model.loss(x, y), model.state_dict()
    for _ in range(2):
        average.update(model)
    assert list(state) == keys
    assert average.module.loss(x, y) == expected
    for changed in (
        {key: sum(share * value.float() for share in (0.1, 0.2, 0.7)) for key, value in state.items()},
        {key: torch.tensor(value.numpy()) for key, value in state.items()},
        ArrayRecord(state).to_torch_state_dict(),
    ):
        fresh = holder()
        fresh.load_state_dict(changed)
        torch.testing.assert_close(fresh.loss(x, y), expected)


def test_a_checkpoint_from_before_the_loss_was_added_loads():
    old, new = nn.ModuleDict({"head": nn.Linear(3, 2)}), holder(bandwidth=2.0, seed=5)
    x, y = torch.randn(9, 3), torch.randn(8, 3)
    new.load_state_dict(old.state_dict())
    assert torch.equal(new.head.weight, old.head.weight)
    assert new.loss(x, y) == fk.rf_mmd(x, y, bandwidth=2.0, seed=5)
    with pytest.raises(RuntimeError, match=r"Missing.*loss\.recipe"):
        new.load_state_dict({key: value for key, value in new.state_dict().items() if key != "loss.recipe"})
