"""``fedrf inspect``."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

import fedrf_kernels as fk
from fedrf import storage
from fedrf.cli.output import say
from fedrf.compare.distances import is_sketch, load_sketch
from fedrf.compare.space import Space
from fedrf.config import SMALLEST_GROUP
from fedrf.errors import InputError
from fedrf.once import invitation, summary, words
from fedrf.report.facts import bytes_text


def inspect(arguments: Namespace) -> None:
    path = arguments.file
    content = path.read_bytes()
    kind, version = ("sketch", 0) if is_sketch(path) else storage.kind_of(content, path)
    if kind == invitation.FORMAT.kind:
        invited = invitation.Invitation.decode(content, path)
        state, lines = invited.state(), list(words.of_invitation(invited, version))
    elif kind == summary.FORMAT.kind:
        summed = summary.Summary.decode(content, path)
        state, lines = summed.state(), list(words.of_summary(summed, path))
    elif kind == "sketch":
        state, lines = _of_sketch(path)
    else:
        raise InputError(f"{path} is a fedrf {kind}, and only an invitation, a summary or a sketch can be inspected.")
    if getattr(arguments, "json", False):
        print(json.dumps({"kind": kind, **state}, default=Tensor.tolist))
        return
    say(*lines, f"The file has {bytes_text(len(content))}, and the SHA-256 {storage.fingerprint(path)['sha256']}.")


def _of_sketch(path: Path) -> tuple[dict[str, Any], list[str]]:
    sketch = load_sketch(path).sketch
    space = Space.of(sketch, path)
    others = {key: text for key, text in sketch.metadata.items() if key != Space.KEY}
    state = {"rows": sketch.count, "mean": sketch.mean, "noise_variance": sketch.noise_variance, "metadata": others}
    lines = [
        f"A sketch of exactly {sketch.count:,} rows: their mean of {len(sketch.mean):,} random Fourier features.",
        f"Its features are {sketch.features!r}.",
        *_guarantee(sketch),
        *(_of_space(space) if space else ()),
        *(f"Its metadata {words.whole(key)} is {words.whole(text)}." for key, text in others.items()),
    ]
    return state | {"space": space and asdict(space)}, lines


def _guarantee(sketch: fk.Sketch) -> Iterator[str]:
    noise = f"Each number has noise with a standard deviation of {sketch.noise_variance**0.5:.3g}."
    if not sketch.noise_variance:
        yield "It has NO privacy guarantee. Whoever knows a row may be able to tell whether it is among these."
        if sketch.count < SMALLEST_GROUP or sketch.count * sketch.features.dim <= len(sketch.mean):
            yield "Take care: it has so few rows that they can be rebuilt from it."
    elif sketch._is_from_earlier_release:
        yield (
            f"{noise} Take care: an earlier release wrote it, and the guarantee may not hold for the whole file. One "
            "row could move its centre, or change how all others were read (the decimal mark, an image's bit depth). "
            "Its names of columns may be the first row of a file without a header, or show libsvm's largest index."
        )
    else:
        yield f"It is differentially private for the replacement of one row. {noise}"


def _of_space(space: Space) -> Iterator[str]:
    yield "Its rows are images." if space.numbers is None else f"Columns of numbers: {words.all_of(space.numbers)}."
    for name, values in space.categories.items():
        yield f"  {words.whole(name)}: categories {words.all_of(values)}"
    if space.mean is not None:
        yield "It holds each column's mean and variance in the data that the kernel was fitted to. --json lists them."
    if space.fitted_to:
        yield f"It holds {len(space.fitted_to)} entries, without noise, of the sketch of that data."
