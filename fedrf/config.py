"""The settings of a run. This module imports no torch, so that ``--help`` is quick."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

METHODS = ("fedrf-plus", "fedrf-adapt", "fedrf-tca", "source-only")
PROTOCOLS = ("I", "II", "III")


def _setting(default: Any, help: str, **limits: Any) -> Any:
    """A field with its help text and its limits: ``choices``, ``least``, ``above``, ``most`` or ``below``."""
    return field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that decides a run, besides its data. Every field is a str, int, float or bool."""

    method: str = _setting("fedrf-plus", "how to adapt to the target", choices=METHODS)
    protocol: str = _setting(
        "I",
        "I: every source, every round; II: a random subset of the sources; III: II, averaging the classifier rarely",
        choices=PROTOCOLS,
    )
    rounds: int = _setting(40, "rounds of messages, the warm-up included", least=1)
    local_steps: int = _setting(10, "optimiser steps that a client takes in a round", least=1)
    warmup: float = _setting(0.75, "share of the rounds that train on the sources' labels alone", least=0, below=1)
    classifier_interval: int = _setting(100, "T_C: rounds between averages of the classifier under III", least=1)
    subset_size: int = _setting(0, "sources in a round under II and III; 0 draws the size anew each round", least=0)
    message_loss: float = _setting(0.0, "share of the messages to drop, to try out a bad network", least=0, below=1)
    batch_size: int = _setting(64, "rows in a step", least=2)
    learning_rate: float = _setting(3e-3, "Adam's largest step size", above=0)
    feature_dim: int = _setting(128, "width of the features that are sketched and classified", least=2, most=8192)
    num_frequencies: int = _setting(512, "N: a sketch holds 2N numbers", least=1, most=65536)
    mmd_weight: float = _setting(1.0, "λ: the weight of RF-MMD in the loss", least=0)
    holdout: float = _setting(0.0, "share of each source's rows to keep out of training and score", least=0, most=0.5)
    backbone: str = _setting("small-cnn", "for images: small-cnn, a torchvision model or timm/NAME")
    finetune: bool = _setting(False, "train the last stage of a pretrained backbone too")
    seed: int = _setting(0, "seed of every random choice", least=0, below=2**32)
    device: str = _setting("auto", "auto, cpu, cuda or cuda:N")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, kind, limits = getattr(self, setting.name), type(setting.default), setting.metadata
            if kind is float and type(value) is int:
                object.__setattr__(self, setting.name, value := float(value))
            if type(value) is not kind:
                wanted = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}[kind]
            elif isinstance(value, float) and not math.isfinite(value):
                wanted = "finite"
            elif "choices" in limits and value not in limits["choices"]:
                wanted = "one of " + ", ".join(limits["choices"])
            elif "least" in limits and value < limits["least"]:
                wanted = f"at least {limits['least']}"
            elif "above" in limits and value <= limits["above"]:
                wanted = f"above {limits['above']}"
            elif "most" in limits and value > limits["most"]:
                wanted = f"at most {limits['most']}"
            elif "below" in limits and value >= limits["below"]:
                wanted = f"below {limits['below']}"
            else:
                continue
            raise ValueError(f"{setting.name} must be {wanted}, not {value!r}.")
