"""``fedrf-plus``: the target works out what it should predict and what it should look like, then learns both.

Each step that could hurt a target with an unusual class mix is taken only as far as the target's own data bears it
out. docs/training.md gives the reasons.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.federation.local import GENTLE_PACE, Local, Progress
from fedrf.federation.messages import Sketches
from fedrf.federation.method import Method, Round
from fedrf.methods.adapt import FedRFAdapt
from fedrf.methods.plus.normalisation import restandardise
from fedrf.methods.plus.plan import find_mix, make_plan, worth_planning
from fedrf.model.backbones import Jitter

STEPS_PER_PLAN = 30
STRONG_JITTER = 0.2  # A network learns from its own labels only if it sees harder images than those it labelled.


class FedRFPlus(Method):
    """The target keeps its ``Plan`` in ``local.memory``."""

    sources_rest = True  # Nothing about the target can then spoil the sources' model.
    sketches_by_class = True

    def suited_to(self, shape: tuple[int, ...], extractor: nn.Module | None = None) -> Method:
        is_table = extractor is None and len(shape) == 1 and shape[0] < self.config.wide_columns
        return OnTables(self.config) if is_table else self

    def without_classes(self) -> Method:
        return FedRFAdapt(self.config)

    def adapt(self, local: Local, this: Round) -> Progress:
        memory, on_images = local.memory, len(local.feed.shape) == 3
        if this.peer is not None and not memory:
            self.settle(local, this.peer)
            self.plan(local, this.peer)
        elif this.peer is not None and on_images and local.feed.position >= int(memory["position"]) + STEPS_PER_PLAN:
            self.plan(local, this.peer)  # Images' neighbours improve as the network learns.
        loss = partial(self.loss, local, memory["goal"]) if memory else None
        # The plan has settled the batch norms' statistics, so the model stays in evaluation mode.
        return local.steps(loss, this.steps, this.learning_rate * GENTLE_PACE, training=False)

    def settle(self, local: Local, sources: Sketches) -> None:
        """Estimate the class mix, and undo an offset from the sources."""
        sample = local.batches
        mix, local.memory["mix_interval"] = find_mix(local.model, sample, sources, local.random_features)
        local.memory["mix"] = torch.zeros(local.feed.num_classes) if mix is None else mix
        restandardise(local.model, sample, sources, local.random_features)

    def plan(self, local: Local, sources: Sketches) -> None:
        plan = make_plan(local.model, local.batches, sources, local.random_features)
        local.memory |= {name: value.to(local.device) for name, value in plan._asdict().items()}
        local.memory["position"] = torch.tensor(local.feed.position)

    def loss(self, local: Local, peer: Tensor, features: Tensor, labels: Tensor | None) -> Tensor:
        mmd = self.config.mmd_weight * (local.random_features.sketch(features) - peer).square().sum()
        return mmd + self.pseudo_label_loss(local)

    def pseudo_label_loss(self, local: Local) -> Tensor:
        """Cross-entropy against the plan's labels, on a batch of their rows. It trains the classifier too."""
        x, chosen = local.draw()
        noise = STRONG_JITTER if isinstance(local.model.scaler, Jitter) else local.noise
        logits = local.read(x, noise)[1].float()
        return F.cross_entropy(logits + local.memory["offsets"], local.memory["labels"][chosen])

    def conclude(self, local: Local) -> dict[str, Any]:
        return {"mix": local.memory.get("mix")}


class OnTables(FedRFPlus):
    """The model is that of ``source-only``, to the bit, unless the target finds an offset or a plan worth making."""

    sources_rest, sources_go_on = False, True

    def adapt(self, local: Local, this: Round) -> Progress:
        if local.is_target and this.peer is not None and not local.memory:
            self.settle(local, this.peer)
            if worth_planning(local.model, local.sample, this.peer, local.random_features):
                self.plan(local, this.peer)
        if self.goes_alone(local):
            return super().adapt(local, this._replace(steps=self.config.local_steps))
        return local.supervised(this.steps, this.learning_rate)  # The target only reads rows for its next sketch.

    def goes_alone(self, local: Local) -> bool:
        return "labels" in local.memory
