"""``fedrf-tca``: the classifier sees random features through a projection P, under which the sketches must agree."""

from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.config import Config
from fedrf.federation.local import Local
from fedrf.federation.method import Method
from fedrf.federation.sketches import random_features
from fedrf.model.network import Model


class Projection(nn.Module):
    """Random features, a learned bias-free projection P, and unit length."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        # A tuple keeps Ω out of the state, since every site draws it from the seed.
        self._features = (random_features(config),)
        self.linear = nn.Linear(2 * config.num_frequencies, config.feature_dim, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.linear(self._features[0].to(features.device).transform(features)), dim=1)


class FedRFTCA(Method):
    def projection(self) -> nn.Module:
        return Projection(self.config)

    def averaged(self, model: Model, is_target: bool) -> set[str]:
        return {"projection"} if is_target else {"extractor", "projection", "classifier"}

    def loss(self, local: Local, peer: Tensor, features: Tensor, labels: Tensor | None) -> Tensor:
        gap = local.random_features.sketch(features.detach()) - peer  # Detached, so that this term trains P alone.
        mmd = self.config.mmd_weight * local.model.projection.get_submodule("linear")(gap).square().sum()
        return mmd if labels is None else mmd + local.label_loss(features, labels)
