"""A consumer's main loop: prologues in registers, overlapped with the tensor cores."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from analysis.dtypes import F32
from analysis.ir.nodes import Node
from analysis.ir.terms import find
from pallas_kernels.mosaic.machine.instructions import Matrix, Reg, join
from pallas_kernels.mosaic.plan.routes import MatrixLoad, Operand, Route, Stretch, reads_tiles
from pallas_kernels.mosaic.roles import fragments
from pallas_kernels.mosaic.roles.evaluate import Scope, instruction
from pallas_kernels.mosaic.roles.pipeline import Ring, Step, k_loop


class MainLoop:
    """Adds the products of one k loop to `totals`, which has a `Reg` for each block of 64 rows.

    A step is cut into units of one block and part of k. While the tensor cores run one unit, the
    threads compute the next one's left operand, and a stage is released one unit late.
    """

    def __init__(
        self, ring: Ring, stretch: Stretch, top: Reg, rows: Sequence[Reg], scratch: Reg
    ) -> None:
        self._ring, self._stretch, self._top, self._scratch = ring, stretch, top, scratch
        m, config = ring.machine, ring.plan.config
        routes = {operand.route for operand in stretch.operands}
        self._in_registers = Route.REGISTERS in routes
        # Consumers with two blocks each keep the tensor cores busy by taking turns. Waiting for
        # their own products then costs nothing, and frees the stage most of a step earlier.
        take_turns = len(rows) > 1 and not config.pingpong and not self._in_registers
        self._waits = Route.STAGED in routes or ring.plan.promotes or take_turns
        self._width, self._blocks = stretch.unit_k, len(rows)
        self._lefts = {
            first: {
                operand: node
                for operand in stretch.operands
                if operand.route is Route.REGISTERS and (node := stretch.in_unit(operand, first))
            }
            for first in range(0, config.block_k, self._width)
        }
        # One that is an operand as it stands is not read ahead: a product still has its registers.
        bare = [operand.node for operand in stretch.operands]
        self._fragments = [x for x in find(stretch.computed, MatrixLoad) if x not in bare]
        along = {"along": ("lane", config.block_k)}
        self._is_wide = stretch.products[0].a.dtype == F32
        columns = fragments.wide_columns if self._is_wide else fragments.columns
        self._shape = (self._width // 4, 2, 1) if self._is_wide else (self._width // 8, 2, 2)
        self._units: list[dict[str, Any]] = [
            {"i": row, "lane": lane, "unit": (block, first, self._width)}
            | ({} if self._is_wide else along)
            for first in range(0, config.block_k, self._width)
            for lane in [columns(m, first, self._width)]
            for block, row in enumerate(rows)
        ]
        # Where each staged operand is computed, and the rows of its scratch that that fills.
        self._staged: list[tuple[Operand, dict[str, Any], Reg]] = []
        whole = {"lane": fragments.columns(m, 0, config.block_k), **along}
        lefts = {product.a for product in stretch.products}
        for operand in stretch.operands:
            if operand.route is Route.STAGED and operand.layout:
                for block in range(operand.layout.rows // 64):
                    row = fragments.rows(m, block)
                    lanes = {"i": rows[block]} if operand in lefts else {"j": row % config.block_n}
                    self._staged.append((operand, lanes | whole, row))

    def run(
        self,
        scope: Scope,
        place: list[Reg],
        totals: list[Reg],
        row_sums: list[Reg],
        from_zero: bool,
    ) -> tuple[list[Reg], list[Reg], list[Reg]]:
        """`row_sums` has each sum's blocks in turn. In the loop, a thread sums its own columns."""
        ring, m, k = self._ring, scope.machine, self._stretch.k
        uses: list[Any] = [([*self._lefts[unit["unit"][1]].values()], unit) for unit in self._units]
        uses += [(self._stretch.row_terms, unit) for unit in self._units]
        uses += [(operand.node, lanes) for operand, lanes, _ in self._staged]
        scope = scope.bind(tiles=self._stretch.tiles)
        own = [m.constant(0).spread((1, 2, 1))] * len(row_sums)
        state = [*place, place[0], *totals, *own]
        slot, parities, held, *sums = k_loop(scope, k, uses, state, *self._steps(from_zero))
        totals, own = sums[: self._blocks], sums[self._blocks :]
        if not self._waits:
            totals = m.await_products(0, totals)
            m.arrive(ring.empty(held), scope(k.count).op("setp.gt.s32", 0))
        whole = (fragments.across(x, "add.rn.f32", fragments.ROW) for x in own)
        return [slot, parities], totals, [x.op("add.rn.f32", next(whole)) for x in row_sums]

    def _steps(self, from_zero: bool) -> tuple[Step, Step | None, Step | None]:
        """The usual step, and those for the ends of a loop of known length, if they can do less.

        The first may overwrite the totals, so that they need not be set to zero. With a prologue
        that would not pay for its code. The last need not multiply the padding of k.
        """
        whole, tail = self._ring.plan.config.block_k, self._stretch.last_depth
        usual = functools.partial(self._step, whole, False)
        if (count := self._stretch.known_steps) is None:
            return usual, None, None
        overwrites = from_zero and not self._stretch.computed
        if count == 1:
            return usual, functools.partial(self._step, tail, overwrites), None
        opening = functools.partial(self._step, whole, True) if overwrites else None
        return usual, opening, functools.partial(self._step, tail, False) if tail < whole else None

    def _step(
        self, depth: int, overwrites: bool, scope: Scope, number: Reg, state: list[Reg]
    ) -> list[Reg]:
        """Multiplies the first `depth` values of k in a stage."""
        ring, m, (slot, parities, held, *carried) = self._ring, scope.machine, state
        totals, row_sums = carried[: self._blocks], carried[self._blocks :]
        parities = ring.wait(ring.full(slot, m.warpgroup), slot, parities)
        if self._stretch.multiplies_copies:
            m.fence_proxies()
        reader = fragments.TileReader(
            self._stretch.tiles, stage := ring.stage(slot), self._top, len(totals)
        )
        scope = scope.bind(stage=stage, fragments=reader)
        self._stage_operands(scope)
        sums = list(totals)
        units = [unit for unit in self._units if unit["unit"][1] < depth]
        for index, unit in enumerate(units):
            block, first, _ = unit["unit"]
            for coming in units[index : index + 2]:
                for fragment in self._fragments:
                    reader.words(fragment.tile, *coming["unit"])
            lefts = {
                a: self._words(scope.bind(**unit), node) for a, node in self._lefts[first].items()
            }
            if self._in_registers or index == 0:
                words = list(lefts.values())
                is_new = all(reads_tiles(node) for node in self._lefts[first].values())
                ready = m.begin_products(words) if is_new else m.begin_products([], words)
                lefts = dict(zip(lefts, ready, strict=True))
            span = range(first, min(first + self._width, depth))
            sums[block] = self._multiply(scope, sums[block], lefts, block, span, overwrites)
            if self._in_registers or unit is units[-1]:
                m.commit_products()
            for i, term in enumerate(self._stretch.row_terms):
                at = i * self._blocks + block
                terms = scope.bind(**unit)(term).spread(self._shape)
                own = fragments.fold(fragments.fold(terms, "add.rn.f32", 2), "add.rn.f32", 0)
                row_sums[at] = row_sums[at].op("add.rn.f32", own)
            if self._in_registers or unit is units[-1]:
                # Only this unit may still run: the next one reuses an earlier one's registers.
                m.await_products(1)
                if not self._waits and (index == 0 or not self._in_registers):
                    m.arrive(ring.empty(held), number.op("setp.gt.s32", 0))
        if self._waits:
            sums = m.await_products(0, sums)
            m.arrive(ring.empty(slot))
        if ring.plan.promotes:
            sums = [a.op(instruction("add", F32), b) for a, b in zip(totals, sums, strict=True)]
        return [ring.after(slot), parities, slot, *sums, *row_sums]

    def _words(self, unit: Scope, node: Node) -> Reg:
        """A unit of a left operand, with two groups of registers for each wgmma."""
        words = unit(node) if self._is_wide else unit.pair(node)
        return words.spread((self._width * node.dtype.itemsize // 16, 2, 1))

    def _stage_operands(self, scope: Scope) -> None:
        m = scope.machine
        if self._staged:
            m.synchronise_warpgroup()
        for operand, lanes, row in self._staged:
            assert operand.layout and operand.node
            size = operand.dtype.itemsize
            at = operand.layout.address(self._scratch, row, lanes["lane"] * size)
            if size == 2:
                m.store(None, at.take(2, 0), 4, [scope.bind(**lanes).pair(operand.node)])
            else:
                m.store(None, at, size, [scope.bind(**lanes)(operand.node)])
        if self._staged:
            m.synchronise_warpgroup()

    def _matrix(self, scope: Scope, operand: Operand, block: int | None, k: int) -> Matrix:
        """An operand in shared memory: a block of a left one, or all of a right one."""
        assert operand.layout is not None
        direct = operand.route is Route.DIRECT
        first: Reg | int = 0 if block is None else self._top + 64 * block if direct else 64 * block
        base = scope.names["stage"] if direct else self._scratch
        return operand.layout.matrix(base, first, k * operand.dtype.itemsize, operand.transposed)

    def _multiply(
        self,
        scope: Scope,
        total: Reg,
        lefts: dict[Operand, Reg],
        block: int,
        span: range,
        overwrites: bool,
    ) -> Reg:
        plan, first = self._ring.plan, span.start
        groups = plan.config.block_n // 8
        parts = [total.take(0, n * groups, groups) for n in range(plan.fusion.products)]
        depth = 32 // self._stretch.products[0].a.dtype.itemsize
        for k in range(0, len(span), depth):
            for product in self._stretch.products:
                a, b, numbers = (
                    product.a,
                    product.b,
                    slice(product.first, product.first + product.count),
                )
                left = (
                    lefts[a].take(0, k // depth * 2, 2)
                    if a in lefts
                    else self._matrix(scope, a, block, first + k)
                )
                right = self._matrix(scope, b, None, first + k)
                add = not (overwrites or plan.promotes) or first + k > 0
                result = scope.machine.multiply(
                    join(parts[numbers], 0), left, right, (a.dtype, b.dtype), add
                )
                parts[numbers] = [result.take(0, n * groups, groups) for n in range(product.count)]
        return join(parts, 0)
