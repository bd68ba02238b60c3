"""A client's local steps. They know nothing of messages, and get their loss from the method."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.feed import Feed
from fedrf.data.rows import Batch
from fedrf.devices import to_device
from fedrf.federation.objective import BalancedCrossEntropy, plain_loss
from fedrf.federation.optimizer import Adam, OwnOptimizer
from fedrf.federation.sketches import SKETCH_ROWS, random_features
from fedrf.model.backbones import Jitter
from fedrf.model.network import Model
from fedrf.model.parts import NO_PARTS, OwnParts
from fedrf.model.scaling import ChannelScaler, Scaler

SAMPLE_NUMBERS = 2**26  # The sample stays in memory, so it has fewer rows if they are large.
GENTLE_PACE = 1 / 3  # An extractor that starts from meaningful features gets this share of the learning rate.
SHARE_ROWS = (
    1024  # Enough to estimate class shares, where loading a row or passing it through the user's network is dear.
)
FEWEST_SAMPLED = 256


class Progress(NamedTuple):
    """A round's mean loss, and the features of its last batches, newest first, for the client's next sketch."""

    loss: Tensor | None = None
    seen: Sequence[Batch] = ()


def _loss_again(loss: Callable[..., Tensor], forward: Callable[[], Tensor], labels: Tensor | None) -> Tensor:
    return loss(forward(), labels)


class Local:
    """One client's model, rows, loss and optimiser, each of which may be the user's. No step waits for the device.

    Attributes:
        memory: Tensors that are worked out once and then kept, in checkpoints too.
        balances: Whether the loss takes the client's class shares out of the logits.
        share_rows: The size of the sample from which class shares are estimated.
        look_rows: The most rows of any other sample.
    """

    def __init__(
        self, model: Model, feed: Feed, config: Config, num_sources: int, is_target: bool, own: OwnParts = NO_PARTS
    ) -> None:
        self.model, self.feed, self.is_target, self.device = model, feed, is_target, model.device
        self.random_features = random_features(replace(config, feature_dim=model.sketched_width(config)))
        self.random_features.to(self.device)
        # bfloat16 has float32's range, so it needs no loss scaling, whose checks would stall every step.
        # NVIDIA's cards before Ampere lack it. ROCm has it on every card, and reports a capability of 8 or more.
        self.mixed_precision = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 8
        scaler = model.scaler
        is_noisy = isinstance(scaler, Scaler | Jitter | ChannelScaler)
        self.noise = scaler.noise_for(len(feed) * num_sources) if is_noisy else 0.0  # type: ignore[operator]
        self.pace = 1.0 if model.from_scratch else GENTLE_PACE
        self.optimizer = Adam(model) if own.optimizer is None else OwnOptimizer(model, own.optimizer)
        self.balances = own.has_classes(config) and own.loss is None
        self.plain_loss = plain_loss(model, config.task, own.loss)
        self.share_rows = SKETCH_ROWS if own.extractor is None and feed.loader is None else SHARE_ROWS
        self.look_rows = SKETCH_ROWS
        self.memory: dict[str, Tensor] = {}
        self._head_outputs: Tensor | None = None
        self._balanced: BalancedCrossEntropy | None = None

    def limit_samples(self, trained_rows: int) -> None:
        """Keep the passes over samples a small share of a run that trains on this many rows, however short it is."""
        fewest = max(FEWEST_SAMPLED, 2 * SMALLEST_GROUP * self.feed.num_classes * self.feed.has_classes)
        self.look_rows = min(self.look_rows, max(fewest, trained_rows // 6))
        self.share_rows = min(self.share_rows, max(fewest // 2, trained_rows // 24))

    def steps(
        self,
        loss: Callable[..., Tensor] | None,
        count: int,
        learning_rate: float,
        *,
        training: bool = True,
        sketches: bool = True,
    ) -> Progress:
        """Descend on ``loss(features, labels)``. Without a loss, the batches are only read for the next sketch.

        Without ``sketches``, the loss must be ``label_loss``. No features are then kept, or made for the user's head.
        """
        losses = []
        seen: deque[Batch] = deque(maxlen=max(1, SKETCH_ROWS // self.feed.batch_size))
        noise = self.noise if training else 0.0
        for _ in range(count):
            batch = self.feed.next()
            if len(batch.x) == 0:
                continue
            if (mode := training and len(batch.x) > 1) != self.model.training:  # Batch norm cannot learn from one row.
                self.model.train(mode)
            forward = partial(self._step_features, batch.x, noise, sketches)
            features = forward()
            if sketches:
                seen.appendleft(batch._replace(x=features.detach(), y=batch.y if self.feed.has_classes else None))
            if loss is not None:
                labels = None if self.is_target else self.feed.labels(batch)
                again = partial(_loss_again, loss, forward, labels)
                losses.append(self.optimizer.step(loss(features, labels), learning_rate, again))
        self.model.eval()
        self._head_outputs = None
        if not losses:
            return Progress(None, list(seen))
        mean = torch.stack(losses).mean().float()
        self.optimizer.end_round(mean)
        return Progress(mean, list(seen))

    def _step_features(self, x: Tensor, noise: float, sketches: bool) -> Tensor:
        """The outputs of the user's head do not follow from these features, so they are kept for ``label_loss``."""
        if not self.model.head_sees_all or self.is_target:
            return self.embed(x, noise)
        if sketches:
            features, self._head_outputs = self.read(x, noise)
            return features
        with self._precision():
            self._head_outputs = self.model.outputs(to_device(x, self.device))
        return self._head_outputs

    def supervised(self, count: int, learning_rate: float, *, sketches: bool = True) -> Progress:
        """Steps on the labels alone, as in the warm-up."""
        loss = None if self.is_target else self.label_loss
        return self.steps(loss, count, learning_rate * self.pace, sketches=sketches)

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.mixed_precision else nullcontext()

    def embed(self, x: Tensor, noise: float = 0.0) -> Tensor:
        """Unit-norm features, in float32 on the device."""
        with self._precision():
            return self.model.embed(to_device(x, self.device), noise)

    def read(self, x: Tensor, noise: float = 0.0) -> tuple[Tensor, Tensor]:
        """Unit-norm features and the model's outputs, on the device. Our own head computes in full precision."""
        if not self.model.head_sees_all:
            features = self.embed(x, noise)
            return features, self.model.classify(features)
        with self._precision():
            return self.model.read(to_device(x, self.device), noise)

    @property
    def _sample_rows(self) -> int:
        return min(self.look_rows, max(64, SAMPLE_NUMBERS // torch.Size(self.feed.shape).numel()))

    @cached_property
    def sample(self) -> Tensor:
        """A bounded number of the client's rows, on the device. Only samples that are tensors of one shape have it."""
        if self.model.pooling is not None:
            return torch.cat(self.batches)
        return torch.cat([batch.x for batch in self.feed.sample(self._sample_rows)]).to(self.device)

    @cached_property
    def batches(self) -> list[Tensor]:
        """The client's sample, in batches on the device. For the user's network they may differ in length."""
        if self.model.pooling is None:
            return list(self.sample.split(256))
        return [batch.x.to(self.device) for batch in self.feed.shuffled(self._sample_rows)]

    def draw(self) -> tuple[Tensor, Tensor]:
        """A random training batch from the sample, and its rows' places among those of ``batches``."""
        if self.model.pooling is None:
            places = torch.randperm(len(self.sample), device=self.device)[: self.feed.batch_size]
            return self.sample[places], places
        chosen = int(torch.randint(len(self.batches), ()))
        starts = [0, *accumulate(map(len, self.batches))]
        return self.batches[chosen], torch.arange(starts[chosen], starts[chosen + 1], device=self.device)

    def label_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The loss on the labels of the step whose features these are."""
        outputs = self.model.classify(features) if self._head_outputs is None else self._head_outputs
        labels = to_device(labels, self.device)
        if not self.balances:
            return self.plain_loss(outputs, labels)
        if "prior" not in self.memory:
            counts = torch.ones(self.feed.num_classes)
            for batch in self.feed.sample(self.share_rows):
                counts += torch.bincount(self.feed.labels(batch), minlength=len(counts))
            self.memory["prior"] = (counts / counts.sum()).to(self.device)
        if self._balanced is None or self._balanced.prior is not self.memory["prior"]:
            self._balanced = BalancedCrossEntropy(self.memory["prior"])
        return self._balanced(outputs.float(), labels)
