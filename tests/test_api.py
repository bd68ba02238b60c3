import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedrf
from tests.federations import QUICK, blobs, clients, fit, same_weights


def test_fit_takes_the_users_module_and_data_sets_and_leaves_them_alone():
    data = clients()
    datasets = {name: [(row, int(label)) for row, label in zip(*data[name], strict=True)] for name in "ab"}
    module = nn.Sequential(nn.Linear(6, 20), nn.ReLU())
    original, random_state = copy.deepcopy(module), torch.get_rng_state()
    config = fedrf.Config(**QUICK | {"rounds": 20})
    result = fedrf.fit(datasets | {"new": list(data["target"][0])}, target="new", extractor=module, config=config)
    x, y = data["target"]
    assert (result.model(x).argmax(1) == y).float().mean() > 0.9
    assert same_weights(module, original)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_module_may_take_token_numbers():
    tokens = {name: (y[:, None].repeat(1, 4), y) for name, (_, y) in clients().items()}
    assert fit(tokens, extractor=nn.Embedding(3, 8)).target_accuracy == 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"a": (torch.zeros(30, 6),)}, "a is a source"),
        ({"b": (torch.zeros(30, 5), torch.zeros(30).long())}, r"b has samples of shape \(5,\)"),
        ({"a": (torch.zeros(30, 6), torch.full((30,), -1))}, "a, row 0.* the label is missing"),
        ({"a": (torch.zeros(30, 6), torch.full((30,), 0.5))}, "label of a"),
        ({"a": (torch.zeros(0, 6), torch.zeros(0).long())}, "a has no rows"),
        ({"b": (torch.full((30, 6), torch.nan), torch.zeros(30).long())}, "b, row 0"),
        ({name: blobs(30, seed=0, shares=(1,)) for name in "ab"}, "two classes"),
    ],
)
def test_bad_data_is_refused_with_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        fit(clients() | change)


def test_an_unknown_target_is_refused_with_the_known_names():
    with pytest.raises(ValueError, match='"c" is not among the clients: "a"'):
        fedrf.fit({"a": TensorDataset(*blobs(5, seed=0))}, target="c")


def fit_items(item, extractor=None, **settings):
    data = {number: list(map(item, *blobs(60, seed=number))) for number in range(2)}
    return fedrf.fit(data, target=1, extractor=extractor, config=fedrf.Config(**QUICK | settings))


@pytest.mark.parametrize(
    "item",
    [
        lambda x, y: {"id": "a", "image": x, "label": y},
        lambda x, y: (x, y[None]),
        lambda x, y: (x.numpy(), int(y)),
        lambda x, y: {"signal": x.tolist(), "y": y},
    ],
)
def test_items_of_other_forms_give_the_same_model(item):
    assert same_weights(fit_items(item).model, fit_items(lambda x, y: (x, y)).model)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_network_of_any_dtype_with_a_mask_learns(dtype):
    class Masked(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + self.mask).relu()

    network = Masked(6, 16)
    network.register_buffer("mask", torch.tensor([0.0] * 15 + [-torch.inf]))
    result = fit_items(lambda x, y: (x.to(dtype), y), network.to(dtype), rounds=12, learning_rate=0.02)
    assert result.target_accuracy > 80


def test_frozen_layers_stay_as_they_are_while_the_others_learn():
    frozen = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)).requires_grad_(False)
    frozen[1].running_mean.fill_(0.3)
    trained = fit_items(lambda x, y: (x, y), nn.Sequential(frozen, nn.BatchNorm1d(8))).model.extractor[0]
    assert same_weights(trained[0], frozen)
    assert trained[1].running_mean.any()


@pytest.mark.parametrize(
    ("item", "extractor", "cause"),
    [
        (lambda x, y: {"u": x, "v": x, "label": y}, None, 'dicts with the keys "u", "v"'),
        (lambda x, y: (x, "cat"), None, 'labels of 0 must be numbers.*"str"'),
        (lambda x, y: (x[: 1 + y], y), None, "samples of (0 must be .* of one )?shape"),
        (lambda x, y: (x, y), nn.Linear(5, 8), r"extractor must turn samples of shape \(6,\)"),
        (lambda x, y: (x, y), nn.GRU(6, 8), "into one tensor"),
        (lambda x, y: (x.byte(), y), nn.Linear(6, 8), "the samples of 0"),
    ],
)
def test_what_cannot_train_is_refused_before_training(item, extractor, cause, monkeypatch):
    monkeypatch.delattr("fedrf.run.coordinator.train")
    with pytest.raises((TypeError, ValueError), match=cause):
        fit_items(item, extractor)
