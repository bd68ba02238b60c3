import json
from itertools import islice

import pytest
import safetensors.torch
import torch
from torch import nn

from fedrf.config import METHODS
from fedrf.train import train
from tests.federations import blobs, clients, federation, fit, same_weights


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2))


def through_a_file(state):
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    plain = json.dumps({key: value for key, value in state.items() if key not in tensors}, sort_keys=True)
    return safetensors.torch.load(safetensors.torch.save(tensors)) | json.loads(plain)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("own_network", [False, True])
def test_a_run_rebuilt_from_its_state_after_every_round_equals_an_unbroken_one(method, own_network):
    settings = {"method": method, "protocol": "II", "message_loss": 0.2, "holdout": 0.2, "warmup": 0.5, "rounds": 6}
    settings["extractor"] = network() if own_network else None
    whole_server, whole_engine = federation(**settings)
    list(train(whole_server, whole_engine))

    server, engine = federation(**settings)
    while list(islice(train(server, engine), 1)):
        saved = [through_a_file(party.state_dict()) for party in (server, *engine.clients.values())]
        server, engine = federation(**settings)
        for party, state in zip((server, *engine.clients.values()), saved, strict=True):
            party.load_state_dict(state)
    assert same_weights(engine.clients["target"].model, whole_engine.clients["target"].model)
    assert (server.history, server.summary()) == (whole_server.history, whole_server.summary())


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_and_never_reads_the_targets_labels(method):
    data = clients()
    labelled, unlabelled = (fit(data | {"target": data["target"][:k]}, method=method, rounds=20) for k in (2, 1))
    assert labelled.target_accuracy > 90
    assert unlabelled.target_accuracy is None
    assert same_weights(labelled.model, unlabelled.model)


def test_clients_share_no_storage():
    server, engine = federation(extractor=network(), method="fedrf-adapt")
    list(train(server, engine))
    models = [server.model, *(client.model for client in engine.clients.values())]
    addresses = [value.data_ptr() for model in models for value in model.state_dict().values()]
    assert len(set(addresses)) == len(addresses)


@pytest.mark.parametrize("method", METHODS)
def test_protocol_iii_differs_from_ii_or_says_that_it_does_not(method, caplog):
    second = fit(clients(), method=method, protocol="II", warmup=0.5)
    assert "same as II" not in caplog.text
    third = fit(clients(), method=method, protocol="III", warmup=0.5)
    assert ("protocol III is the same as II" in caplog.text) == same_weights(second.model, third.model)
    assert same_weights(second.model, third.model) == (method in ("fedrf-plus", "source-only"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("rows", "target_rows"), [(1, 1), (5, 65), (65, 2)])
def test_clients_smaller_than_a_batch_or_one_row_larger_train(method, rows, target_rows):
    data = clients() | {"a": blobs(rows, seed=0), "target": blobs(target_rows, seed=2)}
    result = fit(data, method=method, extractor=network(), holdout=0.3)
    assert result.history[5]["source_loss"] < result.history[0]["source_loss"]
    assert result.model(data["target"][0]).isfinite().all()


def test_each_client_and_each_seed_has_noise_of_its_own():
    def noise(name, seed):
        with federation(seed=seed)[1].clients[name]._own_randomness():
            return torch.rand(()).item()

    assert noise("a", 0) == noise("a", 0)
    assert len({noise(name, seed) for name in "ab" for seed in (0, 1)}) == 4
