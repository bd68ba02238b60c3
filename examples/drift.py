"""A drift check on a stream: each day's sketch is compared with that of a reference period, and no row is kept."""

import torch
from torch import Tensor

import fedrf_kernels as fk


def batch(day: int) -> Tensor:
    rows = torch.randn(1000, 16)
    rows[:, 3] *= 1.3 if day >= 7 else 1  # From day 7, one sensor is noisier.
    return rows


def sketch_of(day: int) -> fk.Sketch:
    sketch = fk.Sketch(features)
    for _ in range(10):
        sketch.update(batch(day))
    return sketch


torch.manual_seed(0)
features = fk.RandomFeatures(16, bandwidth=fk.median_bandwidth(batch(0)))
reference = sketch_of(0).merge(sketch_of(0))
# Days known to be ordinary show how far apart sketches lie by chance.
threshold = 2 * max(sketch_of(0).distance(reference) for _ in range(5))

alarms = []
for day in range(1, 10):
    distance = sketch_of(day).distance(reference)
    print(f"day {day}: MMD {distance:.1e}{'  drift' if distance > threshold else ''}")
    if distance > threshold:
        alarms.append(day)
