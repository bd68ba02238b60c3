"""A client: its own rows, model and optimiser, behind one method that answers messages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrf.config import Config
from fedrf.data.feature_cache import cached_features
from fedrf.data.feed import Feed, to_device
from fedrf.data.rows import Batch, Rows, Unlabelled
from fedrf.federation.local import SKETCH_ROWS, Learner
from fedrf.federation.messages import SMALLEST_GROUP, BadMessage, Reply, Request, decode, encode, part_of
from fedrf.federation.schedule import Schedule
from fedrf.federation.sketches import Sketches, num_groups, sketch_groups
from fedrf.federation.spec import message_layout
from fedrf.federation.task import Task
from fedrf.model.network import build_model, choose_device, random_features
from fedrf.model.scaling import Scaler, moments_of
from fedrf.model.scoring import add_to_tally, empty_tally

DESCRIBED_ROWS = 65536
DESCRIBED_NUMBERS = 2**23
HELD_OUT_SEARCH = 2**18


class Client:
    """A source, or the target if the task says so.

    Args:
        name: This client's name in ``task``.
        rows: Its samples. The target's labels, if any, are hidden at once.
        task: What the sites agreed on.
        config: The run's settings.
        extractor: The user's own network, which is copied.
        cache: A folder for a frozen backbone's features. Name another when the images change.

    Attributes:
        model: The network for raw samples. The target's is the result of a run.
    """

    def __init__(
        self,
        name: str,
        rows: Rows,
        task: Task,
        config: Config,
        *,
        extractor: nn.Module | None = None,
        cache: Path | None = None,
    ) -> None:
        if len(rows) == 0:
            raise ValueError(f"{name} has no rows.")
        if tuple(rows.shape) != task.shape:
            raise ValueError(f"{name} has samples of shape {tuple(rows.shape)}, but the others have {task.shape}.")
        self.name, self.task, self.config, self.schedule = name, task, config, Schedule(config)
        self.is_target = name == task.target
        self.device = choose_device(config.device)
        self.model = build_model(task.shape, task.num_classes, config, extractor=extractor).to(self.device)
        self.random = random_features(config).to(self.device)
        self.fingerprint = task.fingerprint(config, self.random.fingerprint)
        self.layout = message_layout(self.model, config)
        rows = Unlabelled(rows) if self.is_target else rows
        if self.model.frozen is not None:
            label = f"{name} {config.backbone} {config.finetune} {self.is_target}"
            rows = cached_features(rows, self.model.frozen, label, cache, self.device)
        holdout = 0 if self.is_target else config.holdout
        self.feed = Feed(rows, name, task.num_classes, config.batch_size, holdout, config.seed)
        self.learner = Learner(self.model, self.feed, self.random, config, len(task.sources), self.is_target)
        self.versions: dict[str, int] = {}
        self.received: dict[str, Tensor] = {}
        self.unadapted: dict[str, Tensor] = {}

    def answer(self, request: bytes) -> bytes:
        """``handle``, in bytes. A request that fails its checks raises ``BadMessage`` and changes nothing."""
        return encode(self.handle(decode(Request, request, self.fingerprint, self.layout)), self.fingerprint)

    def handle(self, request: Request) -> Reply:
        """Take the averages that the request brings, then do what it asks."""
        actions = {"describe": self._describe, "train": self._train, "survey": self._survey, "conclude": self._conclude}
        if request.action not in actions:
            raise BadMessage(f"it asks for {request.action!r}, which is no action")
        self._take(request)
        if self.versions != request.versions and request.action != "describe":
            # This client has lost its state. Its versions tell the server what to send next time.
            return Reply(serial=request.serial, versions=dict(self.versions), rows=torch.tensor(0))
        if self.is_target and request.action in ("survey", "train") and not self.unadapted:
            self.unadapted = {key: value.clone() for key, value in self.model.weights().items()}
        with self._own_randomness():
            found = actions[request.action](request)
        return Reply(serial=request.serial, versions=dict(self.versions), rows=torch.tensor(len(self.feed)), **found)

    def _take(self, request: Request) -> None:
        """Load the averages that are new, so that one which arrives twice undoes no local training.

        Steps that reached no average, as when their reply was lost, are carried over onto the new one.
        """
        new = {part for part in map(part_of, request.weights) if request.versions.get(part) != self.versions.get(part)}
        unheard = {part for part in new if request.merged.get(part) != self.versions.get(part)}
        weights = {key: value.to(self.device) for key, value in request.weights.items() if part_of(key) in new}
        for key, parameter in self.learner.optimizer.parameters.items():
            if key in weights:
                start, self.received[key] = self.received.get(key), weights[key]
                if start is not None and part_of(key) in unheard and request.action == "train":
                    weights[key] = weights[key] + (parameter.detach() - start)
        self.model.load_state_dict(weights, strict=False)
        self.versions |= {part: request.versions.get(part, 0) for part in sorted(new)}

    def _describe(self, request: Request) -> dict[str, Any]:
        if self.is_target or not isinstance(self.model.scaler, Scaler):
            return {}
        limit = min(DESCRIBED_ROWS, max(1024, DESCRIBED_NUMBERS // self.feed.rows.shape[0]))
        x = torch.cat([batch.x for batch in self.feed.sample(limit)])
        return {"moments": moments_of(x)} if len(x) >= SMALLEST_GROUP else {}

    def _train(self, request: Request) -> dict[str, Any]:
        peer = None if request.sketch is None or request.counts is None else Sketches(request.sketch, request.counts)
        # A deep network needs every step. A linear one would only fit its own rows more closely.
        eager = self.model.from_scratch and not self.is_target
        steps = self.schedule.steps(request.round, self.feed.position, eager=eager)
        loss, seen = self.learner.train(peer, self.schedule.learning_rate(request.round), steps)
        found = self._sketch(seen) if self.schedule.adapts(request.round) else {}
        return found | {"weights": self.model.weights(p for p in request.wanted if p in self.versions), "loss": loss}

    def _survey(self, request: Request) -> dict[str, Any]:
        with torch.no_grad():
            return self._sketch(
                [batch._replace(x=self.learner.embed(batch.x)) for batch in self.feed.sample(SKETCH_ROWS)]
            )

    @torch.no_grad()
    def _conclude(self, request: Request) -> dict[str, Any]:
        found = {} if self.config.method == "source-only" else self._survey(request)
        if self.is_target and self.unadapted:
            before, after = self.before_and_after()
            found["mix"] = self.learner.memory.get("mix")
            assert before.y is not None
            assert after.y is not None
            found["changed"] = (before.y != after.y).float().mean()
        if not self.is_target and self.config.holdout:
            found["tally"] = empty_tally(self.task.num_classes)
            for batch in self.feed.sample(HELD_OUT_SEARCH, held_out=True):
                add_to_tally(
                    found["tally"], self.model.classify(self.learner.embed(batch.x)).cpu(), self.feed.labels(batch)
                )
        return found

    def _sketch(self, batches: list[Batch]) -> dict[str, Any]:
        """The sketch of these batches of features. A row that occurs twice counts once, with its first features."""
        if not batches:
            return {}
        index = torch.cat([batch.index for batch in batches])[:SKETCH_ROWS]
        first = torch.from_numpy(np.unique(index.numpy(), return_index=True)[1])
        features = torch.cat([batch.x for batch in batches])[to_device(first, self.device)]
        labels = None if self.is_target else torch.cat([self.feed.labels(batch) for batch in batches])[first]
        sketches = sketch_groups(self.random, features, labels, num_groups(self.config, self.task.num_classes))
        return sketches._asdict() if sketches else {}

    @torch.no_grad()
    def before_and_after(self) -> tuple[Batch, Batch]:
        """The target's features (``x``) and predicted classes (``y``) without and with adaptation, on a sample."""

        def look() -> Batch:
            batches = list(self.feed.sample(SKETCH_ROWS))
            features = torch.cat([self.learner.embed(batch.x) for batch in batches])
            predicted = self.model.classify(features).argmax(1)
            return Batch(features.cpu(), predicted.cpu(), torch.cat([batch.index for batch in batches]))

        adapted = {key: value.clone() for key, value in self.model.weights().items()}
        self.model.load_state_dict(self.unadapted, strict=False)
        before = look()
        self.model.load_state_dict(adapted, strict=False)
        return before, look()

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Dropout draws from a seed that follows from the stream's position, whoever else runs in this process."""
        # The CPU's generator reads only 32 bits of a seed, so both numbers must be mixed into those.
        seed = int(np.random.SeedSequence([self.feed.seed, self.feed.position]).generate_state(1)[0])
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(seed)
            yield

    def state_dict(self) -> dict[str, Any]:
        """A flat mapping of names to CPU tensors or JSON values. It shares no storage with the client."""
        tensors = {f"model.{key}": value for key, value in self.model.weights().items()}
        tensors |= {f"received.{key}": value for key, value in self.received.items()}
        tensors |= {f"unadapted.{key}": value for key, value in self.unadapted.items()}
        tensors |= {f"adam.{key}": value for key, value in self.learner.optimizer.state.items()}
        tensors |= {f"memory.{key}": value for key, value in self.learner.memory.items()}
        state = {
            key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in tensors.items()
        }
        return state | {"position": self.feed.position, "versions": dict(self.versions)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            found = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            return {key: value.to(self.device, copy=True) for key, value in found.items()}

        self.model.load_state_dict(under("model."), strict=False)
        self.learner.optimizer.load(under("adam."))
        self.received, self.unadapted, self.learner.memory = under("received."), under("unadapted."), under("memory.")
        self.versions = dict(state["versions"])
        self.feed.seek(state["position"])
