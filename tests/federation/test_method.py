"""A method that lives outside the package, with one round and no gradient steps, needs nothing but the interface."""

import ast
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import fedrf
from fedrf.federation.local import Progress
from fedrf.federation.messages import SMALLEST_GROUP
from fedrf.federation.method import Method
from fedrf.methods import METHODS
from fedrf.model.scaling import moments_of
from fedrf.train import train
from tests.federations import blobs, clients, federation, same_weights


class NearestMean(Method):
    """The target announces its scaling, each source sends its sums by class, and the target solves."""

    sources_rest = True

    def __init__(self, config):
        super().__init__(config)
        self.rounds = 1

    def announce(self, local):
        local.model.scaler.fit([moments_of(local.sample)], [1])
        return local.model.weights(["scaler"])

    def empty_sums(self, model):
        return torch.zeros(model.classifier.out_features, 1 + model.classifier.in_features)

    @torch.no_grad()
    def sums(self, local):
        total = self.empty_sums(local.model)
        for x, y, _ in local.feed.rows.scan(64):
            total.index_add_(0, y, F.pad(local.embed(x), (1, 0), value=1))
        return total

    @torch.no_grad()
    def adapt(self, local, this):
        pooled = this.sums.sum(0)
        means = pooled[:, 1:] / pooled[:, :1]
        local.model.classifier.weight.copy_(means)
        local.model.classifier.bias.copy_(-4 * means.square().sum(1))  # The model scales features by 8.
        return Progress()


def accuracy(engine):
    x, y = clients()["target"]
    return (engine.clients["target"].model(x).argmax(1) == y).float().mean()


def test_one_round_without_a_gradient_step_gives_the_target_a_classifier():
    server, engine = federation(kind=NearestMean, feature_dim=64)
    assert accuracy(engine) < 0.6
    assert [(record["phase"], record["answered"]) for record in train(server, engine)] == [("adapt", 1)]
    assert accuracy(engine) > 0.9
    assert not any(client.local.optimizer.state for client in engine.clients.values())
    assert server.sums[:, :, 0].sum(1).tolist() == [150, 150]
    torch.testing.assert_close(engine.clients["a"].model.scaler.mean, clients()["target"][0].double().mean(0))


def test_the_sums_of_a_source_that_is_too_small_stay_with_it():
    server, engine = federation(clients() | {"a": blobs(SMALLEST_GROUP - 1, seed=0)}, kind=NearestMean)
    list(train(server, engine))
    assert [bool(sums.any()) for sums in server.sums] == [False, True]


def test_the_sums_survive_a_checkpoint():
    (whole, unbroken), (server, engine) = (federation(kind=NearestMean) for _ in range(2))
    list(train(whole, unbroken))

    def fail_in_the_round(requests):
        if list(requests) == ["target"]:
            raise ConnectionError
        return engine(requests)

    with pytest.raises(ConnectionError):
        list(train(server, fail_in_the_round))
    resumed, _ = federation(kind=NearestMean)
    resumed.load_state_dict(server.state_dict())
    list(train(resumed, engine))
    assert same_weights(engine.clients["target"].model, unbroken.clients["target"].model)


def test_no_code_outside_the_table_compares_a_methods_name():
    package = Path(fedrf.__file__).parent
    naming = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in METHODS
    }
    assert naming == {"methods/__init__.py", "config.py", "cli/demo.py"}  # The table, the default, the demo's control.
