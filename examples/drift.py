"""A drift check: each day's readings are tested against a reference period, and an alarm names its cause."""

import torch
from torch import Tensor

import fedrf_kernels as fk


def readings(day: int, rows: int) -> Tensor:
    values = torch.randn(rows, 16)
    values[:, 3] *= 2 if day >= 7 else 1  # From day 7, one sensor is noisier.
    return values


torch.manual_seed(0)
detector = fk.DriftDetector(readings(0, 600), level=0.01)

alarms = {}
for day in range(1, 10):
    result = detector.test(readings(day, 200))
    print(f"day {day}: p = {result.p_value:.3f}")
    if result.drift:
        alarms[day] = int(result.column_scores.argmax())
        print(f"  drift, most of all in sensor {alarms[day]}; see rows {result.row_scores.topk(3).indices.tolist()}")
