"""Each baseline's own terms do what they are there for, on a target that needs them."""

from types import SimpleNamespace

import pytest
import torch

import fedrf_kernels as fk
from bench.federation import bare
from bench.tables.baselines import BASELINES, LOCKSTEP, METHODS, autodial, fada, lockstep
from bench.tables.federation import warmed_up
from fedrf.config import Config
from fedrf.methods import method_of
from fedrf.train import train
from tests.federations import IMAGES, QUICK, SHIFTED, clients, rows_of

LONGER = {"rounds": 12, "local_steps": 10, "warmup": 0.25}


def cross_entropy_alone(federation):
    run = lockstep.Lockstep(federation)
    run.run(lambda: sum(run.batch(name)[1] for name in run.clients))


def finished(name, data, **settings):
    """The federation after a baseline, after ``source-only``, or after the ``control`` in lockstep."""
    method = METHODS.get(name, method_of)(Config(**QUICK | settings, method="source-only"))
    federation = warmed_up(rows_of(data), "target", method, {})
    (LOCKSTEP | {"control": cross_entropy_alone}).get(name, lambda each: list(train(*each)))(federation)
    return federation


def model_of(federation, name="target"):
    return federation.engine.clients[name].model


def accuracy(federation, data):
    return bare.accuracy(model_of(federation), rows_of(data)["target"])


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("images", [False, True])
def test_each_baseline_keeps_an_easy_target_right_and_pays_for_what_it_sends(name, images):
    data = IMAGES if images else clients(columns=300)
    federation = finished(name, data, batch_size=16)
    assert accuracy(federation, data) > 95
    assert (federation.server.channel.traffic["sketch"] > 0) == (name in LOCKSTEP)


@pytest.mark.parametrize("name", LOCKSTEP)
def test_alignment_brings_the_features_of_a_shifted_target_to_the_sources(name):
    def gap(federation):
        source, target = (model_of(federation, side).features(SHIFTED[side][0]) for side in ("a", "target"))
        return fk.mmd(source, target, bandwidth=1.0)

    assert gap(finished(name, SHIFTED, **LONGER)) < 0.6 * gap(finished("control", SHIFTED, **LONGER))


def test_adabn_undoes_an_offset_in_the_columns():
    plain, adapted = (accuracy(finished(name, SHIFTED, **LONGER), SHIFTED) for name in ("source-only", "adabn"))
    assert adapted > 95 > 80 > plain


def test_adabn_gives_the_batch_norms_the_targets_statistics():
    noise = torch.randint(256, (44, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    cnn = model_of(finished("adabn", IMAGES | {"target": (noise, IMAGES["target"][1])}, batch_size=16)).extractor[0]
    torch.testing.assert_close(cnn[2].running_var, cnn[:2](noise).var((0, 2, 3)))


def test_autodial_makes_the_target_surer_and_learns_how_far_to_mix(monkeypatch):
    def doubt(federation):
        return lockstep.entropy(model_of(federation)(SHIFTED["target"][0]))

    federation = finished("autodial", SHIFTED, **LONGER)
    monkeypatch.setattr(autodial, "ENTROPY_WEIGHT", 0.0)
    assert doubt(federation) < 0.95 * doubt(finished("autodial", SHIFTED, **LONGER))
    assert model_of(federation).extractor[0].mixing.abs() > 0.01


def test_fada_trains_its_disentanglers(monkeypatch):
    losses, forward = [], fada.Disentangler.forward
    monkeypatch.setattr(fada.Disentangler, "forward", lambda *given: losses.append(forward(*given)) or losses[-1])
    finished("fada", SHIFTED, **LONGER)
    assert losses[-1] < losses[0] - 1  # Rebuilding a unit vector from nothing costs 1.


def test_fada_gives_more_weight_to_the_source_whose_clusters_are_tighter(monkeypatch):
    spreads, votes, average = iter([1.0, 3.0]), [], lockstep.average
    clusters = SimpleNamespace(fit=lambda _: SimpleNamespace(inertia_=next(spreads)))
    monkeypatch.setattr(fada, "KMeans", lambda *_, **__: clusters)
    monkeypatch.setattr(lockstep, "average", lambda all: votes.append([each.rows for each in all]) or average(all))
    finished("fada", SHIFTED, rounds=1)
    assert votes == [[75, 25, 50], [75, 25]]  # The extractor's average, with the target's even share; the classifier's.
