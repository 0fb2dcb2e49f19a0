"""A model of the time that XLA takes for what a fusion would do."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set

from analysis import dtypes
from analysis.grow.growth import HEAD, Growth
from analysis.ir import pointers
from analysis.ir.gemm import GemmFusion
from analysis.ir.index import Index
from analysis.ir.nodes import Accumulator, Apply, Load, Node, unwidened
from pallas_kernels.cost import timing
from pallas_kernels.device import Device

# A product's seconds to start, and to fill its pipeline for each element of k, up to a limit.
_START, _FILL, _MOST_FILL = 2.4e-6, 1.5e-9, 2e-6
# How many times as long as 16-bit operands on the tensor cores each kind of product takes.
_TF32_SLOWDOWN, _FULL_F32_SLOWDOWN, _ELEMENTWISE_SLOWDOWN = 2.4, 14.0, 70
_UNALIGNED_SLOWDOWN = {8: 2, 4: 3, 2: 3.5, 1: 3.5}  # By the widest access, in bytes.
_EXPOSED_STORES = 0.2  # The share of a product's stores that its arithmetic does not hide.
_LAUNCHES_A_RESULT = 0.6  # XLA writes an epilogue's further results in the same kernel, or another.
_RAGGED_LAUNCHES = 4  # For the masks of a ragged product.


def _is_matrix(fusion: GemmFusion, address: Index, names: tuple[str, ...]) -> bool:
    """Whether a map is one that a library's product takes: one stride along each axis."""
    extents = {**fusion.extents, "k": fusion.k}
    found = [pointers.fragments(address, name, extents[name]) for name in names]
    return all(
        parts is not None and len(parts) < 2 and all(p.stride > 0 for p in parts) for parts in found
    )


def _operand_bytes(growth: Growth, side: int) -> float:
    fusion, array = growth.fusion, growth.operands[side]
    nodes = fusion.operands(("lhs", "rhs")[side])
    loads = [x for x in map(unwidened, nodes) if isinstance(x, Load)]
    if len(loads) == len(nodes) and not growth.scaled[side]:
        # XLA's own kernels widen an operand as they read it.
        sources = sum(fusion.inputs[number].size for number in {load.array for load in loads})
        names = ("b", "mn"[side], "k")
        plain = len(fusion.loops) == 1 and (
            len(nodes) > 1 or _is_matrix(fusion, loads[0].address, names)
        )
        if sources == array.size and plain:
            return 0
    return (fusion.bytes_read(nodes) + array.nbytes) / growth.users[side]


def _is_bare(node: Node, growth: Growth) -> bool:
    """Whether a value is the product itself. XLA applies an operand's scale to that operand."""
    while isinstance(node, Apply) and node.op in ("stored", "product", "convert"):
        node = node.args[0]
    for _ in range(sum(growth.scaled)):
        node = node.args[0] if isinstance(node, Apply) and node.op == "mul" else node
    return isinstance(node, Accumulator)


def _epilogue_bytes(growth: Growth) -> float:
    fusion = growth.fusion
    writes = [write for result in fusion.results for write in result.writes]
    if (
        len(writes) == len(fusion.results) == growth.product.shape[0]
        and not fusion.results[0].reduction
    ):
        whole = sum(result.array.size for result in fusion.results) == growth.product.size
        if whole and all(
            _is_bare(w.value, growth) and _is_matrix(fusion, w.address, ("m", "n")) for w in writes
        ):
            return 0
    # A product that is also a result is written either way.
    again = sum(
        r.array.nbytes
        for r in fusion.results
        if not r.reduction and all(_is_bare(w.value, growth) for w in r.writes)
    )
    return max(growth.product.nbytes + timing.result_bytes(fusion) - again, 0)


def passes(growth: Growth) -> dict[str, float]:
    """For each part of a fusion, the bytes that XLA would move in a kernel of its own."""
    sizes = {
        "lhs": _operand_bytes(growth, 0),
        "rhs": _operand_bytes(growth, 1),
        "epilogue": _epilogue_bytes(growth),
    }
    return {part: size for part, size in sizes.items() if size and part in growth.parts}


def alignment(growth: Growth) -> float:
    """The widest access, in bytes, that all of a bare product's operands allow."""
    arrays = (*growth.operands, growth.product)
    return math.gcd(
        16,
        *(a.shape[-1] * dtypes.bits(a.dtype) // 8 for a in arrays if a.shape and a.shape[-1] > 1),
    )


def _is_elementwise(growth: Growth) -> bool:
    """Whether XLA does a product without the tensor cores, with its operands fused in.

    One with a single row or column becomes a reduction, and one with k = 1 a multiplication.
    """
    fusion, sizes = growth.fusion, [array.size for array in growth.operands]
    is_thin = fusion.k == 1 or growth.product.size * fusion.k in sizes
    is_wide = all(dtypes.bits(array.dtype) >= 16 for array in fusion.inputs)
    return is_thin and is_wide and not fusion.partition


def paid_seconds(growth: Growth, passes: Mapping[str, float]) -> float:
    """The time of those `pass_seconds` that XLA cannot fuse into the product itself."""
    if not _is_elementwise(growth):
        return sum(passes.values())
    return passes.get("epilogue", 0) if growth.fusion.k > 1 else 0


def pass_seconds(growth: Growth, device: Device) -> dict[str, float]:
    """For each part of a fusion, the time of the kernels that XLA would run for it."""
    times = {part: timing.xla_pass(size, device) for part, size in passes(growth).items()}
    if "epilogue" in times:
        kinds = [result.reduction for result in growth.fusion.results]
        times["epilogue"] += _LAUNCHES_A_RESULT * timing.LAUNCH * (len(kinds) - 1)
        if "exp_sum" in kinds:  # It needs the maximum first.
            times["epilogue"] += growth.product.nbytes / device.bandwidth
    return times


def head_seconds(growth: Growth, device: Device) -> float:
    """The time of XLA's kernel for the sums that the loops of `growth` keep for each row."""
    fusion = growth.fusion
    return timing.xla_pass(fusion.bytes_read([loop.row_terms for loop in fusion.loops]), device)


def tail_seconds(short: Growth, long: Growth, device: Device) -> float:
    """The time of XLA's kernel for what `long` absorbs and `short` does not."""

    def apart(growth: Growth, other: Growth) -> int:
        results = zip(growth.outputs, growth.fusion.results, strict=True)
        return sum(result.nbytes for value, result in results if value not in other.outputs)

    reads = [growth.fusion.bytes_read(growth.fusion.results) for growth in (long, short)]
    moved = apart(short, long) + apart(long, short) + max(reads[0] - reads[1], 0)
    return timing.xla_pass(moved, device)


def left_seconds(passes: Mapping[str, float], absorbed: Set[str], split_k: int = 1) -> float:
    """The time of those `pass_seconds` that a kernel leaves to XLA."""
    left = passes.keys() - absorbed
    if "lhs" in left:  # One kernel takes a norm's statistic and applies it.
        left.discard(HEAD)
    # One kernel both adds up the parts of a split k and applies the epilogue.
    merged = split_k > 1 and "epilogue" in left
    return sum(passes[part] for part in sorted(left)) - merged * timing.LAUNCH


def seconds(growth: Growth, device: Device) -> float:
    """All that XLA would do. Erring on the fast side keeps doubtful cases with XLA."""
    fusion, extra = growth.fusion, pass_seconds(growth, device)
    if _is_elementwise(growth):
        work = timing.overlapped(
            timing.least_bytes(fusion) / device.bandwidth,
            fusion.flops * _ELEMENTWISE_SLOWDOWN / device.flops,
        )
        return timing.LAUNCH + work + paid_seconds(growth, extra)
    slowdown = _FULL_F32_SLOWDOWN if fusion.exact else fusion.operand_type.itemsize / 2
    if growth.operands[0].dtype == dtypes.F32 and not fusion.exact:
        slowdown = _TF32_SLOWDOWN
    size = float(sum(array.nbytes for array in (*growth.operands, growth.product)))
    size += timing.rewritten_bytes(fusion) / 2
    start = _START + min(fusion.k * _FILL, _MOST_FILL)
    if not fusion.exact and (width := int(alignment(growth))) < 16:
        slowdown *= _UNALIGNED_SLOWDOWN[width]
        start += timing.LAUNCH
    if fusion.partition:  # It masks a copy of the rows for each component, and multiplies them all.
        slowdown *= fusion.partition.groups
        size += 2 * fusion.partition.groups * growth.operands[0].nbytes
        start += _RAGGED_LAUNCHES * timing.LAUNCH
    compute = fusion.flops * slowdown / device.flops
    written = _EXPOSED_STORES * growth.product.nbytes / device.bandwidth  # Not all of it overlaps.
    return (
        start + timing.overlapped(compute + written, size / device.bandwidth) + sum(extra.values())
    )
