"""The weighted sketch of ``fedrf-plus``, when it is used, and ``adapt="never"``."""

import pytest
import torch

from fedrf.federation.messages import Request, Sketches
from fedrf.federation.method import Round
from fedrf.methods.plus import FedRFPlus
from fedrf.train import train
from tests.federations import SHIFTED, blobs, clients, federation, fit, same_weights
from tests.methods.test_plus import LONGER, drifted


def test_a_shifted_table_sends_its_class_weights_to_the_sources_and_they_weight_their_rows():
    server, engine = federation(drifted(), **LONGER)
    received = []

    def exchange(requests):
        if "a" in requests:
            received.append(server.channel.codec.decode(Request, requests["a"]).mix)
        return engine(requests)

    list(train(server, exchange))
    weights = [each for each in received if each is not None]
    assert len(weights) == 4, "in each round of adaptation after the first"
    assert weights[0].tolist() == server.summary()["class_weights"]

    source = engine.clients["a"]
    local, (x, y), state = source.local, drifted()["a"], source.state_dict()
    first_class = Sketches(local.random_features.sketch(local.embed(x[y == 0])).detach()[None], torch.tensor([80]))

    def loss(mix):
        source.load_state_dict(state)
        torch.manual_seed(0)
        return float(source.method.adapt(local, Round(4, 0.0, first_class, mix)).loss)

    assert loss(torch.eye(6)[0]) < loss(torch.full((6,), 1 / 6)) - 0.1


def test_the_goal_is_the_sources_sketch_under_the_targets_shares():
    wide = {"columns": 256, "spread": 2.0}
    data = clients(300, **wide) | {"target": blobs(300, seed=2, shares=(8, 2, 0), offset=0.3, **wide)}
    server, engine = federation(data, **LONGER)
    list(train(server, engine))
    memory = engine.clients["target"].local.memory
    assert memory["class_weights"].tolist() == pytest.approx([0.8, 0.2, 0], abs=0.06)
    source = server.sketches["a"]
    weighted = memory["class_weights"] @ source.sketch[:3]
    assert (memory["goal"] - weighted).norm() < (memory["goal"] - source.whole()).norm() / 5


def test_wide_rows_of_one_distribution_keep_the_sources_model(monkeypatch):
    def is_kept():
        wide = {"columns": 256, "spread": 3.0}
        server, engine = federation(clients(2000, **wide) | {"target": blobs(200, seed=2, **wide)})
        list(train(server, engine))
        return same_weights(server.model, engine.clients["target"].model)

    assert is_kept()
    monkeypatch.setattr(FedRFPlus, "least_shift", 0)
    assert not is_kept()


def test_a_table_is_left_alone_if_its_plan_changes_little(monkeypatch):
    monkeypatch.setattr("fedrf.methods.plus.OnTables.least_shift", 0)
    assert "class_weights" not in fit(drifted(0.1), **LONGER).summary
    monkeypatch.setattr("fedrf.methods.plus.FEWEST_CHANGES", 0)
    assert "class_weights" in fit(drifted(0.1), **LONGER).summary


def test_the_target_hears_what_the_sources_labels_say():
    data = clients(300) | {"a": blobs(300, seed=0, shares=(3, 1, 1))}
    experience = fit(data).summary["experience"]
    shares = torch.stack([data[name][1].bincount() / 300 for name in "ab"])
    assert experience["mix"] == pytest.approx(shares.mean(0).tolist())
    assert experience["mix_spread"] == pytest.approx(float((shares[0] - shares[1]).abs().sum() / 2))
    assert experience["neighbour_agreement"] > 0.8


@pytest.mark.parametrize("method", ["fedrf-plus", "fedrf-adapt"])
@pytest.mark.parametrize("data", [SHIFTED, clients(columns=256)], ids=["table", "wide"])
def test_never_gives_the_model_of_source_only_and_sends_no_sketch(method, data):
    never = fit(data, method=method, adapt="never")
    assert same_weights(never.model, fit(data, method="source-only").model)
    assert never.summary["traffic"]["sketch"] == 0


def test_under_never_the_targets_rows_do_not_touch_tca():
    first, second = (fit(data, method="fedrf-tca", adapt="never").model for data in (SHIFTED, clients(200)))
    assert same_weights(first, second)
