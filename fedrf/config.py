"""The settings of a run. This module imports no torch, so that ``--help`` is quick."""

import math
import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from fedrf.errors import InputError

# Each method that trains in rounds, with its module and class in ``fedrf.methods``.
METHODS = {
    "fedrf-plus": "plus:FedRFPlus",
    "fedrf-adapt": "adapt:FedRFAdapt",
    "fedrf-tca": "tca:FedRFTCA",
    "source-only": "source_only:SourceOnly",
}
ONE_ROUND = "fedrf-once"  # It has no rounds of gradient steps, and so is no ``Method``: see ``fedrf.once``.
NO_ADAPTATION = "source-only"
REHEARSED = (NO_ADAPTATION, "fedrf-adapt", "fedrf-plus", ONE_ROUND)  # What ``fedrf rehearse`` compares by default.
SMALLEST_GROUP = 20  # No sketch or moment of fewer distinct rows leaves a client; see docs/privacy.md.
PRIORS = ("equal", "sources", "estimated")
PROTOCOLS = ("I", "II", "III")
TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", tuple: "a list of names"}
_BOUNDS: dict[str, Any] = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def setting(default: Any, help: str, **limits: Any) -> Any:
    """A field with its help text and its limits: ``choices``, ``at_least``, ``above``, ``at_most`` or ``below``."""
    return field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Fields that are checked against their types and limits, and that the command line offers as flags.

    Files from before a field existed are read with its default, so that default must be the old behaviour.
    """

    def __post_init__(self) -> None:
        for each in fields(self):
            value: Any = getattr(self, each.name)
            kind, limits = type(each.default), each.metadata
            if kind is float and type(value) is int:
                value = float(value)
            elif kind is tuple and isinstance(value, str | list | tuple):
                names = [value] if isinstance(value, str) else list(value)
                value = tuple(sorted(set(names))) if all(isinstance(name, str) for name in names) else names
            object.__setattr__(self, each.name, value)
            if type(value) is not kind:
                wanted = TYPE_NAMES[kind]
            elif isinstance(value, float) and not math.isfinite(value):
                wanted = "finite"
            elif "choices" in limits and value not in limits["choices"]:
                wanted = "one of " + ", ".join(limits["choices"])
            elif broken := [
                name for name, holds in _BOUNDS.items() if name in limits and not holds(value, limits[name])
            ]:
                wanted = f"{broken[0].replace('_', ' ')} {limits[broken[0]]}"
            else:
                continue
            raise ValueError(f"{each.name} must be {wanted}, not {value!r}.")

    @classmethod
    def check_unchanged(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Refuse to resume with other settings, naming each."""
        changes = [
            f"{name.replace('_', '-')} was {value!r} and is now {given.get(name)!r}"
            for name, value in (asdict(cls()) | dict(saved)).items()
            if given.get(name) != value
        ]
        if changes:
            raise InputError(f"Cannot resume: {'; '.join(changes)}. Repeat the first settings, or pass another --out.")


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """Everything that decides a run, besides its data. It is frozen, and takes its fields as keywords.

    Each field is also a flag of ``fedrf train``: ``local_steps`` is ``--local-steps``.

    Raises:
        ValueError: If a field has the wrong type, or lies outside its limits.

    Examples:
        >>> Config(method="fedrf-adapt", rounds=100).local_steps
        10
    """

    method: str = setting("fedrf-plus", "how to adapt to the target", choices=(*METHODS, ONE_ROUND))
    task: str = setting(
        "classification",
        "what the label is: a class, a number, or any of several labels",
        choices=("classification", "regression", "multilabel"),
    )
    adapt: str = setting("auto", "never: the method's model as the sources alone make it", choices=("auto", "never"))
    target_labels: str = setting(
        "score", "whether the target's labels only score the model, or train it too", choices=("score", "train")
    )
    protocol: str = setting(
        "I",
        "I: every source, every round; II: a random subset of the sources; III: II, averaging the classifier rarely "
        "while the sources align",
        choices=PROTOCOLS,
    )
    rounds: int = setting(40, "rounds of messages, the warm-up included", at_least=1)
    local_steps: int = setting(10, "optimiser steps that a client takes in a round", at_least=1)
    epochs: float = setting(
        0.0,
        "passes over the largest source, which set the sources' steps in a round; 0 lets the default steps grow to "
        "one pass",
        at_least=0,
        at_most=10**6,
    )
    warmup: float = setting(0.75, "share of the rounds that train on the sources' labels alone", at_least=0, below=1)
    classifier_interval: int = setting(100, "T_C: rounds between averages of the classifier under III", at_least=1)
    subset_size: int = setting(0, "sources in a round under II and III; 0 draws the size anew each round", at_least=0)
    message_loss: float = setting(0.0, "share of the messages to drop, to try out a bad network", at_least=0, below=1)
    batch_size: int = setting(64, "rows in a step", at_least=2)
    learning_rate: float = setting(3e-3, "Adam's largest step size", above=0)
    feature_dim: int = setting(128, "width of the features that are sketched and classified", at_least=2, at_most=8192)
    wide_columns: int = setting(
        256, "from this many columns, a row is one feature vector for a linear extractor, not a table's", at_least=1
    )
    weight_cap: int = setting(200, "rows beyond which a client gains no weight in averages; 0 for no cap", at_least=0)
    num_frequencies: int = setting(512, "N: a sketch holds 2N numbers", at_least=1, at_most=65536)
    mmd_weight: float = setting(1.0, "λ: the weight of RF-MMD in the loss", at_least=0)
    holdout: float = setting(
        0.0, "share of each source's rows to keep out of training and score", at_least=0, at_most=0.5
    )
    backbone: str = setting(
        "small-cnn", "for images: small-cnn, a torchvision model or timm/NAME; for series: series-cnn"
    )
    finetune: bool = setting(False, "train the last stage of a pretrained backbone too")
    seed: int = setting(0, "seed of every random choice", at_least=0, below=2**32)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.holdout and self.method == ONE_ROUND:
            raise ValueError(f"{ONE_ROUND} sums over all rows, so it takes no holdout. It leaves whole sources out.")

    def target_choices(self) -> dict[str, str]:
        """What the target of ``fedrf-once`` decides alone, after the summaries have come."""
        return {"adapt": self.adapt, "target_labels": self.target_labels}

    def shared(self) -> dict[str, Any]:
        """What all sites and all attempts of a run have in common. Each picks its own device."""
        return asdict(self) | {"device": None}
