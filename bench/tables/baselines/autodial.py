"""AutoDIAL (Carlucci et al., 2017): norm layers that mix both domains' moments by a learned α, and target entropy."""

import torch
from torch import Tensor, nn

from bench.tables.baselines.lockstep import Lockstep, entropy
from bench.tables.federation import Federation

ENTROPY_WEIGHT = 0.1


class MixedNorm(nn.Module):
    """Normalises by α times this client's moments and 1 − α times the other side's, with α in [0.5, 1]."""

    own: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.detach().clone()), nn.Parameter(bias.detach().clone())
        self.mixing = nn.Parameter(weight.new_zeros(()))
        self.register_buffer("own", torch.stack([mean, variance + mean.square()]), persistent=False)
        self.other = self.own.clone()

    def forward(self, x: Tensor) -> Tensor:
        own, axes = self.own, [0, *range(2, x.ndim)]
        if self.training:
            own = torch.stack([x.mean(axes), x.square().mean(axes)])
            self.own = self.own.lerp(own.detach(), 0.1)
        mean, square = self.other.lerp(own, 0.5 + self.mixing.sigmoid() / 2)
        gain = self.weight * ((square - mean.square()).clamp(min=0) + 1e-5).rsqrt()
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul((self.bias - mean * gain).view(shape), x, gain.view(shape))


def _convert(extractor: nn.Sequential, noise: float) -> list[MixedNorm]:
    """Swap each batch norm. A linear extractor has none, and gets one in front that starts as the identity."""
    for path, norm in list(extractor.named_modules()):
        if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None:
            extractor.set_submodule(path, MixedNorm(norm.weight, norm.bias, norm.running_mean, norm.running_var))
    if isinstance(first := extractor[0], nn.Linear):
        variance = first.weight.new_full((first.in_features,), (1 + noise**2) / first.in_features)
        extractor.insert(0, MixedNorm(variance.sqrt(), 0 * variance, 0 * variance, variance))
    return [module for module in extractor.modules() if isinstance(module, MixedNorm)]


def autodial(federation: Federation) -> None:
    run = Lockstep(federation)
    norms = {name: _convert(model.extractor, run.clients[name].local.noise) for name, model in run.models.items()}

    def loss() -> Tensor:
        for at_target, *at_sources in zip(norms[run.target], *(norms[name] for name in run.sources), strict=True):
            at_target.other = torch.stack([norm.own for norm in at_sources]).mean(0)
            for norm in at_sources:
                norm.other = at_target.own
            run.count(*[at_target.own] * 2 * len(run.models))
        unsure = entropy(run.models[run.target].classify(run.batch(run.target)[0]))
        return sum((run.batch(name)[1] for name in run.sources), ENTROPY_WEIGHT * unsure)

    run.run(loss)
