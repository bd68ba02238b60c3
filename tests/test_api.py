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
        ({"a": (torch.zeros(30, 6), torch.full((30,), -1))}, "label of a"),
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
