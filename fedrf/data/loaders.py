"""A user's ``DataLoader`` as a client's rows. It makes the batches, and none is kept but for a bounded sample."""

from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, default_collate

from fedrf.data.batches import Keywords, Unpacker
from fedrf.data.rows import Batch, Rows
from fedrf.errors import InputError

COUNTED_ROWS = 2**16  # A stream may never end, so without a length it is counted and scored no further than this.
FIRST_ROWS = 1024  # A sample is drawn with at least this many, so that small requests need no pass of their own.
_SAMPLE_NUMBERS, _FEWEST_SAMPLED = 2**25, 64  # The sample stays in memory, so it has fewer rows if they are large.


class LoaderRows(Rows):
    """The batches of a loader. A row's ``index`` is its place in the pass, so it tells rows apart only within one.

    Args:
        shuffles: Whether to train in a random order even if the loader has none, as a target must.
        counts_all: Whether to count a stream without a length to its end.
    """

    def __init__(
        self, loader: DataLoader[Any], unpack: Unpacker, *, shuffles: bool = False, counts_all: bool = False
    ) -> None:
        self.loader, self.unpack = loader, unpack
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self._shuffles, self._counts_all = shuffles, counts_all
        self._sample: list[Batch] = []
        self._sample_is_full = False

    @property
    def collates_itself(self) -> bool:
        """Whether the user's code puts the batches together, so that they may differ in length."""
        return self.loader.collate_fn is not default_collate

    @cached_property
    def batch_size(self) -> int:
        return len(self.sample(1)[0].x)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sample(1)[0].x.shape[1:])

    @cached_property
    def _given_length(self) -> int | None:
        loader: Any = self.loader
        if not isinstance(loader.dataset, Sized):
            return None
        if loader.batch_sampler is None:  # Each item is a batch.
            return len(loader.dataset) * self.batch_size
        if isinstance(sampler := getattr(loader.batch_sampler, "sampler", None), Sized):
            return min(len(loader.dataset), len(sampler))
        return len(loader.dataset)

    @cached_property
    def _counted(self) -> tuple[int, bool]:
        """The rows of a stream without a length, and whether those are all."""
        rows = 0
        for batch in self._pass(self._twin(shuffled=False), 0, 0):
            rows += len(batch.x)
            if rows > COUNTED_ROWS and not self._counts_all:
                return rows - len(batch.x) or rows, False
        return rows, True

    @property
    def is_cut_short(self) -> bool:
        return self._given_length is None and not self._counted[1]

    def __len__(self) -> int:
        return self._counted[0] if self._given_length is None else self._given_length

    def take(self, index: Tensor) -> Batch:
        raise InputError(f"{self.unpack.name} is a loader or a stream, whose rows have no numbers. Give a Dataset.")

    def sample(self, limit: int) -> list[Batch]:
        """The first batches of a shuffled pass, with about ``limit`` rows. They are the same on every call."""
        if not self._sample_is_full and sum(len(batch.x) for batch in self._sample) < limit:
            self._sample, self._sample_is_full = [], True
            rows = numbers = 0
            for batch in self._pass(self._twin(shuffled=True), 0, 0):
                self._sample.append(batch)
                rows += len(batch.x)
                numbers += batch.x.numel()
                if rows >= _FEWEST_SAMPLED and numbers >= _SAMPLE_NUMBERS:
                    break
                if rows >= max(limit, FIRST_ROWS):
                    self._sample_is_full = False
                    break
        return list(_first_rows(self._sample, limit))

    def scan(self, batch_size: int) -> Iterator[Batch]:
        """One pass, in the loader's own batches. A sampler that never ends is read for as many rows as there are."""
        batches = self._pass(self._twin(shuffled=False), 0, 0)
        if self.loader.batch_sampler is None and self._given_length is not None:
            return islice(batches, len(self.loader))  # Its rows are only estimated, from its first batch.
        return _first_rows(batches, len(self))

    def stream(self, batch_size: int, seed: int, position: int = 0) -> Iterator[Batch]:
        """To reach ``position``, the batches before it in its pass are loaded again."""
        loader = self._twin(shuffled=True) if self._shuffles else self.loader
        per_pass = len(loader) if not self.is_stream and _has_length(loader) else 0
        for epoch in count():
            if 0 < per_pass <= position:
                position -= per_pass
                continue
            for number, batch in enumerate(self._pass(loader, seed, epoch)):
                if number >= position:
                    yield batch
            position = max(0, position - number - 1)

    def _twin(self, *, shuffled: bool) -> DataLoader[Any]:
        """The loader, or one like it where its order will not do, or where a second pass would reset its workers."""
        loader: Any = self.loader
        reorders = shuffled and loader.batch_size and type(loader.sampler) is SequentialSampler
        if type(loader).__iter__ is not DataLoader.__iter__ or not (reorders or loader.persistent_workers):
            return loader
        names = "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor"
        options = {name: getattr(loader, name) for name in (*names, "pin_memory", "timeout")}
        if reorders or self.is_stream:
            options |= {"batch_size": loader.batch_size, "shuffle": True if reorders else None}
        elif loader.batch_sampler is None:
            options |= {"batch_size": None, "sampler": loader.sampler}
        else:
            options |= {"batch_sampler": loader.batch_sampler}
        return DataLoader(loader.dataset, **options)

    def _pass(self, loader: DataLoader[Any], seed: int, epoch: int) -> Iterator[Batch]:
        rows = 0
        is_sized = not self.is_stream and loader.batch_sampler is not None and isinstance(loader.dataset, Sized)
        for item in _seeded_pass(loader, seed, epoch):
            x, y = self._unpacked(item)
            index = torch.arange(rows, rows + len(x))
            rows += len(x)
            # A sampler may draw more often than there are rows, and those must not pass for more rows.
            yield Batch(x, y, index % len(loader.dataset) if is_sized else index)  # type: ignore[arg-type]
        if not rows:
            raise InputError(
                f"{self.unpack.name} gave no batch. It must give its rows anew each time that it is iterated, and "
                "with drop_last hold a whole batch."
            )

    def _unpacked(self, item: Any) -> tuple[Any, Tensor | None]:
        x, y = self.unpack(item)
        x = Keywords(x) if isinstance(x, dict) else x
        if not isinstance(x, Tensor | Keywords) or not x.ndim:
            raise TypeError(
                f"The batches of {self.unpack.name} must hold a tensor of samples or a dict of tensors, not a "
                f"{type(x).__name__}. Convert them in its collate_fn."
            )
        if y is not None and not (isinstance(y, Tensor) and y.shape[:1] == x.shape[:1]):
            found = f"of shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise TypeError(
                f"The labels of {self.unpack.name} must be a tensor with a row for each of a batch's {len(x)} "
                f"samples, not {found}. Convert them in its collate_fn."
            )
        return x, None if y is None else self.unpack.labels(y)


def _has_length(loader: DataLoader[Any]) -> bool:
    try:
        return len(loader) > 0
    except TypeError:
        return False


def _first_rows(batches: Iterable[Batch], limit: int) -> Iterator[Batch]:
    """Whole batches, until they hold ``limit`` rows."""
    for batch in batches:
        yield batch
        limit -= len(batch.x)
        if limit <= 0:
            return


def _seeded_pass(loader: DataLoader[Any], seed: int, epoch: int) -> Iterator[Any]:
    """The loader's batches, with torch's random numbers following from ``seed`` and ``epoch`` alone.

    The generators hold this pass's state only while it loads, so dropout and other passes neither feel nor change it.
    """
    holders = [loader, loader.dataset, loader.sampler, loader.batch_sampler]
    holders.append(getattr(loader.batch_sampler, "sampler", None))
    for holder in holders:
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
    found = [torch.default_generator, *(getattr(holder, "generator", None) for holder in holders)]
    generators = list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())
    seeds = np.random.SeedSequence([seed, epoch]).generate_state(len(generators)).tolist()
    states = [
        torch.Generator(each.device).manual_seed(own).get_state() for each, own in zip(generators, seeds, strict=True)
    ]

    def swap() -> None:
        for place, generator in enumerate(generators):
            outside = generator.get_state()
            generator.set_state(states[place])
            states[place] = outside

    batches = None
    while True:
        swap()
        try:
            if batches is None:
                batches = iter(loader)
            item = next(batches)
        except StopIteration:
            return
        finally:
            swap()
        yield item
