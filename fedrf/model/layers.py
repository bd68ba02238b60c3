"""The layers around a user's network, and the copy of it that a client trains."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fedrf.config import Config
from fedrf.data.batches import Keywords
from fedrf_kernels._runtime.modes import BatchNorm


def frozen_layers(network: nn.Module) -> list[nn.Module]:
    """The layers inside any part whose parameters are all frozen."""
    if {each.requires_grad for each in network.parameters()} == {False}:
        return list(network.modules())
    return [layer for part in network.children() for layer in frozen_layers(part)]


class Flatten(nn.Flatten):
    """Hands on float32, whatever the network before it computes in."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class Cast(nn.Module):
    """Gives real numbers the dtype of the user's network. Whole numbers, such as tokens, stay as they are."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Any) -> Any:
        if isinstance(x, Keywords):
            return x.map(self.forward)
        return x.to(self.dtype) if x.is_floating_point() else x


class Extractor(nn.Sequential):
    """A backbone's trained layers, ``Flatten`` and a linear layer. Its frozen layers never leave evaluation mode."""

    def train(self, mode: bool = True) -> "Extractor":
        super().train(mode)
        for layer in frozen_layers(self) if mode else ():
            layer.training = False
        return self


class FixedProjection(nn.Module):
    """Random orthogonal directions, from the seed. A learned layer would make two sketches agree by collapsing."""

    directions: Tensor

    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        random = torch.Generator().manual_seed(config.seed)
        directions = nn.init.orthogonal_(torch.empty(width, config.feature_dim), generator=random)
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        return rows @ self.directions


def real_dtype(network: nn.Module) -> torch.dtype:
    return next((each.dtype for each in network.parameters() if each.is_floating_point()), torch.float32)


def input_dtype(network: nn.Module) -> torch.dtype:
    """A network that starts with an embedding takes whole numbers."""
    first = next((each for each in network.modules() if list(each.parameters(recurse=False))), None)
    return torch.int64 if isinstance(first, nn.Embedding | nn.EmbeddingBag) else real_dtype(network)


def own_copy(network: nn.Module) -> nn.Module:
    own = copy.deepcopy(network)
    for parameter in own.parameters():
        if not parameter.is_leaf:  # TorchScript copies them as results of a computation, which no optimiser takes.
            parameter.detach_().requires_grad_()
    own = own.cpu()
    for layer in frozen_layers(own):
        if isinstance(layer, BatchNorm):
            layer.track_running_stats = False  # It still uses its statistics, but nothing resets them.
    # Adam's squared gradients vanish in float16.
    return own.float() if any(each.dtype == torch.float16 for each in own.parameters()) else own
