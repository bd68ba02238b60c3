"""f-DAN (after Long et al., 2015): exact MMD with several bandwidths, on per-sample features sent at every step."""

from torch import Tensor

import fedrf_kernels as fk
from bench.tables.baselines.lockstep import Lockstep
from bench.tables.federation import Federation

BANDWIDTHS = [0.25, 0.5, 1.0, 2.0, 4.0]


def fdan(federation: Federation) -> None:
    run = Lockstep(federation)

    def loss() -> Tensor:
        target, total = run.batch(run.target)
        # The target's batch goes up once and down to every source; each source's goes to the target.
        run.count(*[target] * (1 + len(run.sources)))
        for name in run.sources:
            source, cross_entropy = run.batch(name)
            run.relay(source.detach())
            # With both batches in hand, each side takes the gradient of this one term for its own features.
            total = total + cross_entropy + run.server.config.mmd_weight * fk.mmd(source, target, bandwidth=BANDWIDTHS)
        return total

    run.run(loss)
