"""The primitive that stands for an operation the reader does not know."""

from collections.abc import Sequence
from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from analysis.hlo.dialects import ELIDED_CONSTANT
from analysis.hlo.errors import HloError
from analysis.hlo.module import Computation, Instruction, Value

opaque_hlo_p = Primitive("opaque_hlo")
opaque_hlo_p.multiple_results = True


def _multiplies(instruction: Instruction) -> bool:
    """Whether an instruction is a product, or calls a computation that has one."""
    pending, seen = [instruction], set[Computation]()
    for each in pending:
        if each.opcode in ("dot", "ragged-dot", "scaled-dot"):
            return True
        pending += (i for callee in set(each.called) - seen for i in callee.instructions)
        seen.update(each.called)
    return False


def opaque(instruction: Instruction, operands: Sequence[Value]) -> Value:
    """Binds `opaque_hlo`. Its `name` is the target of a custom call, or else the opcode."""
    arrays, tree = jax.tree.flatten(instruction.type)
    results = opaque_hlo_p.bind(
        *jax.tree.leaves(operands),
        name=instruction.attributes.custom_call_target or instruction.opcode,
        instruction=instruction.name,
        multiplies=_multiplies(instruction),
        out_avals=tuple(jax.core.ShapedArray(array.shape, array.dtype) for array in arrays),
    )
    return jax.tree.unflatten(tree, results)


def _refuse(*_: object, name: str, instruction: str, **__: object) -> NoReturn:
    if name == ELIDED_CONSTANT:
        cause = "its values were left out of the text; dump with --xla_dump_large_constants"
    else:
        cause = f"the HLO reader has no implementation of this `{name}`"
    raise HloError(f"this program can be analysed but not run, because of `{instruction}`: {cause}")


opaque_hlo_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
opaque_hlo_p.def_impl(_refuse)
mlir.register_lowering(opaque_hlo_p, _refuse)
