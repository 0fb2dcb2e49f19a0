"""The Hopper kernel of a `Chain`: persistent blocks of one producer and two to four consumers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax

from analysis.ir.chain import Chain
from analysis.ir.gemm import Array
from pallas_kernels.chains import finishing
from pallas_kernels.config import ChainConfig
from pallas_kernels.device import Device
from pallas_kernels.mosaic.chains.consumer import Consumer
from pallas_kernels.mosaic.chains.feeds import FeedPlan, HopperProgram
from pallas_kernels.mosaic.chains.producer import produce
from pallas_kernels.mosaic.chains.rings import Rings
from pallas_kernels.mosaic.kernel import SIMULATED_CORES
from pallas_kernels.mosaic.listing import Speller
from pallas_kernels.mosaic.machine.instructions import Machine
from pallas_kernels.mosaic.machine.launch import Launch
from pallas_kernels.scalar import formats
from pallas_kernels.tiling.program import Assign, Bind, Contract, Loop, Statement, Store

# For each number of consumers, the registers of a producer's thread and of a consumer's. A block
# starts with an equal share of 65,536 for each thread, in eights.
REGISTERS = {1: (40, 232), 2: (24, 240), 3: (32, 160), 4: (32, 112)}


class MosaicChainKernel:
    """`chain` under `config`."""

    def __init__(
        self, chain: Chain, config: ChainConfig, device: Device, name: str, interpret: bool
    ) -> None:
        self.name, self.interpret = name, interpret
        self.built = HopperProgram(chain, config, device, not formats.keeps_f32(interpret))
        self.plan = FeedPlan(self.built, device)
        if interpret:
            self.plan.blocks = min(self.plan.blocks, SIMULATED_CORES)

    @property
    def arrays(self) -> list[Array]:
        """The launch's inputs and outputs."""
        return [*self.built.program.inputs, *self.built.program.outputs]

    def program(self, m: Machine) -> None:
        """What each thread does."""
        rings, consumers = Rings(m, self.plan), self.plan.consumers
        rings.start()

        def producer() -> None:
            if consumers > 1:
                m.keep_registers(REGISTERS[consumers][0])
            produce(rings)

        def consumer() -> None:
            if consumers > 1:
                m.keep_registers(REGISTERS[consumers][1])
            Consumer(rings).run()

        m.when(m.warpgroup.op("setp.ge.u32", consumers), producer)
        m.when(m.warpgroup.op("setp.lt.u32", consumers), consumer)

    @property
    def launch(self) -> Launch:
        plan, identity = self.plan, (self.built.chain, self.built.config)
        return Launch(
            self.name,
            identity,
            self.program,
            plan.program.outputs,
            clusters=plan.blocks,
            warpgroups=plan.consumers + 1,
            shared_memory=plan.shared_memory,
            views=tuple(plan.views),
        )

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        return finishing.run(self.built, lambda xs: self.launch(xs, self.interpret), inputs)

    def _lines(self, body: Sequence[Statement], loop: Loop | None) -> Iterator[str]:
        plan = self.plan
        spans, spell = plan.spans(body, loop), Speller([s for s in body if not isinstance(s, Loop)])
        for place, statement in enumerate(body):
            for feed in (feed for feed, (first, _) in spans.items() if first == place):
                text = f"tile{feed.number} ({feed.depth} stages) = TMA from {spell(feed.load)}"
                yield from spell.statement(text)
            match statement:
                case Bind(name, value):
                    yield from spell.statement(f"{name} = {spell(value)}")
                case Assign(target, value):
                    yield from spell.statement(f"{spell(target)} = {spell(plan.from_tiles(value))}")
                case Contract(target, lhs, rhs, depth, accumulate):
                    a, b = (spell(plan.from_tiles(x)) for x in (lhs, rhs))
                    text = f"{spell(target)} {'+' * accumulate}= wgmma({a}, {b}) over {depth}"
                    yield from spell.statement(text)
                case Loop(counter, _, count, inner):
                    yield from spell.statement(f"for {counter} in range({spell(count)}):")
                    yield from (f"  {line}" for line in self._lines(inner, statement))
                case Store():
                    yield from spell.store(statement)

    @property
    def source(self) -> str:
        """The plan as text. The kernel is built from the same plan, and has no source."""
        plan, program = self.plan, self.plan.program
        resident = (feed for feed in plan.feeds.values() if not feed.loops)
        lines = [
            f"kernel {self.name} ({plan.config})",
            *(f"  in{i}: {array}" for i, array in enumerate(program.inputs)),
            *(f"  out{i}: {array}" for i, array in enumerate(program.outputs)),
            f"  grid: {plan.blocks} persistent blocks; shared memory: {plan.shared_memory} B",
            f"  roles: a producer warpgroup, and {plan.consumers} consumers of 64 rows each",
            f"  lanes: {', '.join(f'{lane} < {size}' for lane, size in program.lanes.items())}",
            *(f"tile{feed.number} = TMA from in{feed.load.array}, once" for feed in resident),
            f"for tile in this block's share of {program.tiles}:",
            *(f"  {line}" for line in self._lines(program.body, None)),
        ]
        if program.retry:
            spell = Speller(program.retry)
            lines += (f"  {x}" for x in spell.statement(f"again if {spell(program.retry)}"))
        return "\n".join([*lines, ""])
