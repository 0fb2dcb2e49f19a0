"""Pads the rows of unaligned operands, so that TMA can take them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from analysis import dtypes
from analysis.ir.gemm import Array, GemmFusion
from analysis.ir.nodes import Load
from analysis.ir.terms import Term, find, rewrite
from pallas_kernels.mosaic.machine.instructions import WARPGROUP, Machine, Memory, Reg, static
from pallas_kernels.mosaic.machine.launch import Launch
from pallas_kernels.tiling.schedule import ceil_div

_WORDS = 8  # That each thread copies. All of their loads are in flight at once.


def unaligned_inputs(fusion: GemmFusion) -> list[int]:
    """The matrices among the operands' inputs whose rows are not a multiple of 16 bytes."""
    loads = find(fusion.loops, Load)
    matrices = {x.array for x in loads if "k" in x.address.names and x.address.names & {"m", "n"}}
    return [
        number
        for number, array in enumerate(fusion.inputs)
        if number in matrices
        and dtypes.bits(array.dtype) >= 8
        and array.shape[-1] * array.dtype.itemsize % 16
    ]


def repacked(fusion: GemmFusion) -> tuple[GemmFusion, dict[int, int]]:
    """The fusion on padded inputs, and the former length of each padded input's rows."""
    inputs = list(fusion.inputs)
    lengths = {number: inputs[number].shape[-1] for number in unaligned_inputs(fusion)}
    for number, length in lengths.items():
        array = inputs[number]
        unit = (128 if length > 256 else 16) // array.dtype.itemsize
        inputs[number] = Array((*array.shape[:-1], ceil_div(length, unit) * unit), array.dtype)

    def moved(term: Term) -> Term | None:
        if not isinstance(term, Load) or term.array not in lengths:
            return None
        address, length = rewrite(term.address, moved), lengths[term.array]
        padded = address // length * inputs[term.array].shape[-1] + address % length
        return Load(term.dtype, term.array, padded, term.guard)

    loops, results = rewrite((fusion.loops, fusion.results), moved)
    return dataclasses.replace(fusion, inputs=tuple(inputs), loops=loops, results=results), lengths


def padding(arrays: Sequence[tuple[Array, int]]) -> Launch:
    """One kernel that makes each padded array from one whose rows have the given length."""
    counts = [ceil_div(array.nbytes // 4, _WORDS * WARPGROUP) for array, _ in arrays]
    firsts = [0, *itertools.accumulate(counts)]

    def copy(m: Machine, number: int) -> None:
        array, length = arrays[number]
        size, across = array.dtype.itemsize, array.shape[-1] * array.dtype.itemsize // 4
        word = (m.cluster + -firsts[number]) * (_WORDS * WARPGROUP) + m.thread
        word += static(range(0, _WORDS * WARPGROUP, WARPGROUP))
        inside = word.op("setp.lt.u32", array.nbytes // 4)
        column = word % across * (4 // size) + static(range(4 // size), 1)
        real = inside & column.op("setp.lt.u32", length)
        (elements,) = m.load(Memory(number, size), word // across * length + column, size, real)
        parts = (elements.take(1, i) << 8 * size * i for i in range(4 // size))
        target = Memory(len(arrays) + number, size)
        m.store(target, word * (4 // size), 4, [functools.reduce(Reg.__or__, parts)], inside)

    def program(m: Machine) -> None:
        for number, count in enumerate(counts):
            is_mine = (m.cluster + -firsts[number]).op("setp.lt.u32", count)
            m.when(is_mine, functools.partial(copy, m, number))

    return Launch("pad_rows", tuple(arrays), program, [array for array, _ in arrays], firsts[-1])
