"""Counts the work that a kernel does beside its products, for the cost model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from analysis import dtypes
from analysis.dtypes import BF16, F16
from analysis.ir import pointers
from analysis.ir.gemm import GemmFusion
from analysis.ir.index import Index
from analysis.ir.nodes import Apply, Load, Node
from analysis.ir.terms import Term, find, walk
from analysis.rules.elementwise import LIBRARY
from pallas_kernels.tiling.tiler import lanes_of

_COSTS = {
    **LIBRARY,
    "quick_exp2": 3,
    "quick_tanh": 3,
    "quick_reciprocal": 3,
    "div": 6,
    "bitcast": 0,
}


@dataclasses.dataclass(frozen=True)
class Side:
    """For each element of the operands on one side: bytes loaded, and instructions.

    Attributes:
        straddles: from 0 to 1, how badly the rows that are loaded cross lines of the cache.
        copied: the share of the bytes that threads load, and not TMA.
        strip: if rows run across k, so that a block reads a strip of each, the bytes of an element.
    """

    size: float
    instructions: float
    straddles: float = 0
    copied: float = 0
    strip: float = 0


@dataclasses.dataclass(frozen=True)
class Work:
    """Attributes:
    epilogue: instructions for each element of a tile.
    copies: whether threads, and not TMA, load some tile.
    chases: whether each step reads indices before it can load its tiles.
    scattered: accesses of the epilogue, for each element, that are not in whole lines.
    passes: products on the tensor cores for each that the program has.
    crowded: whether the epilogue needs many registers, to both store and reduce whole rows.
    loads: tiles that the epilogue reads from memory, and waits for.
    brought: bytes, for each element, of the tiles that are in shared memory when it starts.
    serial: whether the tensor cores wait while operands are computed.
    """

    lhs: Side
    rhs: Side
    epilogue: float
    copies: bool = False
    serial: bool = False
    chases: bool = False
    scattered: float = 0
    passes: float = 1
    crowded: bool = False
    loads: float = 0
    brought: float = 0


def instructions(roots: object) -> float:
    """Instructions for each element of a tile, to compute lowered terms."""

    def cost(term: Term) -> float:
        if isinstance(term, Apply) and term.op == "cast":
            return 4 if dtypes.is_float(term.dtype) != dtypes.is_float(term.args[0].dtype) else 0.6
        if isinstance(term, Apply) and term.op == "div" and len(lanes_of(term.args[1])) < 2:
            return 3  # The reciprocal is taken once for a row or a column.
        if isinstance(term, Apply):
            return _COSTS.get(term.op, 1) / (2 if term.dtype in (BF16, F16) else 1)
        return 1 if isinstance(term, Node) else 0

    return sum(cost(term) for term in walk(roots) if len(lanes_of(term)) > 1)


def vector_bytes(address: Index, bits: int, extents: Iterable[tuple[str, int]]) -> float:
    """The widest aligned access, up to 16 bytes, that a map allows along any of the coordinates."""
    widest = 1
    for name, extent in extents:
        parts = pointers.fragments(address, name, extent)
        if parts and parts[0].stride == 1:
            sizes = pointers.digit_sizes(address, name, extent)
            rest = pointers.as_digits(address, name, sizes)
            rest -= rest.part(f"{name}{len(sizes) - 1}")
            run = [parts[0].count, rest.alignment, 128 // bits]
            widest = max(
                widest, next(n for n in (32, 16, 8, 4, 2, 1) if all(x % n == 0 for x in run))
            )
    return widest * bits / 8


def matrices(
    fusion: GemmFusion, nodes: Sequence[Node], axis: str, tile: tuple[int, int] = (128, 64)
) -> list[Load]:
    """The loads of operands that read a whole tile's worth of different elements."""

    def is_matrix(load: Load) -> bool:
        spans = {**fusion.extents, "k": fusion.k}
        for name, block in zip((axis, "k"), tile, strict=True):
            parts = pointers.fragments(load.address, name, spans[name])
            if parts and not parts[0].stride and (len(parts) == 1 or parts[0].count % block == 0):
                return False
        return "k" in load.address.names and (axis in load.address.names or spans[axis] == 1)

    return list(filter(is_matrix, find(tuple(nodes), Load)))
