"""Launching the exact loss. Its pairs go through scratch memory, a span of tiles of columns at a time."""

from ..._runtime import proofs
from ..._runtime.scratch import kept_bytes
from .. import configs
from ..launch import cdiv
from ..planes import LONGEST_SUM
from . import factors, pairs
from .call import TILE, Call

_SEGMENT = LONGEST_SUM.value // TILE


class _Pairs:
    """The buffers of ``pairs_kernel``, which describes them."""

    def __init__(self, call: Call) -> None:
        self.call = call
        data, configuration, sets = call.data, call.configuration, call.sets
        self.dim, self.width = configuration.dim, configs.padded_width(configuration.dim)
        self.products, self.direct = configuration.kernel == "polynomial", self.dim <= pairs.NARROW
        self.depth, self.stages = min(self.width, 64), configs.stages(data.x.device)
        self.planes = call.planes(0, call.rows, self.width, center=not self.products, split=True)
        self.form, self.columns = ("by group", 2 * data.classes) if any(configuration.soft) else ("by side", 2)
        self.weights = call.columns(0, call.rows, self.form, self.columns)

        self.own_rows = call.rows if data.y_within is None else call.n
        self.row_tiles, self.column_tiles = cdiv(self.own_rows, TILE), cdiv(call.rows, TILE)
        self.moves = configuration.needs.x or configuration.needs.y
        padded, sums_per_row = sets * self.row_tiles * TILE, self.dim if self.direct else 1
        has_slopes = self.moves and not self.direct
        row_bytes = 1 + 4 * (self.moves * sums_per_row + (has_slopes + call.needs_factors) * TILE)
        self.span, self.segment = max(1, min(self.column_tiles, kept_bytes() // (padded * row_bytes))), _SEGMENT
        if proofs.proving():  # Two spans, of two segments, of two tiles.
            self.span, self.segment = min(self.column_tiles, 4), 2
        tiles = sets * self.row_tiles * self.span
        self.tile_sums = call.table.new_empty(tiles * (1 + call.bands))
        self.row_sums = call.floats(tiles * TILE * sums_per_row) if self.moves else None
        self.slopes = self.planes.planes.new_empty(2 * tiles * TILE**2) if has_slopes else None
        self.near_tiles = call.picks.new_empty(tiles) if has_slopes else None
        self.similarities = call.floats(tiles * TILE**2) if call.needs_factors else None
        self.potentials = call.floats(padded * self.columns) if call.needs_factors else None

    def visit(self, first: int, used: int) -> None:
        call, configuration, planes = self.call, self.call.configuration, self.planes
        between, diagonal = configuration.mix == "groups", self.products and not configuration.unbiased
        call.run(
            pairs.pairs_kernel,
            (call.sets * self.row_tiles, used),
            *(planes.rows, planes.planes, planes.norms, *self.weights, call.table, call.sigmas),
            *(self.tile_sums, self.row_sums, self.slopes, self.near_tiles, self.similarities),
            *(call.n, call.rows, self.own_rows, call.data.classes, first, self.span),
            *(configuration.kernel, between, diagonal, call.bands, configuration.needs.sigmas, self.direct),
            *(self.dim, self.width, planes.runs, self.depth),
            CHAINED=not configs.card(call.data.x.device).operands_in_registers,
            num_warps=8,
            num_stages=self.stages,
            maxnreg=255,
        )

    def add_pulls(self, first: int, used: int) -> None:
        call = self.call
        x_moves, y_moves = call.configuration.needs.x, call.configuration.needs.y
        first_moving = 0 if x_moves else call.n // TILE
        moving = cdiv(self.own_rows if y_moves else call.n, TILE) - first_moving
        call.run(
            pairs.pulls_kernel,
            (call.sets * moving, self.width // self.depth),
            *(self.planes.rows, self.planes.planes, self.row_sums, self.slopes, self.near_tiles, *call.gradients[:2]),
            *(call.n, call.m, self.own_rows, first, self.span, used, first_moving, moving, self.segment),
            *(self.products, self.direct, self.dim, self.width, self.depth),
            num_stages=self.stages,
            maxnreg=255,
        )

    def add_potentials(self, first: int, used: int) -> None:
        call = self.call
        call.run(
            factors.potentials_kernel,
            (call.sets * self.row_tiles, cdiv(self.columns, 16)),
            *(self.similarities, self.weights[0], self.potentials),
            *(call.rows, self.row_tiles, self.columns, first, self.span, used),
            maxnreg=255,
        )

    def add_up(self) -> None:
        call, configuration = self.call, self.call.configuration
        by_sigma = configuration.needs.sigmas
        call.gradients[6] = call.table.new_empty(call.sigmas.shape) if by_sigma else None
        clamp = not configuration.unbiased and configuration.mix != "signed" and call.data.y_within is None
        call.run(
            pairs.total_kernel,
            (call.sets, 1 + call.bands * by_sigma),
            *(self.tile_sums, call.table, call.sigmas, call.value, call.gradients[6]),
            *(self.row_tiles * self.span, call.data.classes, call.bands, clamp),
        )


def solve(call: Call) -> None:
    work = _Pairs(call)
    for side in (0, 1):
        if call.configuration.needs[side]:
            call.gradients[side] = call.floats((call.data.x, call.data.y)[side].shape)
    for first in range(0, work.column_tiles, work.span):
        used = min(work.span, work.column_tiles - first)
        work.visit(first, used)
        if work.moves:
            work.add_pulls(first, used)
        if call.needs_factors:
            work.add_potentials(first, used)
    work.add_up()
    if work.potentials is not None:
        call.add_factor_gradients(work.potentials, work.form, work.row_tiles * TILE)
    if call.configuration.scale_free:
        call.remove_scaling(*call.gradients[:2])
