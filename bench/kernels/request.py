"""What the command line asks of a suite."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .measure import Entry
from .sketch_cases import PEERS, Shape


class SuiteOptions(NamedTuple):
    """The flags that were given. A suite obeys those that its row in ``cli.SUITES`` names, and is refused any other."""

    device: torch.device
    n: Sequence[int] | None = None
    dim: Sequence[int] | None = None
    frequencies: Sequence[int] | None = None
    peers: Sequence[str] = PEERS
    patient: bool = False

    def shapes(self, standard: Sequence[Shape]) -> Iterator[Shape]:
        """The suite's own shapes, with what the flags replace. A new dim takes the rows of the nearest own one."""
        if self.dim:
            nearest = [min(standard, key=lambda own: max(own.dim / dim, dim / own.dim)).dim for dim in self.dim]
            pairs = zip(self.dim, nearest, strict=True)
            standard = [
                Shape(own.n, dim, own.num_frequencies) for dim, near in pairs for own in standard if own.dim == near
            ]
        shapes = (
            Shape(n, own.dim, count)
            for own in standard
            for n, count in itertools.product(self.n or [own.n], self.frequencies or [own.num_frequencies])
        )
        return iter(dict.fromkeys(shapes))

    def chosen(self, ours: Iterable[Entry], peers: Iterable[Entry]) -> list[Entry]:
        """A peer's name starts with the word by which ``--peers`` knows it."""
        return [*ours, *(peer for peer in peers if peer.name.replace(",", " ").split()[0] in self.peers)]

    def samples(self, shape: Shape) -> list[Tensor]:
        torch.manual_seed(0)
        return [(torch.randn(shape.n, shape.dim, device=self.device) + shift).to(shape.dtype) for shift in (0, 0.25)]
