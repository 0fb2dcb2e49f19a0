"""The primitive that stands for an operation the reader does not know."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from analysis.hlo.errors import HloError
from analysis.hlo.module import Instruction, Value
from analysis.hlo.source import ELIDED_CONSTANT

opaque_hlo_p = Primitive("opaque_hlo")
opaque_hlo_p.multiple_results = True


def opaque(instruction: Instruction, operands: Sequence[Value]) -> Value:
    """Binds `opaque_hlo`. Its `name` is the target of a custom call, or else the opcode."""
    arrays, tree = jax.tree.flatten(instruction.type)
    results = opaque_hlo_p.bind(
        *jax.tree.leaves(operands),
        name=instruction.attributes.custom_call_target or instruction.opcode,
        instruction=instruction.name,
        out_avals=tuple(jax.core.ShapedArray(array.shape, array.dtype) for array in arrays),
    )
    return jax.tree.unflatten(tree, results)


def _refuse(*_: Any, name: str, instruction: str, **__: Any) -> NoReturn:
    if name == ELIDED_CONSTANT:
        cause = "its values were left out of the text; dump with --xla_dump_large_constants"
    else:
        cause = f"the HLO reader has no implementation of this `{name}`"
    raise HloError(f"this program can be analysed but not run, because of `{instruction}`: {cause}")


opaque_hlo_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
opaque_hlo_p.def_impl(_refuse)
mlir.register_lowering(opaque_hlo_p, _refuse)
