"""What happens in which round: FedRF-Adapt's protocols, and the learning rate."""

import math

import numpy as np

from fedrf.config import Config
from fedrf.federation.method import Method

STEPS_BETWEEN_AVERAGES = 10  # Averaging a whole model after every single step would cost traffic and gain nothing.
MOST_MADE_UP = 3  # A client makes up at most this many missed rounds at once, or its own reply would be late.
MOST_GROWTH = 40  # The default budget stops at a million rows, so that a first run on huge data takes minutes.


def steps_for(method: Method, rows: int) -> int:
    """``Task.steps``, given the rows of the largest source. A budget that the user has set does not grow."""
    config = method.config
    per_pass = rows / (config.batch_size * Schedule(method).source_rounds)
    if config.epochs:
        return math.ceil(config.epochs * per_pass)
    is_default = all(getattr(config, name) == getattr(Config, name) for name in ("rounds", "local_steps", "batch_size"))
    grows = is_default and per_pass > config.local_steps
    return min(math.ceil(per_pass), MOST_GROWTH * config.local_steps) if grows else 0


class Schedule:
    """A pure function of the settings, so that every site and every resumed run agrees on it."""

    def __init__(self, method: Method, steps: int = 0) -> None:
        self.method, self.config, self.rounds = method, method.config, method.rounds
        # The warm-up trains on cross-entropy alone, and at least one round follows it.
        self.warmup_rounds = min(round(self.config.warmup * self.rounds), self.rounds - 1)
        self.source_steps = steps or self.config.local_steps
        self.source_rounds = max(1, self.warmup_rounds) if method.sources_rest else self.rounds

    @property
    def ends_unadapted(self) -> bool:
        """Whether the sources end with the model that the target began from, which only labels have shaped."""
        return self.method.sources_rest or not self.aligns(self.rounds - 1)

    def adapts(self, round_index: int) -> bool:
        return round_index >= self.warmup_rounds and self.method.adapts

    def aligns(self, round_index: int) -> bool:
        """Whether the method decides what the sources get and send, or the warm-up's rules hold."""
        return self.adapts(round_index) and not self.method.sources_go_on

    def sources_rest(self, round_index: int) -> bool:
        return self.method.sources_rest and self.adapts(round_index)

    def participants(self, round_index: int, sources: tuple[str, ...]) -> tuple[str, ...]:
        """The sources of a round: all under protocol I, else a random subset."""
        if self.sources_rest(round_index):
            return ()
        if self.config.protocol == "I":
            return sources
        random = np.random.default_rng([self.config.seed, round_index])
        size = min(self.config.subset_size or random.integers(1, len(sources) + 1), len(sources))
        return tuple(sources[index] for index in sorted(random.choice(len(sources), size, replace=False)))

    def due(self, round_index: int) -> set[str]:
        """The parts that it is time to average. After the warm-up, the classifier has the protocol's own interval."""
        done = round_index + 1
        interval = max(1, STEPS_BETWEEN_AVERAGES // self.source_steps)
        extractor = classifier = done % interval == 0 or done in (self.warmup_rounds, self.rounds)
        if self.aligns(round_index):
            interval = self.config.classifier_interval if self.config.protocol == "III" else 1
            classifier = (done - self.warmup_rounds) % interval == 0 or done == self.rounds
        due = {"extractor": extractor, "projection": extractor, "classifier": classifier}
        return {part for part, is_due in due.items() if is_due}

    def steps(self, round_index: int, taken: int, *, eager: bool) -> int:
        """The steps of a client that has ``taken`` some. An ``eager`` source makes up for the rounds that it missed.

        So does a target that adapts alone. Under II and III a source is meant to sit rounds out.
        """
        steps = self.source_steps
        if self.sources_rest(round_index):
            steps = self.config.local_steps  # The target learns from a bounded sample, however large the sources are.
            due = (round_index - self.warmup_rounds) * steps
        else:
            due = round_index * steps if eager and self.config.protocol == "I" else 0
        return steps + min(max(due - taken, 0), MOST_MADE_UP * steps)

    def learning_rate(self, round_index: int) -> float:
        """Constant for half of each phase, then falling to zero, so that the last round needs no picking."""
        warm = self.warmup_rounds
        start, end = (0, warm) if round_index < warm else (warm, self.rounds)
        return self.config.learning_rate * min(1.0, 2 * (end - round_index) / (end - start))
