"""What all sites agree on before training starts."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Task:
    """The problem that a federation solves. Every field is a JSON value.

    Attributes:
        shape: The shape of one sample: ``(columns,)``, ``(channels, steps)``, ``(3, height, width)``, or whatever
            the user's extractor takes.
        num_classes: The model's outputs. Class numbers run from 0 to ``num_classes - 1``.
        sources: The labelled clients. They are kept sorted, so that sums have one order.
        target: The client to adapt to.
        steps: A source's steps in a round, if its rows call for another number than ``local_steps``; else 0.
    """

    shape: tuple[int, ...]
    num_classes: int
    sources: tuple[str, ...]
    target: str
    steps: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "sources", tuple(sorted(set(self.sources))))
        if not self.sources:
            raise ValueError(f"Training needs at least one labelled source besides the target {self.target!r}.")
        if self.target in self.sources:
            raise ValueError(f"{self.target!r} cannot be both a source and the target.")
        if self.num_classes < 1:
            raise ValueError(f"A model needs at least one output, not {self.num_classes}.")
