"""A client's local steps: the loss of each method, and nothing about messages."""

from collections import deque

import torch
from torch import Tensor
from torch.nn import functional as F

import fedrf_kernels as fk
from fedrf.config import Config
from fedrf.data.feed import Feed, to_device
from fedrf.data.rows import Batch
from fedrf.federation.optimizer import Adam
from fedrf.federation.sketches import Sketches
from fedrf.methods.plus import make_plan, restandardise
from fedrf.model.backbones import Jitter
from fedrf.model.network import Model, Projection
from fedrf.model.scaling import Scaler

SKETCH_ROWS = 4096  # More would shrink a sketch's sampling error far below that of its random features.
PLANNED_NUMBERS = 2**26  # The target's pseudo-labelled sample stays in memory, so large samples get fewer rows.
STEPS_PER_PLAN = 30
LABEL_SMOOTHING = 0.1
GENTLE_PACE = 1 / 3  # Of the learning rate, for an extractor that starts from meaningful features.
IMITATION_JITTER = 0.2  # A network learns from its own labels only if it sees harder images than those it labelled.


class Learner:
    """Trains one model on one client's rows. No step waits for the device.

    Attributes:
        memory: What is worked out once and then kept: a source's ``prior``, or the target's ``Plan``.
    """

    def __init__(
        self, model: Model, feed: Feed, random: fk.RandomFeatures, config: Config, num_sources: int, is_target: bool
    ) -> None:
        self.model, self.feed, self.random, self.config, self.is_target = model, feed, random, config, is_target
        self.device = model.classifier.weight.device
        # bfloat16 has float32's range, so it needs no loss scaling, whose checks would stall every step.
        self.mixed_precision = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 8
        scaler = model.scaler
        self.noise = scaler.noise_for(len(feed) * num_sources) if isinstance(scaler, Scaler | Jitter) else 0.0
        self.optimizer = Adam(model)
        self.memory: dict[str, Tensor] = {}
        self._sample: Tensor | None = None

    def train(self, peer: Sketches | None, learning_rate: float, steps: int) -> tuple[Tensor | None, list[Batch]]:
        """One round's steps. Returns their mean loss, and the last batches' features, newest first, for a sketch."""
        follows_plan = self.is_target and self.config.method == "fedrf-plus"
        if follows_plan:
            goal = self._planned_goal(peer)
        else:
            goal = None if peer is None else to_device(peer.whole(), self.device)
        if not self.model.from_scratch:
            # Under FedRF-Adapt such an extractor is no longer averaged, and must not stray from the others.
            learning_rate *= GENTLE_PACE ** (2 if self.config.method == "fedrf-adapt" and goal is not None else 1)
        elif follows_plan:
            learning_rate *= GENTLE_PACE
        losses = []
        seen: deque[Batch] = deque(maxlen=max(1, SKETCH_ROWS // self.config.batch_size))
        for _ in range(steps):
            batch = self.feed.next()
            if len(batch.x) == 0:
                continue
            # Batch norm cannot learn from one row, and a plan has already settled its statistics.
            if (training := len(batch.x) > 1 and not follows_plan) != self.model.training:
                self.model.train(training)
            features = self.embed(batch.x, 0.0 if follows_plan else self.noise)
            seen.appendleft(batch._replace(x=features.detach()))
            terms = [] if goal is None else [self.config.mmd_weight * self._rf_mmd(features, goal)]
            if not self.is_target:
                terms.append(self.cross_entropy(features, self.feed.labels(batch)))
            elif "labels" in self.memory:
                terms.append(self._imitation())
            if terms:
                losses.append(self.optimizer.step(torch.stack(terms).sum(), learning_rate))
        self.model.eval()
        return (torch.stack(losses).mean() if losses else None), list(seen)

    def embed(self, x: Tensor, noise: float = 0.0) -> Tensor:
        """Unit-norm features, in float32 on the device."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            return self.model.embed(to_device(x, self.device), noise)

    def _rf_mmd(self, features: Tensor, goal: Tensor) -> Tensor:
        """‖Σℓ − goal‖² by the fused op. FedRF-TCA measures it after its projection P, and trains P alone."""
        if isinstance(self.model.projection, Projection):
            return self.model.projection.linear(self.random.sketch(features.detach()) - goal).square().sum()
        return (self.random.sketch(features) - goal).square().sum()

    def cross_entropy(self, features: Tensor, labels: Tensor) -> Tensor:
        """The client's own class shares are added to the logits, so the model need not learn them.

        It then treats all classes alike, however rare one is, or absent from this client.
        """
        if "prior" not in self.memory:
            counts = torch.ones(self.feed.num_classes)
            for batch in self.feed.sample(SKETCH_ROWS):
                counts += torch.bincount(self.feed.labels(batch), minlength=len(counts))
            self.memory["prior"] = (counts / counts.sum()).to(self.device)
        prior = self.memory["prior"]
        log_probabilities = (self.model.classify(features) + prior.log()).log_softmax(1)
        # Smoothing towards the prior, unlike towards equal shares, leaves the boundary of a rare class in place.
        smoothed = -(log_probabilities @ prior).mean()
        return F.nll_loss(log_probabilities, to_device(labels, self.device)).lerp(smoothed, LABEL_SMOOTHING)

    def _planned_goal(self, sources: Sketches | None) -> Tensor | None:
        """Plans once. On images it plans again and again, since their neighbours improve as the network learns."""
        on_images = len(self.feed.rows.shape) == 3
        due = not self.memory or (on_images and self.feed.position >= int(self.memory["position"]) + STEPS_PER_PLAN)
        if due and sources is not None:
            sample = list(self._planned_rows().split(256))
            if not self.memory:
                restandardise(self.model, sample)
            plan = make_plan(self.model, sample, sources, self.random)
            self.memory = {name: value.to(self.device) for name, value in plan._asdict().items()}
            self.memory["position"] = torch.tensor(self.feed.position)
        return self.memory.get("goal")

    def _planned_rows(self) -> Tensor:
        if self._sample is None:
            limit = min(SKETCH_ROWS, max(64, PLANNED_NUMBERS // torch.Size(self.feed.rows.shape).numel()))
            self._sample = torch.cat([batch.x for batch in self.feed.sample(limit)]).to(self.device)
        return self._sample

    def _imitation(self) -> Tensor:
        """Cross-entropy against the plan's pseudo-labels, on a batch of their rows."""
        rows = self._planned_rows()
        chosen = torch.randperm(len(rows), device=self.device)[: self.config.batch_size]
        noise = IMITATION_JITTER if isinstance(self.model.scaler, Jitter) else self.noise
        logits = self.model.classify(self.embed(rows[chosen], noise))
        return F.cross_entropy(logits + self.memory["offsets"], self.memory["labels"][chosen])
