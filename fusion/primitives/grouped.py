"""The grouped product: one primitive, closed under differentiation, transposition and batching.

Group `i` owns rows `offsets[i]:offsets[i + 1]`. The offsets are int32 `[g + 1]`, never decrease
and lie within `[0, m]`. A row outside them belongs to no group: it gives zeros and contributes
nothing, whatever it holds.

    mode               lhs      rhs         result
    rows               [m, k]   [g, k, n]   [m, n]
    rows_transposed    [m, k]   [g, n, k]   [m, n]
    contraction        [m, k]   [m, n]      [g, k, n]

Each transpose of one mode is another mode, so no weight is ever transposed in memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import ArrayLike, DTypeLike

from analysis.compat import mesh_axes, vary_alike
from analysis.program.extents import MAX_ROWS
from fusion.compat import canonicalize_precision, widen_short_int8

type Mode = Literal["rows", "rows_transposed", "contraction"]
type _Shaped = jax.Array | ShapedArray

_AXES = {
    "rows": ("mk", "gkn", "mn"),
    "rows_transposed": ("mk", "gnk", "mn"),
    "contraction": ("mk", "mn", "gkn"),
}
_MAX_TILE_ROWS = 1024


def grouped_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    offsets: ArrayLike,
    *,
    mode: Mode = "rows",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Binds the primitive. `offsets` must be valid, as those of `offsets_from_extents` are."""
    if preferred_element_type is None:
        preferred_element_type = jnp.result_type(lhs, rhs)
    return grouped_dot_p.bind(
        *vary_alike(lhs, rhs, jnp.asarray(offsets)),
        mode=mode,
        precision=canonicalize_precision(precision),
        preferred_element_type=jax.dtypes.canonicalize_dtype(preferred_element_type),
    )


def _result_shape(lhs: _Shaped, rhs: _Shaped, offsets: _Shaped, mode: Mode) -> tuple[int, ...]:
    if offsets.ndim != 1 or offsets.shape[0] == 0 or offsets.dtype != np.int32:
        raise TypeError(f"A grouped product needs int32[g + 1] offsets, but got {offsets}.")
    left, right, result = _AXES[mode]
    sizes = {"g": offsets.shape[0] - 1}
    for axes, shape in ((left, lhs.shape), (right, rhs.shape)):
        if len(axes) != len(shape) or any(
            sizes.setdefault(axis, size) != size for axis, size in zip(axes, shape, strict=True)
        ):
            raise ValueError(
                f"A grouped product of g={sizes['g']} groups in mode {mode!r} needs shapes "
                f"[{', '.join(left)}] and [{', '.join(right)}], but got {lhs.shape} and "
                f"{rhs.shape}."
            )
    return tuple(sizes[axis] for axis in result)


def _abstract_eval(
    lhs: ShapedArray,
    rhs: ShapedArray,
    offsets: ShapedArray,
    *,
    mode: Mode,
    precision: lax.PrecisionLike,
    preferred_element_type: np.dtype,
) -> ShapedArray:
    shape = _result_shape(lhs, rhs, offsets, mode)
    # On an explicit mesh, the result's rows and columns are sharded as the operands' are. A mesh
    # axis can cut only one of them, and the left operand has the first say.
    over: dict[str, object] = {}
    taken: set[str] = set()
    for operand, axes in zip((lhs, rhs), _AXES[mode], strict=False):
        for axis, names in zip(axes, mesh_axes(operand), strict=True):
            if names and axis in _AXES[mode][2] and taken.isdisjoint(names):
                over[axis] = names
                taken.update(names)
    sharded = rhs if lhs.sharding.mesh.empty else lhs
    sharding = sharded.sharding.update(spec=jax.P(*map(over.get, _AXES[mode][2])))
    return lhs.update(shape, preferred_element_type, False, sharding=sharding)


def grouped_dot_reference(
    lhs: jax.Array,
    rhs: jax.Array,
    offsets: jax.Array,
    *,
    mode: Mode,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike,
) -> jax.Array:
    """The product in plain JAX. On an explicit mesh, XLA chooses how its loops are sharded."""
    params: dict[str, Any] = {
        "mode": mode,
        "precision": precision,
        "preferred_element_type": preferred_element_type,
    }
    avals = [jax.typeof(x) for x in (lhs, rhs, offsets)]
    if not any(any(mesh_axes(aval)) for aval in avals):
        return _loops(lhs, rhs, offsets, **params)
    sharding = _abstract_eval(*avals, **params).sharding
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        loops = partial(_loops, **params)
        axes = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(loops, axes=axes, out_sharding=sharding)(lhs, rhs, offsets)


def _loops(
    lhs: jax.Array,
    rhs: jax.Array,
    offsets: jax.Array,
    *,
    mode: Mode,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike,
) -> jax.Array:
    """A loop over groups, and in each a loop over tiles of its rows."""
    result = jnp.zeros_like(lhs, preferred_element_type, _result_shape(lhs, rhs, offsets, mode))
    if lhs.size == 0 or rhs.size == 0 or result.size == 0:
        return result
    rows, groups = lhs.shape[0], offsets.shape[0] - 1
    tile = min(rows, _MAX_TILE_ROWS, max(8, rows // groups))
    sum_dtype = _sum_dtype(lhs.dtype, rhs.dtype, result.dtype)

    def dot(a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
        # None was resolved when the primitive was bound, and must not be resolved again.
        resolved = lax.Precision.DEFAULT if precision is None else precision
        a, b = (widen_short_int8(x, a.shape[a_axis]) for x in (a, b))
        return lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), resolved, sum_dtype)

    def over_tiles(
        group: jax.Array, step: Callable[..., jax.Array], initial: jax.Array
    ) -> jax.Array:
        start, stop = offsets[group], offsets[group + 1]

        def visit(index: jax.Array, carry: jax.Array) -> jax.Array:
            first = start + index * tile
            # The last tile of the array moves back to stay in bounds; the mask accounts for it.
            base = jnp.minimum(first, rows - tile)
            row = base + lax.broadcasted_iota(jnp.int32, (tile, 1), 0)
            return step(base, (first <= row) & (row < stop), carry)

        return lax.fori_loop(jnp.int32(0), -((start - stop) // tile), visit, initial)

    def rows_at(x: jax.Array, base: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, base, tile)

    def multiply_rows(group: jax.Array, out: jax.Array) -> jax.Array:
        def step(base: jax.Array, owned: jax.Array, out: jax.Array) -> jax.Array:
            product = dot(rows_at(lhs, base), rhs[group], 1, _AXES[mode][1].index("k") - 1)
            merged = jnp.where(owned, product.astype(out.dtype), rows_at(out, base))
            return lax.dynamic_update_slice_in_dim(out, merged, base, 0)

        return over_tiles(group, step, out)

    def contract_rows(group: jax.Array, out: jax.Array) -> jax.Array:
        def step(base: jax.Array, owned: jax.Array, total: jax.Array) -> jax.Array:
            # Masking one side would not do: zero times another group's NaN is NaN.
            a, b = (jnp.where(owned, rows_at(x, base), jnp.zeros((), x.dtype)) for x in (lhs, rhs))
            return total + dot(a, b, 0, 0)

        total = over_tiles(group, step, jnp.zeros_like(lhs, sum_dtype, out.shape[1:]))
        return lax.dynamic_update_index_in_dim(out, total.astype(out.dtype), group, 0)

    body = contract_rows if mode == "contraction" else multiply_rows
    return lax.fori_loop(0, groups, body, result)


def _sum_dtype(lhs: np.dtype, rhs: np.dtype, result: np.dtype) -> np.dtype:
    """Floating-point sums run in f32 or wider. Integer sums wrap alike at any width."""
    floats = [dtype for dtype in (lhs, rhs, result) if jnp.issubdtype(dtype, jnp.inexact)]
    if not floats:
        return result
    return np.result_type(np.float32, *(dtype for dtype in floats if dtype.itemsize >= 4))


def _transpose(
    cotangent: Any, lhs: Any, rhs: Any, offsets: jax.Array, *, mode: Mode, **params: Any
) -> list[Any]:
    for_lhs = ad.is_undefined_primal(lhs)
    aval = (lhs if for_lhs else rhs).aval.to_ct_aval()
    result: Any
    if isinstance(cotangent, ad.Zero):
        result = ad.Zero(aval)
    else:
        a, b, transposed_mode = {
            ("rows", True): (cotangent, rhs, "rows_transposed"),
            ("rows", False): (lhs, cotangent, "contraction"),
            ("rows_transposed", True): (cotangent, rhs, "rows"),
            ("rows_transposed", False): (cotangent, lhs, "contraction"),
            ("contraction", True): (rhs, cotangent, "rows_transposed"),
            ("contraction", False): (lhs, cotangent, "rows"),
        }[mode, for_lhs]
        takes_real_part = jnp.iscomplexobj(cotangent) and not jnp.iscomplexobj(aval)
        params["preferred_element_type"] = cotangent.dtype if takes_real_part else aval.dtype
        result = grouped_dot_p.bind(a, b, offsets, mode=transposed_mode, **params)
        if takes_real_part:
            result = jnp.real(result).astype(aval.dtype)
        if mesh_axes(jax.typeof(result)) != mesh_axes(aval):
            result = jax.reshard(
                result, jax.typeof(result).sharding.update(spec=aval.sharding.spec)
            )
    return [result, None, None] if for_lhs else [None, result, None]


def _batch(
    args: Sequence[jax.Array], dims: Sequence[int], *, mode: Mode, **params: object
) -> tuple[jax.Array, int]:
    product = partial(grouped_dot_p.bind, mode=mode, **params)
    batched = [index for index, dim in enumerate(dims) if dim is not None]
    size = args[batched[0]].shape[dims[batched[0]]]
    if batched in ([0], [1]):
        # A batch of one operand joins the axis that only that operand has.
        (side,) = batched
        own, other, result = _AXES[mode][side], _AXES[mode][1 - side], _AXES[mode][2]
        (free,) = set(own) - set(other) - {"g"}
        at, result_at = own.index(free), result.index(free)
        x = jnp.moveaxis(args[side], dims[side], at + 1)
        if free != "m" or x.shape[at] * size <= MAX_ROWS:
            operands = list(args)
            operands[side] = lax.collapse(x, at, at + 2)
            if free == "m":
                operands[2] = args[2] * np.int32(size)
            y = product(*operands)
            shape = (*y.shape[:result_at], x.shape[at], size, *y.shape[result_at + 1 :])
            return y.reshape(shape), result_at + 1

    # Stacking the groups instead would leave rows of no group between one batch entry and the
    # next, which offsets cannot say.
    def one(entries: dict[int, jax.Array]) -> jax.Array:
        return product(*(entries.get(index, arg) for index, arg in enumerate(args)))

    return lax.map(one, {index: jnp.moveaxis(args[index], dims[index], 0) for index in batched}), 0


grouped_dot_p = Primitive("grouped_dot")
grouped_dot_p.def_impl(partial(xla.apply_primitive, grouped_dot_p))
grouped_dot_p.def_abstract_eval(_abstract_eval)
ad.defjvp(
    grouped_dot_p,
    lambda tangent, lhs, rhs, offsets, **kw: grouped_dot_p.bind(tangent, rhs, offsets, **kw),
    lambda tangent, lhs, rhs, offsets, **kw: grouped_dot_p.bind(lhs, tangent, offsets, **kw),
    None,
)
ad.primitive_transposes[grouped_dot_p] = _transpose
batching.primitive_batchers[grouped_dot_p] = _batch
mlir.register_lowering(grouped_dot_p, mlir.lower_fun(grouped_dot_reference, multiple_results=False))
