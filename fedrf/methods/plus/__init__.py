"""``fedrf-plus``: FedRF-Adapt's sketch, with the sources' rows weighted by the target's class shares.

The target labels its own rows, and learns those labels while it moves its sketch towards the weighted one. The
sources' labelled rows tell it how far each step can be trusted. docs/methods.md gives the reasons.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.adaptation.pseudo_labels import Experience
from fedrf.config import SMALLEST_GROUP
from fedrf.devices import to_device
from fedrf.federation.local import GENTLE_PACE, Local, Progress
from fedrf.federation.messages import Sketches
from fedrf.federation.method import Method, Round
from fedrf.federation.schedule import Schedule
from fedrf.federation.sketches import SKETCH_ROWS
from fedrf.methods.adapt import FedRFAdapt
from fedrf.methods.plus.normalisation import restandardise
from fedrf.methods.plus.plan import Look, Plan, find_mix, look_at, make_plan, shift_of
from fedrf.model.backbones import Jitter

STEPS_PER_PLAN = 30
STRONG_JITTER = 0.2  # A network learns from its own labels only if it sees harder images than those it labelled.
TRIAL_ROWS = 2048  # A source tries label propagation on this many of its rows, at most.
FEWEST_CHANGES = 0.05  # Training moves a table's predictions at random by a few percent, so a smaller plan is left.


class FedRFPlus(Method):
    """The target keeps its ``Plan`` in ``local.memory``.

    Attributes:
        least_shift: Up to this ``shift_of``, the target is of the sources' distribution, and keeps their model.
    """

    sources_rest = True  # Nothing about the target can then spoil the sources' model.
    sketches_by_class = True
    least_shift = 1.3

    def suited_to(self, shape: tuple[int, ...], extractor: nn.Module | None = None) -> Method:
        is_table = extractor is None and len(shape) == 1 and shape[0] < self.config.wide_columns
        return OnTables(self.config) if is_table else self

    def without_classes(self) -> Method:
        return FedRFAdapt(self.config)

    def sketched_rows(self) -> int:
        """Under ``finetune`` a row is dear, and the sketch takes about as long as a round."""
        in_a_round = self.config.local_steps * self.config.batch_size
        return min(SKETCH_ROWS, max(256, 2 * in_a_round)) if self.config.finetune else SKETCH_ROWS

    def report(self, local: Local) -> dict[str, Any]:
        """The target sends its class weights, if the sources need them, and a source what its own labels show."""
        if local.is_target or len(local.feed) < SMALLEST_GROUP:
            return {}
        if "trial" not in local.memory:
            rows = self.sketched_rows() // 4 if self.config.finetune else min(TRIAL_ROWS, local.share_rows)
            labels: list[Tensor] = []

            def batches() -> Any:
                for batch in local.feed.sample(rows):
                    labels.append(local.feed.labels(batch))
                    yield to_device(batch.x, local.device)

            _, probabilities, graph = look_at(local.model, batches())
            truth = torch.cat(labels)
            local.memory["shares"] = torch.bincount(truth, minlength=local.feed.num_classes) / len(truth)
            local.memory["trial"] = torch.tensor([graph.cost(probabilities, truth), graph.agreement(truth)])
        return {"mix": local.memory["shares"].cpu(), "trial": local.memory["trial"].cpu()}

    def adapt(self, local: Local, this: Round) -> Progress:
        memory = local.memory
        if this.peer is not None and not memory:
            look = self.settle(local, this.peer)
            if shift_of(look, this.peer, local.random_features) > self.least_shift:
                self.keep(local, self.plan(local, this, look))
        elif this.peer is not None and "goal" in memory and self.is_stale(local):
            self.keep(local, self.plan(local, this, look_at(local.model, local.batches)))
        return self.learn(local, this.steps, this.learning_rate)

    def is_stale(self, local: Local) -> bool:
        """The neighbours of images improve as the network learns."""
        return len(local.feed.shape) == 3 and local.feed.position >= int(local.memory["position"]) + STEPS_PER_PLAN

    def settle(self, local: Local, sources: Sketches) -> Look:
        """Estimate the class mix, and undo an offset from the sources. Returns the sample as it then looks."""
        look = look_at(local.model, local.batches)
        mix, local.memory["mix_interval"] = find_mix(look, sources, local.random_features)
        local.memory["mix"] = torch.zeros(local.feed.num_classes) if mix is None else mix
        # Trying out statistics takes six more passes, which through a pretrained stage would be most of the run.
        if not self.config.finetune and restandardise(local.model, local.batches, sources, local.random_features):
            return look_at(local.model, local.batches)
        return look

    def plan(self, local: Local, this: Round, look: Look) -> Plan:
        assert this.peer is not None
        # A run that an earlier release has begun has no experience, and the rows behind the sketches must do.
        counts = this.peer.counts[:-1].clamp(min=1)
        experience = this.experience or Experience(counts / counts.sum(), 0.0, 0.0, 0.0)
        return make_plan(look, this.peer, experience, local.random_features)

    def keep(self, local: Local, plan: Plan) -> None:
        local.memory |= {name: value.to(local.device) for name, value in plan._asdict().items()}
        local.memory["position"] = torch.tensor(local.feed.position)

    def learn(self, local: Local, steps: int, learning_rate: float) -> Progress:
        loss = partial(self.loss, local, local.memory["goal"]) if "goal" in local.memory else None
        # The plan has settled the batch norms' statistics, so the model stays in evaluation mode.
        return local.steps(loss, steps, learning_rate * GENTLE_PACE, training=False)

    def loss(self, local: Local, peer: Tensor, features: Tensor, labels: Tensor | None) -> Tensor:
        mmd = self.config.mmd_weight * (local.random_features.sketch(features) - peer).square().sum()
        return mmd + self.pseudo_label_loss(local)

    def pseudo_label_loss(self, local: Local) -> Tensor:
        """Cross-entropy against the plan's labels, on a batch of their rows. It trains the classifier too."""
        x, chosen = local.draw()
        logits = local.read(x, self.noise(local))[1].float()
        return F.cross_entropy(logits + local.memory["offsets"], local.memory["labels"][chosen])

    def noise(self, local: Local) -> float:
        """That of the rows whose pseudo-labels are learned."""
        return STRONG_JITTER if isinstance(local.model.scaler, Jitter) else local.noise

    def conclude(self, local: Local) -> dict[str, Any]:
        return {"mix": local.memory.get("mix")}


class OnTables(FedRFPlus):
    """A table's network is still learning when the warm-up ends, so the sources go on, and the target comes last.

    If the target has shifted, it sends its class weights, and the sources add the weighted sketch to their loss. Until
    then the model is that of ``source-only``, to the bit, but for an offset.
    """

    sources_rest = False
    sources_go_on = True
    least_shift = 5.0  # Rows of few columns vary in few directions, so chance alone moves their sketch by more.

    def report(self, local: Local) -> dict[str, Any]:
        if "class_weights" in local.memory:
            return {"mix": local.memory["class_weights"].cpu()}
        return super().report(local)

    def adapt(self, local: Local, this: Round) -> Progress:
        if not local.is_target:
            return self.align(local, this)
        if self.goes_alone(local):  # In the first two releases, the target began to learn in the rounds.
            return self.learn(local, self.config.local_steps, this.learning_rate)
        if this.peer is not None:
            if not local.memory:
                self.decide(local, this)
            if "class_weights" in local.memory:
                local.memory |= {f"last.{name}": value for name, value in this.tensors().items()}
        return local.supervised(this.steps, this.learning_rate)  # The target only reads rows for its next sketch.

    def decide(self, local: Local, this: Round) -> None:
        """Between two classes, neighbours know nothing that the classifier does not, and spread the larger class."""
        assert this.peer is not None
        look = self.settle(local, this.peer)
        if local.feed.num_classes > 2 and shift_of(look, this.peer, local.random_features) > self.least_shift:
            plan = self.plan(local, this, look)
            if plan.changed >= FEWEST_CHANGES and len(look.features) >= SMALLEST_GROUP:
                local.memory["class_weights"] = plan.class_weights

    def align(self, local: Local, this: Round) -> Progress:
        """A source's steps, with each row's ℓ the target's share of its class over the source's own."""
        if this.peer is None or this.mix is None or "shares" not in local.memory:
            return local.supervised(this.steps, this.learning_rate)
        shares = local.memory["shares"].cpu()
        by_class = torch.where(shares > 0, this.mix / shares, 0)
        target = to_device(this.peer.whole(), local.device)

        def loss(features: Tensor, labels: Tensor) -> Tensor:
            weights = to_device(F.normalize(by_class[labels], p=1, dim=0), local.device)
            mmd = (local.random_features.sketch(features, weights) - target).square().sum()
            return local.label_loss(features, labels) + self.config.mmd_weight * mmd

        return local.steps(loss, this.steps, this.learning_rate * local.pace)

    def noise(self, local: Local) -> float:
        """In few columns, noise would carry rows across the boundaries that the labels draw."""
        return 0.0

    def goes_alone(self, local: Local) -> bool:
        return "labels" in local.memory

    def conclude(self, local: Local) -> dict[str, Any]:
        """The target takes all its steps now, from the sources' last average."""
        if "class_weights" in local.memory and not self.goes_alone(local):
            kept = {name[len("last.") :]: each.cpu() for name, each in local.memory.items() if name.startswith("last.")}
            last = Round(0, 0.0, Sketches(kept.pop("sketch"), kept.pop("counts")), **kept)
            self.keep(local, self.plan(local, last, look_at(local.model, local.batches)))
            schedule = Schedule(self)
            for number in range(schedule.warmup_rounds, self.rounds):
                self.learn(local, self.config.local_steps, schedule.learning_rate(number))
        return super().conclude(local)
