from dataclasses import replace

import pytest
import torch

from fedrf.config import SMALLEST_GROUP
from fedrf.federation import codec, messages
from fedrf.federation.messages import BadMessage, Reply
from fedrf.federation.sketches import random_features, sketch_groups
from fedrf.train import train
from tests.federations import blobs, clients, federation


@pytest.fixture(scope="module")
def server():
    return federation(method="fedrf-adapt")[0]


@pytest.fixture
def good(server):
    sketch = {"sketch": torch.full((1, 128), 0.01), "counts": torch.tensor([50])}
    weights = server.model.weights(["classifier"])
    return Reply(serial=3, versions={"classifier": 1}, rows=torch.tensor(50), weights=weights, **sketch)


def test_a_message_survives_its_encoding_and_every_byte_is_counted(server, good):
    data = server.channel.codec.encode(good)
    back = server.channel.codec.decode(Reply, data)
    assert (back.serial, back.versions, back.loss) == (3, {"classifier": 1}, None)
    torch.testing.assert_close(messages.tensors_of(back), messages.tensors_of(good), rtol=0, atol=0)
    traffic = messages.traffic_of(back, len(data))
    assert (traffic["sketch"], traffic["classifier"], traffic.total()) == (128 * 4 + 8, 3 * 17 * 4, len(data))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sketch": torch.full((1, 128), torch.nan)}, "NaN"),
        ({"sketch": torch.zeros(1, 64)}, r"shape \(1, 64\)"),
        ({"sketch": torch.zeros(1, 128, dtype=torch.float16)}, "dtype"),
        ({"sketch": torch.ones(1, 128)}, "longer than"),
        ({"counts": None}, "only one of"),
        ({"rows": torch.tensor(-1)}, "negative"),
        ({"rows": None}, "how many rows"),
        ({"weights": {"classifier.bias": torch.zeros(3)}}, "lacks classifier.weight"),
        ({"weights": {"surprise": torch.zeros(3)}}, "surprise"),
        ({"weights": {"extractor.0.weight": torch.zeros(10**5)}}, "bytes"),
        ({"serial": "3"}, "header"),
    ],
)
def test_a_bad_message_is_refused_with_its_cause(server, good, change, cause):
    with pytest.raises(BadMessage, match=cause):
        server.channel.codec.decode(Reply, server.channel.codec.encode(replace(good, **change)))


def test_other_settings_newer_versions_and_cut_messages_are_refused(server, good, monkeypatch):
    ours = server.channel.codec
    data = ours.encode(good)
    with pytest.raises(BadMessage, match="fingerprint"):
        federation(method="fedrf-adapt", local_steps=4)[0].channel.codec.decode(Reply, data)
    for length in (0, 5, 100, len(data) - 1):
        with pytest.raises(BadMessage, match="not a fedrf message"):
            ours.decode(Reply, data[:length])
    with monkeypatch.context() as patch:
        patch.setattr(codec, "FORMAT_VERSION", 2)
        newer = ours.encode(good)
    with pytest.raises(BadMessage, match="format version 2"):
        ours.decode(Reply, newer)


@pytest.mark.parametrize("method", ["fedrf-adapt", "fedrf-plus"])
def test_traffic_is_what_the_engine_carried_and_is_the_same_for_a_million_rows(method):
    totals = []
    for rows in (100, 10**6):
        server, engine = federation(clients() | {"a": blobs(rows, seed=0)}, method=method, rounds=2)
        carried = []

        def exchange(requests, engine=engine, carried=carried):
            replies = engine(requests)
            carried.extend(map(len, [*requests.values(), *replies.values()]))
            return replies

        list(train(server, exchange))
        assert sum(server.summary()["traffic"].values()) == sum(carried)
        totals.append(server.summary()["traffic"])
    assert totals[0] == totals[1]
    assert totals[0]["sketch"] > 0


def test_small_classes_are_sketched_together_or_not_at_all(server):
    random, half = random_features(server.config), SMALLEST_GROUP // 2

    def counts(*sizes):
        labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        sketches = sketch_groups(random, torch.ones(len(labels), 16), labels, len(sizes) + 1)
        assert sketches is None or not sketches.sketch[sketches.counts == 0].any()
        return sketches and sketches.counts.tolist()

    assert counts(50, half, half) == [50, 0, 0, 2 * half]
    assert counts(50, 3, 3) == [50, 0, 0, 0]
    assert counts(3, 3, 3) is None


def test_rows_seen_again_and_again_do_not_make_a_group_large_enough():
    data = clients() | {"a": blobs(SMALLEST_GROUP - 1, seed=0)}
    server, engine = federation(data, method="fedrf-adapt", local_steps=5)
    list(train(server, engine))
    assert sorted(server.sketches) == ["b", "target"]
