"""Pads the rows of unaligned operands, so that TMA can take them. XLA makes the padded copy."""

from __future__ import annotations

import dataclasses

from analysis import dtypes
from analysis.gemm import Array, GemmFusion
from analysis.nodes import Load
from analysis.terms import Term, find, rewrite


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
        inputs[number] = Array((*array.shape[:-1], -(-length // unit) * unit), array.dtype)

    def moved(term: Term) -> Term | None:
        if not isinstance(term, Load) or term.array not in lengths:
            return None
        address, length = rewrite(term.address, moved), lengths[term.array]
        padded = address // length * inputs[term.array].shape[-1] + address % length
        return Load(term.dtype, term.array, padded, term.guard)

    loops, results = rewrite((fusion.loops, fusion.results), moved)
    return dataclasses.replace(fusion, inputs=tuple(inputs), loops=loops, results=results), lengths
