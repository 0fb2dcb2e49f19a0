"""Every private import from Mosaic GPU, and every workaround for it, each with its reason."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils  # Raw addresses are not in the package's exports.
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

memref_pointer = utils.memref_ptr

# jaxlib's type stubs describe the generated builders, which these two replace at run time.
constant: Any = arith.constant
ForOp: Any = scf.ForOp


def ending_block(wait: str) -> str:
    """A wait for products, which nothing can move across.

    ptxas 13.0 merges two conversions of accumulators into one, forgets that it must follow the
    wait, and schedules it earlier: results are then wrong now and then. A branch that it cannot
    decide ends the basic block at the wait.
    """
    return (
        f"{{ .reg .pred repeat; .reg .b32 time; again: {wait} "
        "mov.u32 time, %clock; setp.eq.u32 repeat, time, 0; @repeat bra.uni again; }"
    )


def keeping_alive(count: int) -> str:
    """A use of `count` registers, in fours, that never runs.

    ptxas 12.9 and 13.0 can overlook that a loop's next step reads a wgmma's left operand again, and
    reuse its registers: every step but the first is then wrong. They do see a store.
    """
    fours = (", ".join(f"${i}" for i in range(first, first + 4)) for first in range(0, count, 4))
    stores = " ".join(f"st.volatile.shared.v4.b32 [size], {{{four}}};" for four in fours)
    return (
        "{ .reg .pred always; .reg .b32 size; mov.u32 size, %dynamic_smem_size; "
        f"setp.ne.u32 always, size, 0; @always bra.uni past; {stores} past: }}"
    )


def read_only_ref() -> Any:
    """JAX 0.12 refuses a kernel that may write an input, and 0.11 has no way to say it does not."""
    has_flag = any(field.name == "write" for field in dataclasses.fields(plgpu.RefType))
    flags: dict[str, Any] = {"write": False} if has_flag else {}
    return plgpu.RefType(**flags)


def name_dumps(module: Any, name: str) -> None:
    """Names the files that Mosaic could dump a kernel to, unless it is going to.

    JAX 0.11 numbers them in the order of lowering, and the number is part of the kernel. A program
    would then depend on the trials before it, and miss JAX's compilation cache in the next process.
    """
    if "MOSAIC_GPU_DUMP_TO" not in os.environ:
        module.operation.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(name)


def _shared_pointer(address: Any) -> Any:
    return llvm.inttoptr(ir.Type.parse("!llvm.ptr<3>"), address)


def shared_memref(address: Any, shape: tuple[int, ...], element: Any) -> Any:
    """The memref at an address in shared memory. The kernel lays that memory out itself."""
    kind = ir.MemRefType.get(shape, element, memory_space=utils.smem())
    return utils.ptr_as_memref(_shared_pointer(address), kind)


def barrier_at(address: Any) -> Any:
    """A barrier to name in a copy. It has no phases of its own: the kernel tracks those."""
    zero = mgpu.c(0, ir.IntegerType.get_signless(32))
    return mgpu.BarrierRef(_shared_pointer(address), zero, None, 1)  # type: ignore[arg-type]


def no_unrolling() -> Any:
    """Unrolling a pipelined loop gains nothing, and multiplies the time to compile."""
    return ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")


def fmod(x: Any, y: Any) -> Any:
    """The math library's remainder. `arith.remf` becomes an `frem`, which JAX 0.12 refuses."""
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent is not None:
        module = module.parent
    if "__nv_fmodf" not in ir.SymbolTable(module):
        with ir.InsertionPoint(module.regions[0].blocks[0]):
            kind = ir.TypeAttr.get(ir.Type.parse("!llvm.func<f32(f32, f32)>"))
            llvm.LLVMFuncOp("__nv_fmodf", kind, sym_visibility="private")
    return llvm.call(x.type, [x, y], [], [], callee="__nv_fmodf")
