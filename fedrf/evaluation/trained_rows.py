"""Which of the target's rows a model has learned the labels of, so that no score rests on them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedrf import storage
from fedrf.errors import reading
from fedrf.folder import TRAINED_ROWS

FORMAT = storage.Format("list of trained rows")


def digests_of(x: Any) -> Tensor:
    """A number for each of the model's input rows. Batches of keywords come from no file, and get 0."""
    if not isinstance(x, Tensor):
        return torch.zeros(len(x), dtype=torch.int64)
    rows = x.detach().cpu().float().reshape(len(x), -1).numpy()
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return torch.tensor([int.from_bytes(digest, signed=True) for digest in digests], dtype=torch.int64)


class UntrainedRows:
    """Takes the rows that the run in ``folder`` trained on out of batches, and counts them in ``left_out``."""

    def __init__(self, folder: Path) -> None:
        self.left_out = 0
        self._digests = torch.zeros(0, dtype=torch.int64)
        if (folder / TRAINED_ROWS).exists():
            state = FORMAT.load(folder / TRAINED_ROWS)
            with reading(folder / TRAINED_ROWS, "a list of trained rows"):
                self._digests = state["digests"].long()

    def of(self, batches: Iterable[Sequence[Any]], as_input: Callable[[Tensor], Tensor]) -> Iterator[Sequence[Any]]:
        for x, y, *_ in batches:
            if len(self._digests):
                is_new = ~torch.isin(digests_of(as_input(x)), self._digests)
                self.left_out += int((~is_new).sum())
                x, y = x[is_new], y[is_new]
            if len(x):
                yield x, y
