"""Rules for the opcodes that combine elements with a scalar computation.

A body that is one familiar operation becomes the primitive that JAX would have used, such as
`reduce_sum`, so the analysis sees a module as it sees the function that produced it.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from analysis.hlo.elementwise import canonical_opcode, is_float
from analysis.hlo.module import Computation, Instruction, Value
from analysis.hlo.movement import index_vector_last
from analysis.hlo.opaque import opaque

type Body = Callable[..., Value]

_MONOIDS: dict[str, tuple[Body, Body]] = {
    "add": (lax.add, lax.reduce_sum),
    "and": (lax.bitwise_and, lax.reduce_and),
    "maximum": (lax.max, lax.reduce_max),
    "minimum": (lax.min, lax.reduce_min),
    "multiply": (lax.mul, lax.reduce_prod),
    "or": (lax.bitwise_or, lax.reduce_or),
    "xor": (lax.bitwise_xor, lax.reduce_xor),
}
_SCATTERS: dict[str | None, Body] = {
    "add": lax.scatter_add,
    "maximum": lax.scatter_max,
    "minimum": lax.scatter_min,
    "multiply": lax.scatter_mul,
    "subtract": lax.scatter_sub,
}


def _binary_opcode(body: Computation) -> str | None:
    """The opcode of a body that does nothing but apply it to its two parameters."""
    opcode, operands = canonical_opcode(body.root), body.root.operands
    in_order = operands == body.parameters
    commuted = opcode in _MONOIDS and operands[::-1] == body.parameters
    return opcode if len(operands) == 2 and (in_order or commuted) else None


def _is_identity(opcode: str, value: Value) -> bool:
    if not isinstance(value, np.ndarray) or value.shape:
        return False
    if opcode in ("maximum", "minimum"):
        if is_float(value.dtype):
            lowest, highest = -np.inf, np.inf
        else:
            lowest, highest = jnp.iinfo(value.dtype).min, jnp.iinfo(value.dtype).max
        return bool(value.item() == (lowest if opcode == "maximum" else highest))
    if opcode == "and":
        return bool(~value == 0)
    return bool(value.item() == (1 if opcode == "multiply" else 0))


def _halves(instruction: Instruction, operands: Sequence[Value]) -> tuple[Value, Value]:
    """Splits arrays from their initial values, each in the pytree that the body returns."""
    half = len(operands) // 2
    if not half or len(operands) % 2:
        raise ValueError(f"expected arrays and as many initial values, got {len(operands)} in all")
    tree = jax.tree.structure(instruction.called[0].root.type)
    # HLO lets a reduction accumulate in another precision than that of its input.
    pairs = zip(operands[:half], operands[half:], strict=True)
    arrays = [
        x if x.dtype == init.dtype else lax.convert_element_type(x, init.dtype) for x, init in pairs
    ]
    return jax.tree.unflatten(tree, arrays), jax.tree.unflatten(tree, operands[half:])


def _on_pytrees(body: Body) -> Body:
    return lambda x, y: body(*jax.tree.leaves((x, y)))


def _reduce(instruction: Instruction, body: Body, *operands: Value) -> Value:
    x, init = _halves(instruction, operands)
    axes = tuple(sorted(instruction.attributes.dimensions))
    opcode = _binary_opcode(instruction.called[0])
    if opcode not in _MONOIDS or 0 in x.shape:
        return lax.reduce(x, init, _on_pytrees(body), axes)
    combine, reduce = _MONOIDS[opcode]
    result = reduce(x, axes)
    return result if _is_identity(opcode, init) else combine(result, init)


def _reduce_window(instruction: Instruction, body: Body, *operands: Value) -> Value:
    x, init = _halves(instruction, operands)
    window = instruction.attributes.window.dimensions
    opcode = _binary_opcode(instruction.called[0])
    return lax.reduce_window(
        x,
        init,
        _MONOIDS[opcode][0] if opcode in _MONOIDS else _on_pytrees(body),
        window_dimensions=[w.size for w in window],
        window_strides=[w.stride for w in window],
        padding=[(w.padding_low, w.padding_high) for w in window],
        base_dilation=[w.base_dilation for w in window],
        window_dilation=[w.window_dilation for w in window],
    )


def _select_and_scatter(
    instruction: Instruction, _select: Body, _scatter: Body, x: Value, source: Value, init: Value
) -> Value:
    """The gradient of max or min pooling, which is the only form that lax has."""
    select, scatter = instruction.called
    directions = {"GE": primitives.ge_p, "LE": primitives.le_p}
    select_prim = directions.get(select.root.attributes.comparison_direction)
    if not select_prim or (_binary_opcode(select), _binary_opcode(scatter)) != ("compare", "add"):
        return opaque(instruction, (x, source, init))
    window = instruction.attributes.window.dimensions
    result = primitives.select_and_scatter_add_p.bind(
        source,
        x,
        select_prim=select_prim,
        window_dimensions=tuple(w.size for w in window),
        window_strides=tuple(w.stride for w in window),
        padding=tuple((w.padding_low, w.padding_high) for w in window),
    )
    return result if _is_identity("add", init) else lax.add(result, init)


def _scatter(instruction: Instruction, _: Body, *operands: Value) -> Value:
    (body,) = instruction.called
    opcode = _binary_opcode(body)
    if opcode in ("and", "or") and body.root.array.element == "pred":
        opcode = "minimum" if opcode == "and" else "maximum"
    scatter: Callable[..., Value] | None
    scatter = lax.scatter if body.root is body.parameters[-1] else _SCATTERS.get(opcode)
    if scatter is None or len(operands) != 3:
        return opaque(instruction, operands)
    x, indices, updates = operands
    attributes = instruction.attributes
    numbers = attributes.scatter_dimension_numbers
    indices, batch_axes = index_vector_last(
        indices, numbers.index_vector_dim, numbers.scatter_indices_batching_dims
    )
    return scatter(
        x,
        indices,
        updates,
        lax.ScatterDimensionNumbers(
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
            numbers.input_batching_dims,
            batch_axes,
        ),
        indices_are_sorted=bool(attributes.indices_are_sorted),
        unique_indices=bool(attributes.unique_indices),
        mode=lax.GatherScatterMode.FILL_OR_DROP,
    )


RULES: dict[str, Callable[..., Value]] = {
    "map": lambda _, body, *operands: jnp.vectorize(body)(*operands),
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "scatter": _scatter,
    "select-and-scatter": _select_and_scatter,
}
