"""``fit``, the command line and the baselines, on a machine where ``auto`` finds a second device."""

import io
import shutil
from collections import Counter

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import fedrf
from bench.tables.baselines import BASELINES
from fedrf.cli import predict
from fedrf.config import METHODS
from fedrf.federation import client
from fedrf.model import backbones, network
from tests.bench.test_baselines import finished, model_of
from tests.federations import IMAGES, QUICK, clients, fit
from tests.own import parts
from tests.release import cases
from tests.release.test_release import EXPECTED, TRAINED, amended, close
from tests.support import succeed

SHORT = {"rounds": 2, "warmup": 0.5, "local_steps": 2, "batch_size": 32}
ROWS = clients(70)


@pytest.fixture(autouse=True)
def auto_finds_the_card(card, monkeypatch):
    for module in (client, predict):
        monkeypatch.setattr(module, "choose_device", lambda name: card.device if name == "auto" else torch.device(name))


def assert_same_logits(on_card, on_cpu, x, card):
    assert (on_card.device, on_cpu.device.type) == (card.device, "cpu")
    torch.testing.assert_close(on_card(x), on_cpu(x), atol=TRAINED, rtol=TRAINED)


@pytest.mark.parametrize(("method", "data"), [*((method, ROWS) for method in METHODS), ("fedrf-plus", IMAGES)])
def test_fit_gives_the_model_that_it_gives_on_the_cpu(card, method, data):
    results = [fit(data, method=method, holdout=0.2, device=device, **SHORT) for device in ("auto", "cpu")]
    assert_same_logits(results[0].model, results[1].model, data["target"][0], card)
    assert results[0].summary["traffic"] == results[1].summary["traffic"]


def test_a_frozen_backbone_runs_on_the_card(card, monkeypatch):
    def backbone(*_, **__):
        return backbones.Backbone(
            nn.Sequential(backbones.Pixels((0.5,) * 3, (0.2,) * 3), nn.Conv2d(3, 8, 32), nn.Flatten()), None
        )

    monkeypatch.setattr(network, "build_backbone", backbone)
    on_card, on_cpu = (fit(IMAGES, device=device, **SHORT).model for device in ("auto", "cpu"))
    assert_same_logits(on_card, on_cpu, IMAGES["target"][0], card)


def test_the_model_answers_on_the_device_of_its_input(card):
    model, x = fit(ROWS, method="fedrf-tca", device="auto", **SHORT).model, ROWS["target"][0]
    for call in (model, model.features):
        here, there = call(x), call(x.to(card.device))
        assert (here.device.type, there.device) == ("cpu", card.device)
        assert torch.equal(here, there.cpu())


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(len(dataset)))])
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_data_that_is_already_on_the_card_trains_the_same_model(card, wrap, device):
    settings = SHORT | {"holdout": 0.2, "device": device}
    moved = {name: wrap(TensorDataset(x.to(card.device), y.to(card.device))) for name, (x, y) in ROWS.items()}
    found, expected = fedrf.fit(moved, target="target", config=fedrf.Config(**QUICK | settings)), fit(ROWS, **settings)
    assert torch.equal(found.model(ROWS["a"][0]), expected.model(ROWS["a"][0]))
    assert found.summary == expected.summary


def test_a_bad_value_on_the_card_is_named(card):
    x, y = ROWS["a"]
    with pytest.raises(ValueError, match="a, row 3"):
        fit(ROWS | {"a": (x.index_fill(0, torch.tensor(3), torch.nan).to(card.device), y)}, device="auto")


@pytest.mark.parametrize("method", METHODS)
def test_no_step_waits_for_the_card(card, method):
    def counts(steps):
        card.reset()
        fit(ROWS, method=method, device="auto", **SHORT | {"local_steps": steps, "batch_size": 40})
        return len(card.operations), Counter(card.waits)

    (few, waits), (many, later_waits) = counts(1), counts(3)
    assert many > few
    assert later_waits == waits


WEIGHTED = {"loss": nn.CrossEntropyLoss(torch.ones(3))}
OWN = {
    "a head, a loss and an optimiser": lambda: (parts.loaders(70), parts.seeded(parts.for_rows) | WEIGHTED),
    "padded keywords": lambda: (parts.text_loaders(), {"extractor": parts.Words(), "optimizer": parts.with_schedule}),
    "regression": lambda: ({name: TensorDataset(x, x[:, 0]) for name, (x, _) in ROWS.items()}, {"task": "regression"}),
    "labels": lambda: ({name: TensorDataset(x, x > 0) for name, (x, _) in ROWS.items()}, {"task": "multilabel"}),
    "series": lambda: (
        {name: TensorDataset(x.view(-1, 2, 3), y) for name, (x, y) in ROWS.items()},
        {"backbone": "series-cnn"},
    ),
}


@pytest.mark.parametrize("case", OWN)
def test_no_step_with_the_users_parts_waits_for_the_card(card, case, monkeypatch):
    # The target must adapt in both runs: its plan waits, once, and only then does it take steps.
    monkeypatch.setattr("fedrf.methods.plus.FedRFPlus.least_shift", -1.0)

    def counts(steps):
        data, given = OWN[case]()
        settings = {name: given.pop(name) for name in ("task", "backbone") if name in given}
        card.reset()
        parts.fit(data, **given, settings=SHORT | settings | {"local_steps": steps, "device": "auto", "batch_size": 40})
        return len(card.operations), Counter(card.waits)

    (few, waits), (many, later_waits) = counts(3), counts(5)
    assert many > few
    assert later_waits == waits


def test_a_run_from_the_cpu_goes_on_on_the_card_and_predicts_there(card, tmp_path):
    shutil.copy(cases.FILES / "checkpoints/fedrf-plus-2.safetensors", tmp_path / "checkpoint.safetensors")
    succeed(*cases.train_command("fedrf-plus", tmp_path), "--resume", "--device", "auto")
    assert "_fused_adam_" in card.operations
    expected = amended({"logits": EXPECTED["logits"]["fedrf-plus"]}, "fedrf-plus-2")["logits"]
    assert cases.logits_of(fedrf.load(tmp_path).to(card.device)) == close(expected, TRAINED)
    card.reset()
    table = pd.read_csv(io.StringIO(succeed("predict", tmp_path, cases.FILES / "data/c.csv").out))
    assert "addmm" in card.operations
    assert table[["p_sick", "p_well"]][:6].values.tolist() == close(torch.tensor(expected).softmax(1).tolist(), TRAINED)


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("data", [ROWS, IMAGES], ids=["rows", "images"])
def test_each_baseline_gives_the_model_that_it_gives_on_the_cpu(card, name, data):
    on_card, on_cpu = (model_of(finished(name, data, device=device, **SHORT)) for device in ("auto", "cpu"))
    assert_same_logits(on_card, on_cpu, data["target"][0], card)
