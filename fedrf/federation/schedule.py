"""What happens in which round: the slides' protocols, and the learning rate."""

import numpy as np

from fedrf.federation.method import Method

STEPS_BETWEEN_AVERAGES = 10  # Averaging a whole model after every single step would cost traffic and gain nothing.
MOST_MADE_UP = 3  # A client makes up at most this many missed rounds at once, or its own reply would be late.


class Schedule:
    """A pure function of the settings, so that every site and every resumed run agrees on it."""

    def __init__(self, method: Method) -> None:
        self.method, self.config, self.rounds = method, method.config, method.rounds
        # The warm-up trains on cross-entropy alone, and at least one round follows it.
        self.warmup_rounds = min(round(self.config.warmup * self.rounds), self.rounds - 1)

    def adapts(self, round_index: int) -> bool:
        return round_index >= self.warmup_rounds and self.method.adapts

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
        interval = max(1, STEPS_BETWEEN_AVERAGES // self.config.local_steps)
        extractor = classifier = done % interval == 0 or done in (self.warmup_rounds, self.rounds)
        if self.adapts(round_index):
            interval = self.config.classifier_interval if self.config.protocol == "III" else 1
            classifier = (done - self.warmup_rounds) % interval == 0 or done == self.rounds
        return {*["extractor", "projection"] * extractor, *["classifier"] * classifier}

    def steps(self, round_index: int, taken: int, *, eager: bool) -> int:
        """The steps of a client that has ``taken`` some. An ``eager`` source makes up for the rounds that it missed.

        So does a target that adapts alone. Under II and III a source is meant to sit rounds out.
        """
        steps = self.config.local_steps
        if self.sources_rest(round_index):
            due = (round_index - self.warmup_rounds) * steps
        else:
            due = round_index * steps if eager and self.config.protocol == "I" else 0
        return steps + min(max(due - taken, 0), MOST_MADE_UP * steps)

    def learning_rate(self, round_index: int) -> float:
        """Constant for half of each phase, then falling to zero, so that the last round needs no picking."""
        warm = self.warmup_rounds
        start, end = (0, warm) if round_index < warm else (warm, self.rounds)
        return self.config.learning_rate * min(1.0, 2 * (end - round_index) / (end - start))
