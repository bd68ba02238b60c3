"""What every target of ``fedrf-plus`` does first, and all that it does with a table."""

from typing import Any

import torch

from fedrf.federation.local import Local, Progress
from fedrf.federation.messages import Sketches
from fedrf.federation.method import Method, Round
from fedrf.methods.plus.normalisation import restandardise
from fedrf.methods.plus.plan import find_mix


def settle(local: Local, sources: Sketches) -> None:
    """Estimate the class mix, and undo an offset from the sources. Only the first call acts."""
    if not local.memory:
        sample = local.sample.split(256)
        mix, local.memory["mix_interval"] = find_mix(local.model, sample, sources, local.random_features)
        local.memory["mix"] = torch.zeros(local.feed.num_classes) if mix is None else mix
        restandardise(local.model, sample, sources, local.random_features)


class Recentring(Method):
    """The model is that of ``source-only``, to the bit, unless the target finds an offset.

    A table's columns are separate measurements, so its neighbours know nothing that the classifier does not.
    """

    sources_go_on = sketches_by_class = True

    def adapt(self, local: Local, this: Round) -> Progress:
        if local.is_target and this.peer is not None:
            settle(local, this.peer)
        return local.supervised(this.steps, this.learning_rate)  # The target only reads rows for its next sketch.

    def conclude(self, local: Local) -> dict[str, Any]:
        return {"mix": local.memory.get("mix")}
