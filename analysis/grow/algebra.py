"""Algebra before kernels: rewrites of a fusion that keep its meaning and make it cheaper."""

from __future__ import annotations

import dataclasses
import itertools
import math

import jax.numpy as jnp

from analysis import dtypes
from analysis.dtypes import BOOL, F32
from analysis.grow import limits
from analysis.ir.gemm import GemmFusion, Loop, Result
from analysis.ir.guard import Guard
from analysis.ir.index import Index, Var, coordinate, substitute, unflatten
from analysis.ir.nodes import Apply, Constant, Load, Node, Statistic, constant, convert, unwidened
from analysis.ir.pointers import Fragment, as_digits, digit_sizes, fragments
from analysis.ir.terms import Term, find, rewrite

_MAX_LOOPS = 8
_SHORT_RUN = 32  # Padding such a run to a tile would more than double the work.


def improved(fusion: GemmFusion) -> GemmFusion:
    rules = regroup_batch, order_digits, batch_reduced_runs, batch_uneven_statistics, widen_fp8
    for rule in rules:
        fusion = rule(fusion)
    return fusion


def factor_scale(operand: Node) -> tuple[Node, Node | None]:
    """Splits a dequantised operand into its codes and a scale that is constant along k.

    The scale then multiplies each sum once and not each term. It crosses no narrowing cast.
    """
    scaled = unwidened(operand)
    if isinstance(scaled, Apply) and scaled.op == "mul" and dtypes.is_float(scaled.dtype):
        for codes, scale in (scaled.args, scaled.args[::-1]):
            if "k" not in scale.names and dtypes.bits(unwidened(codes).dtype) <= 8:
                return convert(codes, operand.dtype), convert(scale, F32)
    return operand, None


def _integer_range(node: Node) -> tuple[int, int] | None:
    """The bounds of an integer: a constant's value, or those of the type that it was made in."""
    node = unwidened(node)
    if isinstance(node, Constant):
        return node.value, node.value
    return dtypes.limits(node.dtype) if node.dtype != BOOL else None


def widen_codes_first(operand: Node) -> Node:
    """Casts codes straight to a float, and subtracts a zero point there, where that is exact.

    Codes widen two at a time as they are loaded, and any other integer one at a time.
    """

    def rule(term: Term) -> Node | None:
        match term:
            case Apply(target, "convert", (Apply(_, "convert") as widened,)):
                stored = unwidened(widened)
                is_code = stored is not widened and not dtypes.is_float(widened.dtype)
                if is_code and dtypes.is_float(target) and dtypes.holds(target, stored.dtype):
                    return convert(stored, target)
            case Apply(target, "convert", (Apply(source, "add" | "sub" as op, (x, y)),)):
                if (
                    not dtypes.is_float(target)
                    or dtypes.is_float(source)
                    or dtypes.bits(target) < 16
                ):
                    return None
                if not (codes := _integer_range(x)) or not (zero := _integer_range(y)):
                    return None
                ends = [a + b if op == "add" else a - b for a in codes for b in zero]
                lo, hi = dtypes.limits(source)
                is_exact = max(map(abs, (*codes, *zero, *ends))) <= 2 << jnp.finfo(target).nmant
                if is_exact and lo <= min(ends) and max(ends) <= hi:
                    a, b = (
                        constant(v.value, target) if isinstance(v, Constant) else convert(v, target)
                        for v in map(unwidened, (x, y))
                    )
                    return a.apply(op, b)
        return None

    return rewrite(operand, rule)


def regroup_batch(fusion: GemmFusion) -> GemmFusion:
    """Gives each factor of the batch to the coordinate where it costs least.

    A factor that only one operand varies with belongs to that operand's rows or columns: heads that
    share a key are rows of one product. One that every result sums over becomes `r`.
    """
    if fusion.b == 1 or fusion.partition:
        return fusion
    sizes = digit_sizes((fusion.loops, fusion.results), "b", fusion.b)
    loops, results = as_digits((fusion.loops, fusion.results), "b", sizes)

    def varies(roots: object, digit: str) -> bool:
        return any(var.name == digit for var in find(roots, Var))

    def is_summed(result: Result, digit: str) -> bool:
        places = tuple((write.address, write.guard) for write in result.writes)
        return result.reduction == "reduce_sum" and not varies(places, digit)

    # More rows cost a statistic nothing, but a longer row would not fit its tile.
    growing = {"m", "n"} - {axis for axis, _ in fusion.runs}
    owners: dict[str, dict[str, int]] = {name: {} for name in "brmn"}
    for i, size in enumerate(sizes):
        digit, owner = f"b{i}", "b"
        if all(is_summed(result, digit) for result in results):
            owner = "r"
        elif "m" in growing and not varies(tuple(loop.rhs for loop in loops), digit):
            owner = "m"
        elif "n" in growing and not varies(tuple(loop.lhs for loop in loops), digit):
            owner = "n"
        owners[owner][digit] = size
    if len(owners["b"]) == len(sizes):
        return fusion
    owners["m"]["m"], owners["n"]["n"] = fusion.m, fusion.n
    extents = {name: math.prod(own.values()) for name, own in owners.items()}
    values: dict[str, Index] = {}
    for name, own in owners.items():
        parts = unflatten(coordinate(name, extents[name]), list(own.values()))
        values.update(zip(own, parts, strict=True))
    loops, results = substitute((loops, results), values)
    b, r, m, n = extents.values()
    return dataclasses.replace(fusion, loops=loops, results=results, b=b, r=r, m=m, n=n)


def order_digits(fusion: GemmFusion) -> GemmFusion:
    """Takes rows, and columns, in the order in which a transposed operand stores them.

    Where an operand runs along neither k nor the minor digit of its rows, each element would cost a
    whole sector. Any order of the rows serves the results, if they run along the columns.
    """
    for axis, side in (("m", "lhs"), ("n", "rhs")):
        is_ragged = fusion.partition is not None and fusion.partition.axis == axis
        if is_ragged or axis in dict(fusion.runs) or not _is_any_order_good(fusion, axis):
            continue
        if parts := _out_of_order(fusion, axis, side):
            first = next(i for i, part in enumerate(parts) if part.stride == 1)
            counts = [part.count for part in parts]
            # The digits from that one up go below the others.
            upper, lower = math.prod(counts[first:]), math.prod(counts[:first])
            low, high = unflatten(coordinate(axis, upper * lower), (lower, upper))
            loops, results = substitute((fusion.loops, fusion.results), {axis: high * lower + low})
            fusion = dataclasses.replace(fusion, loops=loops, results=results)
    return fusion


def _out_of_order(fusion: GemmFusion, axis: str, side: str) -> tuple[Fragment, ...] | None:
    """The digits of `axis`, if the largest array of an operand runs along one that is not minor."""
    loads = [x for x in find(fusion.operands(side), Load) if x.address.names >= {axis, "k"}]
    if not loads:
        return None
    largest = max(loads, key=lambda load: fusion.inputs[load.array].nbytes)
    minor, *others = fragments(largest.address, axis, fusion.extents[axis]) or (None,)
    if minor is None or minor.stride <= 1:
        return None
    is_long = any(part.stride == 1 and part.count >= _SHORT_RUN for part in others)
    return (minor, *others) if is_long else None


def _is_any_order_good(fusion: GemmFusion, axis: str) -> bool:
    """Whether the epilogue neither reduces along `axis`, nor moves tiles that run along it."""
    addresses = [write.address for result in fusion.results for write in result.writes]
    layouts = [fragments(address, axis, fusion.extents[axis]) for address in addresses]
    if not all(parts and all(part.stride for part in parts) for parts in layouts):
        return False
    addresses += (load.address for load in find(fusion.results, Load))
    tiles = (address for address in addresses if address.names >= {"m", "n"})
    layouts = [fragments(address, axis, fusion.extents[axis]) for address in tiles]
    return all(parts and abs(parts[0].stride) != 1 for parts in layouts)


def batch_reduced_runs(fusion: GemmFusion) -> GemmFusion:
    """Gives each run of m or n that the results reduce a batch element of its own, if tiles cut it.

    A tile reduces equal aligned runs, so of runs of 100 it would store a partial result for every 4
    elements. As a whole axis the run is padded instead, and gives one.
    """
    first, *others = fusion.results
    address = first.writes[0].address
    is_shared = all(r.reduction and r.writes[0].address is address for r in (first, *others))
    if fusion.partition or fusion.runs or not is_shared:
        return fusion
    for name in "nm":
        extent = fusion.extents[name]
        run, *above = fragments(address, name, extent) or (None,)
        if run and above and not run.stride and run.count > _SHORT_RUN and run.count % 16:
            return _batched(fusion, name, run.count)
    return fusion


def batch_uneven_statistics(fusion: GemmFusion) -> GemmFusion:
    """Gives each run of a statistic a batch element of its own, unless it is a power of two."""
    if fusion.partition or len(fusion.runs) != 1:
        return fusion
    ((name, run),) = fusion.runs
    if run == fusion.extents[name] or run.bit_count() == 1 or run < _SHORT_RUN // 2:
        return fusion

    def along_run(term: Term) -> Term | None:
        if not isinstance(term, Statistic):
            return None
        return Statistic(term.dtype, term.op, rewrite(term.value, along_run), term.along % run, run)

    batched = _batched(fusion, name, run)
    return dataclasses.replace(batched, results=rewrite(batched.results, along_run))


def _batched(fusion: GemmFusion, name: str, run: int) -> GemmFusion:
    """With the axis `name` cut into batch elements of `run` values."""
    runs = fusion.extents[name] // run
    b, which = unflatten(coordinate("b", fusion.b * runs), (fusion.b, runs))
    values = {"b": b, name: which * run + coordinate(name, run)}
    loops, results = substitute((fusion.loops, fusion.results), values)
    m, n = (run, fusion.n) if name == "m" else (fusion.m, run)
    return dataclasses.replace(fusion, loops=loops, results=results, b=fusion.b * runs, m=m, n=n)


def widen_fp8(fusion: GemmFusion) -> GemmFusion:
    """Multiplies 8-bit floats as f16, which holds them, where a result has bits to show the loss.

    Their own tensor cores add with about 14 bits, which a 16-bit result cannot tell from f32.
    """
    arrays = [result.array for result in fusion.results]
    hidden = all(dtypes.is_float(a.dtype) and dtypes.bits(a.dtype) <= 16 for a in arrays)
    if fusion.operand_type not in dtypes.FP8 or hidden:
        return fusion

    def widened(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(convert(node, dtypes.F16) for node in nodes)

    loops = tuple(Loop(loop.extent, widened(loop.lhs), widened(loop.rhs)) for loop in fusion.loops)
    return dataclasses.replace(fusion, loops=loops)


def split_loop(loop: Loop) -> tuple[Loop, ...]:
    """Cuts k where a concatenation or a pad changes piece, so that no stretch has to choose."""
    cuts = {0, loop.extent}
    for guard in find(loop, Guard):
        for condition in guard.conditions:
            match condition.terms:
                case ((Var("k", _, _), sign),):
                    cuts.add(-condition.offset if sign > 0 else condition.offset + 1)
    if not 2 < len(cuts) <= _MAX_LOOPS + 1:
        return (loop,)
    stretches = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        stretch = substitute(loop, {"k": coordinate("k", stop - start) + start})
        stretches.append(dataclasses.replace(stretch, extent=stop - start))
    return tuple(stretches) if len(find(stretches, Load)) <= limits.COPIED_LOADS else (loop,)
