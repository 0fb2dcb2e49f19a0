"""A Mosaic kernel's plan as text. The kernel is built from the same plan, and has no source."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from analysis import dtypes
from analysis.ir.guard import ALWAYS, NEVER, Guard
from analysis.ir.index import Div, Index, Mod, Read
from analysis.ir.nodes import Accumulator, Apply, Constant, Holds, Load, Node, Position
from analysis.ir.terms import Term, walk
from pallas_kernels.mosaic.plan.routes import KernelPlan, MatrixLoad, Operand, Route, Stretch
from pallas_kernels.mosaic.plan.tiles import Box, Tile, TileLoad
from pallas_kernels.tiling.program import Assign, Bind, Loop, Statement, Store, Variable, row_sum

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "shl": "<<", "shr": ">>"}
_LONGEST = 60  # Characters of a subexpression that is not given a name.


class Speller:
    """Spells the terms under `roots`. One that is long or used twice gets a line of its own."""

    def __init__(self, roots: Any) -> None:
        self._lines: list[str] = []
        self._spelt: dict[Term, str] = {}
        self._named = 0
        self._uses = collections.Counter(child for term in walk(roots) for child in term.children)

    def statement(self, text: str) -> list[str]:
        """`text`, after the definitions of the names that are new in it."""
        lines, self._lines = [*self._lines, text], []
        return lines

    def __call__(self, root: Term) -> str:
        for term in walk(root):
            if term not in self._spelt:
                text = self._spell(term)
                shared = self._uses[term] > 1 and isinstance(term, Apply | Load)
                if isinstance(term, Node) and (shared or len(text) > _LONGEST):
                    name, self._named = f"v{self._named}", self._named + 1
                    self._lines.append(f"{name} = {text}")
                    text = name
                self._spelt[term] = text
        return self._spelt[root]

    def store(self, store: Store) -> list[str]:
        place = f"out{store.buffer}[{self(store.address)}{self.where(store.guard)}]"
        return self.statement(f"{place} {'+=' if store.adds else '='} {self(store.value)}")

    def where(self, guard: Guard) -> str:
        return "" if guard is ALWAYS else f" where {self(guard)}"

    def _spell(self, term: Term) -> str:
        of = self._spelt
        match term:
            case Index(terms, offset):
                parts = [of[atom] if n == 1 else f"{n}*{of[atom]}" for atom, n in terms]
                parts += [str(offset)] if offset or not parts else []
                return " + ".join(parts).replace("+ -", "- ")
            case Div(numerator, divisor) | Mod(numerator, divisor):
                is_sum = len(numerator.terms) + bool(numerator.offset) > 1
                inside = f"({of[numerator]})" if is_sum else of[numerator]
                return f"({inside} {'//' if isinstance(term, Div) else '%'} {divisor})"
            case Read(value, lo, hi):
                return f"clamp({of[value]}, {lo}, {hi})"
            case Guard(conditions):
                return " and ".join(f"{of[condition]} >= 0" for condition in conditions) or "True"
            case Constant(_, text):
                return text
            case Accumulator(_, number):
                return f"acc{number}"
            case Variable(_, name):
                return name
            case MatrixLoad(_, tile):
                return f"ldmatrix(tile{tile})"
            case Load(_, array, address, guard):
                name = f"tile{array}" if isinstance(term, TileLoad) else f"in{array}"
                return f"{name}[{of[address]}{'' if guard is ALWAYS else f' where {of[guard]}'}]"
            case Position(_, inner) | Holds(_, inner):
                return f"({of[inner]})"
            case Apply(_, op, (a, b), ()) if op in _INFIX:
                return f"({of[a]} {_INFIX[op]} {of[b]})"
            case Apply(dtype, op, args, params):
                casts = {"convert": "", "cast": "", "bitcast": "as_"}
                name = casts[op] + _type(dtype) if op in casts else op
                return f"{name}({', '.join([*(of[arg] for arg in args), *map(str, params)])})"
            case Node():
                fields = (of[f] if isinstance(f, Term) else str(f) for f in term.fields[1:])
                return f"{type(term).__name__.lower()}({', '.join(fields)})"
        return str(term)


def _type(dtype: dtypes.DType) -> str:
    return dtypes.NAMES.get(dtype, str(dtype))


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _fetched(array: int, box: Box, spell: Speller) -> str:
    return f"TMA from in{array}[{spell(box.corner)}], rows {box.stride} apart"


def _load(number: int, tile: Tile, zeroed: bool, spell: Speller) -> list[str]:
    layout = tile.layout
    shape = f"{layout.rows} rows of {layout.width} B, swizzle {layout.swizzle}"
    if tile.box is None:
        how = f"threads copy in{tile.array}[{spell(tile.address)}{spell.where(tile.guard)}]"
    else:
        how = _fetched(tile.array, tile.box, spell)
        how += "; threads copy the last step" * (zeroed and not tile.box.zero_tail)
    return spell.statement(
        f"tile{number} ({' by '.join(filter(None, tile.lanes))}; {shape}): {how}"
    )


def _operand(name: str, operand: Operand, stretch: Stretch, spell: Speller) -> list[str]:
    kind = f"{name} ({_type(operand.dtype)}"
    if operand.node is None:
        number = [tile.layout == operand.layout for tile in stretch.tiles].index(True)
        return [f"{kind}, direct{', transposed' * operand.transposed}) = tile{number}"]
    route = "in registers" if operand.route is Route.REGISTERS else "staged in shared memory"
    return spell.statement(f"{kind}, {route}) = {spell(operand.node)}")


def _loop(stretch: Stretch) -> Iterator[str]:
    k = stretch.k
    spell = Speller(stretch.computed)
    for pointer in k.pointers.values():
        yield from spell.statement(f"{pointer.name} = {spell(pointer.start)}")
    yield from spell.statement(f"for step in range({spell(k.first)}, {spell(k.first + k.count)}):")

    def produce() -> Iterator[str]:
        for number, tile in enumerate(stretch.tiles):
            yield from _load(number, tile, number in stretch.zeroed, spell)

    def consume() -> Iterator[str]:
        names: dict[Operand, str] = {}
        for product in stretch.products:
            for side, operand in (("a", product.a), ("b", product.b)):
                if operand not in names:
                    names[operand] = f"{side}{sum(name[0] == side for name in names.values())}"
                    yield from _operand(names[operand], operand, stretch, spell)
            sums = ", ".join(f"acc{product.first + i}" for i in range(product.count))
            beside = f" and the {product.count - 1} beside it" * (product.count > 1)
            beside = ", by even and odd columns" if product.is_interleaved else beside
            yield f"{sums} += wgmma({names[product.a]}, {names[product.b]}{beside})"
        for number, term in enumerate(stretch.row_terms):
            yield from spell.statement(f"{spell(row_sum(number))} += sum({spell(term)})")

    if stretch.tiles:
        yield "  producer, once a stage is empty:"
        yield from _indented(_indented(produce()))
    yield "  consumers, once it is full:" if stretch.tiles else "  consumers:"
    yield from _indented(_indented(consume()))
    for pointer in k.pointers.values():
        yield from _indented(iter(spell.statement(f"{pointer.name} += {spell(pointer.advance)}")))


def _statements(plan: KernelPlan, body: Sequence[Statement], spell: Speller) -> Iterator[str]:
    for statement in body:
        match statement:
            case Bind(name, value):
                yield from spell.statement(f"{name} = {spell(value)}")
            case Assign(target, value):
                yield from spell.statement(f"{spell(target)} = {spell(value)}")
            case Loop() if statement.stretch:
                yield from _loop(plan.stretch_of[statement])
            case Loop(counter, _, count, inner):
                yield f"for {counter} in range({count}):"
                yield from _indented(_statements(plan, inner, spell))


def _tile(plan: KernelPlan) -> Iterator[str]:
    body = plan.program.body
    stores = [store for store in body if isinstance(store, Store) and store.guard is not NEVER]
    spell = Speller((stores, list(plan.outputs.summed.values())))
    yield from _statements(plan, body, spell)
    if plan.brought:
        yield f"producer, into the next {len(plan.closing)} stages:"
    for load, box in plan.brought.items():
        yield from _indented(iter(spell.statement(_fetched(load.array, box, spell))))
    yield "consumers:"
    for store in stores:
        yield from _indented(iter(spell.store(store)))


def _copied(plan: KernelPlan, number: int) -> str:
    return " prepared by XLA" * (number in plan.rounded) + " padded first" * (
        number in plan.lengths
    )


def listing(name: str, plan: KernelPlan) -> str:
    """The roles, the ring, how each tile is loaded and multiplied, the pointers, and the stores."""
    config, schedule = plan.config, plan.schedule
    sharing = "take tiles in turn" if config.pingpong else f"take {config.rows} rows of a tile each"
    pairs = f" in pairs along {config.cluster}" * (plan.blocks > 1)
    lines = [
        f"kernel {name} ({config})",
        *(f"  in{i}: {array}{_copied(plan, i)}" for i, array in enumerate(plan.program.inputs)),
        *(f"  out{i}: {array}" for i, array in enumerate(plan.outputs.buffers)),
        *(f"  out{output} has the buffer of in{i}" for output, i in plan.outputs.aliases.items()),
        f"  grid: {plan.clusters * plan.blocks} persistent blocks{pairs}",
        f"  roles: a producer warpgroup, and two consumers that {sharing}",
        f"  ring: {plan.stages} stages of {plan.stage} B; shared memory: {plan.shared_memory} B",
        f"  lanes: i < {config.block_m}, j < {config.block_n}, and lane < {config.block_k} along k",
        f"for tile in this block's share of {schedule.tiles}:",
        *_indented(_tile(plan)),
    ]
    return "\n".join([*lines, ""])
