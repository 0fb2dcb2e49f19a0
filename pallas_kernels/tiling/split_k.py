"""Blocks that share the k of one tile, and how their sums become the results.

Under a linear epilogue each block applies it to its own sum, and XLA adds those. Any other needs
the whole sum, so it runs as a second kernel, which has no loops.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator

from analysis import dtypes
from analysis.ir.gemm import Array, GemmFusion, Result, Write
from analysis.ir.guard import ALWAYS
from analysis.ir.index import Index, coordinate, flatten
from analysis.ir.nodes import Accumulator, Apply, Constant, Load, Node
from analysis.ir.terms import Term, rewrite

SPLIT = "split"  # The coordinate that tells those blocks apart.


def _is_finite(node: Node) -> bool:
    return isinstance(node, Constant) and math.isfinite(node.value)


@functools.lru_cache(maxsize=64)
def linear_part(fusion: GemmFusion) -> Node | None:
    """What a block with part of k stores, if sums of that give the fusion's only result."""
    (result, *others), casts = fusion.results, 0
    if others or result.reduction or len(result.writes) > 1 or fusion.updates:
        return None
    node = result.writes[0].value
    while isinstance(node, Apply) and node.op in ("stored", "product", "convert"):
        casts += node.op == "convert"
        node = node.args[0]
    # A factor that is data could be infinite, and so make NaN of partial sums of both signs.
    factor = node
    while isinstance(factor, Apply) and factor.op == "mul" and _is_finite(factor.args[1]):
        factor = factor.args[0]
    same_kind = dtypes.is_float(result.array.dtype) == dtypes.is_float(node.dtype)
    plain = casts <= 1 and same_kind and dtypes.bits(result.array.dtype) >= 16
    return (
        node if plain and isinstance(factor, Accumulator) and node.dtype == factor.dtype else None
    )


def needs_second_kernel(fusion: GemmFusion, splits: int) -> bool:
    return splits > 1 and linear_part(fusion) is None


def partial_sums(fusion: GemmFusion, splits: int) -> Array:
    """What the first kernel leaves for the second."""
    extents = (fusion.extents[name] for name in fusion.tile_axes)
    return Array((splits, fusion.products, *extents), fusion.accumulator)


def two_kernels(fusion: GemmFusion, splits: int) -> tuple[GemmFusion, GemmFusion]:
    """The products, and the epilogue, which reads their `partial_sums` after the other inputs."""
    array = partial_sums(fusion, splits)
    at = [coordinate(name, fusion.extents[name]) for name in fusion.tile_axes]

    def address(split: Index, number: int) -> Index:
        return flatten((split, Index.of(number), *at), array.shape)

    def total(term: Term) -> Node | None:
        if not isinstance(term, Accumulator):
            return None
        places = (address(Index.of(split), term.number) for split in range(splits))
        parts = (Load(array.dtype, len(fusion.inputs), place, ALWAYS) for place in places)
        return functools.reduce(operator.add, parts)

    writes = tuple(
        Write(Accumulator(array.dtype, number), address(coordinate(SPLIT, splits), number), ALWAYS)
        for number in range(fusion.products)
    )
    inputs, results = (*fusion.inputs, array), rewrite(fusion.results, total)
    return (
        dataclasses.replace(fusion, results=(Result(array, writes),)),
        dataclasses.replace(fusion, inputs=inputs, loops=(), results=results),
    )
