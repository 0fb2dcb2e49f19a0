"""A user's call as a function of arrays, which can run many times and changes nothing of theirs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from analysis.program import tracing
from analysis.program.tracing import Function, PyTree
from fusion.tuning import comparison

type OnArrays = Callable[..., list[jax.Array]]


def _numeric(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _types(jaxpr: core.Jaxpr) -> Iterator[object]:
    for eqn in jaxpr.eqns:
        yield from (getattr(var.aval, "dtype", None) for var in eqn.outvars)
    for inner in core.subjaxprs(jaxpr):
        yield from _types(inner)


def _arrays_of(tree: PyTree) -> list[jax.Array]:
    return tracing.trace_with_arrays(lambda _: None, [tree], None)[1]


class Subject:
    """A traced call.

    Attributes:
        flat: from `arrays` to the arrays of the result, and those that NNX objects would get.
        successors: for the position of each donated array, that of the result that takes its place.
    """

    def __init__(
        self,
        fn: Function,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree] | None = None,
        donate_argnums: Collection[int] = (),
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Expected a function and then its arguments, but got {fn!r}.")
        if not all(isinstance(i, int) and -len(args) <= i < len(args) for i in donate_argnums):
            raise ValueError(
                f"donate_argnums must be positions among {len(args)} arguments, "
                f"not {donate_argnums!r}."
            )
        self._jaxpr, leaves = tracing.trace_with_arrays(fn, args, kwargs)
        for leaf in leaves:
            if isinstance(leaf, jax.ShapeDtypeStruct | jax.Ref | jax.core.Tracer):
                raise TypeError(
                    f"The function is run many times, so it needs real arrays, not {leaf!r}."
                )
        self.arrays = list(map(jnp.asarray, leaves))

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            results, kept = core.jaxpr_as_fun(self._jaxpr)(*arrays), self.successors.values()
            return [x if i in kept else _numeric(x) for i, x in enumerate(results)]

        flat.__name__ = flat.__qualname__ = tracing.name_of(fn)
        self.flat: OnArrays = flat
        named = {id(x) for i in donate_argnums for x in _arrays_of(args[i])}
        self.successors = self._successors([id(leaf) in named for leaf in leaves])

    def _successors(self, is_named: Sequence[bool]) -> dict[int, int]:
        """As in JAX, a donated array goes to the first free result of its type."""
        by_jit = {  # A jitted function says itself what it donates.
            id(var)
            for eqn in self._jaxpr.eqns
            for var, gives in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
            if gives
        }
        free = {i: aval.strip_weak_type() for i, aval in enumerate(self._jaxpr.out_avals)}
        successors = {}
        for position, var in enumerate(self._jaxpr.invars):
            takers = (i for i, aval in free.items() if aval == var.aval.strip_weak_type())
            if (is_named[position] or id(var) in by_jit) and (i := next(takers, None)) is not None:
                successors[position] = i
                del free[i]
        return successors

    def lower(self, version: OnArrays) -> jax.stages.Lowered:
        """`flat`, or a function in its place, under `jax.jit`."""
        shardings: list[jax.sharding.Sharding | None] = [None] * len(self._jaxpr.outvars)
        for position, i in self.successors.items():  # The next call takes it as it comes.
            is_spread = len(self.arrays[position].devices()) > 1
            shardings[i] = self.arrays[position].sharding if is_spread else None
        jitted = jax.jit(version, donate_argnums=tuple(self.successors), out_shardings=shardings)
        return jitted.lower(*self.arrays)

    def _spare(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays, with copies of those that a call would use up."""
        return [x.copy() if i in self.successors else x for i, x in enumerate(arrays)]

    def results(self, program: jax.stages.Compiled) -> list[jax.Array]:
        return list(map(_numeric, program(*self._spare(self.arrays))))

    def stepper(self, program: jax.stages.Compiled) -> Callable[[], list[jax.Array]]:
        """A call to time, which donates what the call before it returned."""
        arrays = self._spare(self.arrays)

        def step() -> list[jax.Array]:
            results = program(*arrays)
            for position, i in self.successors.items():
                arrays[position] = results[i]
            return results

        return step

    def compare(
        self, program: jax.stages.Compiled, reference: jax.stages.Compiled
    ) -> comparison.Agreement:
        def perturbed(shake: int) -> list[jax.Array]:
            has_bf16 = any(dtype == jnp.bfloat16 for dtype in _types(self._jaxpr))
            rounding = comparison.BF16_ROUNDING if has_bf16 else comparison.TF32_ROUNDING

            def move(x: jax.Array) -> jax.Array:
                moved = comparison.shaken(x, rounding, shake)
                return jax.device_put(moved, x.sharding) if x.committed else moved

            return list(map(_numeric, reference(*map(move, self.arrays))))

        return comparison.compare(self.results(program), self.results(reference), perturbed)
