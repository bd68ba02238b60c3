"""What a method of adaptation decides. The rest of a run is the same for all of them."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fedrf.adaptation.pseudo_labels import Experience
from fedrf.config import Config
from fedrf.devices import to_device
from fedrf.federation.local import Local, Progress
from fedrf.federation.messages import Request, Sketches
from fedrf.federation.sketches import SKETCH_ROWS
from fedrf.model.network import Model
from fedrf.model.parts import OwnParts


class Round(NamedTuple):
    """What a client has for one round. ``peer`` is the other side's sketch; see ``Request`` for the rest."""

    steps: int
    learning_rate: float
    peer: Sketches | None
    mix: Tensor | None = None
    experience_of_sources: Tensor | None = None

    @classmethod
    def of(cls, steps: int, learning_rate: float, request: Request) -> "Round":
        return cls(steps, learning_rate, request.sketches, request.mix, request.experience)

    @property
    def experience(self) -> Experience | None:
        if self.mix is None or self.experience_of_sources is None:
            return None
        return Experience(self.mix, *self.experience_of_sources.tolist())

    def tensors(self) -> dict[str, Tensor]:
        """All that the request has brought, by name."""
        fields = self._asdict() | (self.peer._asdict() if self.peer else {})
        return {name: value for name, value in fields.items() if isinstance(value, Tensor)}


class Method:
    """Most methods say only what is ``averaged`` and what their ``loss`` is.

    Clients may share one instance, so what a client must remember goes into its ``local.memory``.

    Attributes:
        adapts: Whether the warm-up ends. If it does not, no sketch is sent and the target never trains.
        sources_rest: Whether the target adapts alone, from what the sources sent when the warm-up ended.
        sources_go_on: Whether the sources are averaged as in the warm-up. They get the target's sketch only if it
            sends class weights.
        sketches_by_class: Whether a source sends one sketch for each class.
        rounds: How many there are, the warm-up included.
    """

    adapts, sources_rest, sources_go_on, sketches_by_class = True, False, False, False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rounds = config.rounds
        if config.adapt == "never":
            self.adapts = self.sources_rest = False

    def suited_to(self, shape: tuple[int, ...], extractor: nn.Module | None = None) -> "Method":
        """The form that this method takes on such samples, given the user's own network if there is one."""
        return self

    def without_classes(self) -> "Method":
        """The form that this method takes where a label is not one class number."""
        return self

    def form_for(self, shape: tuple[int, ...], own: OwnParts) -> "Method":
        """The form that every party of a run takes."""
        suited = self.suited_to(shape, own.extractor)
        return suited if own.has_classes(self.config) else suited.without_classes()

    def projection(self) -> nn.Module:
        """The model's layer between its features and its classifier."""
        return nn.Identity()

    def averaged(self, model: Model, is_target: bool) -> set[str]:
        """The parts of the model that a client sends to be averaged after the warm-up."""
        return set()

    def loss(self, local: Local, peer: Tensor, features: Tensor, labels: Tensor | None) -> Tensor:
        """One step's loss, given the other side's sketch ``(2N,)``. The target has no labels."""
        raise NotImplementedError

    def pace(self, local: Local) -> float:
        """The share of the learning rate for steps on ``loss``."""
        return local.pace

    def adapt(self, local: Local, this: Round) -> Progress:
        """A client's work in a round after the warm-up."""
        if this.peer is None:
            return local.supervised(this.steps, this.learning_rate)
        loss = partial(self.loss, local, to_device(this.peer.whole(), local.device))
        return local.steps(loss, this.steps, this.learning_rate * self.pace(local))

    def goes_alone(self, local: Local) -> bool:
        """Whether a target keeps its own model, though the sources go on and send it theirs."""
        return False

    def sketched_rows(self) -> int:
        """How many of its rows a client sketches when the warm-up ends."""
        return SKETCH_ROWS

    def report(self, local: Local) -> dict[str, Any]:
        """Fields that a client adds to each ``Reply`` that holds its sketch."""
        return {}

    def conclude(self, local: Local) -> dict[str, Any]:
        """The target's last work. It returns fields for its last ``Reply``."""
        return {}
