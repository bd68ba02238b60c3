"""``fit`` first tries the user's parts on a few rows of each client, to learn what the model must look like."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from fedrf.config import ONE_ROUND, Config
from fedrf.data.batches import Keywords
from fedrf.data.dataset_rows import first_batches
from fedrf.data.loaders import LoaderRows
from fedrf.data.rows import Rows
from fedrf.errors import InputError, listing
from fedrf.model.layers import Cast, own_copy, real_dtype
from fedrf.model.network import check_shape, trying_extractor
from fedrf.model.parts import OwnParts
from fedrf.model.pooling import Pooling, call, find_pooling

_SHAPES_TRIED = 3


class Preview(NamedTuple):
    """What one client's first batches show. It holds no value of theirs, and ranks send it to each other.

    Attributes:
        shapes: Those of its samples.
        may_vary: Whether its batches come from code that may give each another length.
        flattened: The ``Pooling`` of the extractor's features, and ``averaged`` the other choice.
        outputs: The shape of the head's outputs for one sample.
        labels: The shape of one label, if it has any.
    """

    shapes: list[tuple[int, ...]]
    may_vary: bool
    flattened: tuple[int, int] | None
    averaged: tuple[int, int] | None
    outputs: tuple[int, ...] | None
    labels: tuple[int, ...] | None
    has_real_labels: bool


class Agreement(NamedTuple):
    """What follows from all the previews. ``outputs`` is 0 where the sources' labels decide it."""

    own: OwnParts
    shape: tuple[int, ...]
    varies: bool
    outputs: int


def look_at(rows: Mapping[str, Rows], own: OwnParts, config: Config) -> tuple[dict[str, Preview], OwnParts]:
    """Each client's preview, and the parts with copies of their modules, in which lazy layers have found their size."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        extractor, head = (None if each is None else own_copy(each).eval() for each in (own.extractor, own.head))
        own = replace(own, extractor=extractor, head=head)
        return {name: _preview(name, each, own, config) for name, each in rows.items()}, own


@torch.no_grad()
def _preview(name: str, rows: Rows, own: OwnParts, config: Config) -> Preview:
    batches = first_batches(rows)
    by_shape = {tuple(batch.x.shape[1:]): batch.x for batch in batches}
    first, y = batches[0].x, batches[0].y
    if isinstance(first, Keywords) and config.method == ONE_ROUND:
        raise InputError(
            f"{ONE_ROUND} passes one tensor to the extractor, but {name} has {listing(first.values)}. "
            "Give it their features, or choose another method."
        )
    flattened = averaged = outputs = None
    features = torch.zeros(2, config.feature_dim)
    if own.extractor is not None and config.method != ONE_ROUND:
        cast = Cast(real_dtype(own.extractor))
        tried = [cast(x[:2].to("cpu")) for x in list(by_shape.values())[:_SHAPES_TRIED]]
        with trying_extractor(f"samples of shape {tuple(first.shape[1:])}, the samples of {name},"):
            features = call(own.extractor, tried[0])
            flattened = Pooling(features.shape[1:].numel())
            averaged = find_pooling(own.extractor, tried, averages=True)
    if own.head is not None:
        outputs = _outputs_of(own.head, features)
    may_vary = isinstance(first, Keywords) or (isinstance(rows, LoaderRows) and rows.collates_itself)
    labels = None if y is None else tuple(y.shape[1:])
    return Preview(
        list(by_shape), may_vary, flattened, averaged, outputs, labels, y is not None and y.is_floating_point()
    )


def _outputs_of(head: nn.Module, features: torch.Tensor) -> tuple[int, ...]:
    try:
        outputs = head(features)
    except (RuntimeError, TypeError, IndexError) as error:
        raise InputError(f"The head must take features of shape {tuple(features.shape[1:])}, but: {error}") from error
    if not isinstance(outputs, torch.Tensor) or outputs.shape[:1] != features.shape[:1]:
        raise InputError("The head must return one tensor, with a row for each sample.")
    return tuple(outputs.shape[1:])


def agree(previews: Mapping[str, Preview], target: str, own: OwnParts, config: Config, classes: int = 0) -> Agreement:
    """Every rank comes to the same result. ``classes`` is the user's ``num_classes``."""
    ours = previews[target]
    shape = ours.shapes[0]
    varies = False
    if ours.flattened is None:
        _check_shapes(previews, shape)
        if own.extractor is None:
            check_shape(shape, config)
    else:
        shapes = {each for preview in previews.values() for each in preview.shapes}
        varies = len(shapes) > 1 or any(each.may_vary for each in previews.values())
        own = replace(own, pooling=_pooling(previews, target, averages=varies or own.head is not None))
    source = next((previews[name] for name in sorted(previews) if name != target), ours)
    own = replace(own, free_labels=_are_free(source, own, config.task))
    outputs = 0
    if own.free_labels or config.task == Config.task:
        if source.outputs is not None:
            outputs = source.outputs[0] if source.outputs else 1
        elif own.free_labels:
            outputs = classes or prod(source.labels or ())
    if source.outputs is not None and own.has_classes(config) and (len(source.outputs) != 1 or outputs < 2):
        raise InputError(
            f"The head gives outputs of shape {source.outputs}, and not a logit for each class. "
            "For other outputs, set the task or give a loss."
        )
    return Agreement(own, shape, varies, outputs)


def _check_shapes(previews: Mapping[str, Preview], shape: tuple[int, ...]) -> None:
    for name, preview in previews.items():
        for own in preview.shapes:
            if own != shape:
                raise ValueError(f"{name} has samples of shape {own}, but the target has {shape}.")


def _pooling(previews: Mapping[str, Preview], target: str, *, averages: bool) -> Pooling:
    found = {name: Pooling(*(each.averaged if averages else each.flattened) or (0,)) for name, each in previews.items()}
    for name, pooling in found.items():
        if pooling.width != found[target].width:
            raise ValueError(
                f"{name} has samples of shape {previews[name].shapes[0]}, of which the extractor makes "
                f"{pooling.width} features, but it makes {found[target].width} of the target's."
            )
    return found[target]


def _are_free(source: Preview, own: OwnParts, task: str) -> bool:
    """Whether the labels or the outputs are other than the task's, and a loss is there that can compare them."""
    labels, outputs = source.labels, source.outputs
    if labels is None or (own.loss is None and (outputs is None or not labels)):
        return False
    if task == "regression":
        return prod(labels) != 1 or prod(outputs or ()) != 1
    if task == "multilabel":
        return len(labels) != 1 or outputs not in (None, labels)
    has_logits = outputs is None or (len(outputs) == 1 and outputs[0] > 1)
    return bool(labels) or source.has_real_labels or not has_logits
