"""The tile program of a `GemmFusion`.

for r:                        # only where the results sum over a batch axis
    accumulators = 0
    for step in each stretch of k:
        accumulators += lhs @ rhs
        row_sums += terms     # only for a norm before the product
    sums += epilogue(accumulators)
store epilogue(accumulators), or the sums
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from analysis.ir.gemm import GemmFusion
from analysis.ir.index import ZERO, Index
from analysis.ir.nodes import Accumulator, Node, constant
from pallas_kernels.tiling.outputs import Outputs
from pallas_kernels.tiling.program import (
    Assign,
    Bind,
    Contract,
    Loop,
    Statement,
    Sum,
    TileProgram,
    row_sum,
)
from pallas_kernels.tiling.schedule import Schedule
from pallas_kernels.tiling.tiler import KLoop


def k_loops(schedule: Schedule) -> list[Loop]:
    """A loop of contractions for each stretch of k."""
    fusion, loops = schedule.fusion, []
    for stretch in fusion.loops:
        k = KLoop(schedule, stretch)
        body = (
            Contract(Accumulator(fusion.accumulator, number), lhs, rhs)
            for number, (lhs, rhs) in enumerate(zip(stretch.lhs, stretch.rhs, strict=True))
        )
        sums = (Sum(row_sum(number), term) for number, term in enumerate(stretch.row_terms))
        loops.append(Loop("step", k.first, k.count, (*body, *sums), k))
    return loops


def nest(
    fusion: GemmFusion, loops: Sequence[Loop], summed: Mapping[Accumulator, Node]
) -> list[Statement]:
    """All that comes before the stores. `summed` has the term of each sum over `r`."""
    sums = dict.fromkeys(register for loop in loops for register in loop.assigned)
    products: list[Statement] = [Assign(x, constant(0, x.dtype)) for x in sums]
    products += loops
    if fusion.r == 1:
        return products
    products += (Assign(total, total + term) for total, term in summed.items())
    zeros = [Assign(total, constant(0, total.dtype)) for total in summed]
    return [*zeros, Loop("r", ZERO, Index.of(fusion.r), tuple(products))]


def gemm_program(schedule: Schedule, loops: Sequence[Loop], outputs: Outputs) -> TileProgram:
    config, products = schedule.config, nest(schedule.fusion, loops, outputs.summed)
    return TileProgram(
        inputs=(*outputs.inputs, *filter(None, [schedule.table])),
        outputs=tuple(outputs.buffers),
        lanes={"i": config.block_m, "j": config.block_n, "lane": config.block_k},
        tiles=schedule.tiles,
        busy=schedule.busy,
        body=(*(Bind(*named) for named in schedule.names), *products, *outputs.stores),
        aliases=outputs.aliases,
    )
