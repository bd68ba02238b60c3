import copy
from itertools import permutations

import pytest
import torch
from torch import nn

from fedrf.config import Config
from fedrf.federation import averaging
from fedrf.federation.averaging import Update
from fedrf.federation.messages import Reply
from fedrf.federation.server import Phase
from fedrf.train import train
from tests.federations import blobs, clients, federation, same_weights


def average(states, rows):
    return averaging.average(list(map(Update, states, rows)))


def test_clients_weigh_as_their_rows_and_the_inputs_are_left_alone():
    states = [{"w": torch.tensor([0.0])}, {"w": torch.tensor([4.0])}]
    mean = average(states, [1, 3])
    assert mean["w"].tolist() == [3.0]
    mean["w"] += 100
    assert [state["w"].item() for state in states] == [0.0, 4.0]


def test_the_average_of_one_client_shares_no_storage_with_it():
    state = {"w": torch.ones(2, dtype=torch.float64), "count": torch.tensor(3)}
    mean = average([state], [5])
    assert all(mean[key].data_ptr() != state[key].data_ptr() for key in state)


def test_a_huge_client_does_not_drown_a_sizeable_one():
    assert average([{"w": torch.tensor(0.0)}, {"w": torch.tensor(4.0)}], [Config.weight_cap, 10**7])["w"] == 2


def test_batch_norm_statistics_are_averaged_and_the_counter_stays_an_integer():
    first, second = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    second.running_mean.fill_(4), second.running_var.fill_(5), second.num_batches_tracked.fill_(7)
    mean = average([first.state_dict(), second.state_dict()], [1, 3])
    assert (mean["running_mean"].item(), mean["running_var"].item()) == (3, 4)
    assert mean["num_batches_tracked"].dtype == torch.int64
    assert mean["num_batches_tracked"] == 7


def one_round(server, values, rows=10):
    """A round in which these sources, in this order, send a classifier that is filled with their value."""

    def reply(value):
        weights = {key: torch.full_like(each, value) for key, each in server.model.weights(["classifier"]).items()}
        return Reply(serial=server.serial, versions={}, rows=torch.tensor(rows), weights=weights)

    server.phase = Phase.WARM_UP
    next(train(server, lambda _: {name: server.channel.codec.encode(reply(value)) for name, value in values}))


def test_arrival_order_does_not_change_a_bit():
    server, _ = federation(clients() | {"c": blobs(10, seed=3)}, local_steps=10)
    results = set()
    for order in permutations({"a": 1e20, "b": 1.0, "c": -1e20}.items()):
        one_round(server, order)
        results.add(server.model.classifier.bias[0].item())
    assert len(results) == 1
    assert server.versions["classifier"] == 7


def test_a_silent_source_has_no_part_in_the_average():
    server, _ = federation(local_steps=10)
    one_round(server, [("a", 10.0), ("b", 10.0)])
    one_round(server, [("a", 3.0)])
    assert server.model.classifier.bias.tolist() == pytest.approx([3.0] * 3)


def test_a_round_without_rows_leaves_the_model_and_warns(caplog):
    server, _ = federation(local_steps=10)
    before = copy.deepcopy(server.model)
    one_round(server, [("a", 5.0), ("b", 5.0)], rows=0)
    assert same_weights(before, server.model)
    assert "reported 0 rows" in caplog.text
