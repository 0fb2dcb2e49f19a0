"""Runs a jaxpr several times in lockstep, to see how far legal roundings can move each value.

Run 0 is the reference: float64, rounded only at narrowing casts. Run 1 rounds every intermediate
to the type that the program gives it. The other runs add random errors of the size that those
roundings, a reordered sum or an approximate function may have. Sampling follows errors through
cancellation and chains of products, where intervals would grow until they admitted anything.

Two things keep the result both sound and tight. At a jump (a comparison, a cast, an argmax),
an operand within `MARGIN` times its own spread of the edge is pushed over it. And nothing that
is exact in its type is disturbed, so a program on small integers has no spread at all.

A cast that may move is no more than such an intermediate: the reference does without it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import DTypeLike

from fusion.oracle import liberties, unread
from fusion.oracle import rules as rules

#: A value in every run, or a list of one where all runs agree.
Runs = list[Any]

RANDOM_RUNS = 8
RUNS = 2 + RANDOM_RUNS
#: An error lies this far outside those of eight random runs about once in 100,000 times.
MARGIN = 6
#: The error of an approximate function, in half units of the last place.
FUNCTION_ERROR = 6
TF32_MANTISSA_BITS = 10

_NEVER_ROUND = frozenset({
    *rules.MOVEMENTS, "neg", "abs", "max", "min", "clamp", "reduce_max", "reduce_min",
    "gather", "scatter", "pad", "dynamic_slice", "dynamic_update_slice", "sort", "top_k",
    "bitcast_convert_type",
})  # fmt: skip
_SUMS = frozenset({"reduce_sum", "cumsum", "scatter-add"})


def half_ulp(x: np.ndarray, mantissa_bits: int, smallest_normal: float = 0.0) -> np.ndarray:
    """The largest error of rounding a number near `x`; zero for zero, infinity and NaN."""
    _, exponent = np.frexp(np.maximum(np.abs(x), smallest_normal))
    return np.where(np.isfinite(x) & (x != 0), np.ldexp(1.0, exponent - mantissa_bits - 2), 0.0)


def rounding_error(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    info = jnp.finfo(dtype)
    return half_ulp(x, info.nmant, float(info.smallest_normal))


def spread(runs: Runs) -> np.ndarray:
    """How far any run is from the reference, ignoring what is not finite."""
    reach = np.zeros(np.shape(runs[0]))
    for run in runs[1:]:
        distance = np.abs(run - runs[0])
        reach = np.maximum(reach, np.where(np.isfinite(distance), distance, 0))
    return reach


def _every(runs: Runs) -> Runs:
    return runs * RUNS if len(runs) == 1 else runs


def _map(fn: rules.Rule, *values: Runs) -> Runs:
    count = max(map(len, values), default=1)
    return [fn(*(runs[i % len(runs)] for runs in values)) for i in range(count)]


def _moved(x: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """`x + distance`, but a zero that does not move keeps its sign."""
    return x - (0.0 - distance)


def _holds(new: DTypeLike, old: DTypeLike) -> bool:
    """Whether converting from `old` to `new` loses nothing."""
    if not (rules.is_float(new) and rules.is_float(old)):
        return False
    return jnp.finfo(new).nmant >= jnp.finfo(old).nmant and (
        jnp.finfo(new).maxexp >= jnp.finfo(old).maxexp
    )


def _at_least_f32(dtype: DTypeLike) -> DTypeLike:
    return np.float64 if dtype == np.float64 else np.float32


class Interpreter:
    """With `skips_masked`, nothing is read that a mask gives zero weight.

    Attributes:
      saw_masked_nan: whether that could matter, because a masked operation gave NaN.
    """

    def __init__(self, free: liberties.Liberties, *, tf32: bool, skips_masked: bool) -> None:
        self.free, self.tf32, self.skips_masked = free, tf32, skips_masked
        self.saw_ragged_product = self.saw_masked_nan = False
        self._path: liberties.Path = ()
        self._rng = np.random.default_rng(0)

    def call(self, closed: core.Jaxpr, args: Sequence[Runs]) -> list[Runs]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        env = {v: [rules.widen(c)] for v, c in zip(jaxpr.constvars, consts, strict=True)}
        env |= zip(jaxpr.invars, args, strict=True)

        def read(atom: rules.Atom) -> Runs:
            if isinstance(atom, core.Literal):
                return [rules.widen(np.asarray(atom.val).astype(rules.dtype_of(atom)))]
            return env[atom]

        # Walking backwards finds dead equations, and where each value's runs can be freed.
        live = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
        steps = []
        for eqn in reversed(jaxpr.eqns):
            if live.intersection(eqn.outvars):
                last_uses = {v for v in eqn.invars if isinstance(v, core.Var)} - live
                live |= last_uses
                steps.append((eqn, last_uses))
        around = self._path
        for eqn, last_uses in reversed(steps):
            self._path = (*around, id(eqn))
            env |= zip(eqn.outvars, self._equation(eqn, [*map(read, eqn.invars)]), strict=True)
            for var in last_uses:
                del env[var]
        self._path = around
        return [*map(read, jaxpr.outvars)]

    def _equation(self, eqn: core.JaxprEqn, xs: list[Runs]) -> list[Runs]:
        name, params = eqn.primitive.name, eqn.params
        if (body := rules.called(eqn)) is not None:
            return self.call(body, xs)
        if name == "cond":
            branches = params["branches"]
            return self.call(branches[int(np.clip(xs[0][0], 0, len(branches) - 1))], xs[1:])
        if name == "while":
            return self._while(eqn, xs)
        if name == "scan":
            return self._scan(eqn, xs)
        if product := rules.product_rule(eqn):
            return [self._product(eqn, product, *xs)]
        if self._path in self.free.movable_casts:
            return [self._round(xs[0], params["new_dtype"])]
        if name == "convert_element_type":
            return [self._convert(xs[0], rules.dtype_of(eqn.invars[0]), params["new_dtype"])]
        return self._plain(eqn, xs)

    def _plain(self, eqn: core.JaxprEqn, xs: list[Runs]) -> list[Runs]:
        name, apply = eqn.primitive.name, functools.partial(rules.apply, eqn)
        floats = bool(xs) and rules.is_float(rules.dtype_of(eqn.invars[0]))
        if floats and name in rules.STEPS:
            return [self._step(lambda x: apply(x)[0], xs[0], coarse=name != "reduce_precision")]
        if floats and name in rules.APPROXIMATE:
            # exp(x) is computed as exp2(x * log2(e)): as if from a slightly different operand.
            error = rounding_error(xs[0][0], _at_least_f32(rules.dtype_of(eqn.invars[0])))
            xs = [self._disturb(xs[0], error), *xs[1:]]
        results = [list(runs) for runs in zip(*_map(apply, *xs), strict=True)]
        if floats and name in rules.COMPARISONS:
            return [self._compare(results[0], *xs)]
        if floats and name in ("argmax", "argmin"):
            return [self._arg_extreme(results[0], xs[0], eqn.params["axes"][0])]
        if name in _NEVER_ROUND:
            return results
        results[0] = self._masked(name, results[0], xs)
        for i, var in enumerate(eqn.outvars):
            if not rules.is_float(dtype := rules.dtype_of(var)):
                continue
            if name in _SUMS:
                results[i] = self._reorder(results[i], apply, xs, dtype)
            elif name not in rules.ARITHMETIC:
                error = FUNCTION_ERROR * rounding_error(results[i][0], _at_least_f32(dtype))
                results[i] = self._disturb(results[i], error)
            results[i] = self._round(results[i], dtype)
        return results

    def _masked(self, name: str, written: Runs, xs: list[Runs]) -> Runs:
        """The result of an elementwise operation that may apply a mask."""
        sides = self.free.weights.get(self._path, ())
        if not sides and self._path not in self.free.score_sums:
            return written
        self.saw_masked_nan |= bool(np.isnan(written[0]).any())
        if not self.skips_masked:
            return written
        if name == "mul":
            return _map(lambda y, *ws: unread.scaled(y, ws), written, *(xs[i] for i in sides))
        rule = {"div": unread.quotient, "add": unread.score_sum, "sub": unread.score_difference}
        return _map(rule[name], written, *xs)

    def _while(self, eqn: core.JaxprEqn, xs: list[Runs]) -> list[Runs]:
        params = eqn.params
        i, j = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = xs[j:]
        while self.call(params["cond_jaxpr"], xs[:i] + carry)[0][0]:
            carry = self.call(params["body_jaxpr"], xs[i:j] + carry)
        return carry

    def _scan(self, eqn: core.JaxprEqn, xs: list[Runs]) -> list[Runs]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        first, carried = rules.scan_counts(eqn)
        fixed = first + carried
        if length == 0:
            return [[y] for y in rules.apply(eqn, *(x[0] for x in xs))]
        consts, carry = xs[:first], xs[first:fixed]
        ys = {}
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            rows = [[rules.widen(run[i]) for run in x] for x in xs[fixed:]]
            results = self.call(body, consts + carry + rows)
            carry, ys[i] = results[:carried], results[carried:]
        columns = zip(*(ys[i] for i in range(length)), strict=True)
        return carry + [_map(lambda *rows: np.stack(rows), *column) for column in columns]

    def _product(self, eqn: core.JaxprEqn, product: rules.Rule, *xs: Runs) -> Runs:
        self.saw_ragged_product |= eqn.primitive.name != "dot_general"
        dtype, extents = rules.dtype_of(eqn.outvars[0]), [x[0] for x in xs[2:]]
        weights = self.free.weights.get(self._path, ())

        def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return np.asarray(product(a, b, *extents))

        def apply(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
            written = multiply(a, b)
            if weights and np.isnan(written).any():
                self.saw_masked_nan = True
                if self.skips_masked:
                    return [unread.product(multiply, weights, a, b)]
            return [written]

        if not jnp.issubdtype(dtype, jnp.inexact):
            operands = ([rules.cast(x, np.int64) for x in runs] for runs in xs[:2])
            return _map(lambda a, b: rules.cast(apply(a, b)[0], dtype), *operands)
        if not rules.is_float(dtype):
            return _map(lambda a, b: apply(a, b)[0], *xs[:2])
        factors = [self._factor(xs[side], eqn, side) for side in (0, 1)]
        result = _map(lambda a, b: apply(a, b)[0], *factors)
        return self._round(self._reorder(result, apply, factors, dtype), dtype)

    def _factor(self, runs: Runs, eqn: core.JaxprEqn, side: int) -> Runs:
        """An operand as the multiplier may see it, given the product's `precision`."""
        runs = [run.astype(np.float64, copy=False) for run in runs]
        precision = eqn.params.get("precision")
        bits: int | None = None
        if isinstance(precision, lax.DotAlgorithmPreset):
            bits = _ALGORITHM_BITS.get(precision.name)
        elif isinstance(precision, lax.DotAlgorithm):
            kind = (precision.lhs_precision_type, precision.rhs_precision_type)[side]
            parts = (precision.lhs_component_count, precision.rhs_component_count)[side]
            bits = (jnp.finfo(kind).nmant + 1) * parts - 1
        elif isinstance(precision, tuple):
            precision = precision[side]
        loose = (None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.DEFAULT)
        if self.tf32 and precision in loose and rules.dtype_of(eqn.invars[side]) != np.float64:
            bits = TF32_MANTISSA_BITS
        dtype = rules.dtype_of(eqn.invars[side])
        if precision in loose and (self._path, side) in self.free.narrow_operands:
            runs = self._round(runs, self.free.narrow_operands[self._path, side])
        if bits is None or (rules.is_float(dtype) and jnp.finfo(dtype).nmant <= bits):
            return runs

        def truncate(x: np.ndarray) -> np.ndarray:
            # Tensor cores drop the low bits of an f32, which is worse than rounding it.
            fraction, exponent = np.frexp(x)
            return np.ldexp(np.trunc(np.ldexp(fraction, bits + 1)), exponent - bits - 1)

        return self._narrow(runs, truncate, 2 * half_ulp(runs[0], bits))

    def _reorder(self, runs: Runs, total: rules.Rule, xs: Sequence[Runs], dtype: DTypeLike) -> Runs:
        """Adds the error of forming the sums `runs = total(*xs)` in any order."""

        def total_of(term: rules.Rule) -> np.ndarray:
            return total(*(term(x[0]) if rules.is_float(x[0].dtype) else x[0] for x in xs))[0]

        unit = float(jnp.finfo(_at_least_f32(dtype)).eps) / 2
        magnitude, count = total_of(np.abs), total_of(np.ones_like)
        # Rounding errors add up as a random walk. Tensor cores also truncate the running sum,
        # once in 16 terms, and that error is systematic.
        error = unit * (2 * (1 + np.sqrt(count)) * magnitude + count / 8 * np.abs(runs[0]))
        error = np.where(np.isfinite(error), error, 0)
        if all(np.all((x[0] == np.rint(x[0])) | np.isnan(x[0])) for x in xs):
            error = np.where((magnitude * unit <= 1) & (spread(runs) == 0), 0, error)
        if not error.any():
            return runs
        reference, typed, *others = _every(runs)
        noise = (self._rng.uniform(-1, 1, error.shape) for _ in others)
        return [
            reference,
            typed,
            *(_moved(x, error * e) for x, e in zip(others, noise, strict=True)),
        ]

    def _round(self, runs: Runs, dtype: DTypeLike) -> Runs:
        """An intermediate of type `dtype`, which an implementation may round or keep wider."""
        return self._narrow(runs, lambda x: rules.cast(x, dtype), rounding_error(runs[0], dtype))

    def _narrow(self, runs: Runs, narrow: rules.Rule, error: np.ndarray) -> Runs:
        error = np.where((narrow(runs[0]) == runs[0]) & (spread(runs) == 0), 0, error)
        if not error.any():
            return runs
        reference, typed, *others = self._disturb(runs, error)
        return [reference, narrow(typed), *others]

    def _disturb(self, runs: Runs, error: np.ndarray) -> Runs:
        """Moves each random run by up to `error`.

        The amount is a hash of the value, because equal values round alike, and their errors add
        up in a sum where independent ones would cancel.
        """
        reference, typed, *others = _every(runs)
        bits = np.asarray(reference, np.float64).view(np.uint64)
        bits, error = bits ^ (bits >> np.uint64(32)), error * 2.0**-63
        keys = self._rng.integers(2**64, size=RANDOM_RUNS, dtype=np.uint64) | np.uint64(1)
        noise = ((bits * key).view(np.int64) for key in keys)
        return [
            reference,
            typed,
            *(_moved(x, error * e) for x, e in zip(others, noise, strict=True)),
        ]

    def _coins(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """A coin for each element in each random run. Every element gets both sides."""
        half = [self._rng.random(shape) < 0.5 for _ in range(RANDOM_RUNS // 2)]
        return half + [np.logical_not(coin) for coin in half]

    def _convert(self, runs: Runs, old: DTypeLike, new: DTypeLike) -> Runs:
        if _holds(new, old):
            return runs
        convert = functools.partial(rules.cast, dtype=new)
        if not rules.is_float(old):
            return _map(convert, runs)
        if new == np.bool_:
            return self._compare(_map(convert, runs), runs, [np.zeros(())])
        return self._step(convert, runs, coarse=not jnp.issubdtype(new, jnp.inexact))

    def _step(self, fn: rules.Rule, runs: Runs, *, coarse: bool) -> Runs:
        results = _map(fn, runs)
        if len(runs) == 1:
            return results
        # Where a float cast already shows the operand's error, pushing would only magnify it.
        push = coarse or spread(results) == 0
        reach = MARGIN * spread(runs)
        low, high = fn(runs[0] - reach), fn(runs[0] + reach)
        for i, coin in enumerate(self._coins(reach.shape), 2):
            results[i] = np.where(push & (reach > 0), np.where(coin, low, high), results[i])
        return results

    def _compare(self, results: Runs, lhs: Runs, rhs: Runs) -> Runs:
        if len(results) == 1:
            return results
        close = _near_zero(_map(np.subtract, lhs, rhs))
        for i, coin in enumerate(self._coins(close.shape), 2):
            results[i] = np.where(close, coin, results[i])
        return results

    def _arg_extreme(self, results: Runs, runs: Runs, axis: int) -> Runs:
        if len(results) == 1:
            return results
        best = np.expand_dims(results[0], axis).astype(np.int64)
        rivals = _near_zero([x - np.take_along_axis(x, best, axis) for x in runs])
        first = np.argmax(rivals, axis)
        last = rivals.shape[axis] - 1 - np.argmax(np.flip(rivals, axis), axis)
        for i, coin in enumerate(self._coins(np.shape(first)), 2):
            rival = np.where(coin, first, last).astype(results[0].dtype)
            results[i] = np.where(rivals.any(axis), rival, results[i])
        return results


def _near_zero(differences: Runs) -> np.ndarray:
    reach = MARGIN * spread(differences)
    return np.asarray((reach > 0) & (np.abs(differences[0]) <= reach))


#: The mantissa bits that a dot algorithm keeps of each operand, where fewer than an f32's.
_ALGORITHM_BITS = {
    "F16_F16_F16": 10,
    "F16_F16_F32": 10,
    "BF16_BF16_BF16": 7,
    "BF16_BF16_F32": 7,
    "BF16_BF16_F32_X3": 14,
    "TF32_TF32_F32": TF32_MANTISSA_BITS,
    "TF32_TF32_F32_X3": 20,
}
