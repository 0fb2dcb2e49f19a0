"""One kernel that copies every piece of a split into an array of its own.

Whatever the axis, the operand is a matrix in which each piece is a range of columns, and the
piece's array is that range with its rows end to end. A block copies one tile: consecutive elements
of one piece's array. So every block has the same work however narrow its piece is.

Blocks go through the matrix a band of rows at a time, and through all pieces within a band. Narrow
pieces that share a cache line therefore read it from memory once.

A block finds its piece by a binary search written out as branches on literals. The branches only
pick a pointer and three numbers, and pieces of the same alignment share the code that copies.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from analysis import dtypes
from pallas_kernels.tiling.schedule import ceil_div
from pallas_kernels.triton.launch import launch

_VECTOR_BYTES = 16
_TILE_VECTORS = 2048  # At most 16 loads in flight for each thread.
_BAND_BYTES = 4 << 20
_MAX_PIECES = 500  # Their pointers fit in the 4 KiB of parameters that every driver allows.


@dataclasses.dataclass(frozen=True)
class _Piece:
    """Columns `start` to `start + width`, counted in vectors of `vector` elements."""

    output: int
    vector: int
    start: int
    width: int


def _block(pieces: int) -> tuple[int, int]:
    """A block's bytes and warps. One vector a thread is fastest, unless its search is long."""
    return (4 << 10, 8) if pieces <= 4 else (4 << 10, 4) if pieces <= 16 else (16 << 10, 4)


def supports(dtype: dtypes.DType, ranges: Sequence[tuple[int, int]]) -> bool:
    """Whether the kernel can copy these pieces: it needs a pointer to whole bytes for each."""
    real = any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
    return real and dtypes.bits(dtype) >= 8 and sum(a < b for a, b in ranges) <= _MAX_PIECES


def split_copy(
    x: jax.Array,
    *,
    axis: int,
    ranges: Sequence[tuple[int, int]],
    capability: int,
    interpret: bool = False,
) -> list[jax.Array]:
    """Copies of `x[start:stop]` along `axis`, for each of `ranges`."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shapes = [(*before, stop - start, *after) for start, stop in ranges]
    filled = [index for index, shape in enumerate(shapes) if math.prod(shape)]
    copies = {}
    if filled:
        inner = math.prod(after)
        columns = [(ranges[index][0] * inner, ranges[index][1] * inner) for index in filled]
        source, grid = kernel_source(
            math.prod(before), x.shape[axis] * inner, columns, x.dtype.itemsize
        )
        # Triton refuses even a pointer to an 8-bit float that the GPU cannot convert.
        is_minifloat = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1
        operand = lax.bitcast_convert_type(x, jnp.uint8) if is_minifloat else x
        results = launch(
            source,
            "split_copy",
            [operand],
            [jax.ShapeDtypeStruct(shapes[index], operand.dtype) for index in filled],
            grid=grid,
            num_warps=_block(len(filled))[1],
            num_stages=1,
            capability=capability,
            interpret=interpret,
        )
        if is_minifloat:
            results = [lax.bitcast_convert_type(result, x.dtype) for result in results]
        copies = dict(zip(filled, results, strict=True))
    return [
        copies[index] if index in copies else jnp.zeros_like(x, shape=shape)
        for index, shape in enumerate(shapes)
    ]


def kernel_source(
    rows: int, row: int, columns: Sequence[tuple[int, int]], itemsize: int
) -> tuple[str, int]:
    """The kernel for non-empty ranges of `columns` in a `[rows, row]` matrix, and its grid."""
    pieces = []
    for output, (start, stop) in enumerate(columns):
        vector = math.gcd(_VECTOR_BYTES // itemsize, start, stop, row if rows > 1 else 0)
        pieces.append(_Piece(output, vector, start // vector, (stop - start) // vector))
    pieces.sort(key=lambda piece: piece.vector)
    band = min(rows, max(1, _BAND_BYTES // (row * itemsize)))
    tile_bytes, _ = _block(len(pieces))
    # Positions within a band need 64 bits only for a huge row. The band's own always have them.
    index_type = "int32" if band * row + tile_bytes < 2**31 else "int64"

    body, slots = "", 0
    for vector, group in itertools.groupby(pieces, key=lambda piece: piece.vector):
        tile = min(tile_bytes // (vector * itemsize), _TILE_VECTORS)
        first, leaves = slots, []
        for piece in group:
            leaves.append((slots, piece))
            slots += ceil_div(band * piece.width, tile)
        body += f"if (slot >= {first}) & (slot < {slots}):\n"
        body += _indent(_search(leaves) + _copy(vector, tile, band, row, itemsize))

    head = (
        "block = tl.program_id(0)\n"
        f"zero = tl.full((), 0, tl.{index_type})\n"
        f"slot = zero + block % {slots}\n"
        f"top = tl.cast(block // {slots}, tl.int64) * {band}\n"
        f"rows = tl.cast(tl.minimum({rows} - top, {band}), tl.{index_type})\n"
    )
    outputs = ", ".join(f"out{output}" for output in range(len(columns)))
    return f"def split_copy(x, {outputs}):\n{_indent(head + body)}", slots * ceil_div(rows, band)


def _search(leaves: Sequence[tuple[int, _Piece]]) -> str:
    """Picks the piece that owns `slot`, given each piece with the first of its slots."""
    if len(leaves) == 1:
        first, piece = leaves[0]
        return (
            f"out = out{piece.output}\n"
            f"tile = slot - {first}\n"
            f"start = zero + {piece.start}\n"
            f"width = zero + {piece.width}\n"
        )
    half = len(leaves) // 2
    below, above = _search(leaves[:half]), _search(leaves[half:])
    return f"if slot < {leaves[half][0]}:\n{_indent(below)}else:\n{_indent(above)}"


def _copy(vector: int, tile: int, band: int, row: int, itemsize: int) -> str:
    """Copies a tile. Giving each vector an axis is what lets Triton prove its alignment."""
    word = f"tl.pointer_type(tl.uint{8 * itemsize})"
    skipped = f" + at // width * ({row // vector} - width)" if band > 1 else ""
    return (
        f"at = tile * {tile} + tl.arange(0, {tile})[:, None]\n"
        f"lane = tl.arange(0, {vector})[None, :]\n"
        "inside = at < rows * width\n"
        f"source = x.to({word}) + top * {row} + ((start + at{skipped}) * {vector} + lane)\n"
        f"target = out.to({word}) + top * width * {vector} + (at * {vector} + lane)\n"
        "tl.store(target, tl.load(source, mask=inside), mask=inside)\n"
    )


def _indent(text: str) -> str:
    return textwrap.indent(text, "    ")
