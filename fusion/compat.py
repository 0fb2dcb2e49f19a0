"""Every private JAX import and workaround of this package, each with its reason."""

import ctypes
import functools
import json
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval

from analysis.compat import checkify_jaxpr, private, register_check_rule

_linearize_jaxpr = private("jax._src.interpreters.ad", "linearize_jaxpr")
_linearizations = private("jax._src.interpreters.ad", "primitive_linearizations")
_distributed = private("jax._src.distributed", "global_state")


def canonicalize_precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """Resolves a precision against `jax_default_matmul_precision`, which only a product does."""
    vector = jax.ShapeDtypeStruct((1,), "float32")
    jaxpr = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(vector)
    return jaxpr.eqns[-1].params["precision"]


def slice_in_dim(x: jax.Array, start: int, stop: int, axis: int) -> jax.Array:
    """`lax.slice_in_dim`, except that an empty result is a constant.

    Compiling an empty slice at a seam of a concatenation fails with "SmallVector unable to grow".
    """
    piece = lax.slice_in_dim(x, start, stop, axis=axis)
    return piece if piece.size else lax.full_like(piece, 0)


class Linearized(NamedTuple):
    """A jaxpr split for reverse mode.

    Attributes:
        forward: from the inputs to the results, the residuals, and the structured residuals.
        tangent: from the residuals, the nonzero tangents and the structured residuals.
        forwarded: for each residual that `tangent` takes, the input that it is, or None.
        nonzero: which results have a tangent.
        structured: the tree of the residuals that a user's rule wants kept as they are.
    """

    forward: Jaxpr
    tangent: Jaxpr
    forwarded: Sequence[int | None]
    nonzero: Sequence[bool]
    structured: Any


def linearize(jaxpr: Jaxpr, nonzero: Sequence[bool], is_vjp: bool) -> Linearized:
    """What JAX's own rule for a call starts from. No public function returns both halves."""
    forward, types, nonzero_out, forwarded, tangent = _linearize_jaxpr(
        jaxpr,
        nonzero,
        allow_fwds=[False] * len(jaxpr.consts) + [True] * len(nonzero),
        is_vjp=is_vjp,
    )
    forwarded = [None if i is None else i - len(jaxpr.consts) for i in forwarded]
    return Linearized(forward, tangent, forwarded, nonzero_out, types.unpack()[2])


class PartialTrace(Protocol):
    """What a rule of partial evaluation stages operations with. Its class is private."""

    def default_process_primitive(
        self, primitive: Primitive, args: Sequence[object], params: Mapping[str, object]
    ) -> list[jax.Array]: ...


def partially_evaluate(jaxpr: Jaxpr, unknown: Sequence[bool]) -> Linearized:
    """The same halves of a jaxpr that holds both passes, whose tangents are `unknown` inputs.

    The results of `forward` are only those that are known.
    """
    forward, tangent, unknown_out, residuals = partial_eval.partial_eval_jaxpr_nounits(
        jaxpr, unknown, instantiate=False
    )
    return Linearized(forward, tangent, [None] * len(residuals), unknown_out, ())


def is_high_custom_derivative(eqn: JaxprEqn) -> bool:
    """Whether it calls a function with a user's rule, under `jax_custom_jvp3` or `jax_custom_vjp3`.

    The classes of those calls are private.
    """
    return type(eqn.params.get("_prim")).__name__ in ("CustomJVPTraced", "CustomVJPTraced")


def unmarked(eqn: JaxprEqn) -> JaxprEqn:
    """From JAX 0.12.1, a call that is to be transposed has a private primitive around its own."""
    is_marked = eqn.primitive.name.startswith("vjp_node[")
    return eqn.replace(primitive=vars(eqn.primitive)["prim"]) if is_marked else eqn


def replace_linearization(primitive: Primitive, rule: Callable[..., object]) -> None:
    """Gives a primitive a rule that takes its former rule first. Their table is private."""
    if _linearizations is not None:
        _linearizations[primitive] = functools.partial(rule, _linearizations[primitive])


def register_checked_call(primitive: Primitive, call: Callable[..., Sequence[jax.Array]]) -> None:
    """Makes `checkify` look inside a call, and run its checked body by `call`."""

    def rule(
        ctx: object, error: object, enabled: object, *args: jax.Array, **params: object
    ) -> object:
        trees: list[jax.tree_util.PyTreeDef] = []

        def checked(*args: jax.Array) -> list[jax.Array]:
            after, results = checkify_jaxpr(ctx, params["call_jaxpr"], enabled, error, *args)
            leaves, tree = jax.tree.flatten((after, list(results)))
            trees.append(tree)
            return leaves

        leaves = call(checked, args, **params)
        return trees[0].unflatten(leaves)

    register_check_rule(primitive, rule)


def is_own_softmax(eqn: JaxprEqn) -> bool:
    """Whether this calls `jax.nn.softmax` with its custom derivative, the default from JAX 0.12.

    That rule is the true derivative of the body, so nothing is lost by looking inside.
    """
    if eqn.primitive.name != "custom_jvp_call":
        return False
    source = eqn.params["call_jaxpr"].debug_info
    return source.func_name == "_softmax" and "/jax/_src/" in source.func_src_info


def scan_operands[T](params: Mapping[str, Any], operands: Sequence[T]) -> list[list[T]]:
    """The constants, carry and stacks of a `scan`, which a private tree type tells apart."""
    return [list(part) for part in params["ft_in"].update(operands).unpack()]


def widen_short_int8(x: jax.Array, length: int) -> jax.Array:
    """An operand of a product over `length`, in a type that XLA multiplies correctly.

    On an H100 with JAX 0.11.2, `s8[4,3] @ s8[3,2]` into int32 comes out twice too large.
    """
    return x.astype("int32") if x.dtype == "int8" and length < 32 else x


def forget_dropped_records() -> None:
    """Lets Mosaic GPU's profiler run after JAX's, in the same process.

    JAX's leaves CUPTI counting one dropped record, and Mosaic's aborts the process if it finds any.
    Reading the count clears it.
    """
    loaded = pathlib.Path("/proc/self/maps").read_text().splitlines()
    for path in {line.split(maxsplit=5)[-1] for line in loaded if "/libcupti." in line}:
        count = ctypes.c_size_t()
        ctypes.CDLL(path).cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(count))


class Coordinator(Protocol):
    def key_value_set(self, key: str, value: str) -> None: ...
    def key_value_try_get(self, key: str) -> str: ...


def coordinator() -> Coordinator | None:
    """The store that the processes of a `jax.distributed` job share. Its client is private."""
    return _distributed.client if _distributed.num_processes > 1 else None


def card_identity(device: jax.Device) -> str:
    """A name for a GPU that every process gives it. JAX's numbers follow `CUDA_VISIBLE_DEVICES`."""
    if device.platform != "gpu":
        return device.platform
    uuid = ctypes.create_string_buffer(16)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetUuid_v2(uuid, device.local_hardware_id)
    return uuid.raw.hex()


def donations(ctx: mlir.LoweringRuleContext) -> list[tuple[str, bool]]:
    """The type of each argument of the module being lowered, and whether the module takes it over.

    A lowering rule is told nothing of donation, and the calls that lead to it are not yet emitted.
    """
    functions: Any = ctx.module_context.module.body.operations
    main = next((f for f in functions if f.attributes["sym_name"].value == "main"), None)
    if main is None or "arg_attrs" not in main.attributes:
        return []
    return [
        (str(kind), "tf.aliasing_output" in marks or "jax.buffer_donor" in marks)
        for kind, marks in zip(main.type.inputs, main.attributes["arg_attrs"], strict=True)
    ]


_CLOCK_PTX = """
.version 7.0
.target sm_70
.address_size 64
.visible .entry read_clock(.param .u64 wait, .param .u64 reading) {
  .reg .u64 address;
  .reg .u32 wanted, start, now, passed;
  .reg .pred early;
  ld.param.u64 address, [wait];
  ld.global.u32 wanted, [address];
  mov.u32 start, %globaltimer_lo;
again:
  mov.u32 now, %globaltimer_lo;
  sub.u32 passed, now, start;
  setp.lt.u32 early, passed, wanted;
  @early bra again;
  ld.param.u64 address, [reading];
  st.global.u32 [address], now;
  ret;
}
"""


def wait_and_read_clock(nanoseconds: jax.Array) -> jax.Array:
    """Spins on a GPU, and returns the low 32 bits of its clock in nanoseconds.

    JAX has no events to time with, and only one profiler can run. XLA's call of a PTX kernel is
    undocumented, but needs neither Triton nor Hopper.
    """
    launch = ", ".join(f"{kind}_{axis} = 1" for kind in ("grid", "block") for axis in "xyz")
    config = (
        f'{{name = "read_clock", kernel_type = "ptx", kernel_data = {json.dumps(_CLOCK_PTX)}, '
        f"{launch}, shared_mem_bytes = 0, output_indices = [1]}}"
    )
    result = jax.ShapeDtypeStruct((), "uint32")
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", result, custom_call_api_version=2, legacy_backend_config=config
    )
    return call(nanoseconds)
