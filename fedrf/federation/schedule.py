"""What happens in which round: the slides' protocols, and the learning rate."""

from dataclasses import dataclass

import numpy as np

from fedrf.config import Config

STEPS_BETWEEN_AVERAGES = 10  # Averaging a whole model after every single step would cost traffic and gain nothing.
MOST_MADE_UP = 3  # In rounds, at a time, so that the reply is not late in its turn.


@dataclass(frozen=True)
class Schedule:
    """A pure function of the settings, so that every site and every resumed run agrees on it."""

    config: Config

    @property
    def warmup_rounds(self) -> int:
        """Rounds of cross-entropy alone, the same for every method. At least one round follows them."""
        return min(round(self.config.warmup * self.config.rounds), self.config.rounds - 1)

    def adapts(self, round_index: int) -> bool:
        return round_index >= self.warmup_rounds and self.config.method != "source-only"

    def sources_rest(self, round_index: int) -> bool:
        """Under ``fedrf-plus`` the target adapts alone, so that nothing about it can spoil the sources' model."""
        return self.config.method == "fedrf-plus" and self.adapts(round_index)

    def participants(self, round_index: int, sources: tuple[str, ...]) -> tuple[str, ...]:
        """The sources of a round: all under protocol I, else a random subset."""
        if self.sources_rest(round_index):
            return ()
        if self.config.protocol == "I":
            return sources
        random = np.random.default_rng([self.config.seed, round_index])
        size = min(self.config.subset_size or random.integers(1, len(sources) + 1), len(sources))
        return tuple(sources[index] for index in sorted(random.choice(len(sources), size, replace=False)))

    def averages_extractor(self, round_index: int) -> bool:
        done = round_index + 1
        interval = max(1, STEPS_BETWEEN_AVERAGES // self.config.local_steps)
        return done % interval == 0 or done in (self.warmup_rounds, self.config.rounds)

    def averages_classifier(self, round_index: int) -> bool:
        """With the extractor in the warm-up. Then every round, or every T_C under III, and always in the last."""
        if not self.adapts(round_index):
            return self.averages_extractor(round_index)
        done = round_index + 1
        interval = self.config.classifier_interval if self.config.protocol == "III" else 1
        return (done - self.warmup_rounds) % interval == 0 or done == self.config.rounds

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
        start, end = (0, warm) if round_index < warm else (warm, self.config.rounds)
        return self.config.learning_rate * min(1.0, 2 * (end - round_index) / (end - start))
