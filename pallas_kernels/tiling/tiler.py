"""A fusion cut into tiles: what one block computes, in terms that both emitters evaluate."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from analysis.dtypes import FP8
from analysis.ir import pointers
from analysis.ir.chain import is_short
from analysis.ir.gemm import GemmFusion, Loop
from analysis.ir.guard import ALWAYS, Guard, where, within
from analysis.ir.index import ZERO, Index, Var, coordinate, substitute
from analysis.ir.nodes import Load, Node, holding, select
from analysis.ir.terms import Term, rewrite
from analysis.reasons import Refusal
from pallas_kernels.config import Config
from pallas_kernels.tiling.schedule import Schedule, ceil_div

_BLOCK_LANES = frozenset({"i", "j", "lane"})


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An integer that the k loop carries: how far the loads that use it have moved."""

    name: str
    start: Index
    advance: Index


class Tiler:
    """Rewrites terms of the product's coordinates as terms of a block's, with safe loads."""

    def __init__(self, schedule: Schedule) -> None:
        self.fusion = schedule.fusion
        self.at, self.valid = dict(schedule.at), dict(schedule.valid)

    def __call__[T](self, roots: T, special: Callable[[Term], Term | None] = lambda _: None) -> T:
        """`special` may give the tiled form of any term itself."""

        def rule(term: Term) -> Term | None:
            if isinstance(term, Var):
                return self.at.get(term.name)
            if (found := special(term)) or not isinstance(term, Load):
                return found
            return self._load(term, self(term.address, special))

        return rewrite(roots, rule)

    def _load(self, term: Load, address: Index) -> Load:
        size = self.fusion.inputs[term.array].size
        guard = ALWAYS
        for name in term.address.names & self.valid.keys():
            guard &= self.valid[name]
        lo, hi = term.address.bounds
        if not guard.names & _BLOCK_LANES <= address.names:
            # A guard for each lane would load one element for each.
            guard = within(address, 0, size)
        elif lo < 0 or hi >= size:
            guard &= within(address, 0, size)
        return Load(term.dtype, term.array, self.moved(term.address, address), guard)

    def moved(self, untiled: Index, tiled: Index) -> Index:
        return tiled


class KLoop(Tiler):
    """One stretch of k, taken in `count` steps from `first`. In a step, `lane` runs along k.

    Attributes:
        pointers: those that the terms tiled so far use.
    """

    def __init__(self, schedule: Schedule, loop: Loop) -> None:
        super().__init__(schedule)
        self.loop, self._block_k = loop, schedule.config.block_k
        steps = schedule.k_range(loop.extent)
        self._start, self.first, self.count = steps.start, steps.first, steps.count
        self.typical_count = steps.typical_count
        self._lane = coordinate("lane", self._block_k)
        step = coordinate("step", ceil_div(loop.extent, self._block_k))
        self.at["k"] = self._start + step * self._block_k + self._lane
        self.valid["k"] = where([steps.stop - 1 - self.at["k"]])
        self.pointers: dict[Index, Pointer] = {}

    def moved(self, untiled: Index, tiled: Index) -> Index:
        """The address at step 0, plus a pointer that moves by the advance that analysis finds."""
        extent = self.loop.extent
        from_start = substitute(untiled, {"k": self._start + coordinate("k", extent)})
        advance = pointers.advance(from_start, extent, self._block_k)
        if "step" not in tiled.names or not advance.travelled.terms:
            return tiled
        # Counting in units tells the compiler how the pointer is aligned.
        unit = advance.travelled.alignment
        travelled = advance.travelled // unit
        if travelled not in self.pointers:
            start = substitute(travelled, {"step": self.first})
            self.pointers[travelled] = Pointer(
                f"moved{len(self.pointers)}", start, advance.delta // unit
            )
        moved = Index.of(Var(self.pointers[travelled].name, *travelled.bounds))
        return substitute(tiled, {"step": ZERO}) + moved * unit

    def zero_tail(self, operand: Node) -> Node:
        """A tiled operand, zeroed past the end of k after its prologue: sigmoid(0) is not 0."""
        tail: Guard = self.valid["k"]
        if isinstance(operand, Load) and set(tail.conditions) <= set(operand.guard.conditions):
            return operand
        return select(holding(tail), operand, 0)


def oriented(fusion: GemmFusion, config: Config) -> GemmFusion:
    if fusion.sums_rows and (config.swap or config.split_k > 1):
        raise Refusal(f"a {config} tile does not see whole rows of its left operand")
    if fusion.r > 1 and config.split_k > 1:
        raise Refusal("a kernel that sums over a batch cannot split k")
    return fusion.transposed if config.swap else fusion


def holds_runs(fusion: GemmFusion, config: Config) -> bool:
    """Whether each row of a tile holds whole runs of each statistic. Warps share its columns.

    A run that is the product's whole row may lie across the blocks of a cluster.
    """

    def holds(run: int) -> bool:
        if run == fusion.n:
            return run <= config.row_width
        return config.block_n % run == 0 and (run % 8 == 0 or run in (2, 4))

    return all(axis == "n" and holds(run) for axis, run in fusion.runs)


def running_sums(fusion: GemmFusion) -> int:
    """Sums that a kernel keeps beside its products: one over steps of fp8, and one over `r`."""
    return (fusion.operand_type in FP8) + (fusion.r > 1)


def lanes_of(term: Term) -> frozenset[str]:
    """The lanes of a block that a tiled term varies with."""
    if "accumulator" in term.names:
        return frozenset({"i", "j"})
    return frozenset(name for name in term.names if name in _BLOCK_LANES or is_short(name))
