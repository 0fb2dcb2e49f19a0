"""Has XLA partition a module, to learn what it decides, without making a program that runs."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from jax.extend import core
from jax.extend.mlir import ir

from fusion.meshes import compat, specs
from fusion.meshes.compat import Tiles
from fusion.meshes.specs import Grid, Spec
from fusion.meshes.traffic import bytes_in

LABEL = "fusion_label"
# Where XLA merges two instructions, it joins their names with a semicolon.
_LABELS = re.compile(rf'{LABEL}(\d+)(?=[;"])')
_INSTRUCTION = re.compile(r" = (\(.*?\)|\S+) ([\w-]+)\(")
_SHAPE = re.compile(r"\w\[([\d,]*)\]")
# One array's sharding. Where it names mesh axes, it has braces of its own.
_SHARDING = re.compile(
    r"\{(?:replicated|maximal|manual|unreduced|devices|mesh)(?:[^{}]|\{[^{}]*\})*\}"
)


class Jit(Protocol):
    """The outermost `jit` of a program."""

    @property
    def devices(self) -> int: ...

    @property
    def donated(self) -> Sequence[bool]:
        """Whether the results may take the buffer of each argument."""

    @property
    def compiler(self) -> compat.Client | None:
        """What will compile the program, if that is known and present."""

    def draft(self, jaxpr: core.Jaxpr) -> ir.Module:
        """The module, with no kernels, of a jaxpr that has the program's type."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The bytes that a program's collectives move, and how its results are sharded.

    Attributes:
        repeated: the part of `moved` that is in loops or branches.
    """

    moved: int
    repeated: int
    results: Sequence[Tiles | None]


@dataclasses.dataclass(frozen=True)
class Decided:
    """The sharding that XLA gave to result number `index` of a labelled operation."""

    label: int
    index: int
    shape: tuple[int, ...]
    spec: Spec


def outcome(jit: Jit, jaxpr: core.Jaxpr) -> Outcome:
    assert jit.compiler is not None
    module = jit.draft(jaxpr)
    text, results = compat.partition(module, jit.compiler, jit.devices, {})
    main: Any = ir.SymbolTable(module.operation)["main"]
    ranks = (getattr(result, "rank", 0) for result in main.type.results)
    moved, once = (bytes_in(part).total() for part in (text, text.rpartition("\nENTRY ")[2]))
    return Outcome(moved, moved - once, list(map(compat.read_tiles, results, ranks)))


def spec_of(tiles: Tiles | None, rank: int, grid: Grid) -> Spec | None:
    """`tiles` as digits, if each digit of a device's number moves its tile along one axis."""
    if not tiles:
        return None if tiles is None else specs.replicated(rank)
    places = np.array(tiles)[:, :rank]
    steps = {digit: places[grid.size // (digit.before * digit.size)] for digit in grid.digits}
    spec = tuple(
        tuple(sorted((d for d in steps if steps[d][axis]), key=lambda d: -steps[d][axis]))
        for axis in range(rank)
    )
    return spec if np.array_equal(places, grid.tiles(spec)) else None


def decisions(jit: Jit, module: ir.Module, grid: Grid) -> Iterator[Decided]:
    """What XLA decides for the operations whose location is `LABEL` and a number.

    It simplifies a program before Shardy sees it, so not all of them are left by then.
    """
    assert jit.compiler is not None
    with tempfile.TemporaryDirectory() as folder:
        compat.partition(module, jit.compiler, jit.devices, compat.dumping(folder))
        dumps = pathlib.Path(folder).glob(compat.AFTER_SHARDY)
        lines = [line for dump in dumps for line in dump.read_text().splitlines() if LABEL in line]

    @functools.cache
    def read(sharding: str, rank: int) -> Spec | None:
        return spec_of(compat.read_tiles(sharding, rank), rank, grid)

    for line in lines:
        if not (instruction := _INSTRUCTION.search(line)) or "tuple" in instruction[2]:
            continue
        shapes = [tuple(map(int, re.findall(r"\d+", s))) for s in _SHAPE.findall(instruction[1])]
        attribute = line.partition(", sharding=")[2].partition(", metadata=")[0]
        shardings = _SHARDING.findall(attribute) or ["{replicated}"] * len(shapes)
        for index, (shape, sharding) in enumerate(zip(shapes, shardings, strict=False)):
            if (spec := read(sharding, len(shape))) is not None:
                yield from (Decided(int(n), index, shape, spec) for n in _LABELS.findall(line))
