"""Reads HLO or StableHLO text as a JAX function, so that everything that takes one takes a module.

    text --source--> clean text --parser--> HloModuleProto --module--> instructions
         --evaluator--> lax primitives

StableHLO is converted to HLO as it is parsed, so there is one set of rules. Values are logical
arrays, and a layout matters only to `bitcast`, which reads the same memory under another type:

    p = f32[2,3,4]{1,2,0} parameter(0)
    b = f32[3,8]{0,1} bitcast(p)

becomes `p.transpose(0, 2, 1).reshape(8, 3).transpose(1, 0)`.
"""

import contextlib

import jax
import jax.numpy as jnp
from jax import lax

from analysis.hlo.errors import HloError
from analysis.hlo.evaluator import evaluate
from analysis.hlo.module import Module, Value, describe, read_module
from analysis.hlo.parser import parse
from analysis.hlo.source import clean


class HloProgram:
    """A module's entry computation as a traceable function. `load_hlo` makes one.

    It takes arrays in parameter order, with the elements of a tuple parameter as separate
    arguments, and returns an array or a nested tuple as the root does. Its jaxpr is one `jit`
    with no calls or fusions inside, and each equation has the line and the name of its instruction.

    64-bit values inside the module keep their width. 64-bit arguments are narrowed on the way in,
    as for any JAX function, unless `jax_enable_x64` is set.

    Attributes:
      name: The module's name.
      arg_specs: The shape and dtype of each argument.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        arrays, self._tree = jax.tree.flatten([p.type for p in module.entry.parameters])
        self.name: str = module.name
        self.__name__ = module.name
        self.arg_specs: tuple[jax.ShapeDtypeStruct, ...] = tuple(array.spec for array in arrays)
        # Tracing verifies the module, and jit keeps the jaxpr for the calls that follow.
        self._function = jax.jit(self._evaluate)
        self._function.trace(*self.arg_specs)

    def __call__(self, *args: Value) -> Value:
        return self._function(*args)

    def __repr__(self) -> str:
        result = describe(self._module.entry.root.type)
        return f"<HloProgram {self.name}: {describe(self.arg_specs)} -> {result}>"

    def _evaluate(self, *args: Value) -> Value:
        self._check(args)
        with jax.enable_x64(True) if self._module.has_64_bit_types else contextlib.nullcontext():
            arrays = [
                lax.convert_element_type(x, spec.dtype)
                for x, spec in zip(args, self.arg_specs, strict=True)
            ]
            result = evaluate(self._module.entry, *jax.tree.unflatten(self._tree, arrays))
            return jax.tree.map(jnp.asarray, result)  # A NumPy constant would be narrowed outside.

    def _check(self, args: tuple[Value, ...]) -> None:
        if len(args) != len(self.arg_specs):
            raise TypeError(f"{self.name} takes {len(self.arg_specs)} arrays, not {len(args)}")
        for position, (x, spec) in enumerate(zip(args, self.arg_specs, strict=True)):
            is_array = isinstance(x, jax.Array)
            dtypes = (spec.dtype, jax.dtypes.canonicalize_dtype(spec.dtype))
            if not is_array or x.shape != spec.shape or x.dtype not in dtypes:
                raise TypeError(
                    f"argument {position} of {self.name} must be {describe(spec)}, "
                    f"not {describe(x) if is_array else f'a {type(x).__name__}'}"
                )


def load_hlo(text: str | bytes, filename: str = "<hlo>") -> HloProgram:
    """Reads HLO text, or the StableHLO that `jax.jit(f).lower(...).as_text()` prints.

    `HloModule`, `ENTRY`, `ROOT`, `%`, operand types and even the computation's braces are optional,
    and the module may sit in a Markdown fence. Bytes are UTF-8, UTF-16 with a byte-order mark, or
    MLIR's bytecode.
    Reports place an operation as `filename:line (instruction)`. StableHLO's lines are lost, and 0.

    An operation that the reader does not know, such as a cuBLAS call or a constant printed as
    `{...}`, becomes the primitive `opaque_hlo`. It can be traced, and raises `HloError` if it is
    lowered or run.

    Raises:
      HloError: The text is empty, binary or malformed; or longer than 256 MiB; or has more than
        two million instructions once its calls are inlined.
    """
    source = clean(text)
    data = parse(source)
    try:
        return HloProgram(read_module(data, source.definitions(), filename))
    except RecursionError:
        raise HloError("tuples, loops or conditionals are nested too deeply to trace") from None
