"""Launching the random-feature loss of one set. Its rows go through the sketch's own kernels, a chunk at a time."""

import torch
from torch import Tensor

from ..._runtime.scratch import ROW_ALIGNMENT, kept_bytes
from .. import configs, launch
from ..launch import cdiv
from . import means
from .call import ONE_PROGRAM, Call


class _Chunks:
    """The pooled rows as operands. A single chunk is made once, for all passes."""

    def __init__(self, call: Call) -> None:
        self.call = call
        data, configuration, count = call.data, call.configuration, call.configuration.frequencies
        assert data.omega is not None
        # The plain loss needs only the difference of the two sketches: one sketch, and a sine less for each phase.
        self.signed = data.x_labels is None and not configuration.unbiased and not call.needs_factors
        whole = self.signed and data.x_weights is None and data.y_weights is None and configuration.mix == "sides"
        self.form = "whole" if whole else "signed" if self.signed else "by group"
        self.columns = 1 if self.signed else 2 * data.classes
        self.normaliser = count**-0.5 / (call.n * call.m if whole else 1)
        self.shape = configs.shape(call.rows, configuration.dim, data.x.dtype, data.omega.dtype, self.columns)
        width = self.shape.width
        self.omega, self.scale = data.omega, call.floats(count)
        if not launch.is_plane(data.omega, width):
            self.omega = launch.planes(data.omega, None, width, False, call.run)
        call.run(means.scale_kernel, (cdiv(count, 1024),), data.tail, call.sigmas, self.scale, count, call.bands)

        self.wide = not configs.is_fused(self.shape)
        partial_sums = configs.samples_as_rows(self.shape) * self.columns * count // 8
        backward = count if self.wide else width * configs.fused_parts(count, torch.float32)
        row_bytes = 4 * (width + self.columns + backward) + partial_sums
        self.step = max(1, min(kept_bytes() // row_bytes, 2**30 // width) // ROW_ALIGNMENT) * ROW_ALIGNMENT
        self.starts = range(0, call.rows, self.step)
        self._only = self._make(0) if call.rows <= self.step else None
        if self._only is None:
            call.run.give_up()

    def _make(self, first: int) -> launch.Operands:
        call, shape, size = self.call, self.shape, min(self.step, self.call.rows - first)
        planes = call.planes(first, size, shape.width, call.data.x.dtype == torch.float32, shape.x_split).planes
        weights = call.columns(first, size, self.form, self.columns)[0]
        return launch.Operands(size, planes, self.omega, weights, self.scale, self.normaliser, shape, call.run)

    def at(self, first: int) -> launch.Operands:
        return self._only or self._make(first)

    def part(self, tensor: Tensor, first: int) -> Tensor:
        return tensor if self._only else tensor[first : first + self.step]

    def sums(self, moment: bool) -> Tensor:
        """``(columns, 2N)`` in float64."""
        total = self.call.table.new_empty((self.columns, 2 * self.call.configuration.frequencies))
        for first in self.starts:
            launch.add_parts(self.at(first).sums(moment=moment), total, first > 0, self.call.run)
        return total


def _add_rows_gradients(call: Call, chunks: _Chunks, grad: Tensor, polar: Tensor | None) -> None:
    """Both sides' in one tensor, in the place of x's."""
    dim = call.configuration.dim
    x_moves, y_moves = call.configuration.needs.x, call.configuration.needs.y
    pooled = call.floats((call.rows, dim))
    for first in chunks.starts:
        if (x_moves and first < call.n) or (y_moves and first + chunks.step > call.n):
            some, out = chunks.at(first), chunks.part(pooled, first)
            if chunks.wide:
                some.product(some.slopes(grad), out)
            else:
                some.x_grad(grad if polar is None else polar, out)
    call.gradients[0] = pooled
    if call.configuration.scale_free:
        call.remove_scaling(pooled, pooled[call.n :] if y_moves else None)


def _sigmas_gradient(call: Call, chunks: _Chunks, grad: Tensor) -> Tensor:
    moments, result = chunks.sums(moment=True), call.table.new_empty(call.bands)
    sizes = (chunks.columns, call.configuration.frequencies, call.bands)
    call.run(
        means.sigmas_kernel, (call.bands,), moments, grad, chunks.scale, call.sigmas, result, *sizes, **ONE_PROGRAM
    )
    return result


def solve(call: Call) -> None:
    configuration, chunks = call.configuration, _Chunks(call)
    count, moves = configuration.frequencies, configuration.needs.x or configuration.needs.y
    sums, grad = chunks.sums(moment=False), call.floats((chunks.columns, 2 * count))
    polar = call.floats(2 * count) if chunks.signed and moves and not chunks.wide else None
    tensors = (sums, call.table, call.value, grad)
    if chunks.signed:
        call.run(means.difference_kernel, (1,), *tensors, polar, count, **ONE_PROGRAM)
    else:
        sizes = (call.data.classes, count, configuration.mix == "groups")
        call.run(means.means_kernel, (1,), *tensors, *sizes, **ONE_PROGRAM)

    if moves:
        _add_rows_gradients(call, chunks, grad, polar)
    if call.needs_factors:
        by_weight = call.floats((call.rows, chunks.columns))
        for first in chunks.starts:
            chunks.at(first).weights_grad(grad, chunks.part(by_weight, first))
        call.add_factor_gradients(by_weight, "derivatives", call.rows)
    if configuration.needs.sigmas:
        call.gradients[6] = _sigmas_gradient(call, chunks, grad)
