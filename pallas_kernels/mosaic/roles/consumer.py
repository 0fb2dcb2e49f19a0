"""A consumer: one of the two warpgroups that compute tiles."""

from __future__ import annotations

from pallas_kernels.mosaic.machine.instructions import Reg, join
from pallas_kernels.mosaic.roles import fragments
from pallas_kernels.mosaic.roles.epilogue import Epilogue
from pallas_kernels.mosaic.roles.evaluate import Scope, instruction
from pallas_kernels.mosaic.roles.mainloop import MainLoop
from pallas_kernels.mosaic.roles.pipeline import Ring


def consume(ring: Ring, scope: Scope) -> None:
    """Computes half the rows of every tile of this block, or with ping-pong every other tile.

    Then one consumer's epilogue runs under the other's main loop. Only the ring orders them.
    """
    m, plan, fusion = ring.machine, ring.plan, ring.plan.fusion
    top = m.constant(0) if plan.config.pingpong else m.warpgroup * plan.config.rows
    blocks = plan.config.rows // 64
    rows = [top + fragments.rows(m, block, plan.row_order or 16, blocks) for block in range(blocks)]
    scratch = m.shared + m.warpgroup * plan.scratch + plan.spare
    loops = [MainLoop(ring, stretch, top, rows, scratch) for stretch in plan.stretches]
    epilogue = Epilogue(ring, top, rows)

    def zeros(count: int) -> list[Reg]:
        return [m.constant(0).spread((count * plan.config.block_n // 8, 2, 2))] * len(rows)

    def products(tile: Scope, place: list[Reg]) -> tuple[list[Reg], list[Reg]]:
        totals = m.begin_products(zeros(fusion.products))
        for loop in loops:
            place, totals = loop.run(tile, place, totals)
        return place, totals

    def summed(tile: Scope, place: list[Reg]) -> tuple[list[Reg], list[Reg]]:
        add = instruction("add", plan.outputs.summed[0].dtype)

        def part(r: Reg, state: list[Reg]) -> list[Reg]:
            inner = tile.nested(r=r)
            place, totals = products(inner, state[:2])
            terms = epilogue.summands(inner, totals)
            return [
                *place,
                *(old.op(add, join(new, 0)) for old, new in zip(state[2:], terms, strict=True)),
            ]

        state = m.loop(m.constant(fusion.r), [*place, *zeros(len(plan.outputs.summed))], part)
        return state[:2], [
            join(pair, 0) for pair in zip(zeros(fusion.products), state[2:], strict=True)
        ]

    def turn(number: Reg, place: list[Reg]) -> list[Reg]:
        if plan.alternates:  # Step over the stages of the other consumer's last tile.
            number = number * 2 + m.warpgroup
            other = ring.tile(scope, (number + -1).op("max.s32", 0))
            steps = other(
                sum((s.k.count for s in plan.stretches[1:]), plan.stretches[0].k.count) * fusion.r
            )
            place = [
                (place[0] + number.op("setp.gt.s32", 0).where(steps, 0)) % plan.stages,
                place[1],
            ]
        tile = ring.tile(scope, number)
        epilogue.load_early(tile)
        place, totals = summed(tile, place) if plan.outputs.summed else products(tile, place)
        return epilogue.run(tile, place, totals)

    # Every stage starts empty.
    m.arrive(ring.empty(ring.slots), m.warpgroup.op("setp.eq.u32", 0) if plan.alternates else None)
    turns = ring.turns(scope)
    m.loop(
        (turns + m.warpgroup * -1 + 1) // 2 if plan.alternates else turns, [m.constant(0)] * 2, turn
    )
