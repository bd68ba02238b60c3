"""The model of ``fedrf-once``: a frozen network if there is one, the fixed features, and one linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from fedrf.config import Config
from fedrf.devices import choose_device
from fedrf.errors import InputError
from fedrf.model.backbones import SMALL_CNN, build_backbone, digest_of_weights
from fedrf.model.network import frozen_copy, trying_extractor
from fedrf.once.features import Features, features_from
from fedrf.once.fitting import Linear

_IMAGES_PER_BATCH = 32


def frozen_backbone(config: Config, *, pretrained: bool = True) -> nn.Module:
    if config.backbone == SMALL_CNN or config.finetune:
        raise InputError(
            f"{config.method} trains no network, so on images it needs a pretrained --backbone, such as resnet50, "
            "and no --finetune."
        )
    frozen = build_backbone(config, pretrained=pretrained).frozen
    assert frozen is not None
    return frozen.eval().requires_grad_(False)


class Embedding:
    """Samples as rows of numbers on the CPU, where all sums are taken. Only a frozen network uses the device.

    Attributes:
        weights: The digest of that network's weights, or "" without one.
    """

    def __init__(self, frozen: nn.Module | None, device: str, owner: object) -> None:
        self.device, self._owner = choose_device(device), owner
        self.weights = "" if frozen is None else digest_of_weights(frozen)
        self.frozen = frozen if frozen is None else frozen.to(self.device)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        if self.frozen is None:
            return x.cpu() if x.dtype == torch.float64 else x.cpu().float()
        with trying_extractor(f"the samples of {self._owner}"):
            rows = torch.cat([self.frozen(part.to(self.device)).cpu() for part in x.split(_IMAGES_PER_BATCH)])
        if not rows.isfinite().all():
            raise InputError(f"The frozen network turns a sample of {self._owner} into NaN or infinity.")
        return rows


class OneRoundModel(nn.Module):
    """Maps raw samples, on any device, to logits on that same device, or to a regression's predictions ``(n, 1)``."""

    weight: Tensor
    bias: Tensor

    def __init__(self, frozen: nn.Module | None, fixed: Features, head: Linear, task: str) -> None:
        super().__init__()
        self.frozen, self.fixed, self.task = frozen, fixed, task
        self.register_buffer("weight", head.weights.double().contiguous())
        self.register_buffer("bias", head.bias.double().contiguous())
        self.eval()

    @classmethod
    def from_state(
        cls, state: dict[str, Any], config: Config, outputs: int, *, images: bool, extractor: nn.Module | None = None
    ) -> "OneRoundModel":
        fixed = features_from(state["features"])
        frozen = frozen_backbone(config, pretrained=False) if images and extractor is None else None
        frozen = frozen if extractor is None else frozen_copy(extractor)
        self = cls(frozen, fixed, Linear(torch.zeros(fixed.width, outputs), torch.zeros(outputs)), config.task)
        self.load_state_dict(state["weights"])
        return self

    def train(self, mode: bool = True) -> "OneRoundModel":
        return super().train(False)

    def features(self, x: Tensor) -> Tensor:
        here = x.to(self.bias.device)
        return self.fixed(here if self.frozen is None else self.frozen(here)).to(x.device)

    def forward(self, x: Tensor) -> Tensor:
        scores = (self.features(x.to(self.bias.device)).to(self.weight.dtype) @ self.weight + self.bias).to(x.device)
        return scores if self.task == "regression" else scores.float()
