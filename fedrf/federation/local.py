"""A client's local steps. They know nothing of messages, and get their loss from the method."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.config import Config
from fedrf.data.feed import Feed
from fedrf.data.rows import Batch
from fedrf.devices import to_device
from fedrf.federation.optimizer import Adam
from fedrf.federation.sketches import SKETCH_ROWS, random_features
from fedrf.model.backbones import Jitter
from fedrf.model.network import Model
from fedrf.model.scaling import Scaler

SAMPLE_NUMBERS = 2**26  # The sample stays in memory, so it has fewer rows if they are large.
LABEL_SMOOTHING = 0.1
GENTLE_PACE = 1 / 3  # An extractor that starts from meaningful features gets this share of the learning rate.


class Progress(NamedTuple):
    """A round's mean loss, and the features of its last batches, newest first, for the client's next sketch."""

    loss: Tensor | None = None
    seen: Sequence[Batch] = ()


class Local:
    """One client's model, rows and optimiser. No step waits for the device.

    Attributes:
        memory: Tensors that are worked out once and then kept, in checkpoints too.
    """

    def __init__(self, model: Model, feed: Feed, config: Config, num_sources: int, is_target: bool) -> None:
        self.model, self.feed, self.is_target, self.device = model, feed, is_target, model.device
        self.random_features = random_features(config).to(self.device)
        # bfloat16 has float32's range, so it needs no loss scaling, whose checks would stall every step.
        # NVIDIA's cards before Ampere lack it. ROCm has it on every card, and reports a capability of 8 or more.
        self.mixed_precision = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 8
        scaler = model.scaler
        self.noise = scaler.noise_for(len(feed) * num_sources) if isinstance(scaler, Scaler | Jitter) else 0.0
        self.pace = 1.0 if model.from_scratch else GENTLE_PACE
        self.optimizer = Adam(model)
        self.memory: dict[str, Tensor] = {}

    def steps(
        self, loss: Callable[..., Tensor] | None, count: int, learning_rate: float, *, training: bool = True
    ) -> Progress:
        """Descend on ``loss(features, labels)``. Without a loss, the batches are only read for the next sketch."""
        losses = []
        seen: deque[Batch] = deque(maxlen=max(1, SKETCH_ROWS // self.feed.batch_size))
        for _ in range(count):
            batch = self.feed.next()
            if len(batch.x) == 0:
                continue
            if (mode := training and len(batch.x) > 1) != self.model.training:  # Batch norm cannot learn from one row.
                self.model.train(mode)
            features = self.embed(batch.x, self.noise if training else 0.0)
            seen.appendleft(batch._replace(x=features.detach()))
            if loss is not None:
                labels = None if self.is_target else self.feed.labels(batch)
                losses.append(self.optimizer.step(loss(features, labels), learning_rate))
        self.model.eval()
        return Progress(torch.stack(losses).mean() if losses else None, list(seen))

    def supervised(self, count: int, learning_rate: float) -> Progress:
        """Steps on the labels alone, as in the warm-up."""
        return self.steps(None if self.is_target else self.label_loss, count, learning_rate * self.pace)

    def embed(self, x: Tensor, noise: float = 0.0) -> Tensor:
        """Unit-norm features, in float32 on the device."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            return self.model.embed(to_device(x, self.device), noise)

    def read(self, x: Tensor, noise: float = 0.0) -> tuple[Tensor, Tensor]:
        """Unit-norm features and the model's outputs, in float32 on the device."""
        features = self.embed(x, noise)
        return features, self.model.classify(features)

    @cached_property
    def batches(self) -> list[Tensor]:
        """The client's sample, in batches on the device."""
        return list(self.sample.split(256))

    def draw(self) -> tuple[Tensor, Tensor]:
        """A random training batch from the sample, and its rows' places among those of ``batches``."""
        places = torch.randperm(len(self.sample), device=self.device)[: self.feed.batch_size]
        return self.sample[places], places

    @cached_property
    def sample(self) -> Tensor:
        """A bounded number of the client's rows, on the device."""
        limit = min(SKETCH_ROWS, max(64, SAMPLE_NUMBERS // torch.Size(self.feed.rows.shape).numel()))
        return torch.cat([batch.x for batch in self.feed.sample(limit)]).to(self.device)

    def label_loss(self, features: Tensor, labels: Tensor) -> Tensor:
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
