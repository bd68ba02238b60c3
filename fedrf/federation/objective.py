"""A source's loss on its labels: the user's own, or the task's."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.errors import InputError
from fedrf.model.network import Model
from fedrf.model.scaling import Regressor

LABEL_SMOOTHING = 0.1

Loss = Callable[[Tensor, Tensor], Tensor]


class BalancedCrossEntropy:
    """The client's own class shares are added to the logits, so the model need not learn them.

    It then treats all classes alike, however rare one is, or absent from this client. Labels are smoothed towards
    those shares, which unlike equal ones leaves the boundary of a rare class in place.
    """

    def __init__(self, prior: Tensor) -> None:
        self.prior = prior
        self._offsets, self._smoothing = prior.log(), LABEL_SMOOTHING * prior

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        # The targets need no gradient, so this form has the fewest kernels, which small batches feel.
        targets = self._smoothing.expand_as(logits).scatter(1, labels[:, None], 1 - LABEL_SMOOTHING, reduce="add")
        return ((logits + self._offsets).log_softmax(1) * targets.div_(-len(logits))).sum()


def plain_loss(model: Model, task: str, own: Loss | None) -> Loss:
    """The loss of outputs and labels, wherever ``BalancedCrossEntropy`` does not apply."""
    if isinstance(own, nn.Module):
        own = copy.deepcopy(own).to(model.device)  # It may hold the classes' weights.

    def users(outputs: Tensor, labels: Tensor) -> Tensor:
        assert own is not None
        outputs = outputs.float() if isinstance(model.classifier, Regressor) else outputs
        is_real = labels.is_floating_point() or task != "classification"
        value = own(outputs, labels.to(outputs.dtype) if is_real else labels)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise InputError(f"loss must return one number as a tensor, such as a mean, not {found}.")
        return value.reshape(()).float()

    def squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
        """Under our head it is in the labels' deviations, so that one weight of the MMD suits every unit."""
        errors = outputs - labels.to(outputs.dtype).reshape(outputs.shape)
        if isinstance(model.classifier, Regressor):
            errors = errors / model.classifier.deviation
        return errors.square().mean().float()

    def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        """NaN marks a label that this source does not record."""
        labels = labels.to(logits.dtype).reshape(logits.shape)
        return F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), (~labels.isnan()).to(logits)).float()

    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        """With a class for each position, as in segmentation, or with probabilities for labels."""
        return F.cross_entropy(logits, labels if labels.is_floating_point() else labels.to(torch.int64)).float()

    by_task = {"classification": cross_entropy, "regression": squared_error, "multilabel": binary_cross_entropy}
    return by_task[task] if own is None else users
