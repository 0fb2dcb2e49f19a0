"""The oracle of the numerical contract: what a function's results may be.

    check(fn, args, jax.jit(fuse(fn))(*args))

`evaluate` interprets the function in float64 on the CPU, rounding only where the program asks
to. With each value it gives an allowance: how far the choices left to an implementation can move
it. Those are the order of a sum, the last bits of a transcendental function, and whether an
intermediate is rounded to its type or kept wider. `check` holds a result to twice the error of
`jax.jit(fn)` plus that allowance. Where nothing had to round, the allowance is zero.

The contract's two liberties are found in `liberties`. The reference does without a cast that may
move. Where NaN or infinity lies under a mask, a second reference does not read it, and each
element of a result may follow either.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from analysis.api import close_over_static
from analysis.program.tracing import Function, PyTree
from fusion.options import plain_jit
from fusion.oracle import liberties
from fusion.oracle.rules import cast, is_float, widen
from fusion.oracle.runs import Interpreter, Runs, rounding_error, spread

#: Standard deviations of the random runs' error norms that an allowance covers. The norm of a
#: large output hardly varies between runs, so this matters only for outputs with few elements.
DEVIATIONS = 8
#: The largest of many errors varies more than their norm, so its bound is this much wider.
PEAK_FACTOR = 4


class ContractError(AssertionError):
    """A result is not one that its function may give."""


@dataclasses.dataclass(frozen=True)
class Expected:
    """One output of a function.

    Attributes:
      value: the reference; float64 if the output is a float, and of its own type otherwise.
      allowance: for each element, the error that legal roundings can cause. It is infinite where
        they decide whether the element is finite.
      dtype: the output's type.
      ragged: whether the function has a ragged product, which XLA lets NaN leak through.
      unread: the output if nothing is read that a mask gives zero weight, where that may differ.
    """

    value: np.ndarray
    allowance: np.ndarray
    dtype: np.dtype
    ragged: bool = False
    unread: Expected | None = None

    def nearest(self, result: ArrayLike) -> Expected:
        """For each element, whichever of the two references `result` is nearer to."""
        if self.unread is None:
            return self
        got = _numeric(result).astype(np.result_type(self.value, np.float64))

        def excess(want: Expected) -> np.ndarray:
            beyond = np.nan_to_num(np.abs(got - want.value), nan=0) - want.allowance
            unsettled = np.isinf(want.allowance)
            return np.where(_same_kind(got, want.value) | unsettled, beyond, np.inf)

        with np.errstate(all="ignore"):
            skipped = excess(self.unread) < excess(self)
        value = np.where(skipped, self.unread.value, self.value)
        allowance = np.where(skipped, self.unread.allowance, self.allowance)
        return Expected(value, allowance, self.dtype, self.ragged)


def evaluate(fn: Function, *args: PyTree, tf32: bool = False) -> PyTree:
    """`fn(*args)` with an `Expected` for each output.

    With `tf32`, f32 products below the highest precision may drop bits as a GPU's do.
    """
    on_arrays, arrays = close_over_static(fn, args)
    jaxpr, types = jax.make_jaxpr(on_arrays, return_shape=True)(*arrays)
    # NumPy arguments take the types that JAX gives them, which may be narrower.
    inputs = [
        [widen(x if isinstance(x, jax.Array) else np.asarray(x).astype(aval.dtype))]
        for x, aval in zip(arrays, jaxpr.in_avals, strict=True)
    ]
    leaves, tree = jax.tree.flatten(types)
    free = liberties.find(jaxpr)

    def run(interpreter: Interpreter) -> list[Expected]:
        with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
            return [
                _summarise(runs, leaf.dtype, interpreter.saw_ragged_product)
                for runs, leaf in zip(interpreter.call(jaxpr, inputs), leaves, strict=True)
            ]

    as_written = Interpreter(free, tf32=tf32, skips_masked=False)
    outputs = run(as_written)
    if as_written.saw_masked_nan:
        others = run(Interpreter(free, tf32=tf32, skips_masked=True))
        outputs = [dataclasses.replace(a, unread=b) for a, b in zip(outputs, others, strict=True)]
    return jax.tree.unflatten(tree, outputs)


@plain_jit()
def check(
    fn: Function,
    args: Sequence[PyTree],
    result: PyTree,
    *,
    baseline: PyTree = None,
    tf32: bool = False,
) -> None:
    """Raises `ContractError` unless `result` is one that `fn(*args)` may give.

    `baseline` is plain JAX's result, by default `jax.jit(fn)(*args)`.
    """
    if baseline is None:
        on_arrays, arrays = close_over_static(fn, args)
        baseline = jax.jit(on_arrays)(*arrays)
    compare(evaluate(fn, *args, tf32=tf32), result, baseline)


def compare(expected: PyTree, result: PyTree, baseline: PyTree = None) -> None:
    """`check`, given what `evaluate` returned. With no baseline only the allowance counts."""
    trees: list[object] = [jax.tree.structure(x) for x in (result, expected)]
    if trees[0] != trees[1]:
        raise ContractError(f"the result is a {trees[0]}, not a {trees[1]}")
    wanted = jax.tree.leaves_with_path(expected)
    plain = [None] * len(wanted) if baseline is None else jax.tree.leaves(baseline)
    faults = []
    with np.errstate(all="ignore"):
        for (path, want), got, base in zip(wanted, jax.tree.leaves(result), plain, strict=True):
            if fault := _fault(want, got, base):
                faults.append(f"result{jax.tree_util.keystr(path)}: {fault}")
    if faults:
        raise ContractError("\n".join(faults))


def relative_difference(a: PyTree, b: PyTree) -> float:
    """The largest `norm(a - b) / norm(b)` over two pytrees' leaves, computed on their device.

    It is infinite if NaN or infinities are in different places.
    """
    return max(map(float, jax.tree.leaves(jax.tree.map(_relative_difference, a, b))), default=0.0)


@jax.jit
def _relative_difference(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.shape != b.shape:
        raise ValueError(f"cannot compare arrays of shapes {a.shape} and {b.shape}")
    wide = b.dtype if b.dtype.itemsize > 4 and jnp.issubdtype(b.dtype, jnp.inexact) else jnp.float32
    a, b = a.astype(wide), b.astype(wide)
    finite = jnp.isfinite(a) & jnp.isfinite(b)
    agree = jnp.all(finite | (a == b) | (jnp.isnan(a) & jnp.isnan(b)))
    a, b = jnp.where(finite, a, 0), jnp.where(finite, b, 0)
    # Scaled, so that the squares neither overflow nor vanish.
    peak = jnp.maximum(jnp.max(jnp.abs(a), initial=0), jnp.max(jnp.abs(b), initial=0))
    error, size = (jnp.sum(jnp.abs(x / jnp.where(peak > 0, peak, 1)) ** 2) for x in (a - b, b))
    return jnp.where(agree, jnp.where(error == 0, 0, jnp.sqrt(error / size)), jnp.inf)


def _numeric(x: ArrayLike) -> np.ndarray:
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return widen(x)


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(x)))


def _peak(x: np.ndarray) -> float:
    return float(np.max(x, initial=0))


def _same_kind(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where both are finite, both NaN, or the same infinity."""
    return (np.isfinite(a) & np.isfinite(b)) | (np.isnan(a) & np.isnan(b)) | (a == b)


def _stored(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`x`, but infinite or NaN where it overflows `dtype`."""
    if not is_float(dtype):
        return x
    rounded = cast(x, dtype)
    return np.where(np.isfinite(rounded), x, rounded)


def _summarise(runs: Runs, dtype: np.dtype, ragged: bool) -> Expected:
    runs = [_numeric(run) for run in runs]
    if not jnp.issubdtype(dtype, jnp.inexact):
        return Expected(runs[0], spread([x.astype(np.float64) for x in runs]), dtype, ragged)
    value, *others = runs = [_stored(run, dtype) for run in runs]
    settled = functools.reduce(np.logical_and, (_same_kind(value, x) for x in runs))
    allowance = np.zeros(value.shape)
    if others:
        measured = settled & np.isfinite(value)
        typed, *errors = (np.where(measured, np.abs(x - value), 0) for x in others)
        norms = [_norm(error) for error in errors]
        typical = np.sqrt(np.mean(np.square(errors), axis=0))
        if typical.any():
            typical = typical * (np.mean(norms) + DEVIATIONS * np.std(norms)) / _norm(typical)
        allowance = np.max([2 * typed, typical, *errors], axis=0)
    if is_float(dtype):
        # A GPU may flush subnormal f32 numbers to zero.
        rounding = np.maximum(rounding_error(value, dtype), np.finfo(np.float32).smallest_normal)
        exact = (allowance == 0) & (cast(value, dtype) == value)
        allowance = np.where(exact | ~np.isfinite(value), 0, np.maximum(allowance, rounding))
    else:
        allowance = allowance + jnp.finfo(dtype).eps * np.abs(value)
    return Expected(value, np.where(settled, allowance, np.inf), dtype, ragged)


def _fault(want: Expected, result: ArrayLike, baseline: ArrayLike | None) -> str | None:
    """What is wrong with one output, if anything."""
    dtype = result.dtype if hasattr(result, "dtype") else jnp.result_type(result)
    got = _numeric(result)
    if (got.shape, dtype) != (want.value.shape, want.dtype):
        return f"is {dtype}{list(got.shape)}, not {want.dtype}{list(want.value.shape)}"

    want = want.nearest(result)

    def example(badness: np.ndarray) -> str:
        at = tuple(map(int, np.unravel_index(np.argmax(badness), got.shape)))
        return f"element {list(at)} is {got[at]}, not {want.value[at]}"

    if not jnp.issubdtype(dtype, jnp.inexact):
        distance = np.abs(got.astype(np.float64) - want.value.astype(np.float64))
        wrong = np.where(want.allowance == 0, got != want.value, distance > want.allowance)
        if baseline is not None:
            wrong &= got != _numeric(baseline)
        return f"{wrong.sum()} of {got.size} are wrong; {example(wrong)}" if wrong.any() else None

    base = want.value if baseline is None else _numeric(baseline)
    settled = np.isfinite(want.allowance)
    misplaced = settled & ~_same_kind(got, want.value)
    if not want.ragged:
        misplaced &= ~_same_kind(got, base)
    if misplaced.any():
        return f"NaN or infinity differs in {misplaced.sum()} of {got.size}; {example(misplaced)}"

    measured = settled & np.isfinite(want.value) & np.isfinite(got)
    error = np.where(measured, np.abs(got - want.value), 0)
    base_error = np.where(measured & np.isfinite(base), np.abs(base - want.value), 0)
    allowance = np.where(measured, want.allowance, 0)
    # One wrong element can hide in the norm of a large output, but not in its largest error.
    for name, size, factor in (("error norm", _norm, 1), ("largest error", _peak, PEAK_FACTOR)):
        if size(error) > 2 * size(base_error) + factor * size(allowance):
            return (
                f"{name} {size(error):.3g} exceeds twice the baseline's {size(base_error):.3g} "
                f"plus the allowance {factor * size(allowance):.3g}; {example(error)}"
            )
    return None
