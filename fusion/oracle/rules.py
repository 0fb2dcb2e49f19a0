"""What each primitive means, in NumPy, with every float held as a float64.

NumPy keeps the oracle independent of the compiler that it judges, and compiles nothing.
A primitive with no rule here is run by JAX on the CPU.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import DTypeLike
from scipy import special

Rule = Callable[..., Any]
type Atom = core.Var | core.Literal
type Shape = tuple[int, ...]

_CALLS = frozenset({
    "jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint",
    "custom_jvp_call", "custom_vjp_call",
})  # fmt: skip


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def dtype_of(atom: Atom) -> np.dtype:
    return atom.aval.dtype  # type: ignore[attr-defined]


def called(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """The body of a plain call."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many constants a scan has, and how many values it carries."""
    body = eqn.params["jaxpr"]

    def unstacked(outer: Sequence[Atom], inner: Sequence[jax.core.ShapedArray]) -> int:
        return sum(
            getattr(a.aval, "shape", ()) == b.shape for a, b in zip(outer, inner, strict=True)
        )

    carried = unstacked(eqn.outvars, body.out_avals)
    return unstacked(eqn.invars, body.in_avals) - carried, carried


def widen(x: Any) -> Any:
    """`x` on the host, in 64 bits if it is inexact. Random keys stay JAX arrays."""
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return jax.device_put(x, jax.devices("cpu")[0])
    x = np.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return x.astype(np.complex128, copy=False)
    return x.astype(np.float64, copy=False) if is_float(x.dtype) else x


def cast(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """XLA's conversion: floats round to nearest even, and saturate into integers."""
    if is_float(dtype):
        return widen(np.real(x).astype(np.float64, copy=False).astype(dtype))
    if not jnp.issubdtype(dtype, jnp.integer):
        return widen(x.astype(dtype))
    if not is_float(x.dtype):
        return x.astype(np.int64).astype(dtype)
    limits = jnp.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0)
    exact = inside.astype(np.int64 if limits.min else np.uint64).astype(dtype)
    low, high = np.array(limits.min, dtype), np.array(limits.max, dtype)
    return np.where(x <= limits.min, low, np.where(x >= limits.max, high, exact))


def reduce_precision(
    x: np.ndarray, exponent_bits: int, mantissa_bits: int, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """For an operand of `dtype`, whose range and subnormals stay unless exponent bits are lost."""
    info = jnp.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(x), float(info.smallest_normal)))
    unit = exponent - min(mantissa_bits, info.nmant) - 1
    x = np.ldexp(np.rint(np.ldexp(x, -unit)), unit)
    if exponent_bits >= info.nexp:
        return cast(x, dtype)
    bias = 2 ** (exponent_bits - 1) - 1
    x = np.where(np.abs(x) >= np.ldexp(1.0, bias + 1), np.copysign(np.inf, x), x)
    return np.where(np.abs(x) < np.ldexp(1.0, 1 - bias), np.copysign(0.0, x), x)


def _round(x: np.ndarray, rounding_method: lax.RoundingMethod) -> np.ndarray:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return np.rint(x)
    return np.trunc(x + np.copysign(0.5, x))


def _broadcast(x: np.ndarray, shape: Shape, broadcast_dimensions: Shape, **_: object) -> np.ndarray:
    new_axes = tuple(i for i in range(len(shape)) if i not in broadcast_dimensions)
    x = np.transpose(x, np.argsort(broadcast_dimensions).tolist())
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _reshape(x: np.ndarray, new_sizes: Shape, dimensions: Shape | None, **_: object) -> np.ndarray:
    return np.reshape(x if dimensions is None else np.transpose(x, dimensions), new_sizes)


def _slice(
    x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or (1,) * x.ndim))]


def _iota(dtype: DTypeLike, shape: Shape, dimension: int, **_: object) -> np.ndarray:
    return _broadcast(cast(np.arange(shape[dimension]), dtype), shape, (dimension,))


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = np.where(which.astype(np.int64) >= i, case, result)
    return result


def _ignoring_params(fn: Rule) -> Rule:
    return lambda *xs, **_: fn(*xs)


#: Primitives that only move or choose elements, of any type.
MOVEMENTS: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions: np.squeeze(x, tuple(dimensions)),
    "transpose": lambda x, permutation: np.transpose(x, permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "tile": lambda x, reps: np.tile(x, reps),
    "iota": _iota,
    "select_n": _select,
    **dict.fromkeys(
        ("copy", "name", "stop_gradient", "pvary", "reshard", "sharding_constraint"),
        lambda x, **_: x,
    ),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda *xs, **_: xs),
}

#: Arithmetic that rounds correctly, so is exact whenever its result fits the type.
ARITHMETIC: dict[str, Rule] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": _ignoring_params(np.multiply),
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "reduce_max": lambda x, axes, **_: np.max(x, axes, initial=_extreme(x, -1)),
    "reduce_min": lambda x, axes, **_: np.min(x, axes, initial=_extreme(x, +1)),
    "reduce_sum": lambda x, axes, **_: np.sum(x, axes),
}

#: Float functions that a GPU computes to within a few units in the last place of an f32.
APPROXIMATE: dict[str, Rule] = {
    "integer_pow": lambda x, y: x ** float(y),
    **{
        name: _ignoring_params(fn)
        for name, fn in {
            "div": np.divide,
            "pow": np.power,
            "sqrt": np.sqrt,
            "rsqrt": lambda x: 1 / np.sqrt(x),
            "cbrt": np.cbrt,
            "exp": np.exp,
            "exp2": np.exp2,
            "expm1": np.expm1,
            "log": np.log,
            "log1p": np.log1p,
            "logistic": special.expit,
            "tanh": np.tanh,
            "sin": np.sin,
            "cos": np.cos,
            "tan": np.tan,
            "asin": np.arcsin,
            "acos": np.arccos,
            "atan": np.arctan,
            "atan2": np.arctan2,
            "sinh": np.sinh,
            "cosh": np.cosh,
            "asinh": np.arcsinh,
            "acosh": np.arccosh,
            "atanh": np.arctanh,
            "log2": np.log2,
            "erf": special.erf,
            "erfc": special.erfc,
            "one_minus_square": lambda x: (1 - x) * (1 + x),
        }.items()
    },
}

#: Float functions that jump, so that a small error in the operand can change the result.
STEPS: dict[str, Rule] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round": _round,
    "sign": np.sign,
    "reduce_precision": reduce_precision,
}

COMPARISONS: dict[str, Rule] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

_PREDICATES: dict[str, Rule] = {
    **COMPARISONS,
    "is_finite": np.isfinite,
    "argmax": lambda x, axes, index_dtype: np.argmax(x, axes[0]).astype(index_dtype),
    "argmin": lambda x, axes, index_dtype: np.argmin(x, axes[0]).astype(index_dtype),
}
_BITWISE: dict[str, Rule] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_FLOAT_RULES = ARITHMETIC | APPROXIMATE | STEPS | _PREDICATES
_INTEGER_RULES = ARITHMETIC | _BITWISE | _PREDICATES

# These carry a combining function typed for the narrow operands, so they are traced afresh.
_SCATTERS: dict[str, Rule] = {
    "scatter": lax.scatter,
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}


def _extreme(x: np.ndarray, sign: int) -> float:
    if is_float(x.dtype):
        return sign * np.inf
    return np.iinfo(x.dtype).max if sign > 0 else np.iinfo(x.dtype).min


def apply(eqn: core.JaxprEqn, *xs: Any) -> list[Any]:
    """The results of one equation that is neither a product, a cast nor a call."""
    name, dtypes = eqn.primitive.name, [x.dtype for x in xs]
    if any(jnp.issubdtype(dtype, jax.dtypes.extended) for dtype in dtypes):
        results = _apply_with_jax(eqn, xs)
    elif name in MOVEMENTS:
        results = MOVEMENTS[name](*xs, **eqn.params)
    elif name == "reduce_precision":
        bits = eqn.params["exponent_bits"], eqn.params["mantissa_bits"]
        results = reduce_precision(xs[0], *bits, dtype_of(eqn.invars[0]))
    elif name in _FLOAT_RULES and all(map(is_float, dtypes)):
        results = _FLOAT_RULES[name](*xs, **eqn.params)
    elif name in _INTEGER_RULES and all(map(_fits_int64, dtypes)):
        results = _INTEGER_RULES[name](*(x.astype(np.int64) for x in xs), **eqn.params)
        results = cast(np.asarray(results), dtype_of(eqn.outvars[0]))
    else:
        results = _apply_with_jax(eqn, xs)
    return [widen(y) for y in (results if eqn.primitive.multiple_results else [results])]


def _fits_int64(dtype: np.dtype) -> bool:
    return dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.integer) and dtype != np.uint64)


def _apply_with_jax(eqn: core.JaxprEqn, xs: Sequence[Any]) -> Any:
    name, params = eqn.primitive.name, eqn.params
    with jax.default_device(jax.devices("cpu")[0]):
        if name not in _SCATTERS and _needs_its_own_types(eqn):
            xs = [
                x.astype(dtype_of(atom)) if isinstance(x, np.ndarray) else x
                for x, atom in zip(xs, eqn.invars, strict=True)
            ]
            results = core.jaxpr_as_fun(_alone(eqn))(*xs)
            return results if eqn.primitive.multiple_results else results[0]
        with jax.enable_x64(True):
            if name in _SCATTERS:
                return _SCATTERS[name](*xs, params["dimension_numbers"], mode=params["mode"])
            if params.get("preferred_element_type") and is_float(xs[0].dtype):
                params = params | {"preferred_element_type": np.dtype(np.float64)}
            return eqn.primitive.bind(*map(jnp.asarray, xs), **params)


def _alone(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    operands = [core.Var(v.aval) for v in eqn.invars]
    origin = core.DebugInfo("oracle", eqn.primitive.name, None, None)
    body = [eqn.replace(invars=[*operands])]
    return core.ClosedJaxpr(core.Jaxpr([], operands, eqn.outvars, body, eqn.effects, origin), [])


def _needs_its_own_types(eqn: core.JaxprEqn) -> bool:
    typed = ("bitcast_convert_type", "nextafter", "call_hi_primitive", "ffi_call", "pure_callback")
    return eqn.primitive.name in typed or any(True for _ in core.jaxprs_in_params(eqn.params))


def dot(lhs: np.ndarray, rhs: np.ndarray, dimension_numbers: lax.DotDimensionNumbers) -> np.ndarray:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = dimension_numbers

    def as_matrices(
        x: np.ndarray, batch: Sequence[int], k: Sequence[int]
    ) -> tuple[np.ndarray, list[int]]:
        free = [i for i in range(x.ndim) if i not in (*batch, *k)]
        shape = [math.prod(x.shape[i] for i in axes) for axes in (batch, free, k)]
        return x.transpose(*batch, *free, *k).reshape(shape), [x.shape[i] for i in free]

    (a, m), (b, n) = as_matrices(lhs, lhs_batch, lhs_k), as_matrices(rhs, rhs_batch, rhs_k)
    return (a @ b.swapaxes(1, 2)).reshape([*(lhs.shape[i] for i in lhs_batch), *m, *n])


def _group_ranges(sizes: np.ndarray, extent: int) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, with them. Negative sizes are empty; the axis cuts the rest."""
    start = 0
    for group, size in enumerate(sizes.tolist()):
        stop = min(start + max(size, 0), extent)
        if stop > start:
            yield group, slice(start, stop)
        start = stop


def ragged_dot(
    lhs: np.ndarray, rhs: np.ndarray, sizes: np.ndarray, numbers: lax.RaggedDotDimensionNumbers
) -> np.ndarray:
    """`lax.ragged_dot_general` as a loop over groups, which reads nothing outside a group."""
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = dimensions = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if ragged in lhs_batch:
        return dot(lhs, rhs, dimensions)  # Groups of batch elements are just batch elements.
    lhs_free = [i for i in range(lhs.ndim) if i not in (*lhs_batch, *lhs_k)]
    rhs_free = [i for i in range(rhs.ndim) if i not in (*rhs_batch, *rhs_k)]
    kept = [*lhs_batch, *lhs_free]
    peers = list(lhs_k) if ragged in lhs_k else lhs_free
    outer = [*lhs_batch, *peers[: peers.index(ragged)]]
    in_rhs = dict(zip((*lhs_batch, *lhs_k), (*rhs_batch, *rhs_k), strict=True))
    groups = sizes.shape[-1]
    sizes = np.broadcast_to(sizes, (*(lhs.shape[i] for i in outer), groups))

    # Both modes fill [group, batch, m, n]. With ragged rows the group axis has one entry, and
    # rhs's own group axis stays as a unit axis of n until the end.
    by_rows = bool(numbers.rhs_group_dimensions)
    n = [1 if i in numbers.rhs_group_dimensions else rhs.shape[i] for i in rhs_free]
    out = np.zeros([1 if by_rows else groups, *(lhs.shape[i] for i in kept), *n], lhs.dtype)
    for position in np.ndindex(sizes.shape[:-1]):
        for group, rows in _group_ranges(sizes[position], lhs.shape[ragged]):
            cut = {axis: slice(i, i + 1) for axis, i in zip(outer, position, strict=True)}
            cut[ragged] = rows
            rhs_cut = {in_rhs[axis]: part for axis, part in cut.items() if axis in in_rhs}
            rhs_cut |= dict.fromkeys(numbers.rhs_group_dimensions, slice(group, group + 1))
            a, b = lhs[_index(cut, range(lhs.ndim))], rhs[_index(rhs_cut, range(rhs.ndim))]
            out[0 if by_rows else group, ...][_index(cut, kept)] += dot(a, b, dimensions)
    if by_rows:
        return out[0].squeeze(len(kept) + rhs_free.index(numbers.rhs_group_dimensions[0]))
    return out


def _index(cut: dict[int, slice], axes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(cut.get(axis, slice(None)) for axis in axes)


def grouped_dot(lhs: np.ndarray, rhs: np.ndarray, offsets: np.ndarray, mode: str) -> np.ndarray:
    """The primitive of `fusion.grouped`, as a loop over groups."""
    groups = [slice(start, stop) for start, stop in itertools.pairwise(offsets.tolist())]
    if mode == "contraction":
        out = np.zeros((len(groups), lhs.shape[1], rhs.shape[1]), lhs.dtype)
        for group, rows in enumerate(groups):
            out[group] = lhs[rows].T @ rhs[rows]
        return out
    weights = rhs.swapaxes(1, 2) if mode == "rows_transposed" else rhs
    out = np.zeros((lhs.shape[0], weights.shape[2]), lhs.dtype)
    for weight, rows in zip(weights, groups, strict=True):
        out[rows] = lhs[rows] @ weight
    return out


def product_rule(eqn: core.JaxprEqn) -> Rule | None:
    """For a product, the function of its operands that computes it."""
    match eqn.primitive.name:
        case "dot_general":
            return functools.partial(dot, dimension_numbers=eqn.params["dimension_numbers"])
        case "ragged_dot_general":
            numbers = eqn.params["ragged_dot_dimension_numbers"]
            return functools.partial(ragged_dot, numbers=numbers)
        case "grouped_dot":
            return functools.partial(grouped_dot, mode=eqn.params["mode"])
    return None
