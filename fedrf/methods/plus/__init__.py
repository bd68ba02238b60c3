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
from fedrf.federation.method import Method, Round
from fedrf.methods.plus.plan import make_plan
from fedrf.methods.plus.recentring import Recentring, settle
from fedrf.model.backbones import Jitter

STEPS_PER_PLAN = 30
STRONG_JITTER = 0.2  # A network learns from its own labels only if it sees harder images than those it labelled.


class FedRFPlus(Method):
    """The target keeps its ``Plan`` in ``local.memory``."""

    sources_rest = True  # Nothing about the target can then spoil the sources' model.
    sketches_by_class = True

    def suited_to(self, shape: tuple[int, ...], extractor: nn.Module | None = None) -> Method:
        is_table = extractor is None and len(shape) == 1 and shape[0] < self.config.wide_columns
        return Recentring(self.config) if is_table else self

    def adapt(self, local: Local, this: Round) -> Progress:
        # On images the plan is renewed, since their neighbours improve as the network learns.
        memory, on_images = local.memory, local.sample.ndim == 4
        due = not memory or (on_images and local.feed.position >= int(memory["position"]) + STEPS_PER_PLAN)
        if due and this.peer is not None:
            settle(local, this.peer)
            plan = make_plan(local.model, local.sample.split(256), this.peer, local.random_features)
            memory |= {name: value.to(local.device) for name, value in plan._asdict().items()}
            memory["position"] = torch.tensor(local.feed.position)
        loss = partial(self.loss, local, memory["goal"]) if memory else None
        # The plan has settled the batch norms' statistics, so the model stays in evaluation mode.
        return local.steps(loss, this.steps, this.learning_rate * GENTLE_PACE, training=False)

    def loss(self, local: Local, peer: Tensor, features: Tensor, labels: Tensor | None) -> Tensor:
        mmd = self.config.mmd_weight * (local.random_features.sketch(features) - peer).square().sum()
        return mmd + self.pseudo_label_loss(local)

    def pseudo_label_loss(self, local: Local) -> Tensor:
        """Cross-entropy against the plan's labels, on a batch of their rows. It trains the classifier too."""
        chosen = torch.randperm(len(local.sample), device=local.device)[: self.config.batch_size]
        noise = STRONG_JITTER if isinstance(local.model.scaler, Jitter) else local.noise
        logits = local.model.classify(local.embed(local.sample[chosen], noise))
        return F.cross_entropy(logits + local.memory["offsets"], local.memory["labels"][chosen])

    def conclude(self, local: Local) -> dict[str, Any]:
        return {"mix": local.memory.get("mix")}
