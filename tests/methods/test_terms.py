"""Each method's own term does what it is there for. The control is the same run without that term."""

import pytest
import torch
from torch.nn import functional as F

from fedrf.methods.plus import FedRFPlus
from fedrf.train import train
from tests.federations import SHIFTED, federation, same_weights


def two_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU())


def adapted(method, **settings):
    """The target's and the source a's side of a finished run."""
    if method == "fedrf-plus":  # It has no terms for a table.
        settings["extractor"] = two_layers()
    server, engine = federation(SHIFTED, method=method, rounds=12, local_steps=10, warmup=0.25, **settings)
    list(train(server, engine))
    return engine.clients["target"].local, engine.clients["a"].local


def sketch_of(local):
    return local.random_features.sketch(local.embed(local.sample))


GAPS = {
    "fedrf-adapt": lambda target, source: sketch_of(source) - sketch_of(target),
    # Divided by the size of P, since shrinking P would close any gap.
    "fedrf-tca": lambda target, source: (
        (linear := target.model.projection.linear)(sketch_of(source) - sketch_of(target)) / linear.weight.norm()
    ),
    "fedrf-plus": lambda target, _: target.memory["goal"] - sketch_of(target),
}


@pytest.mark.parametrize("method", GAPS)
def test_the_mmd_term_closes_the_gap_that_it_measures(method):
    aligned, control = (GAPS[method](*adapted(method, mmd_weight=weight)).square().sum() for weight in (3, 0))
    assert aligned < control / 3


def test_the_mmd_term_of_tca_trains_the_projection_alone():
    (target, _), (control, _) = (adapted("fedrf-tca", mmd_weight=weight) for weight in (1, 0))
    loss = federation(method="fedrf-tca")[0].method.loss(target, sketch_of(control), target.embed(target.sample), None)
    loss.backward()
    trained = [name for name, parameter in target.model.named_parameters() if parameter.grad is not None]
    assert trained == ["projection.linear.weight"]


def test_the_target_of_plus_learns_its_pseudo_labels_with_its_extractor_and_its_classifier(monkeypatch):
    def doubt(local):
        logits = local.model(local.sample) + local.memory["offsets"]
        return F.kl_div(logits.log_softmax(1), local.memory["labels"], reduction="batchmean")

    target, source = adapted("fedrf-plus")
    monkeypatch.setattr(FedRFPlus, "pseudo_label_loss", lambda method, local: torch.zeros(()))
    control, _ = adapted("fedrf-plus")
    assert doubt(target) < doubt(control) / 2
    assert not same_weights(target.model.extractor, source.model.extractor)
    assert not same_weights(target.model.classifier, source.model.classifier)
    assert same_weights(control.model.classifier, source.model.classifier)
