"""A client: its own rows, model and optimiser, behind one method that answers messages."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf.config import SMALLEST_GROUP
from fedrf.data.feature_cache import cached_features
from fedrf.data.feed import Feed
from fedrf.data.loaders import LoaderRows
from fedrf.data.moments import Moments, tamed
from fedrf.data.rows import Batch, Relabelled, Rows
from fedrf.devices import choose_device, to_device
from fedrf.errors import InputError
from fedrf.evaluation.priors import bias_for
from fedrf.evaluation.tally import add_to_tally, empty_tally
from fedrf.federation.codec import Codec
from fedrf.federation.local import Local
from fedrf.federation.messages import Action, BadMessage, Reply, Request, part_of
from fedrf.federation.method import Method, Round
from fedrf.federation.schedule import Schedule
from fedrf.federation.sketches import SKETCH_ROWS, num_groups, sketch_groups
from fedrf.federation.task import Task
from fedrf.model.network import View, build_model
from fedrf.model.parts import NO_PARTS, OwnParts
from fedrf.model.scaling import ChannelScaler, Regressor, Scaler, moments_of

MOMENT_ROWS, MOMENT_NUMBERS = 65536, 2**23  # The moments are taken from a sample within both limits.
HELD_OUT_SEARCH = 2**18  # Held-out rows are scored among at most this many.
OWN_INFERENCE_ROWS = 128


class Client:
    """A source, or the target if that is its name in the task.

    Args:
        rows: Its samples. The target's labels, if any, are hidden at once.
        own: The user's own parts. Their modules are copied.
        cache: A folder for a frozen backbone's features. Name another when the images change.

    Attributes:
        model: The network for raw samples. The target's is the result of a run.
    """

    def __init__(
        self,
        name: str,
        rows: Rows,
        task: Task,
        method: Method,
        *,
        own: OwnParts = NO_PARTS,
        cache: Path | None = None,
    ) -> None:
        if len(rows) == 0:
            raise ValueError(f"{name} has no rows.")
        if tuple(rows.shape) != task.shape and own.pooling is None:
            raise ValueError(f"{name} has samples of shape {tuple(rows.shape)}, but the others have {task.shape}.")
        method = method.form_for(task.shape, own)
        self.name, self.task, self.method = name, task, method
        self.schedule = Schedule(method, task.steps)
        self.config = config = method.config
        self.is_target = name == task.target
        self.device = choose_device(config.device)
        model = build_model(task.shape, task.num_classes, config, method.projection, own=own)
        self.model = model.to(self.device)
        self.codec = Codec(task, method, self.model)
        if isinstance(rows, LoaderRows) and self.model.frozen is not None:
            raise InputError(
                f"The backbone {config.backbone} runs once for each image, and {name} is a loader or a stream. "
                "Give a Dataset, or pass the network as the extractor."
            )
        if self.model.frozen is not None:
            rows = Relabelled(rows, None) if self.is_target else rows
            label = f"{name} {config.backbone} {config.finetune} {self.is_target}"
            rows = cached_features(rows, self.model.frozen, label, cache, self.device)
        holdout = 0 if self.is_target else config.holdout
        roles = {"hides_labels": self.is_target, "has_classes": own.has_classes(config)}
        self.feed = Feed(rows, name, task.num_classes, config.batch_size, holdout, config.seed, **roles)
        self.local = Local(self.model, self.feed, config, len(task.sources), self.is_target, own)
        if own.extractor is not None:  # The size of a sample says little about the time and memory that it costs.
            self.feed.inference_rows = min(self.feed.inference_rows, max(OWN_INFERENCE_ROWS, config.batch_size))
            self.local.limit_samples(self.schedule.source_steps * method.rounds * self.feed.batch_size)
        self.versions: dict[str, int] = {}
        self.received: dict[str, Tensor] = {}
        self.unadapted: dict[str, Tensor] = {}

    def answer(self, message: bytes) -> bytes:
        """Take the averages that a request brings, then act. A bad one raises ``BadMessage`` and changes nothing."""
        request = self.codec.decode(Request, message)
        actions: dict[str, Any] = {Action.MOMENTS: self._on_moments, Action.SKETCH: self._on_sketch}
        actions |= {Action.TRAIN: self._on_train, Action.CONCLUDE: self._on_conclude}
        if request.action not in actions:
            raise BadMessage(f"it asks for {request.action!r}, which is no action")
        self._take(request)
        # A client that has lost its state does nothing. Its versions tell the server what to send next time.
        found: dict[str, Any] = {"rows": torch.tensor(0)}
        if self.versions == request.versions or request.action == Action.MOMENTS:
            if self.is_target and request.action in (Action.SKETCH, Action.TRAIN) and not self.unadapted:
                self.unadapted = self._snapshot()
            with self._own_randomness():
                found = actions[request.action](request) | {"rows": torch.tensor(len(self.feed))}
        return self.codec.encode(Reply(serial=request.serial, versions=self.versions, **found))

    def _snapshot(self) -> dict[str, Tensor]:
        return {key: value.clone() for key, value in self.model.weights().items()}

    def _take(self, request: Request) -> None:
        """Load the averages that are new, so that one which arrives twice undoes no local training.

        Steps that reached no average, as when their reply was lost, are carried over onto the new one.
        """
        new = {part for part in map(part_of, request.weights) if request.versions.get(part) != self.versions.get(part)}
        unheard = {part for part in new if request.merged.get(part) != self.versions.get(part)}
        weights = {key: value.to(self.device) for key, value in request.weights.items() if part_of(key) in new}
        if self.unadapted and self.method.sources_go_on:
            self.unadapted |= weights
            weights = {} if self.method.goes_alone(self.local) else weights
        for key, parameter in self.local.optimizer.parameters.items():
            if key in weights:
                start, self.received[key] = self.received.get(key), weights[key]
                if start is not None and part_of(key) in unheard and request.action == Action.TRAIN:
                    weights[key] = weights[key] + (parameter.detach() - start)
        self.model.load_state_dict(weights, strict=False)
        self.versions |= {part: request.versions.get(part, 0) for part in sorted(new)}

    def moments(self) -> Tensor | None:
        """``moments_of`` a sample of the rows, if they are columns and enough."""
        if not isinstance(self.model.scaler, Scaler):
            return None
        limit = min(MOMENT_ROWS, max(1024, MOMENT_NUMBERS // self.feed.rows.shape[0]))
        x = torch.cat([batch.x for batch in self.feed.sample(limit)])
        return moments_of(x) if len(x) >= SMALLEST_GROUP else None

    def scales(self) -> dict[str, Tensor]:
        """A source's ``Moments`` of each channel of its series and of its regression's label, if it has enough rows."""
        wanted = {"channels": self.model.scaler, "labels": self.model.classifier}
        wanted = {name: layer for name, layer in wanted.items() if isinstance(layer, ChannelScaler | Regressor)}
        if self.is_target or not wanted or len(self.feed) < SMALLEST_GROUP:
            return {}
        values: dict[str, list[Tensor]] = {name: [] for name in wanted}
        for batch in self.feed.sample(min(SKETCH_ROWS, max(64, MOMENT_NUMBERS // torch.Size(self.feed.shape).numel()))):
            if "channels" in values:
                values["channels"].append(batch.x.cpu().transpose(1, 2).flatten(0, 1))
            if "labels" in values:
                values["labels"].append(self.feed.labels(batch).reshape(-1, 1))
        return {name: Moments.of(tamed(torch.cat(each).double().numpy())).tensor() for name, each in values.items()}

    def _on_moments(self, request: Request) -> dict[str, Any]:
        return {} if self.is_target else {"moments": self.moments()}

    def _on_train(self, request: Request) -> dict[str, Any]:
        # A deep network makes up for missed rounds. A linear one would only fit its own rows more closely.
        eager = self.model.from_scratch and not self.is_target
        steps = self.schedule.steps(request.round, self.feed.position, eager=eager)
        learning_rate = self.schedule.learning_rate(request.round)
        found: dict[str, Any] = {}
        if self.schedule.adapts(request.round):
            loss, seen = self.method.adapt(self.local, Round.of(steps, learning_rate, request))
            found = self._sketch(seen) | self.method.report(self.local)
        else:
            loss = self.local.supervised(steps, learning_rate, sketches=False).loss
        return found | {"weights": self.model.weights(p for p in request.wanted if p in self.versions), "loss": loss}

    def _on_sketch(self, request: Request) -> dict[str, Any]:
        return self._sketch(self._features(self.method.sketched_rows())) | self.method.report(self.local)

    def _on_conclude(self, request: Request) -> dict[str, Any]:
        found = self.method.conclude(self.local) if self.is_target else {}
        if self.method.adapts:
            found |= self._sketch(self._features())
        if self.is_target and self.unadapted and self.feed.has_classes:
            before, after = self.before_and_after()
            found["changed"] = (before.predicted != after.predicted).float().mean()
        has_mix = self.local.balances and len(self.feed) >= SMALLEST_GROUP and self.schedule.ends_unadapted
        if not self.is_target and has_mix:
            found["mix"] = self._fitted_mix()
        if not self.is_target and self.config.holdout:
            found["tally"] = empty_tally(self.task.num_classes)
            for batch in self._outputs(HELD_OUT_SEARCH, held_out=True):
                add_to_tally(found["tally"], batch.x, self.feed.labels(batch))
        return found

    @torch.no_grad()
    def _fitted_mix(self) -> Tensor:
        """The prior under which a source's mean probabilities are its labels' shares."""
        batches = list(self._outputs(self.local.share_rows))
        logits = torch.cat([batch.x for batch in batches]).float()
        labels = torch.cat([self.feed.labels(batch) for batch in batches])
        counts = 1 + torch.bincount(labels, minlength=self.task.num_classes)
        shares = counts / counts.sum()
        return (shares.log() + bias_for(logits + shares.log(), shares)).softmax(0)

    @torch.no_grad()
    def _features(self, limit: int = SKETCH_ROWS) -> Iterator[Batch]:
        """A sample of the client's rows, with their features in place of ``x``."""
        for batch in self.feed.sample(min(limit, self.local.look_rows)):
            yield batch._replace(x=self.local.embed(batch.x))

    @torch.no_grad()
    def _outputs(self, limit: int, held_out: bool = False) -> Iterator[Batch]:
        """A sample of the client's rows, with the model's outputs in place of ``x``, on the CPU."""
        for batch in self.feed.sample(limit, held_out=held_out):
            yield batch._replace(x=self.local.read(batch.x)[1].cpu())

    def _sketch(self, seen: Iterable[Batch]) -> dict[str, Any]:
        """The sketch of these batches of features. A row that occurs twice counts once, with its first features."""
        if not (batches := list(seen)):
            return {}
        index = torch.cat([batch.index for batch in batches])[:SKETCH_ROWS]
        first = torch.from_numpy(np.unique(index.numpy(), return_index=True)[1])
        features = torch.cat([batch.x for batch in batches])[to_device(first, self.device)]
        labels = None
        if self.feed.has_classes and not self.is_target:
            labels = torch.cat([self.feed.labels(batch) for batch in batches])[first]
        groups = num_groups(self.task.num_classes, self.method.sketches_by_class)
        sketches = sketch_groups(self.local.random_features, features, labels, groups)
        return sketches._asdict() if sketches else {}

    @torch.no_grad()
    def before_and_after(self) -> tuple[View, View]:
        """A sample of the target's rows without and with adaptation."""

        def look() -> View:
            read = [self.local.read(batch.x) for batch in self.feed.sample(self.local.share_rows)]
            features, logits = (torch.cat(each).cpu() for each in zip(*read, strict=True))
            return View(features, logits.argmax(1))

        with self.unadapted_model():
            before = look()
        return before, look()

    def logits(self) -> Tensor:
        """The outputs for a sample of the client's rows."""
        return torch.cat([batch.x for batch in self._outputs(self.local.share_rows)]).float()

    @contextmanager
    def unadapted_model(self, *, statistics: bool = True) -> Iterator[None]:
        """Put the sources' weights back for a while. Without ``statistics``, the target's scaling stays."""
        adapted = self._snapshot()
        trained = self.local.optimizer.parameters
        theirs = {key: value for key, value in self.unadapted.items() if statistics or key in trained}
        self.model.load_state_dict(theirs, strict=False)
        try:
            yield
        finally:
            self.model.load_state_dict(adapted, strict=False)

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

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """Names with their tensors or JSON values. Without ``copy``, the next step may change it."""
        groups = {"model": self.model.weights(), "received": self.received, "unadapted": self.unadapted}
        groups["memory"] = self.local.memory
        tensors = {f"{group}.{key}": value for group, each in groups.items() for key, value in each.items()}
        state: dict[str, Any] = {key: value.to("cpu", copy=copy).contiguous() for key, value in tensors.items()}
        state |= self.local.optimizer.state_dict(shares_memory=not copy)
        return state | {"position": self.feed.position, "versions": dict(self.versions)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            found = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            return {key: value.to(self.device, copy=True) for key, value in found.items()}

        self.model.load_state_dict(under("model."), strict=False)
        self.local.optimizer.load_state_dict(state)
        self.received, self.unadapted, self.local.memory = under("received."), under("unadapted."), under("memory.")
        self.versions = dict(state["versions"])
        self.feed.seek(state["position"])
