"""f-DANN (after Ganin and Lempitsky, 2015): each source has a discriminator against the target."""

from torch import Tensor, nn

from bench.tables.baselines.lockstep import Lockstep, discriminator, domain_loss
from bench.tables.federation import Federation

REVERSAL = 1.0


def fdann(federation: Federation) -> None:
    run = Lockstep(federation)
    discriminators = nn.ModuleList(discriminator(run.width) for _ in run.sources)

    def loss() -> Tensor:
        target, total = run.batch(run.target)
        for name, network in zip(run.sources, discriminators, strict=True):
            source, cross_entropy = run.batch(name)
            total = total + cross_entropy + domain_loss(network, source, run.relay(target), REVERSAL)
        return total

    run.run(loss, discriminators)
