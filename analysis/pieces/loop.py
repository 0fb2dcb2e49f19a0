"""A section as a loop over pieces of its rows."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from analysis.chains.reading import ends_in_16_bits
from analysis.dtypes import BF16, F16, F32, DType
from analysis.idioms.matching import CAST, history
from analysis.pieces.cuts import Cut, resized
from analysis.pieces.section import Cuts, Section
from analysis.program.graph import Op, Value, evaluate

type _State = tuple[jax.Array, list[jax.Array]]  # The number of a piece, and the results so far.


def _sum_type(value: Value) -> DType:
    return F32 if value.dtype in (BF16, F16) else value.dtype


def _holds_bf16(value: Value) -> bool:
    source, steps = history(value, CAST, "transpose", "reshape")
    return source.dtype == BF16 and all(op.output.dtype in (BF16, F32) for op in steps)


def _positions(iota: Value, cut: Cut, start: jax.Array | int, length: int) -> jax.Array:
    """A piece of an iota that counts along the cut, and so does not start at zero."""
    whole = lax.iota(iota.dtype, iota.shape[cut.axis])
    piece = dataclasses.replace(cut, axis=0).read(whole, start, length)
    return lax.broadcast_in_dim(piece, cut.shape(iota.shape, length), [cut.axis])


@dataclasses.dataclass(frozen=True)
class Loop:
    """`section` in pieces of `length` along an axis of size `extent`."""

    section: Section
    cuts: Cuts
    extent: int
    length: int

    @property
    def count(self) -> int:
        return -(-self.extent // self.length)

    def _may_narrow(self, op: Op) -> bool:
        """The contract lets an f32 cotangent enter a product as bf16 if the result has 16 bits."""
        default = (None, (lax.Precision.DEFAULT,) * 2)
        if op.name != "dot_general" or op.params["precision"] not in default:
            return False
        return ends_in_16_bits(op.output) and any(
            weights in self.section.huge and weights.dtype == F32 and _holds_bf16(other)
            for weights, other in (op.inputs, op.inputs[::-1])
        )

    def _apply(self, op: Op, operands: list[jax.Array], length: int) -> list[jax.Array]:
        params = resized(op, self.cuts[op], length)
        if self._may_narrow(op):
            operands = [x.astype(BF16) for x in operands]
            params = {**params, "preferred_element_type": op.output.dtype}
        if self.cuts[op][-1] is None:  # A sum over the rows is rounded once, after the loop.
            if op.name == "dot_general":
                params = {**params, "preferred_element_type": _sum_type(op.output)}
            else:
                operands = [x.astype(_sum_type(op.output)) for x in operands]
        inputs = [Value.of(value.aval) for value in op.inputs]  # One array may be cut in two ways.
        on_piece = dataclasses.replace(op, params=params, inputs=inputs)
        return evaluate([on_piece], dict(zip(inputs, operands, strict=True)), op.outputs)

    def _with_piece(
        self,
        whole: dict[Value, jax.Array],
        so_far: list[jax.Array],
        start: jax.Array | int,
        length: int,
    ) -> list[jax.Array]:
        """The results `so_far`, with those of one more piece."""
        made: dict[Value, jax.Array] = {}
        for op in self.section.ops:
            along = self.cuts[op][-1]
            if op.name == "iota" and along and along.axis == op.params["dimension"]:
                made[op.output] = _positions(op.output, along, start, length)
                continue
            operands = []
            for value, cut in zip(op.inputs, self.cuts[op], strict=False):
                array = made.get(value, whole.get(value, value.constant))
                operands.append(cut.read(array, start, length) if cut and value in whole else array)
            made.update(zip(op.outputs, self._apply(op, operands, length), strict=True))
        results = []
        for value, old in zip(self.section.results, so_far, strict=True):
            cut = self.cuts[value.op][-1] if value.op else None
            results.append(cut.write(old, made[value], start) if cut else old + made[value])
        return results

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        whole = dict(zip(self.section.operands, operands, strict=True))
        results = self.section.results
        so_far = [
            jnp.zeros(v.shape, v.dtype if v.op and self.cuts[v.op][-1] else _sum_type(v))
            for v in results
        ]
        steps, rest = divmod(self.extent, self.length)
        if rest:  # The loop waits for this piece, so the two never hold memory at once.
            so_far = self._with_piece(whole, so_far, steps * self.length, rest)

        def step(state: _State, _: None) -> tuple[_State, None]:
            number, so_far = state
            start = number * self.length
            return (number + 1, self._with_piece(whole, so_far, start, self.length)), None

        first = jnp.zeros((), jnp.int32), so_far
        (_, so_far), _ = lax.scan(step, first, length=steps)
        return [x.astype(value.dtype) for x, value in zip(so_far, results, strict=True)]
