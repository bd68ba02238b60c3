"""Which runs make up each part of the benchmark."""

from pathlib import Path
from typing import Any

from bench.tables.baselines import BASELINES
from bench.tables.data import FOLDERS, LABELS, client_names
from bench.tables.pooled import POOLED
from bench.tables.runs import Run
from fedrf.config import ONE_ROUND

Variant = dict[str, Any]

SOURCE_ONLY: Variant = {"method": "source-only"}
ADAPT: Variant = {"method": "fedrf-adapt"}
PLUS: Variant = {"method": "fedrf-plus"}
UNDER_III = [ADAPT | {"protocol": "III"}, {"method": "fedrf-tca", "protocol": "III"}]
FREQUENCIES = (16, 64, 256, 512, 1024, 4096)
LOSSES = (0.0, 0.25, 0.5, 0.75)
SEEDS = 3

_SKEWED = [SOURCE_ONLY | {"skewed": True}, ADAPT | {"skewed": True}, PLUS | {"skewed": True}]
_HALF_LOST = [ADAPT | {"message_loss": 0.5}, PLUS | {"message_loss": 0.5}]
_BASELINES = [{"method": name} for name in BASELINES]
_ONE_ROUND: list[Variant] = [{"method": name} for name in (ONE_ROUND, *POOLED)]
_ONE_ROUND_SKEWED = [each | {"skewed": True} for each in _ONE_ROUND]
_ON_PEOPLE = [SOURCE_ONLY, ADAPT, PLUS, _ONE_ROUND[0], *_SKEWED, _ONE_ROUND_SKEWED[0]]

# For each part: the data, whether one seed will do, and the variants.
PARTS: dict[str, list[tuple[str, bool, list[Variant]]]] = {
    "methods": [
        ("resnet50", False, [SOURCE_ONLY, ADAPT, PLUS, ADAPT | {"protocol": "II"}, *UNDER_III]),
        ("surf", False, [SOURCE_ONLY, ADAPT, PLUS]),
        ("gas", True, [SOURCE_ONLY, PLUS]),
        ("digits", True, [SOURCE_ONLY, ADAPT, PLUS, *UNDER_III]),
    ],
    "one-round": [
        ("resnet50", True, _ONE_ROUND + _ONE_ROUND_SKEWED),
        ("surf", True, _ONE_ROUND + _ONE_ROUND_SKEWED),
        ("gas", True, _ONE_ROUND),
    ],
    "people": [(data, True, _ON_PEOPLE) for data in ("isolet", "activities-wide", "activities-table")],
    "cuts": [(data, True, [SOURCE_ONLY, PLUS, *_ONE_ROUND]) for data in LABELS],
    "skew": [("resnet50", False, _SKEWED), ("surf", False, _SKEWED)],
    "baselines": [("resnet50", False, _BASELINES), ("surf", False, _BASELINES), ("digits", True, _BASELINES)],
    "frequencies": [("surf", True, [each | {"num_frequencies": n} for each in (ADAPT, PLUS) for n in FREQUENCIES])],
    "lost": [
        ("resnet50", False, _HALF_LOST),
        ("surf", False, _HALF_LOST),
        ("digits", True, _HALF_LOST),
        ("surf", True, [each | {"message_loss": share} for each in (ADAPT, PLUS) for share in LOSSES]),
    ],
}


def planned_runs(root: Path, parts: list[str]) -> list[Run]:
    """The runs of these parts, on the data sets that are there, with those that can share a warm-up side by side."""
    runs = [
        Run(data, target, seed, **variant)
        for part in parts
        for data, one_seed, variants in PARTS[part]
        for seed in range(1 if one_seed else SEEDS)
        for target in client_names(root, data)
        for variant in variants
    ]
    return sorted(runs, key=lambda run: (list(FOLDERS).index(run.data), run.seed, run.target))
