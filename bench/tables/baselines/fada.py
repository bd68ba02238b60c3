"""FADA (after Peng et al., 2020): adversarial alignment, a disentangler, and attention over the sources.

Left out: the paper's mutual-information estimator. The classifier reads the extractor's features directly, so those
are the invariant part, and the disentangler learns the specific part beside them.
"""

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.nn import functional as F

from bench.tables.baselines.lockstep import Lockstep, discriminator, domain_loss, entropy
from bench.tables.federation import Federation

REVERSAL = 1.0
DISENTANGLING_WEIGHT = 0.1
CLUSTERED_ROWS = 256


class Disentangler(nn.Module):
    """Domain-specific features that say nothing of the class, and with the invariant ones rebuild their input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.specific, self.rebuild = nn.Linear(width, width), nn.Linear(2 * width, width)

    def forward(self, features: Tensor, classifier: nn.Linear) -> Tensor:
        specific = self.specific(features)
        rebuilt = self.rebuild(torch.cat([features, specific], dim=1))
        confusion = entropy(F.linear(specific, classifier.weight.detach(), classifier.bias.detach()))
        return (rebuilt - features.detach()).square().sum(1).mean() - confusion


def fada(federation: Federation) -> None:
    run = Lockstep(federation)
    discriminators = nn.ModuleList(discriminator(run.width) for _ in run.sources)
    disentanglers = nn.ModuleList(Disentangler(run.width) for _ in run.sources)
    sample = torch.cat([batch.x for batch in run.clients[run.target].feed.sample(CLUSTERED_ROWS)]).to(run.device)

    def loss() -> Tensor:
        target, total = run.batch(run.target)
        for name, network, disentangler in zip(run.sources, discriminators, disentanglers, strict=True):
            source, cross_entropy = run.batch(name)
            total = total + cross_entropy + domain_loss(network, source, run.relay(target), REVERSAL)
            total = total + DISENTANGLING_WEIGHT * disentangler(source, run.models[name].classifier)
        return total

    @torch.no_grad()
    def attention() -> list[float]:
        """More weight for a source whose update makes k-means clusters of the target's features tighter."""
        spread = []
        for name in run.sources:
            clusters = KMeans(run.server.task.num_classes, n_init=1, max_iter=20, random_state=0)
            spread.append(clusters.fit(run.models[name].embed(sample).cpu().numpy()).inertia_)
        return (-torch.tensor(spread).log()).softmax(0).tolist()

    run.run(loss, nn.ModuleList([discriminators, disentanglers]), attention)
