"""``fedrf-adapt``, FedRF-Adapt (Wang, Feng and Liao, 2024): each side moves its sketch Σℓ towards the other's."""

from torch import Tensor

from fedrf.federation.local import Local
from fedrf.federation.method import Method
from fedrf.model.network import Model


class FedRFAdapt(Method):
    def averaged(self, model: Model, is_target: bool) -> set[str]:
        # Extractors that are trained from scratch drift apart, and matching sketches does not line their classes up.
        extractor = {"extractor"} if model.from_scratch else set()
        return extractor if is_target else extractor | {"classifier"}

    def pace(self, local: Local) -> float:
        # An extractor that is no longer averaged must not stray from the others.
        return local.pace**2

    def loss(self, local: Local, peer: Tensor, features: Tensor, labels: Tensor | None) -> Tensor:
        mmd = self.config.mmd_weight * (local.random_features.sketch(features) - peer).square().sum()
        return mmd if labels is None else mmd + local.label_loss(features, labels)
