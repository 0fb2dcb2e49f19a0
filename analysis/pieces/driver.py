"""Finds the products that are too large to store, and puts a loop in the place of each section."""

from __future__ import annotations

import math

import jax

from analysis.idioms.matching import is_plain
from analysis.pieces.alignment import align, is_odd
from analysis.pieces.loop import Loop
from analysis.pieces.section import Section, around, following
from analysis.program.graph import Graph, Op
from analysis.reasons import Reason, Refusal

# Sizes are in elements, which a softmax holds in f32 whatever the product's type is.
HUGE = 10**9 // 4  # A smaller result is stored whole.
PIECE = 640 * 2**20 // 4
# Each piece reads and writes the sums over rows. With fewer rows than this, the product that adds
# to them waits for memory.
FEWEST_ROWS = 1536
_TILE_ROWS = 256
_LEAST_SAVING = 4  # How many times larger the result is than its operands, and than a piece.


def _is_huge(op: Op) -> bool:
    if op.name != "dot_general" or not is_plain(op) or op.output.size < HUGE:
        return False
    meshes = (value.aval.sharding.mesh for value in op.inputs)
    if any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes):
        return False  # A piece of a sharded array would lie on one device.
    return all(_LEAST_SAVING * value.size <= op.output.size for value in op.inputs)


def _loop(section: Section, axis: int) -> tuple[Loop, int]:
    """The loop along one axis of the product, and by how many elements its pieces are too large."""
    cuts, whole = section.cut(axis), section.seed.output
    extent, width = whole.shape[axis], section.width
    carried = sum(op.output.size for op in section.ops if cuts[op][-1] is None)
    # A piece that is much smaller than the sums beside it would save little more.
    fewest = FEWEST_ROWS * width // max(section.kept, 1)
    budget = max(min(PIECE, whole.size // _LEAST_SAVING), fewest, carried)
    unit = whole.size // extent
    length = max(budget // unit, 1)
    aligned = _TILE_ROWS // math.gcd(_TILE_ROWS, max(unit // width, 1))
    if length > aligned:
        length -= length % aligned
    loop = Loop(section, cuts, length)
    if 2 * length > extent or loop.steps < 1:
        raise Refusal("it has too few rows")
    return loop, max(max(length, loop.rest) * unit - budget, 0)


def _best_loop(section: Section) -> Loop:
    loops, refusals = [], []
    for axis, size in enumerate(section.seed.output.shape):
        if size > 1:
            try:
                loops.append(_loop(section, axis))
            except Refusal as refusal:
                refusals.append(refusal)
    if not loops:
        raise refusals[0]  # The first axis is one of rows, as the words come last.
    return min(loops, key=lambda found: (found[1], found[0].count))[0]


def _loop_around(graph: Graph, seed: Op) -> Loop | None:
    """It changes `graph` only once it has found that there can be a loop."""
    if (section := around(seed, graph.ops)) is None:
        return None
    loop = _best_loop(section)
    return _loop_around(graph, align(graph, section)) if is_odd(section) else loop


def _substitute(graph: Graph, loop: Loop) -> None:
    """Puts `loop` where its section ends. What read an earlier result of it moves after it."""
    section = loop.section
    own = {op for op in section.ops if op not in section.copied}
    end = graph.ops.index(section.ops[-1]) + 1
    before, after = graph.ops[:end], graph.ops[end:]
    waiting = following(before, own)
    effects = [op in waiting for op in before if op.effects]
    if effects != sorted(effects):
        raise Refusal("effects would change their order")
    old = section.results
    graph.ops = [op for op in before if op not in waiting]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        new = graph.trace(section.seed, loop.run, *section.operands)
    graph.ops += [op for op in before if op in waiting] + after
    for value, result in zip(old, new, strict=True):
        graph.replace(value, result)
    graph.tentative = [each for each in graph.tentative if own.isdisjoint(each.new)]
    graph.prune()


def run_in_pieces(graph: Graph) -> tuple[list[Reason], dict[Op, Refusal]]:
    """Rewrites `graph`, and says which products now run in pieces, and why others cannot."""
    taken, refused = [], {}
    for seed in list(filter(_is_huge, graph.ops)):
        try:
            if not seed.dead and (loop := _loop_around(graph, seed)):
                _substitute(graph, loop)
                effect = f"it runs in {loop.count} pieces of rows, so it is never stored whole"
                taken.append(Reason(seed.name, str(seed), seed.line, effect))
        except Refusal as refusal:
            refused[seed] = refusal.with_traceback(None)
    return taken, refused
