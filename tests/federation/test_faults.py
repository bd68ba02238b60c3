from dataclasses import replace

import pytest
import torch

from bench.federation import bare
from fedrf.errors import MissingClients
from fedrf.federation.local import Progress
from fedrf.federation.messages import Action, Reply
from fedrf.federation.server import OLDEST_SKETCH
from fedrf.train import train
from tests.federations import TensorRows, clients, federation, fit, same_weights


def without(engine, absent):
    """An exchange in which the clients that ``absent()`` names get nothing."""
    return lambda requests: engine({name: data for name, data in requests.items() if name not in absent()})


def test_a_client_that_drops_out_ages_out_and_is_taken_back(caplog):
    server, engine = federation(method="fedrf-adapt", rounds=OLDEST_SKETCH + 6, warmup=0.1, local_steps=1)
    exchange = without(engine, lambda: ["a"] * (3 <= server.round < OLDEST_SKETCH + 4))
    known = ["a" in server.sketches for _ in train(server, exchange)]
    assert (known[3], known[OLDEST_SKETCH + 3], known[-1]) == (True, False, True)
    assert caplog.text.count("a did not answer") == 1
    assert engine.clients["a"].versions == server.versions


@pytest.mark.parametrize("damage", ["nan", "shape", "late"])
def test_a_bad_reply_is_dropped_by_name_as_if_it_had_never_come(damage, caplog):
    def run(spoil):
        server, engine = federation(method="source-only")

        def exchange(requests):
            replies = engine(requests)
            if server.round == 2:
                reply = server.channel.codec.decode(Reply, replies.pop("b"))
                replies |= {"b": server.channel.codec.encode(spoil(reply))} if spoil else {}
            return replies

        list(train(server, exchange))
        return server.model

    bias = torch.full((3,), torch.nan) if damage == "nan" else torch.zeros(4)
    spoiled = run(
        lambda reply: (
            replace(reply, serial=reply.serial - 1)
            if damage == "late"
            else replace(reply, weights=reply.weights | {"classifier.bias": bias})
        )
    )
    assert "Dropped a message from b" in caplog.text
    assert same_weights(spoiled, run(None))


@pytest.mark.parametrize("name", ["a", "target"])
def test_a_client_that_lost_its_state_is_caught_up(name):
    server, engine = federation(rounds=16, warmup=0.5)
    for record in train(server, engine):
        if record["round"] == (3 if name == "a" else 10):
            engine.clients[name] = federation(rounds=16, warmup=0.5)[1].clients[name]
    assert engine.clients[name].versions == server.versions
    assert bare.accuracy(engine.clients["target"].model, TensorRows(*clients()["target"])) > 90


@pytest.mark.parametrize(("absent", "message"), [(["target"], "target 'target'"), (["a", "b"], "No source")])
def test_missing_clients_end_the_run_by_name_and_it_can_resume(absent, message):
    server, engine = federation(rounds=12)
    with pytest.raises(MissingClients, match=message):
        list(train(server, without(engine, lambda: absent * (server.round >= 2))))
    assert server.round < 12
    list(train(server, engine))
    assert server.summary()["rounds"] == 12


@pytest.mark.parametrize("lost", [False, True])
def test_steps_are_carried_over_only_if_their_reply_was_lost(lost):
    server, engine = federation(method="source-only", local_steps=10)
    client, start = engine.clients["a"], server.model.classifier.bias.detach().clone()

    def exchange(requests):
        replies = engine(requests)
        return {name: data for name, data in replies.items() if not (lost and name == "a" and client.feed.position)}

    next(train(server, exchange))
    steps = client.model.classifier.bias.detach() - start
    assert steps.abs().max() > 1e-3
    client.local.supervised = lambda *_, **__: Progress()
    server.ask(Action.TRAIN, {"a": None})
    torch.testing.assert_close(client.model.classifier.bias, server.model.classifier.bias + lost * steps)


@pytest.mark.parametrize(
    ("name", "method", "columns", "rounds"),
    [("target", "fedrf-plus", 300, 8), ("a", "source-only", 6, 10), ("a", "source-only", 300, 7)],
)
def test_missed_rounds_are_made_up_by_a_deep_source_and_by_a_target_that_adapts_alone(name, method, columns, rounds):
    server, engine = federation(clients(columns=columns), method=method, rounds=10, warmup=0.2)
    list(train(server, without(engine, lambda: [name] * (server.round in (4, 5, 7)))))
    assert engine.clients[name].feed.position == rounds * server.config.local_steps


def test_losing_half_of_the_messages_loses_rounds_but_not_the_model():
    result = fit(clients(), message_loss=0.5, rounds=40)
    asked = sum(2 if record["phase"] == "warm-up" else 3 for record in result.history)
    assert 0.1 < sum(record["answered"] for record in result.history) / asked < 0.45
    assert result.target_accuracy > 90
