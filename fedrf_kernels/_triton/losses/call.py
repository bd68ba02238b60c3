"""What a loss is compiled for, and the steps that both estimators share."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import proofs
from ..._runtime.rows import MEDIAN_ROWS
from .. import configs
from ..launch import cdiv
from ..tape import Recorder
from . import factors, groups, median, pairs, picks, rows, spread, table

TILE = pairs.TILE.value
_FIELDS, _CENTER_SLOTS = table.FIELDS.value, picks.CENTER_SLOTS.value
_FEW_SLOTS = 64  # A batch of small sets takes its medians among no more than these.
# Left to itself, the assembler spills a small kernel's registers, so that more programs could run at once.
ONE_PROGRAM: dict[str, Any] = {"num_warps": 8, "num_stages": 1, "maxnreg": 168}


class Data(NamedTuple):
    """A problem's tensors, contiguous and aligned."""

    x: Tensor
    y: Tensor
    x_weights: Tensor | None
    y_weights: Tensor | None
    x_labels: Tensor | None
    y_labels: Tensor | None
    sigmas: Tensor | None
    y_within: Tensor | None
    omega: Tensor | None
    tail: Tensor | None
    numbers: tuple[float, ...]
    """The bandwidths, if they are neither a tensor nor the median."""
    classes: int


class Needs(NamedTuple):
    """Which inputs get a gradient."""

    x: bool
    y: bool
    x_weights: bool
    y_weights: bool
    x_labels: bool
    y_labels: bool
    sigmas: bool


class Configuration(NamedTuple):
    """All that decides which binaries run."""

    dim: int
    kernel: str
    mix: str
    unbiased: bool
    scale_free: bool
    bands: int
    """0 for the median."""
    frequencies: int
    """0 for the exact loss."""
    soft: tuple[bool, bool]
    group_tile: int
    few_rows: bool
    few_slots: bool
    needs: Needs
    dtypes: tuple[torch.dtype | None, ...]
    """Of the seven inputs in ``Needs``, of y's known pairs and of the value. None for a tensor that is absent."""
    tiles: tuple[object, ...]


def configure(
    data: Data, kernel: str, mix: str, unbiased: bool, scale_free: bool, needs: Needs, dtype: torch.dtype
) -> Configuration:
    shape, random = data.x.shape, data.tail is not None
    count = shape[-2] + data.y.shape[-2]
    x_soft = data.x_labels is not None and data.x_labels.ndim == len(shape)
    y_soft = data.y_labels is not None and data.y_labels.ndim == len(shape)
    return Configuration(
        shape[-1],
        kernel,
        mix,
        unbiased,
        scale_free,
        len(data.numbers) if data.sigmas is None else data.sigmas.shape[-1],
        0 if data.tail is None else data.tail.shape[0],
        (x_soft, y_soft),
        configs.group_tile(2 * data.classes) if random else 0,
        random and count <= configs.FEW_ROWS,
        count <= _FEW_SLOTS and len(shape) == 3,
        needs,
        (*[None if each is None else each.dtype for each in data[:8]], dtype),
        configs.pinned_tiles(),
    )


class Planes(NamedTuple):
    planes: Tensor
    rows: Tensor | None
    """The pooled rows in float32, which only the exact loss needs."""
    norms: Tensor | None
    runs: int
    """Each norm comes in so many parts."""


class Call:
    """One call's buffers. Making it launches the kernels that fill the table and find the bandwidths."""

    def __init__(self, data: Data, configuration: Configuration, run: Recorder) -> None:
        self.data, self.configuration, self.run = data, configuration, run
        x = data.x
        self.floats = functools.partial(x.new_empty, dtype=torch.float32)
        *each_set, self.n, _ = x.shape
        self.m, self.sets = data.y.shape[-2], math.prod(each_set)
        self.rows = self.n + self.m
        self.bands = configuration.bands or 1
        needs = configuration.needs
        self.needs_factors = needs.x_weights or needs.y_weights or needs.x_labels or needs.y_labels
        self._factors = data[2:6]
        self._sizes = (self.n, self.m, data.classes)
        self._class_tile = 1 if data.x_labels is None else 16
        self._slots = 0 if configuration.bands else _FEW_SLOTS if configuration.few_slots else MEDIAN_ROWS
        self._picks_per_set = _CENTER_SLOTS + self._slots
        self._masses = configuration.mix == "signed" and not configuration.frequencies
        self._masses &= configuration.kernel != "energy"

        self.table = x.new_empty(self.sets * (2 * _FIELDS * data.classes + 1), dtype=torch.float64)
        self.picks = x.new_empty(self.sets * self._picks_per_set, dtype=torch.int32)
        self.sigmas = self.floats((*each_set, self.bands) if configuration.bands else each_set)
        self.value = x.new_empty(each_set, dtype=configuration.dtypes[-1])
        self.gradients: list[Tensor | None] = [None] * 7
        self._fill_table()
        if self._slots:
            self._find_median()

    def _fill_table(self) -> None:
        data, configuration = self.data, self.configuration
        sigmas_step = self.bands if data.sigmas is not None and data.sigmas.ndim == 2 else 0
        self.run(
            groups.groups_kernel,
            (self.sets,),
            *(self.table, self.picks, self.sigmas, *self._factors, data.y_within, data.sigmas, data.numbers or None),
            *(*self._sizes, sigmas_step, *configuration.soft, configuration.mix, configuration.unbiased),
            *(self._masses, self._class_tile, self.bands, self._slots),
            **ONE_PROGRAM,
        )

    def _find_median(self) -> None:
        data, slots, side = self.data, self._slots, configs.pair_tile(self._slots)
        squares, grid = self.floats(self.sets * slots**2 // 2), (self.sets, slots // side, slots // side)
        sizes = (self.n, self.m, self.configuration.dim, slots, side)
        self.run(median.distances_kernel, grid, data.x, data.y, self.picks, squares, *sizes)
        self.run(median.median_kernel, (self.sets,), squares, self.sigmas, slots, num_warps=max(4, slots // 16))

    def planes(self, first: int, count: int, width: int, center: bool, split: bool) -> Planes:
        data, dim, depth = self.data, self.configuration.dim, configs.step_of_columns(width)
        runs, exact = min(16, 1 << (width // depth).bit_length() - 1), not self.configuration.frequencies
        planes = data.x.new_empty((self.sets * (1 + split), count, width), dtype=torch.bfloat16)
        z = self.floats(self.sets * count * dim) if exact else None
        norms = self.floats(self.sets * count * runs) if exact else None
        self.run(
            rows.planes_kernel,
            (self.sets * cdiv(count, TILE), runs),
            *(data.x, data.y, *self._factors, self.picks, planes, z, norms, *self._sizes, first, count),
            *(*self.configuration.soft, self._picks_per_set, dim, width, center, split, runs, TILE, depth),
            num_stages=1,
        )
        return Planes(planes, z, norms, runs)

    def columns(self, first: int, count: int, form: str, width: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """These rows' ``columns``, ``left`` and ``groups``; see ``columns_kernel``."""
        columns = self.floats((self.sets * count, width))
        left = torch.empty_like(columns) if form == "by group" and not self.configuration.frequencies else None
        numbers = self.picks.new_empty(self.sets * count) if form == "by side" else None
        self.run(
            rows.columns_kernel,
            (self.sets * cdiv(count, TILE),),
            *(self.table, *self._factors, columns, left, numbers, *self._sizes, first, count),
            *(*self.configuration.soft, form, self._class_tile, TILE),
            **ONE_PROGRAM,
        )
        return columns, left, numbers

    def add_factor_gradients(self, sums: Tensor, kind: str, pooled_rows: int) -> None:
        configuration, needs = self.configuration, self.configuration.needs
        for index, factor in enumerate(self._factors, 2):
            if factor is not None and needs[index]:
                self.gradients[index] = self.floats(factor.shape)
        signed = configuration.mix == "signed"
        side_needs = (needs.x_weights or needs.x_labels, needs.y_weights or needs.y_labels)
        for side, count in enumerate((self.n, self.m)):
            if side_needs[side]:
                self.run(
                    factors.factors_kernel,
                    (self.sets,),
                    *(sums, self.table, *self._factors[side::2], *self.gradients[2 + side : 6 : 2]),
                    *(count, pooled_rows, side * self.n, self.data.classes),
                    SIDE=side,
                    SOFT=configuration.soft[side],
                    SUMS=kind,
                    SIGNED=signed,
                    UNBIASED=configuration.unbiased and not signed,
                    MASSES=self._masses,
                    CLASSES=self._class_tile,
                    **ONE_PROGRAM,
                )

    def remove_scaling(self, x_grad: Tensor | None, y_grad: Tensor | None) -> None:
        data, dim = self.data, self.configuration.dim
        depth = configs.step_of_columns(configs.padded_width(dim))
        across = cdiv(dim, depth)
        # About 256 programs, of which each reads all the others' sums.
        runs = 2 if proofs.proving() else max(1, min(cdiv(self.rows, 4 * TILE), 256 // (across * self.sets)))
        parts = self.floats(self.sets * runs * 4 * dim)
        tensors = (data.x, data.y, *self._factors, self.picks, x_grad, y_grad, parts)
        arguments = (*tensors, *self._sizes, runs, *self.configuration.soft, self._picks_per_set, dim, TILE, depth)
        for apply in (False, True):
            self.run(spread.spread_kernel, (self.sets * runs, across), *arguments, APPLY=apply, **ONE_PROGRAM)
