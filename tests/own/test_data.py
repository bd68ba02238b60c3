import tracemalloc
from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import fedrf
from fedrf.config import METHODS
from fedrf.data import loaders as loading
from fedrf.data.batches import Unpacker
from tests.federations import blobs, same_weights
from tests.own.parts import NAMES, Words, adam, datasets, fit, loaders, pad, perceptron, sentences, text_loaders


class Blobs(IterableDataset):
    def __init__(self, seed, blocks=None):
        self.seed, self.blocks = seed, blocks

    def __iter__(self):
        for block in count() if self.blocks is None else range(self.blocks):
            yield from zip(*blobs(50, seed=1000 * self.seed + block), strict=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("extractor", [None, perceptron()], ids=["ours", "own"])
def test_every_method_learns_from_loaders(method, extractor):
    result = fit(loaders(), extractor=extractor, settings={"method": method, "learning_rate": 0.02})
    assert result.target_accuracy > 85
    assert result.summary["rows"] == dict.fromkeys(NAMES, 150)


def test_a_loaders_sampler_and_batch_size_decide_what_trains():
    x, y = blobs(150, seed=0)
    poisoned = TensorDataset(torch.cat([x, x * torch.nan]), torch.cat([y, y]))
    sizes = []
    extractor = perceptron()
    extractor.register_forward_pre_hook(lambda module, given: sizes.append(len(given[0])) if module.training else None)
    data = {"a": DataLoader(poisoned, 25, sampler=SubsetRandomSampler(range(150))), "target": datasets()["target"]}
    result = fit(data, extractor=extractor, settings={"method": "source-only", "epochs": 4.0})
    assert sizes == [25] * 24
    assert result.summary["rows"]["a"] == 150


@pytest.mark.ci
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_model_of_no_workers(persistent):
    """Looking at a sample must not reset workers that are in the middle of a pass."""

    def trained(**options):
        data = datasets() | {"a": loaders(**options)["a"]}
        return fit(data, extractor=perceptron(), settings={"rounds": 2, "warmup": 0.5, "local_steps": 2}).model

    assert same_weights(trained(num_workers=1, persistent_workers=persistent), trained())


def test_a_target_whose_loader_is_sorted_by_class_is_sampled_and_trained_in_a_random_order():
    y = torch.arange(3000) // 1000
    rows = loading.LoaderRows(DataLoader(TensorDataset(y[:, None], y), 50), Unpacker("t"), shuffles=True)
    assert rows.sample(1)[0].y.unique().tolist() == next(rows.stream(50, 0)).y.unique().tolist() == [0, 1, 2]
    assert next(rows.scan(50)).y.unique().tolist() == [0]


def test_rows_that_a_sampler_repeats_do_not_pass_for_enough_to_sketch():
    few = TensorDataset(*blobs(10, seed=0))
    repeating = DataLoader(few, 30, sampler=list(range(10)) * 9)
    result = fit(datasets() | {"a": repeating}, settings={"method": "fedrf-adapt"})
    assert result.summary["distances"].keys() == {"b"}


def test_all_of_a_targets_own_batches_are_scored_whatever_their_sizes():
    x, y = blobs(100, seed=0)
    batches = DataLoader([(x[:10], y[:10]), (x[10:], y[10:])], batch_size=None)
    assert fit(datasets() | {"target": batches}, settings={"rounds": 1}).summary["target_scores"]["rows"] == 100


def test_a_stream_is_counted_and_learned():
    result = fit({name: Blobs(seed, 3) for seed, name in enumerate(NAMES)}, settings={"learning_rate": 0.02})
    assert result.target_accuracy > 85
    assert result.summary["rows"] == dict.fromkeys(NAMES, 150)


def test_a_class_that_the_first_rows_of_a_stream_lack_is_refused_with_the_way_out(monkeypatch):
    class Sorted(IterableDataset):
        def __iter__(self):
            return ((torch.full((6,), float(row)), row % 2 + (row > 200)) for row in range(400))

    monkeypatch.setattr(loading, "COUNTED_ROWS", 128)
    with pytest.raises(ValueError, match="first rows lack the last class, pass num_classes"):
        fit({"a": Sorted(), "target": datasets()["target"]}, extractor=perceptron())


def test_a_stream_without_an_end_trains_and_says_how_much_was_scored(monkeypatch):
    monkeypatch.setattr(loading, "COUNTED_ROWS", 640)
    result = fit({name: Blobs(seed) for seed, name in enumerate(NAMES)})
    assert result.summary["target_scores"]["rows"] == 640
    assert "target: it has no length, so only its first 640 rows are scored" in " ".join(result.summary["warnings"])


def test_no_more_of_a_stream_is_kept_as_more_is_read():
    class Arrays(IterableDataset):
        def __iter__(self):
            while True:
                yield torch.from_numpy(torch.randn(512, 64).numpy().copy()), torch.arange(512) % 2

        def __len__(self):
            return 10**6

    def peak(steps):
        data = {"a": DataLoader(Arrays(), None), "target": TensorDataset(torch.randn(30, 64))}
        tracemalloc.start()  # It sees NumPy's memory, which these batches are.
        fit(data, extractor=nn.Linear(64, 4), num_classes=2, settings={"rounds": 2, "local_steps": steps})
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    assert peak(60) < peak(10) + 10 * 512 * 64 * 4


@pytest.mark.parametrize("method", METHODS)
def test_padded_dict_batches_reach_the_network_and_padding_does_not_count(method, tmp_path):
    result = fit(text_loaders(), extractor=Words(), optimizer=adam, settings={"method": method})
    assert result.target_accuracy > 95
    short, long = sorted(sentences(20, 5), key=lambda item: len(item[0]))[::19]
    alone, padded = result.model(pad([short])), result.model(pad([short, long]))
    torch.testing.assert_close(alone, padded[:1])
    result.save(tmp_path)
    batch = pad([short])
    assert torch.equal(
        fedrf.load(tmp_path, extractor=Words())(batch["input_ids"], attention_mask=batch["attention_mask"]), alone
    )


def test_the_labels_of_a_target_with_padded_batches_can_train():
    result = fit(text_loaders(), extractor=Words(), optimizer=adam, settings={"target_labels": "train"})
    assert result.summary["target_labels"]["rows"] == 80


def test_dict_items_of_a_data_set_reach_the_network_as_keywords():
    items = [{key: value[0] for key, value in pad([item]).items()} for item in sentences(900, 0) if len(item[0]) == 5]
    result = fit({"a": items, "target": items}, extractor=Words(), optimizer=adam, settings={"holdout": 0.2})
    assert result.summary["holdout"]["accuracy"] == 100


def test_a_key_that_the_network_does_not_take_is_named():
    result = fit(text_loaders(), extractor=nn.Embedding(9, 8), settings={"rounds": 1})
    assert 'a: the network takes no argument "attention_mask"' in " ".join(result.summary["warnings"])


def test_a_network_that_takes_any_keyword_gets_the_numbers_but_never_the_labels():
    class Encoder(nn.Module):
        def forward(self, input_ids=None, labels=None, **others):
            return input_ids

    item = {"input_ids": torch.ones(2), "mask": [1, 1], "text": "a", "labels": 1, "label": 0}
    sample, label = Unpacker("a", Encoder())(item)
    assert (list(sample), label) == (["input_ids", "mask"], 0)


def test_clients_may_differ_in_length():
    def series(steps):
        y = torch.arange(60) % 2
        return TensorDataset(y[:, None, None] + torch.linspace(0, 0.1, 60 * steps).view(60, 1, steps), y)

    data = {"a": series(7), "b": series(9), "target": series(12)}
    assert fit(data, extractor=nn.Conv1d(1, 7, 1), optimizer=adam).target_accuracy == 100


class Spent(IterableDataset):
    def __init__(self):
        self.items = iter(Blobs(0, 1))

    def __iter__(self):
        return self.items


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        (Spent, {}, "a gave no batch"),
        (lambda: iter([]), {}, "an IterableDataset or a DataLoader, not a list_iterator"),
        (lambda: DataLoader(["text"] * 4, 2), {}, "not a str"),
        (lambda: DataLoader([(torch.ones(6), "cat")] * 4, 2), {}, "labels of a must be a tensor"),
        (lambda: DataLoader([torch.ones(6)] * 4, 2), {}, "a is a source, and needs labels"),
        (lambda: loaders()["a"], {"holdout": 0.2}, "holdout needs numbered rows, and a is a loader"),
        (lambda: DataLoader([(torch.ones(6) / (2000 - row), row % 2) for row in range(2001)], 500), {}, "a, row 2000"),
    ],
)
def test_a_loader_that_cannot_train_is_refused_with_the_cause(source, settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fit(datasets() | {"a": source()}, extractor=perceptron(), settings=settings)


def test_one_round_reads_loaders_whole_and_refuses_keywords_by_name():
    once = {"method": "fedrf-once"}
    assert fit(loaders(shuffle=False), settings=once).target_accuracy == fit(datasets(), settings=once).target_accuracy
    with pytest.raises(ValueError, match=r"fedrf-once passes one tensor.*attention_mask"):
        fit(text_loaders(), extractor=Words(), settings=once)
