"""Features of any shape as one row for each sample, which is what a sketch needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedrf.data.batches import Keywords
from fedrf.errors import InputError

_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)


class Pooling(NamedTuple):
    """Rows are ``width`` wide. They are means over positions, with the channels on ``axis``; with 0, flattened."""

    width: int
    axis: int = 0

    def __call__(self, features: Tensor, x: Tensor | Keywords) -> Tensor:
        """In float32. Padding does not count where the batch ``x`` has an ``attention_mask``."""
        rows = features.float()
        if rows.ndim <= 2 or not self.axis:
            rows = rows.flatten(1) if rows.ndim > 1 else rows[:, None]
        else:
            rows = rows.movedim(self.axis, 1).flatten(2)
            mask = x.values.get("attention_mask") if isinstance(x, Keywords) else None
            if mask is not None and mask.shape == rows.shape[::2]:
                kept = (mask != 0)[:, None]
                rows = rows.where(kept, 0).sum(2) / kept.sum(2).clamp(min=1)
            else:
                rows = rows.mean(2)
        if rows.shape[1] != self.width:
            raise InputError(
                f"The extractor gave features of shape {tuple(features.shape[1:])}, which do not make rows of "
                f"{self.width} numbers as its first did. Have it pool them to (batch, width)."
            )
        return rows


def call(network: nn.Module, x: Tensor | Keywords) -> Tensor:
    """The features of the user's network. Those of a Hugging Face encoder are its last hidden state."""
    keywords = dict(x.values) if isinstance(x, Keywords) else {"": x}
    first = [keywords.pop("")] if "" in keywords else []
    features = network(*first, **keywords)
    if isinstance(features, Mapping) and "last_hidden_state" in features:
        features = features["last_hidden_state"]
    if not isinstance(features, Tensor):
        raise TypeError(f"it returned a {type(features).__name__}")
    return features


@torch.no_grad()
def find_pooling(network: nn.Module, batches: Sequence[Tensor | Keywords], *, averages: bool) -> Pooling:
    """Try the network on these batches. Unless it ``averages``, the features are flattened.

    Channels are on the second axis or on the last: on the one that keeps its size from batch to batch, or else that
    has the width of the last layer with weights.
    """
    last_layers: list[tuple[int, int]] = []

    def watch(layer: nn.Module, _: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor) and output.ndim > 1:
            axis = -1 if isinstance(layer, _CHANNELS_LAST) else 1
            last_layers.append((axis, output.shape[axis]))

    layers = [each for each in network.modules() if averages and list(each.parameters(recurse=False))]
    hooks = [each.register_forward_hook(watch) for each in layers if not isinstance(each, torch.jit.ScriptModule)]
    try:
        shapes = [call(network, x).shape for x in batches]
    finally:
        for hook in hooks:
            hook.remove()
    shape = shapes[-1]
    if shape[:1] != batches[-1].shape[:1]:
        raise TypeError(f"it gave the shape {tuple(shape)} for {len(batches[-1])} samples, which must come first")
    if len(shape) <= 2 or not averages:
        return Pooling(shape[1:].numel())
    usual, width = last_layers[-1] if last_layers else (1, 0)

    def evidence(axis: int) -> tuple[bool, ...]:
        return len({each[axis] for each in shapes}) == 1, shape[axis] == width, axis == usual

    axis = max((1, -1), key=evidence)
    return Pooling(shape[axis], axis)
