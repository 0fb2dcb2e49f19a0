"""Which shards of its operands each device multiplies.

Shardy gives a sharding to both operands and to the result, and they need not agree: under FSDP a
weight is cut along the contraction by the mesh axis that cuts the batch. Where two of the three cut
a coordinate alike, XLA's partitioner makes the third follow, and so does this. What that leaves
open goes the way that moves the fewest bytes.

XLA has more tricks where an array must be cut anew, or where some devices would only repeat the
work of others. There each choice is tried against XLA's own, and if none is as cheap, XLA gets the
product.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

from analysis.program.extents import offsets_from_extents
from analysis.program.graph import Op, Value
from analysis.reasons import Refusal
from analysis.rules import products
from analysis.rules.products import Role
from fusion.meshes import specs, trials
from fusion.meshes.crossing import Partial
from fusion.meshes.rules import Apply, Held, Local, Start, binding, spec_of
from fusion.meshes.specs import Digits, Grid, Spec
from fusion.primitives.grouped import grouped_dot_p

type Cuts = Mapping[Role, Digits]

# How many choices are compiled, after the usual one, before a product is left to XLA.
_TRIED = 3
# The modes of `grouped_dot`, by the roles of the operands' axes.
_MODES = {
    ("mk", "gkn", "m"): "rows",
    ("mk", "gnk", "m"): "rows_transposed",
    ("km", "kn", "k"): "contraction",
}


def _common(a: Digits, b: Digits) -> Digits:
    return tuple(
        x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))
    )


def _agreed(suggested: Sequence[Digits]) -> Digits:
    """How far two arrays that have a coordinate cut it alike."""
    pairs = itertools.combinations(suggested, 2)
    return max(itertools.starmap(_common, pairs), key=len, default=())


def _options(suggested: Sequence[Digits], start: Digits) -> list[Digits]:
    """The ways to cut a coordinate that begin with `start`, and begin one of those `suggested`."""
    fitting = [digits for digits in suggested if _common(digits, start) == start]
    longer = (digits[:n] for digits in fitting for n in range(len(start), len(digits) + 1))
    return list(dict.fromkeys([start, *longer]))


def _choices(options: Mapping[Role, Sequence[Digits]]) -> Iterator[Cuts]:
    for chosen in itertools.product(*options.values()):
        used = [digit for digits in chosen for digit in digits]
        if len(set(used)) == len(used):
            yield dict(zip(options, chosen, strict=True))


def _bytes(value: Value, spec: Spec) -> int:
    return math.prod(specs.shard_shape(value.aval.shape, spec)) * value.dtype.itemsize


def _moved(value: Value, held: Spec | None, wanted: Spec) -> int:
    return 0 if held is None or specs.contains(held, wanted) else _bytes(value, wanted)


def _summed(axes: products.Axes, cuts: Cuts) -> Digits:
    return tuple(
        digit for role, digits in cuts.items() if role not in axes.result for digit in digits
    )


def _cost(op: Op, axes: products.Axes, held: Held, wanted: Spec, cuts: Cuts) -> tuple[int, int]:
    """The bytes that reach a device through collectives, and then the work that it does."""
    operands = zip(op.inputs, held, (axes.lhs, axes.rhs), strict=False)
    moved = sum(_moved(value, spec, spec_of(roles, cuts)) for value, spec, roles in operands)
    result = spec_of(axes.result, cuts)
    moved += _moved(op.output, result, wanted) + bool(_summed(axes, cuts)) * _bytes(
        op.output, result
    )
    return moved, -math.prod(map(specs.parts, cuts.values()))


def _mode(op: Op, axes: products.Axes) -> str | None:
    """The mode of `grouped_dot` that computes a grouped product, if one does."""
    if op.name == "grouped_dot":
        return op.params["mode"]
    lhs, rhs = ("".join(name for name, _ in roles) for roles in (axes.lhs, axes.rhs))
    return _MODES.get((lhs, rhs, axes.ragged or "")) if len(op.inputs[2].shape) == 1 else None


def _regrouped(op: Op, axes: products.Axes, cuts: Cuts) -> Apply:
    """A grouped product of one device's rows, or groups, whose offsets count from its first row."""
    rows, groups = cuts[axes.ragged or "m", 0], cuts["g", 0]

    def apply(start: Start, lhs: jax.Array, rhs: jax.Array, offsets: jax.Array) -> list[jax.Array]:
        length = op.inputs[0].aval.shape[0]
        if op.name != "grouped_dot":
            offsets = offsets_from_extents(offsets, length)
        if groups:
            count = len(offsets) - 1
            own = count // specs.parts(groups)
            offsets = jax.lax.dynamic_slice_in_dim(offsets, start(count, groups), own + 1)
        if rows:
            offsets = jnp.clip(offsets - start(length, rows), 0, len(lhs))
        params = {"precision": op.params["precision"], "preferred_element_type": op.output.dtype}
        return [grouped_dot_p.bind(lhs, rhs, offsets, mode=_mode(op, axes), **params)]

    return apply


def _suggestions(axes: products.Axes, held: Held, wanted: Spec) -> dict[Role, list[Digits]]:
    """For each coordinate, how each array that has it is cut."""
    suggested: dict[Role, list[Digits]] = {}
    for roles, spec in zip((axes.lhs, axes.rhs, axes.result), (*held[:2], wanted), strict=True):
        for axis, role in enumerate(roles):
            suggested.setdefault(role, []).extend([] if spec is None else [spec[axis]])
    # Shardy cuts a pattern, such as a constant cotangent, as the other operand is cut.
    taken = {digit for digits in wanted for digit in digits}
    for role in axes.lhs:
        if role[0] == "k" and len(some := suggested[role]) == 1 and taken.isdisjoint(some[0]):
            some *= 2
    return suggested


def _specs(axes: products.Axes, cuts: Cuts) -> tuple[Spec, ...]:
    return tuple(spec_of(roles, cuts) for roles in (axes.lhs, axes.rhs, axes.result))


def _is_beyond_doubt(product: trials.Product, inside: Sequence[Spec]) -> bool:
    """Whether nothing is resharded, or all devices work and operands are only gathered."""
    *operands, (result, made) = zip(product.specs, inside, strict=True)
    if all(own == used for own, used in operands) and result == made:
        return True
    working = {digit for spec in inside for digits in spec for digit in digits}
    return (
        len(working) == len(product.grid.digits)
        and all(specs.contains(used, own) for own, used in operands)
        and specs.contains(made, result)
    )


def _others(op: Op, axes: products.Axes, held: Held, wanted: Spec, grid: Grid) -> list[Cuts]:
    """The likeliest choices that overrule a majority, or give idle devices a part of the sum."""
    options = {role: _options(some, ()) for role, some in _suggestions(axes, held, wanted).items()}
    idle = tuple(digit for digit in grid.digits if not any(digit in digits for digits in wanted))
    for role, size in zip(axes.lhs, op.inputs[0].aval.shape, strict=True):
        if role[0] == "k" and idle not in options[role] and not size % specs.parts(idle):
            options[role].append(idle)
    return heapq.nsmallest(
        _TRIED, _choices(options), functools.partial(_cost, op, axes, held, wanted)
    )


def _choose(op: Op, axes: products.Axes, held: Held, wanted: Spec, grid: Grid) -> Cuts | None:
    suggested = _suggestions(axes, held, wanted)
    options = {role: _options(some, _agreed(some)) for role, some in suggested.items()}
    usual = min(_choices(options), key=functools.partial(_cost, op, axes, held, wanted))
    if op.name != "dot_general":  # XLA would multiply every row by every group.
        return usual
    inside = _specs(axes, usual)
    product = trials.Product(
        op.params["dimension_numbers"],
        tuple(jax.ShapeDtypeStruct(v.aval.shape, v.dtype) for v in (*op.inputs, op.output)),
        (held[0] or inside[0], held[1] or inside[1], wanted),
        grid,
    )
    if _is_beyond_doubt(product, inside):
        return usual
    limit = trials.moved_bytes(product, None)
    tried = (usual, *_others(op, axes, held, wanted, grid))
    return next((c for c in tried if trials.moved_bytes(product, _specs(axes, c)) <= limit), None)


def local_product(op: Op, held: Held, wanted: Spec, grid: Grid) -> Local:
    """A product as one device runs it. Raises `Refusal` to leave it to XLA."""
    axes = products.axes(op)
    if (cuts := _choose(op, axes, held, wanted, grid)) is None:
        raise Refusal(
            "its operands and its result are sharded unalike, and XLA's partitioner moves fewer "
            "bytes for it than resharding them would",
            "reshard an operand first",
        )
    apply = binding(op)
    if op.name != "dot_general" and any(cuts[r] for r in cuts if r[0] in ("b", "g", axes.ragged)):
        if _mode(op, axes) is None:
            raise Refusal("it is a batch of grouped products on sharded rows", "use jax.shard_map")
        apply = _regrouped(op, axes, cuts)
    *operands, result = _specs(axes, cuts)
    operands += (specs.replicated(len(value.shape)) for value in op.inputs[2:])
    summed = _summed(axes, cuts)
    return Local(operands, [result], apply, Partial("sum", summed) if summed else None)
