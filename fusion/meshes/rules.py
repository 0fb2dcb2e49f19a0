"""For each primitive, whether a device can apply it to its own shards, and to which shards.

Most rules name the axes of the operands and the results, as an einsum does. Axes of one name must
be sharded alike, and an axis with no name must be whole. A primitive with no rule, or whose rule
does not apply, is left to XLA's partitioner.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import numpy as np

from analysis.program.graph import Op
from analysis.rules import elementwise
from fusion.meshes import specs
from fusion.meshes.crossing import Partial
from fusion.meshes.specs import Digits, Spec

type Names = Sequence[Hashable | None]
type Held = Sequence[Spec | None]
"""How each operand is sharded. One that has no sharding of its own is None."""
type Start = Callable[[int, Digits], jax.Array]
"""Given the length of an axis and its digits, where this device's part of it starts."""
type Apply = Callable[..., Sequence[jax.Array]]
"""Takes a `Start` and the operands' shards, and returns those of the results."""


@dataclasses.dataclass(frozen=True)
class Local:
    """An operation as one device runs it.

    Attributes:
        partial: what is still to be combined between devices.
    """

    operands: Sequence[Spec]
    results: Sequence[Spec]
    apply: Apply
    partial: Partial | None = None


type Rule = Callable[[Op, Held, Sequence[Spec]], Local | None]


def binding(op: Op, **changes: object) -> Apply:
    """Applies the primitive of `op`, with some other parameters and no sharding."""
    meshless = {name: None for name in ("sharding", "out_sharding") if name in op.params}

    def apply(start: Start, *shards: jax.Array) -> Sequence[jax.Array]:
        results = op.primitive.bind(*shards, **{**op.params, **meshless, **changes})
        return results if op.primitive.multiple_results else [results]

    return apply


def spec_of[N](names: Sequence[N | None], over: Mapping[N, Digits]) -> Spec:
    return tuple(() if name is None else over.get(name, ()) for name in names)


def by_names(
    op: Op, wanted: Sequence[Spec], operands: Sequence[Names], result: Names, **changes: object
) -> Local | None:
    """The operands follow the results, which all have the axes `result`, as they do under XLA."""
    over = {
        name: digits for name, digits in zip(result, wanted[0], strict=True) if name is not None
    }
    if any(spec != spec_of(result, over) for spec in wanted):
        return None
    return Local([spec_of(names, over) for names in operands], wanted, binding(op, **changes))


def in_place(local: Local | None, held: Held) -> Local | None:
    """`local`, unless an operand would have to move. XLA may know a cheaper way then."""
    pairs = zip(held, local.operands, strict=True) if local else ()
    return local if all(old is None or specs.contains(old, new) for old, new in pairs) else None


def _shape(op: Op, operand: int = 0) -> tuple[int, ...]:
    return op.inputs[operand].aval.shape


def _result_shard(op: Op, wanted: Sequence[Spec]) -> tuple[int, ...]:
    return specs.shard_shape(op.output.aval.shape, wanted[0])


def _all_but(rank: int, *whole: int) -> Names:
    return [None if axis in whole else axis for axis in range(rank)]


def _aligned(
    op: Op, held: Held, wanted: Sequence[Spec], *whole: int, **changes: object
) -> Local | None:
    """For operands that are scalars, or have the axes of the result. Only `whole` axes differ."""
    names = _all_but(len(wanted[0]), *whole)
    operands = [names if value.shape else () for value in op.inputs]
    return in_place(by_names(op, wanted, operands, names, **changes), held)


def _elementwise(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    shape = op.output.aval.shape
    if op.params.get("layout") is not None or any(
        len(v.shape) not in (0, len(shape)) for v in op.inputs
    ):
        return None
    if op.name == "bitcast_convert_type" and _shape(op) != shape:
        return None
    if op.name in ("reshard", "sharding_constraint"):
        return Local(wanted, wanted, lambda start, x: [x])
    operands = [
        [axis if size == shape[axis] else None for axis, size in enumerate(value.aval.shape)]
        for value in op.inputs
    ]
    return by_names(op, wanted, operands, range(len(shape)))


def _broadcast(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    shape, placed = (
        op.params["shape"],
        zip(op.params["broadcast_dimensions"], _shape(op), strict=True),
    )
    names = [axis if size == shape[axis] else None for axis, size in placed]
    return by_names(op, wanted, [names], range(len(shape)), shape=_result_shard(op, wanted))


def _iota(op: Op, held: Held, wanted: Sequence[Spec]) -> Local:
    axis, shape, dtype = op.params["dimension"], _result_shard(op, wanted), op.output.dtype
    if not wanted[0][axis]:
        return Local((), wanted, binding(op, shape=shape))

    def apply(start: Start) -> list[jax.Array]:
        first = start(op.params["shape"][axis], wanted[0][axis])
        return [(jax.lax.broadcasted_iota(first.dtype, shape, axis) + first).astype(dtype)]

    return Local((), wanted, apply)


def _transpose(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    return by_names(op, wanted, [range(len(_shape(op)))], op.params["permutation"])


def _squeeze(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    names = _all_but(len(_shape(op)), *op.params["dimensions"])
    return by_names(op, wanted, [names], [name for name in names if name is not None])


def _reshape(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    """Each digit must cut both arrays at the same place in the row-major order of the elements."""
    if op.params["dimensions"] is not None or not op.output.size:
        return None
    cuts = {
        math.prod(op.output.aval.shape[:axis]) * specs.parts(digits[:i]): digit
        for axis, digits in enumerate(wanted[0])
        for i, digit in enumerate(digits)
    }
    operand = []
    for axis, size in enumerate(_shape(op)):
        taken: Digits = ()
        while (place := math.prod(_shape(op)[:axis]) * specs.parts(taken)) in cuts:
            if size % (specs.parts(taken) * cuts[place].size):
                break
            taken += (cuts.pop(place),)
        operand.append(taken)
    apply = binding(op, new_sizes=_result_shard(op, wanted))
    return None if cuts else in_place(Local([tuple(operand)], wanted, apply), held)


def _resized(op: Op) -> list[int]:
    return [axis for axis, size in enumerate(_shape(op)) if size != op.output.aval.shape[axis]]


def _slice(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    limits = specs.shard_shape(op.params["limit_indices"], wanted[0])
    return _aligned(op, held, wanted, *_resized(op), limit_indices=limits)


def _dynamic_slice(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    """Along an axis that it takes whole, the start is clamped to zero on a shard too."""
    return _aligned(op, held, wanted, *_resized(op), slice_sizes=_result_shard(op, wanted))


def _update_slice(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    partly = (axis for axis, size in enumerate(_shape(op, 1)) if size != _shape(op)[axis])
    return _aligned(op, held, wanted, *partly)


def _pad(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    padded = (axis for axis, config in enumerate(op.params["padding_config"]) if any(config))
    return _aligned(op, held, wanted, *padded)


def _along(param: str) -> Rule:
    """For a primitive that works along the axis or axes of one parameter."""

    def rule(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
        return _aligned(op, held, wanted, *np.ravel(op.params[param]))

    return rule


def _stack(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    names = _all_but(len(wanted[0]), op.params["axis"])
    each = [name for name in names if name is not None]
    return in_place(by_names(op, wanted, [each] * len(held), names), held)


def _reduction(kind: str | None) -> Rule:
    """Each device reduces what it holds. With no `kind`, their results cannot be combined."""

    def rule(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
        axes, rest = op.params["axes"], iter(wanted[0])
        spec = tuple(() if axis in axes else next(rest) for axis in range(len(_shape(op))))
        if held[0] is not None and not specs.contains(held[0], spec):
            spec = held[0]
        over = tuple(digit for axis in axes for digit in spec[axis])
        result = tuple(digits for axis, digits in enumerate(spec) if axis not in axes)
        if not over:
            return Local([spec], [result], binding(op))
        return Local([spec], [result], binding(op), Partial(kind, over)) if kind else None

    return rule


def _offsets(op: Op, held: Held, wanted: Sequence[Spec]) -> Local | None:
    names = _all_but(len(wanted[0]), len(wanted[0]) - 1)
    return by_names(op, wanted, [names, names[:-1]][: len(held)], names)


RULES: dict[str, Rule] = {
    **dict.fromkeys(elementwise.NAMES - {"pvary"}, _elementwise),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _along("axis")),
    **dict.fromkeys(
        ("argmax", "argmin", "reduce_and", "reduce_or", "reduce_prod"), _reduction(None)
    ),
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update_slice,
    "extent_offsets": _offsets,
    "iota": _iota,
    "pad": _pad,
    "reduce_max": _reduction("max"),
    "reduce_min": _reduction("min"),
    "reduce_sum": _reduction("sum"),
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "slice": _slice,
    "sort": _along("dimension"),
    "squeeze": _squeeze,
    "stack": _stack,
    "tile": lambda op, held, wanted: _aligned(op, held, wanted, *_resized(op)),
    "top_k": _along("axis"),
    "transpose": _transpose,
}
