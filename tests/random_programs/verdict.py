"""Holds a program's result to the contract, and to what is true under every rounding."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from fusion import oracle
from tests.random_programs import trial
from tests.random_programs.subject import Program


class InvariantError(oracle.ContractError):
    """A result is one that no single rounding of each value gives."""


def verify(
    program: Program, result, *, tf32: bool = False, expected=None, keeps_casts: bool = True
) -> None:
    """Raises `ContractError` unless `result` is right.

    `keeps_casts` is what `trial.run` was given. If XLA was free to drop casts, the oracle's bounds
    do not apply, but the invariants do.
    """
    if expected is None:
        expected = oracle.evaluate(program.fn, *program.args, tf32=tf32)
    # Plain JAX only ever excuses a result, so it is compiled only when that could matter.
    baseline = functools.cache(lambda: trial.run(program, "xla", keeps_casts=keeps_casts)[0])
    if keeps_casts:
        try:
            oracle.compare(expected, result)
        except oracle.ContractError:
            oracle.compare(expected, result, baseline())
    wanted, results = jax.tree.leaves(expected), list(map(np.asarray, jax.tree.leaves(result)))

    def require(holds: Callable[[np.ndarray], np.ndarray], output: int, meaning: str) -> None:
        """`holds` must be true of the result wherever it is of the reference and of plain JAX."""
        broken = holds(wanted[output].value) & ~holds(results[output])
        if broken.any() and (broken := broken & holds(jax.tree.leaves(baseline())[output])).any():
            raise InvariantError(
                f"output {output}: it is false in {broken.sum()} of {broken.size} places, "
                f"first at {np.argwhere(broken)[0].tolist()}, that {meaning}"
            )

    with np.errstate(all="ignore"):
        for bound in program.bounds:
            require(bound.holds, bound.output, bound.meaning)
        for output in range(len(results)):
            require(_is_finite, output, "what is finite in plain JAX is finite")
    if program.exact and keeps_casts:
        for output, (want, got) in enumerate(zip(wanted, results, strict=True)):
            fault = _inexact(want.nearest(got), got)
            # XLA sums a bf16 cotangent in bf16, so plain JAX is not always exact either.
            if fault and not _inexact(want, np.asarray(jax.tree.leaves(baseline())[output])):
                raise oracle.ContractError(f"output {output} {fault}")


def _is_finite(x: np.ndarray) -> np.ndarray:
    return np.isfinite(np.asarray(x).astype(np.float64))


def _inexact(want: oracle.Expected, result: np.ndarray) -> str:
    """An exact program must give the oracle's very value wherever its types can hold it."""
    value, got = want.value.astype(np.float64), result.astype(np.float64)
    wrong = (want.allowance == 0) & (got != value) & np.isfinite(value) & np.isfinite(got)
    if not wrong.any():
        return ""
    at = tuple(map(int, np.argwhere(wrong)[0]))
    example = f"element {list(at)} is {got[at]}, not {value[at]}"
    return f"is not exact in {wrong.sum()} of {wrong.size}; {example}"
