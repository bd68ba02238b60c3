import copy
from functools import partial

import pytest
import torch
from torch import nn

from fedrf.config import Config
from fedrf.data.feature_cache import cached_features
from fedrf.data.rows import TensorRows
from fedrf.model import backbones, network
from tests.federations import IMAGES, fit, same_weights, stripes


@pytest.fixture
def offline(monkeypatch):
    """Backbones keep their random weights, so that nothing is downloaded."""
    monkeypatch.setattr(
        network, "build_backbone", lambda config, **_: backbones.build_backbone(config, pretrained=False)
    )


def test_the_small_cnn_learns_from_pixels():
    assert fit(IMAGES, batch_size=16).target_accuracy == 100


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(("name", "finetune"), [("timm/resnet18.a1_in1k", True), ("squeezenet1_1", False)])
def test_only_the_last_stage_of_a_backbone_trains_and_only_when_asked(name, finetune):
    settings = {"backbone": name, "finetune": finetune, "rounds": 2, "local_steps": 1, "batch_size": 8}
    trained = fit(IMAGES, **settings)
    fresh = network.build_model((3, 32, 32), 2, Config(feature_dim=16, **settings))
    assert same_weights(trained.model.frozen, fresh.frozen)
    assert not same_weights(trained.model.extractor, fresh.extractor)
    assert any(isinstance(module, nn.Conv2d) for module in trained.model.extractor.modules()) == finetune
    fresh.load_state_dict(trained.model.state_dict())
    torch.testing.assert_close(fresh(IMAGES["a"][0][:4]), trained.model(IMAGES["a"][0][:4]))


def test_features_are_computed_once_and_read_back_in_order(tmp_path):
    rows, frozen = TensorRows(*IMAGES["a"]), nn.Sequential(backbones.Contrast(), nn.Conv2d(3, 4, 8, 8))
    cached = partial(cached_features, rows, name="a", folder=tmp_path, device=torch.device("cpu"))
    first = next(cached(frozen=copy.deepcopy(frozen)).scan(100))
    again = next(cached(frozen=None).scan(100))
    torch.testing.assert_close(first.x, frozen(rows.x), atol=2e-3, rtol=1e-3)
    assert torch.equal(again.x, first.x)
    assert torch.equal(again.y, rows.y)


@pytest.mark.parametrize("name", ["resnet19", "timm/resnet19", "timm/resnet18.nothing"])
def test_an_unknown_backbone_is_named(name):
    with pytest.raises(ValueError, match=f"Unknown backbone '{name}'"):
        backbones.image_size(name)


def test_jitter_moves_each_image_in_its_own_way_and_only_when_asked():
    images = stripes(1, seed=0)[0].float().expand(2, -1, -1, -1)
    jitter = backbones.Jitter()
    assert torch.equal(jitter(images), images)
    torch.testing.assert_close(jitter(images, 1e-9), images, atol=0.01, rtol=0)
    first, second = jitter(images, 0.2)
    assert (first - second).abs().mean() > 10
