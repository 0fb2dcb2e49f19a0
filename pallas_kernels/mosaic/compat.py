"""Every private import from Mosaic GPU, and every workaround for it, each with its reason."""

from __future__ import annotations

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils  # Raw addresses are not in the package's exports.
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

memref_pointer = utils.memref_ptr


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
