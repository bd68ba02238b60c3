import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import fedrf
from fedrf.config import METHODS
from fedrf.model.pooling import Pooling, find_pooling
from tests.federations import clients, same_weights
from tests.own.parts import NAMES, adam, datasets, fit, linear, perceptron, seeded, waves

WITH_HEAD = [method for method in METHODS if method != "fedrf-tca"]


def relabelled(label):
    return {name: TensorDataset(x, label(x)) for name, (x, _) in clients().items()}


def test_one_source_with_all_its_own_parts_trains_as_its_own_loop_does():
    x, y = clients(40)["a"]
    network = seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)))
    data = {"a": torch.utils.data.DataLoader(TensorDataset(x, y), 10), "target": TensorDataset(x)}

    def optimise(parameters):
        optimizer = torch.optim.SGD(parameters, 0.3, momentum=0.9)
        return optimizer, lr_scheduler.StepLR(optimizer, 5, 0.5)

    parts = {"extractor": network[:2], "head": network[2], "loss": F.cross_entropy, "optimizer": optimise}
    result = fit(data, **parts, settings={"method": "source-only", "rounds": 4})
    optimizer, scheduler = optimise(network.parameters())
    for rows in torch.arange(40).split(10) * 3:
        optimizer.zero_grad()
        F.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
        scheduler.step()
    assert torch.equal(result.model(x), network(x))


@pytest.mark.parametrize("method", WITH_HEAD)
@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_a_head_of_ones_own_learns_classes_and_is_saved(method, loss, tmp_path):
    parts = {"extractor": perceptron(), "head": linear(16, 3)}
    result = fit(datasets(), **parts, loss=loss, optimizer=adam, settings={"method": method})
    assert result.target_accuracy > 85
    result.save(tmp_path)
    x = clients()["a"][0]
    assert torch.equal(fedrf.load(tmp_path, **parts)(x), result.model(x))
    with pytest.raises(ValueError, match="extractor=module, head=module"):
        fedrf.load(tmp_path, extractor=perceptron())


@pytest.mark.parametrize("extractor", [None, perceptron()], ids=["ours", "own"])
def test_a_lazy_head_finds_its_width(extractor):
    assert fit(datasets(), extractor=extractor, head=nn.LazyLinear(3), optimizer=adam).target_accuracy > 85


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_a_regression_in_any_unit(method):
    data = relabelled(lambda x: 1e9 + 1e3 * (x[:, 0] - x[:, 1]).double())
    settings = {"method": method, "task": "regression", "rounds": 16, "learning_rate": 0.01}
    result = fit(data, extractor=linear(6, 16), settings=settings)
    assert result.summary["target_scores"]["r2"] > 0.7
    assert result.target_accuracy is None


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_several_labels(method):
    settings = {"method": method, "task": "multilabel", "rounds": 16, "learning_rate": 0.02}
    assert fit(relabelled(lambda x: x[:, :4] > 0), settings=settings).summary["target_scores"]["auroc"] > 0.85


@pytest.mark.parametrize(
    ("label", "outputs", "loss", "bound"),
    [
        (lambda x: x[:, :1], 1, nn.MSELoss(), 0.1),
        (lambda x: x[:, 0], 1, lambda outputs, y: F.mse_loss(outputs[:, 0], y), 0.1),
        (lambda x: x[:, :3], 3, nn.L1Loss(), 0.3),
        (lambda x: (x[:, :2] > 0).float(), 2, nn.BCEWithLogitsLoss(), 0.3),
    ],
)
def test_with_a_loss_of_ones_own_labels_reach_it_as_they_are(label, outputs, loss, bound):
    data = relabelled(label)
    result = fit(data, extractor=linear(6, 16), head=linear(16, outputs), loss=loss, optimizer=adam)
    x, y = data["target"].tensors
    assert result.summary["target_scores"]["loss"] == pytest.approx(loss(result.model(x), y).item(), rel=1e-4)
    assert result.summary["target_scores"]["loss"] < bound
    assert result.summary["distances"].keys() == {"a", "b"}


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(ignore_index=255)])
def test_segmentation_trains_aligns_and_is_scored_by_position(loss):
    def pictures(seed):
        x = torch.randn(40, 2, 6, 5, generator=torch.Generator().manual_seed(seed))
        y = (x[:, 0] > 0).long()
        y[:, 0] = 255 if loss else -100
        return TensorDataset(x, y)

    extractor, head = seeded(lambda: (nn.Conv2d(2, 8, 1), nn.Conv2d(8, 2, 1)))
    data = {name: pictures(seed) for seed, name in enumerate(NAMES)}
    result = fit(data, extractor=extractor, head=head, loss=loss, optimizer=adam)
    x, y = data["target"].tensors
    assert result.target_accuracy == pytest.approx(100 * (result.model(x).argmax(1) == y)[:, 1:].double().mean().item())
    assert result.summary["target_scores"]["mean_iou"] > 90
    assert result.history[-1]["target_loss"] > 0


@pytest.mark.parametrize("feature_dim", [4, 16])
def test_the_sketch_of_pooled_features_trains_the_extractor(feature_dim):
    data = datasets() | {"target": TensorDataset(clients()["target"][0] + 3)}

    def distance(weight):
        settings = {"method": "fedrf-adapt", "mmd_weight": weight, "warmup": 0.25, "feature_dim": feature_dim}
        parts = {"extractor": nn.Sequential(linear(6, 16), nn.Unflatten(1, (8, 2))), "optimizer": adam}
        head = nn.Sequential(nn.Flatten(), linear(16, 3))
        return fit(data, **parts, head=head, settings=settings).summary["distances"]["a"]

    assert distance(10.0) < distance(0.0) / 2


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


@pytest.mark.parametrize(
    ("network", "shapes", "expected"),
    [
        (nn.Conv1d(3, 8, 1), [(2, 3, 8)], (8, 1)),
        (nn.Linear(3, 8), [(2, 8, 3)], (8, -1)),
        (nn.Sequential(nn.Conv1d(3, 8, 1), Swap()), [(2, 3, 5)], (8, -1)),
        (Swap(), [(2, 3, 5), (2, 3, 6)], (3, -1)),
    ],
)
def test_the_channels_are_found_on_either_axis(network, shapes, expected):
    assert find_pooling(network, [torch.zeros(shape) for shape in shapes], averages=True) == Pooling(*expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe"),
        lambda parameters: torch.optim.RMSprop(parameters, 0.01),
        lambda parameters: (own := adam(parameters), lr_scheduler.ReduceLROnPlateau(own, patience=1)),
        lambda parameters: (own := adam(parameters), lr_scheduler.OneCycleLR(own, 0.1, total_steps=20)),
    ],
)
def test_any_optimiser_and_scheduler_trains_and_is_saved(optimizer, tmp_path):
    settings = {"method": "fedrf-adapt"}
    result = fit(datasets(), extractor=linear(6, 16), optimizer=optimizer, checkpoint=tmp_path, settings=settings)
    assert result.target_accuracy > 80


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_network_trains():
    assert fit(datasets(), extractor=torch.jit.script(perceptron()), optimizer=adam).target_accuracy > 85


def test_frozen_weights_are_not_sent():
    def traffic(width):
        frozen = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Linear(width, 8)).requires_grad_(False)
        return fit(datasets(), extractor=frozen, settings={"rounds": 2}).summary["traffic"]["extractor"]

    assert traffic(4) == traffic(400)


def test_the_series_network_learns_channels_of_any_unit_and_is_saved(tmp_path):
    data = {name: TensorDataset(*map(torch.from_numpy, waves(64, seed))) for seed, name in enumerate(NAMES)}
    result = fit(data, settings={"backbone": "series-cnn"})
    assert result.target_accuracy > 95
    result.save(tmp_path)
    longer = torch.from_numpy(waves(4, 9, steps=40)[0])
    assert torch.equal(fedrf.load(tmp_path)(longer), result.model(longer))
    with pytest.raises(ValueError, match="set the backbone to series-cnn"):
        fit(data)


ELSEWHERE = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"head": nn.Linear(5, 3)}, r"head must take features of shape \(16,\)"),
        ({"head": nn.Linear(16, 1)}, "not a logit for each class"),
        ({"head": nn.Linear(16, 2)}, "the label 2"),
        ({"head": F.relu}, "head must be of type Module"),
        ({"head": nn.Linear(16, 3), "settings": {"method": "fedrf-tca"}}, "fedrf-tca .* takes no head"),
        ({"loss": F.cross_entropy, "settings": {"method": "fedrf-once"}}, "fedrf-once .* takes no loss"),
        ({"on_round": print, "settings": {"method": "fedrf-once"}}, "fedrf-once .* neither on_round"),
        ({"loss": nn.CrossEntropyLoss}, r"such as nn.MSELoss\(\)"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one number .* shape \(64,\)"),
        ({"loss": nn.Bilinear(3, 1, 1)}, "loss has parameters"),
        ({"optimizer": adam(ELSEWHERE.parameters())}, "function that makes one"),
        ({"optimizer": lambda _: adam(ELSEWHERE.parameters())}, "the parameters that it is given"),
        ({"optimizer": lambda _: None}, "must return a torch optimiser"),
        ({"settings": {"task": "regression", "holdout": 0.1}}, "holdout scores classes"),
        ({"checkpoint": True}, "checkpoint must be of type PathLike"),
    ],
)
def test_parts_that_cannot_work_are_refused_by_name(parts, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fit(datasets(), extractor=perceptron(), **parts)


def test_the_users_modules_and_random_numbers_are_left_alone():
    generator = torch.Generator().manual_seed(3)
    data = {name: torch.utils.data.DataLoader(each, 32, True, generator=generator) for name, each in datasets().items()}
    head, states = linear(16, 3), (generator.get_state(), torch.get_rng_state())
    fit(data, extractor=perceptron(), head=head, optimizer=adam)
    assert same_weights(head, linear(16, 3))
    assert all(map(torch.equal, states, (generator.get_state(), torch.get_rng_state())))


@pytest.mark.parametrize("method", ["source-only", "fedrf-plus"])
def test_a_short_run_on_many_rows_passes_few_of_them_through_the_users_network(method):
    passed = []
    extractor = perceptron()
    extractor.register_forward_pre_hook(lambda module, given: passed.append(len(given[0])))
    data = datasets(5000)
    fit(
        {"a": data["a"], "target": TensorDataset(data["target"].tensors[0])},
        extractor=extractor,
        settings={"method": method},
    )
    assert sum(passed) < 5000
