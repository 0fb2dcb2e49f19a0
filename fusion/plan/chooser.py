"""Chooses, for one product, what to absorb, which back end runs it, and under which config."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax

from analysis.dtypes import BF16, F16
from analysis.grow import reuse
from analysis.grow.driver import Grow
from analysis.grow.growth import PARTS, TAIL, Growth
from analysis.program.graph import Graph, Value
from analysis.reasons import Refusal
from fusion.options import Options
from fusion.plan import baseline, candidates, consensus, tuning_cache
from fusion.plan.candidates import Candidate as Candidate
from fusion.plan.neighbours import Costs
from fusion.plan.referee import Referee, Verdict
from fusion.plan.tuning_cache import Entry
from fusion.plan.views import on_whole_buffers
from fusion.trials.excerpt import Alternative
from fusion.trials.runner import XLA
from pallas_kernels import backends
from pallas_kernels.config import Config
from pallas_kernels.cost import timing
from pallas_kernels.device import Device
from pallas_kernels.triton import launch

# Unmeasured, a kernel must be expected to take at most this share of XLA's time. The model is most
# exact for long kernels, and for 16-bit operands on the kind of GPU that it was fitted on.
_LONG_MARGIN, _MARGIN, _OTHER_TYPES_MARGIN, _OTHER_GPUS_MARGIN = 0.92, 0.82, 0.8, 0.6
# How far out the model may be. What it puts within this factor of the best is worth a trial.
_DOUBT = 1.2
# To keep an array of this many bytes out of memory, a kernel need only be expected to beat XLA.
_HUGE = 512 << 20
PICKED = "fusion.autotune chose"


@dataclasses.dataclass(frozen=True)
class Choice:
    """A chosen kernel.

    Attributes:
        seconds, xla_seconds: what the cost model expects of it, and of XLA alone.
        note: why it is not on the back end that was asked for.
        measured: the times of its trial, which include its neighbours: its own, and XLA's if that
            had a chance. Without them, `unmeasured` says why the cost model decided.
    """

    config: Config
    device: Device
    options: Options
    seconds: float
    xla_seconds: float
    note: str = ""
    measured: tuple[float, float | None] | None = None
    unmeasured: str = ""


type Pick = Callable[[list[Candidate]], Candidate]

_PICK: contextvars.ContextVar[Pick | None] = contextvars.ContextVar("pick", default=None)


@contextlib.contextmanager
def choose_with(pick: Pick) -> Iterator[None]:
    """Lets `pick` choose among each product's candidates, which come best first.

    It applies to what is lowered or explained inside the block. If the chosen kernel cannot exist,
    `pick` is asked again without it.
    """
    token = _PICK.set(pick)
    try:
        yield
    finally:
        _PICK.reset(token)


def _usable(growth: Growth, options: Options, device: Device) -> tuple[list[str], str]:
    """The back ends to try, and why any other was ruled out."""
    usable, refusals = [], []
    for backend in ("triton",) if options.backend == "triton" else ("mosaic", "triton"):
        try:
            backends.check(backend, growth.fusion, device)
            # Asking for Triton without having it is an error, once the program is lowered.
            asked = options.interpret or options.backend == "triton"
            if backend == "triton" and not (asked or launch.available()):
                raise Refusal("Triton is not installed", "pip install jax-triton")
            usable.append(backend)
        except Refusal as refusal:
            refusals.append(refusal)
    if not usable:
        raise refusals[-1]
    return usable, refusals[0].why if refusals else ""


def _limit(growth: Growth, xla: float, device: Device) -> float:
    """The expected time under which a kernel is taken."""
    if not device.measured:
        return xla * _OTHER_GPUS_MARGIN - timing.LAUNCH
    if any(array.dtype in (BF16, F16) for array in growth.operands):
        # For the shortest kernels, even a wrong guess costs less than a launch.
        short = min(xla * _MARGIN + 0.7 * timing.LAUNCH, xla)
        return max(short, xla * _LONG_MARGIN - 2 * timing.LAUNCH)
    return xla * _OTHER_TYPES_MARGIN - timing.LAUNCH


def _sparing_memory(ranked: list[Candidate], grow: Grow, xla: float) -> list[Candidate]:
    """The kernels that store no huge array, if the best of them is expected to beat XLA."""
    whole = grow(PARTS)
    arrays = dict(zip(("lhs", "rhs", "epilogue"), (*whole.operands, whole.product), strict=True))
    huge = {part for part in baseline.passes(whole) if arrays[part].nbytes >= _HUGE}
    spared = (grow.site.values[i] for i in whole.outputs if i not in grow.whole.outputs)
    has_tail = any(TAIL in c.growth.parts for c in ranked if c.config)
    if has_tail and any(value.nbytes >= _HUGE for value in spared):
        huge.add(TAIL)
    sparing = [c for c in ranked if c.config and huge <= c.growth.parts]
    return sparing if huge and sparing and sparing[0].seconds < xla else []


def _spell(seconds: float | None) -> str:
    return f"{(seconds or 0) * 1e6:.1f} µs"


class Chooser:
    """Chooses for the products of one jaxpr, which may be planned several times as trials end."""

    def __init__(self, options: Options, device: Device, referee: Referee) -> None:
        self._options, self._device, self._referee = options, device, referee
        self._rankings: dict[Hashable, tuple[list[Candidate], float]] = {}
        self._grown: dict[Hashable, dict[frozenset[str], Growth]] = {}

    def choose(self, graph: Graph, grow: Grow) -> tuple[Growth, Choice]:
        """The kernel for a product of `graph`. Raises `Refusal` to leave the product to XLA."""
        grow.grown = self._grown.setdefault(grow.signature, grow.grown)
        whole = grow(PARTS)
        usable, note = _usable(whole, self._options, self._device)
        pick = _PICK.get() or self._tuned(whole.fusion.digest)
        if not pick and (recalled := self._recalled(graph, grow, usable)):
            return recalled
        if grow.signature not in self._rankings:
            costs = Costs(grow, self._device, self._takers(graph))
            ranking = self._rank(grow, usable, costs, offer_all=pick is not None)
            self._rankings[grow.signature] = ranking, costs.xla
        ranked, xla = self._rankings[grow.signature]
        verdict = Verdict(unmeasured=PICKED) if pick else self._judge(graph, grow, ranked)
        if (winner := verdict.winner) == XLA:
            raise _outrun(verdict)
        chosen = next((c for c in ranked if c.label == winner), None) if winner else None
        measured = None
        if chosen:
            measured = verdict.seconds[chosen.label] or 0.0, verdict.seconds.get(XLA)
        else:
            chosen = self._first_possible(ranked, pick, verdict)
        assert chosen.config is not None
        if self._options.backend in ("auto", chosen.config.backend):
            note = ""
        else:
            note = note or "its arrays or its tiles are too large for a Mosaic kernel"
        times = chosen.seconds, xla
        return chosen.growth, Choice(
            chosen.config, self._device, self._options, *times, note, measured, verdict.unmeasured
        )

    def _recalled(
        self, graph: Graph, grow: Grow, usable: Sequence[str]
    ) -> tuple[Growth, Choice] | None:
        """What a finished trial chose. That needs no ranking, which is most of planning's time."""
        if self._referee.is_idle:
            return None
        ops = [grow.site.ops[i] for i in grow.whole.absorbed]
        verdict = self._referee.recall(graph, ops, grow(PARTS).fusion.digest)
        if verdict is None or (winner := verdict.winner) is None:
            return None
        if winner == XLA:
            raise _outrun(verdict)
        costs = Costs(grow, self._device, self._takers(graph))
        chosen = candidates.labelled(winner, grow, usable, self._device, costs)
        if chosen is None or chosen.config is None:
            return None
        measured = verdict.seconds[winner] or 0.0, verdict.seconds.get(XLA)
        times = chosen.seconds, costs.xla
        return chosen.growth, Choice(
            chosen.config, self._device, self._options, *times, measured=measured
        )

    def _takers(self, graph: Graph) -> dict[Value, Value]:
        return reuse.takers(graph, [graph.inputs[i] for i in self._referee.donated])

    def _tuned(self, key: str) -> Pick | None:
        """What `autotune` stored for a product."""
        entry = tuning_cache.lookup(key, self._device, self._options.interpret)
        gpu = tuning_cache.gpu_name(self._device, self._options.interpret)
        agreed = consensus.settle(
            f"entry/{gpu}/{key}", dataclasses.asdict(entry) if entry else None
        )
        return Entry(**agreed).pick if agreed else None

    def _rank(
        self, grow: Grow, usable: Sequence[str], costs: Costs, offer_all: bool
    ) -> list[Candidate]:
        """The candidates, led by the one to take if nothing is measured."""
        whole, device = grow(PARTS), self._device
        if self._options.backend != "auto":
            return candidates.forced(grow, usable, device)
        xla, tail = costs.xla, costs.passes.get(TAIL, 0)
        limit = _limit(whole, xla - tail, device) + tail  # A kernel may leave that just as it is.
        if offer_all:
            bounds = math.inf, math.inf
        else:
            bounds = (limit, 1.0) if self._referee.is_idle else (_DOUBT * xla, _DOUBT)
        ranked = candidates.automatic(grow, usable, device, costs, *bounds)
        place = sum(1 for _ in itertools.takewhile(lambda c: c.seconds < limit, ranked))
        ranked.insert(place, Candidate(whole, None, xla, whole.fusion.digest))
        sparing = _sparing_memory(ranked, grow, xla) if device.measured else []
        return sorted(ranked, key=lambda c: not sparing or c is not sparing[0])

    def _judge(self, graph: Graph, grow: Grow, ranked: list[Candidate]) -> Verdict:
        if self._referee.is_idle:
            return self._referee.idle
        whole, site = grow.whole, grow.site
        xla = next(c for c in ranked if c.config is None)
        kernels = _sparing_memory(ranked, grow, xla.seconds) or [c for c in ranked if c.config]
        # With nothing to absorb, a kernel seldom beats cuBLAS by surprise.
        absorbs = TAIL in whole.parts or baseline.passes(whole)
        has_chance = kernels and absorbs and kernels[0].seconds < _DOUBT * xla.seconds
        if ranked[0] is xla and not has_chance:
            return Verdict(unmeasured="no kernel is expected to come close")
        return self._referee.judge(
            graph,
            [site.ops[i] for i in whole.absorbed],
            self._alternatives(grow, kernels, self._takers(graph)),
            key=xla.key,
            what=xla.product,
            seconds=kernels[0].seconds,
            xla_seconds=xla.seconds,
        )

    def _alternatives(
        self, grow: Grow, kernels: list[Candidate], takers: Mapping[Value, Value]
    ) -> Iterator[Alternative]:
        for candidate in candidates.shortlist(kernels):
            if candidate.seconds > _DOUBT**2 * kernels[0].seconds:
                continue
            exact = candidates.verified(candidate, self._device)
            if exact and exact.seconds < math.inf:
                yield self._alternative(grow, candidate, takers)

    def _alternative(
        self, grow: Grow, candidate: Candidate, takers: Mapping[Value, Value]
    ) -> Alternative:
        growth, config, site = candidate.growth, candidate.config, grow.site
        name = candidates.kernel_name(growth.fusion, (site.ops[i] for i in growth.absorbed))
        inputs, outputs = ([site.values[i] for i in x] for x in (growth.inputs, growth.outputs))
        gemm = reuse.in_place(growth.fusion, reuse.reuses(growth.fusion, inputs, outputs, takers))

        def call(*arrays: jax.Array) -> Sequence[jax.Array]:
            assert config is not None
            interpret = self._options.interpret
            return backends.build(gemm, config, self._device, name, interpret)(*arrays)

        return Alternative(candidate.label, inputs, outputs, on_whole_buffers(call, inputs))

    def _first_possible(
        self, ranked: list[Candidate], pick: Pick | None, verdict: Verdict
    ) -> Candidate:
        """The choice of `pick`, or else of the cost model, among the kernels that can exist."""
        while ranked:
            chosen = pick(ranked) if pick else ranked[0]
            if chosen.config is None:
                least = candidates.floor(chosen.growth, self._device)
                best = min((c.seconds for c in ranked if c.config), default=None)
                raise _not_worth_it(chosen.seconds, best, least, verdict.unmeasured)
            if candidates.verified(chosen, self._device):
                return chosen
            ranked = [candidate for candidate in ranked if candidate is not chosen]
        raise Refusal("no tile of it fits in a core's registers and shared memory")


_FORCE = 'pass backend="mosaic" or "triton"'


def _outrun(verdict: Verdict) -> Refusal:
    if (kernel := verdict.fastest_kernel) is None:
        return Refusal("each of its kernels failed in its trial", "please report this")
    xla, best = _spell(verdict.seconds[XLA]), _spell(verdict.seconds[kernel])
    return Refusal(
        f"with its neighbours, it measured {xla} under XLA and {best} as a kernel", _FORCE
    )


def _not_worth_it(xla: float, kernel: float | None, least: float, unmeasured: str) -> Refusal:
    """`kernel` is None if the search passed over every one. None could take under `least`."""
    ours, theirs = _spell(kernel) if kernel else f"at least {_spell(least)}", _spell(xla)
    if xla * _DOUBT < (kernel or least):
        why = f"XLA is expected to be faster ({theirs}) than a kernel ({ours})"
    elif (kernel or least) * _DOUBT < xla:
        why = f"a kernel ({ours}) is not sure enough to be faster than XLA ({theirs})"
    else:
        why = f"XLA is expected to be about as fast ({theirs}) as a kernel ({ours})"
    aside = f"; not measured, as {unmeasured}" if unmeasured else ""
    return Refusal(why + aside, f"measure it with fusion.autotune, or {_FORCE}")
