"""A section as a loop over pieces of its rows."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from analysis import compat, dtypes
from analysis.chains.reading import ends_in_16_bits
from analysis.dtypes import BF16, F32, DType
from analysis.idioms.matching import CAST, made_by
from analysis.pieces.cuts import COMBINING, Cut, Piece, resized
from analysis.pieces.section import Cuts, Section
from analysis.program.graph import Op, Value, evaluate

type _State = tuple[jax.Array, list[jax.Array]]  # The number of a piece, and the results so far.


def _is_float(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _sum_type(value: Value) -> DType:
    """That in which pieces combine. Some narrow floats have no infinity to start a maximum from."""
    return F32 if _is_float(value.dtype) and value.dtype.itemsize < 4 else value.dtype


def _holds_bf16(value: Value) -> bool:
    """Whether `value` is in bf16, or only widens, moves or pads with zeros an array that is."""
    while value.dtype == F32 and (op := made_by(value, CAST, "transpose", "reshape", "pad")):
        if op.name == "pad" and op.inputs[1].scalar != 0:
            return False
        value = op.inputs[0]
    return value.dtype == BF16


def _positions(iota: Value, cut: Cut, piece: Piece) -> jax.Array:
    """A piece of an iota that counts along the cut, and so does not start at zero."""
    whole = lax.iota(iota.dtype, iota.shape[cut.axis])
    part = dataclasses.replace(cut, axis=0).read(whole, piece)
    return lax.broadcast_in_dim(part, cut.shape(iota.shape, piece), [cut.axis])


@dataclasses.dataclass(frozen=True)
class Loop:
    """`section` in pieces of `length` along one axis, and a last piece with what is left."""

    section: Section
    cuts: Cuts
    length: int

    @property
    def extents(self) -> set[int]:
        """Those of the axis in all the arrays. A slice or a pad of its end makes them differ."""
        return {cut.extent for cuts in self.cuts.values() for cut in cuts if cut}

    @property
    def steps(self) -> int:
        """The whole pieces. If the ends differ, they leave some of every array to the last."""
        return (min(self.extents) - (len(self.extents) > 1)) // self.length

    @property
    def rest(self) -> int:
        return max(self.extents) - self.steps * self.length

    @property
    def count(self) -> int:
        return self.steps + bool(self.rest)

    def _may_narrow(self, op: Op) -> bool:
        """The contract lets an f32 cotangent enter a product as bf16 if the result has 16 bits."""
        default = (None, (lax.Precision.DEFAULT,) * 2)
        if op.name != "dot_general" or op.params["precision"] not in default:
            return False
        return ends_in_16_bits(op.output) and any(
            weights in self.section.huge and weights.dtype == F32 and _holds_bf16(other)
            for weights, other in (op.inputs, op.inputs[::-1])
        )

    def _apply(self, op: Op, operands: list[jax.Array], piece: Piece) -> list[jax.Array]:
        params = resized(op, self.cuts[op], piece)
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
        self, whole: dict[Value, jax.Array], so_far: list[jax.Array], piece: Piece
    ) -> list[jax.Array]:
        """The results `so_far`, with those of one more piece."""
        made: dict[Value, jax.Array] = {}
        for op in self.section.ops:
            along = self.cuts[op][-1]
            if op.name == "iota" and along and along.axis == op.params["dimension"]:
                made[op.output] = _positions(op.output, along, piece)
                continue
            operands = []
            for value, cut in zip(op.inputs, self.cuts[op], strict=False):
                array = made.get(value, whole.get(value, value.constant))
                operands.append(cut.read(array, piece) if cut and value in whole else array)
            made.update(zip(op.outputs, self._apply(op, operands, piece), strict=True))
        results = []
        for value, old in zip(self.section.results, so_far, strict=True):
            assert value.op is not None
            if cut := self.cuts[value.op][-1]:
                results.append(cut.write(old, made[value], piece))
            else:
                results.append(COMBINING[value.op.name](old, made[value]))
        return results

    def _initial(self, value: Value) -> jax.Array:
        assert value.op is not None
        is_combined = self.cuts[value.op][-1] is None
        dtype, start = _sum_type(value) if is_combined else value.dtype, 0.0
        if is_combined and COMBINING[value.op.name] is not lax.add:
            least, most = (-np.inf, np.inf) if _is_float(dtype) else dtypes.limits(dtype)
            start = least if value.op.name == "reduce_max" else most
        filled = jnp.full(value.shape, start, dtype)
        return lax.pcast(filled, tuple(value.aval.mat.varying), to="varying")

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        whole = dict(zip(self.section.operands, operands, strict=True))
        results = self.section.results
        so_far = list(map(self._initial, results))
        if self.rest:  # The loop waits for this piece, so the two never hold memory at once.
            so_far = self._with_piece(whole, so_far, Piece(self.steps * self.length, None))

        def step(state: _State, _: None) -> tuple[_State, None]:
            number, so_far = state
            piece = Piece(number * self.length, self.length)
            return (number + 1, self._with_piece(whole, so_far, piece)), None

        first = jnp.zeros((), jnp.int32), so_far
        (_, so_far), _ = lax.scan(step, first, length=self.steps)
        # If a result is transposed later, XLA would carry it so, and transpose it twice a piece.
        finished = zip(map(compat.row_major, so_far), results, strict=True)
        return [x.astype(value.dtype) for x, value in finished]
