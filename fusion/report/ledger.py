"""Turns plans into a report's entries, and adds up the whole program's time and memory."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from jax.extend import core, source_info_util

from analysis import api
from analysis.chains.driver import chain_p
from analysis.grow.driver import Fused, reason
from analysis.ir.chain import Chain
from analysis.program import places
from analysis.program.graph import Graph, Op, Value
from analysis.program.walk import bodies, has_products, walk
from analysis.reasons import Reason, Refusal
from analysis.rules import products
from fusion.plan import chains
from fusion.plan.chooser import Choice
from fusion.plan.drafts import Plan
from fusion.region.lowering import kernel_name
from fusion.report import memory, traffic
from fusion.report.entries import Leftover, PlannedFusion, Totals
from fusion.report.traffic import Pass
from pallas_kernels.chains import costs
from pallas_kernels.device import Device

type Around = tuple[Op, ...]

_BESIDE_XLA = Refusal("it is next to a product that is left to XLA")
# Other work is not listed if it takes less than this share of the time of its graph.
_NEGLIGIBLE = 0.002


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel of any kind, in its graph.

    Attributes:
        op: what stands for it in the graph.
        absorbed: the operations that it computes.
        stops: the operations just outside it, each with why.
    """

    entry: PlannedFusion
    op: Op
    absorbed: Sequence[Op]
    stops: Sequence[tuple[Op, Refusal]] = ()


def _gemm_kernel(fused: Fused[Choice], arguments: Sequence[Value]) -> Kernel:
    decision, choice = fused.decision, fused.decision.choice
    entry = PlannedFusion(
        **api.describe(fused, arguments),
        name=kernel_name(decision),
        config=choice.config,
        device=choice.device,
        bytes_saved=0,
        seconds=choice.seconds,
        xla_seconds=choice.xla_seconds,
        note=choice.note,
        measured=choice.measured,
        unmeasured=choice.unmeasured,
    )
    makers = (value.op for op in fused.absorbed for value in op.outputs)
    op = next(maker for maker in makers if maker and maker not in fused.absorbed)
    return Kernel(entry, op, fused.absorbed, fused.stops)


def _chain_kernel(op: Op, arguments: Sequence[Value]) -> Kernel:
    link, choice = op.params["chained"].link, op.params["chained"].choice
    first, config = next(filter(_is_product, link.ops), link.last), choice.config
    entry = PlannedFusion(
        product=str(first),
        source=first.line,
        scope=str(first.source.name_stack),
        gemm=link.chain,
        absorbed=tuple(inner.name for inner in link.ops),
        arguments=tuple(arguments.index(v) if v in arguments else None for v in op.inputs),
        stops=(),
        name=chains.kernel_name(link.chain),
        config=config,
        device=choice.device,
        bytes_saved=0,
        seconds=choice.seconds,
        xla_seconds=choice.xla_seconds,
        note=choice.note,
        measured=choice.measured,
        unmeasured=choice.unmeasured,
        skipped=costs.skipped_share(link.chain, config.block_m, config.block_n),
    )
    return Kernel(entry, op, link.ops)


def _kernels(plan: Plan, arguments: Sequence[Value]) -> list[Kernel]:
    ops = [op for op in plan.graph.ops if op.primitive is chain_p]
    kernels = [_chain_kernel(op, arguments) for op in ops if op.params["chained"].choice.config]
    kernels += (_gemm_kernel(fused, arguments) for fused in plan.fused)
    places = {op: place for place, op in enumerate(plan.graph.ops)}
    return sorted(kernels, key=lambda kernel: places.get(kernel.op, 0)) if ops else kernels


def _runs(around: Around) -> int:
    """A while loop's steps are not known, and count as one. So does each branch."""
    lengths = (op.params["length"] for op in around if op.name == "scan")
    return math.prod(length for length in lengths if isinstance(length, int))


def _place(op: Op, around: Around) -> places.Place:
    place = places.place(*(outer.source for outer in around), op.source)
    # For one of JAX's own functions, the only line is that of the call to `explain`.
    return dataclasses.replace(place, line=place.line or places.line(source_info_util.current()))


def _is_visited_later(op: Op) -> bool:
    return any(map(has_products, bodies(op.primitive, op.params)))


def _fused_into(launch: Pass, stored: Mapping[Value, Pass]) -> Iterator[Op]:
    """The operations of one of XLA's fusions, the last first."""
    ops, seen = [launch.op], {launch.op}
    for op in ops:
        yield op
        makers = [v.op for v in op.inputs if v.op and v not in stored and v.op not in seen]
        ops += dict.fromkeys(makers)
        seen.update(makers)


def _peak_bytes(
    graphs: Sequence[tuple[Graph, Around, Sequence[Pass]]],
    scratch: Mapping[Op, int],
    donated: Sequence[int],
) -> int:
    """For graphs in the order in which they were walked. `scratch` has that of each kernel."""
    inner = dict(scratch)
    peak = 0
    for graph, around, launches in reversed(graphs):
        # A loop's carry, and a result of a donated argument's type, have no buffer to spare.
        taken = set() if around else {graph.inputs[i].aval for i in donated}
        lenders = {v for v in graph.outputs if not around and v.aval not in taken}
        peak = memory.peak_bytes(launches, set(graph.outputs), lenders, inner)
        if around:
            inner[around[-1]] = max(peak, inner.get(around[-1], 0))
    return peak


class Ledger:
    """Collects the plans of one program, each with the loops and calls that it is inside."""

    def __init__(self, device: Device) -> None:
        self.fusions: list[PlannedFusion] = []
        self.declined: list[Leftover] = []
        self.outside: list[Leftover] = []
        self.shortcuts: list[Reason] = []
        self.device = device
        self._graphs: list[tuple[Graph, Around, Sequence[Pass]]] = []
        self._entries: dict[Op, PlannedFusion] = {}
        self._seconds = 0.0
        self._fused_flops = self._left_flops = 0

    def add(self, plan: Plan, around: Around, arguments: Sequence[Value] = ()) -> None:
        graph, runs, kernels = plan.graph, _runs(around), _kernels(plan, arguments)
        launches = traffic.passes(graph.ops, graph.outputs, {k.op: k.absorbed for k in kernels})
        ours = {kernel.op for kernel in kernels}
        times = {
            launch.op: traffic.seconds(launch, self.device)
            for launch in launches
            if launch.op not in ours and not _is_visited_later(launch.op)
        }
        seconds = sum(times.values()) + sum(kernel.entry.seconds for kernel in kernels)
        self._graphs.append((graph, around, launches))
        self._entries |= {kernel.op: kernel.entry for kernel in kernels}
        self._seconds += runs * seconds
        self._count_flops(graph, kernels, runs)
        self.fusions += (self._completed(kernel, around) for kernel in kernels)
        self.declined += self._declined(plan, times, around)
        self.shortcuts += plan.shortcuts
        costly = {op: time for op, time in times.items() if time > _NEGLIGIBLE * seconds}
        self.outside += self._outside(launches, kernels, costly, around)

    def _count_flops(self, graph: Graph, kernels: Sequence[Kernel], runs: int) -> None:
        # A product that several kernels compute counts once.
        absorbed = {op for kernel in kernels for op in kernel.absorbed}
        self._fused_flops += runs * sum(traffic.flops(op) for op in absorbed if _is_product(op))
        self._left_flops += runs * sum(traffic.flops(op) for op in graph.ops if _is_product(op))

    def _completed(self, kernel: Kernel, around: Around) -> PlannedFusion:
        held = list(filter(_is_product, kernel.absorbed))
        place = _place((held or [kernel.op])[0], around)
        return dataclasses.replace(
            kernel.entry,
            source=place.line,
            module=place.module,
            phase=place.phase,
            runs=_runs(around),
            products=tuple(map(str, held)),
            bytes_saved=traffic.bytes_saved(kernel.op, kernel.absorbed),
        )

    def _declined(self, plan: Plan, times: Mapping[Op, float], around: Around) -> list[Leftover]:
        """A reason names its product by types and line. Equal ones are in the graph's order."""
        named: dict[tuple[str, str], collections.deque[Op]] = {}
        for op in filter(_is_product, plan.graph.ops):
            named.setdefault((str(op), op.line), collections.deque()).append(op)
        found = []
        for why in plan.declined:
            if same := named.get((why.operation, why.source)):
                op = same.popleft()
                found.append(_leftover(why, op, times.get(op, 0.0), around))
            else:  # It is inside something that the model cannot see into.
                found.append(Leftover(**dataclasses.asdict(why), runs=_runs(around)))
        return found

    def _outside(
        self,
        launches: Sequence[Pass],
        kernels: Sequence[Kernel],
        times: Mapping[Op, float],
        around: Around,
    ) -> Iterator[Leftover]:
        """XLA's other launches, each by the operation in it that a product stops at."""
        stops = {op: why for kernel in kernels for op, why in kernel.stops}
        stored = {value: launch for launch in launches for value in launch.writes}
        for launch in launches:
            if launch.op not in times or _is_product(launch.op):
                continue
            ops = list(_fused_into(launch, stored))
            if stop := next((op for op in ops if op in stops), None):
                yield _leftover(reason(stop, stops[stop]), stop, times[launch.op], around)
                continue
            near = [value.op for value in launch.reads if value.op]
            if any(map(_is_product, near + [user for v in launch.writes for user in v.users])):
                yield _leftover(reason(launch.op, _BESIDE_XLA), launch.op, times[launch.op], around)

    @property
    def fused_share(self) -> float:
        return self._fused_flops / (self._fused_flops + self._left_flops or 1)

    def totals(self, top: core.Jaxpr, donated: Sequence[int]) -> Totals:
        """`top` is the jaxpr whose plans were added, and `donated` its donated arguments."""
        plain: list[tuple[Graph, Around, Sequence[Pass]]] = []

        def visit(jaxpr: core.Jaxpr, around: Around) -> Graph:
            graph = Graph(jaxpr)
            plain.append((graph, around, traffic.passes(graph.ops, graph.outputs, {})))
            return graph

        scratch = {op: entry.scratch_bytes for op, entry in self._entries.items()}
        peak = xla_peak = _peak_bytes(self._graphs, scratch, donated)
        if self.fusions or self.shortcuts:
            walk(top, visit)
            xla_peak = _peak_bytes(plain, {}, donated)
        gain = sum(f.runs * (f.times[1] - f.times[0]) for f in self.fusions)
        # The plans no longer hold the work that a shortcut saves. And an unmeasured chain was
        # judged against the best that separate kernels could do, which XLA is far from.
        chained = [f for f in self.fusions if isinstance(f.gemm, Chain)]
        if self.shortcuts or not all(f.measured for f in chained):
            launches = ((_runs(around), each) for _, around, found in plain for each in found)
            written = sum(
                runs * traffic.seconds(launch, self.device)
                for runs, launch in launches
                if not _is_visited_later(launch.op)
            )
            gain = max(gain, written - self._seconds)
        return Totals(self._seconds, self._seconds + gain, peak, xla_peak)


def _is_product(op: Op) -> bool:
    return op.name in products.NAMES


def _leftover(why: Reason, op: Op, seconds: float, around: Around) -> Leftover:
    place = _place(op, around)
    fields = why.primitive, why.operation, place.line, why.why, why.remedy
    return Leftover(*fields, seconds, place.module, place.phase, _runs(around))
