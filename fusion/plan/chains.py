"""Chooses whether a plane becomes chains, and the back end and the config of each."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import jax

from analysis.chains.driver import Family, Link
from analysis.ir.chain import Chain, Inner
from analysis.ir.terms import find, fingerprint
from analysis.program.graph import Graph
from analysis.reasons import Refusal
from analysis.rules import products
from fusion.options import Options
from fusion.plan.referee import PENDING, Referee, Verdict
from fusion.plan.views import on_whole_buffers
from fusion.trials.excerpt import Alternative
from fusion.trials.runner import XLA
from pallas_kernels import chain_backends
from pallas_kernels.chains import costs, finishing
from pallas_kernels.config import ChainConfig
from pallas_kernels.cost import timing
from pallas_kernels.device import Device
from pallas_kernels.triton import launch

# Chains must be expected to take at most this share of the time of one kernel for each product,
# which is an estimate that errs on the fast side.
_MARGIN, _OTHER_GPUS_MARGIN = 0.98, 0.6
# Chains get a trial though they may be this much slower than that estimate, if they hold a softmax,
# whose passes it leaves out, or more scores than L2 does.
_HUGE, _WORTH_A_TRIAL = 1 << 24, 1.5
_MOST_RANKED = 3  # For each back end.

type Ranking = list[tuple[ChainConfig, float]]
type Force = Callable[[Chain, ChainConfig], ChainConfig]

_FORCE: contextvars.ContextVar[Force | None] = contextvars.ContextVar("force", default=None)


@dataclasses.dataclass(frozen=True)
class ChainChoice:
    """How one chain runs. With no `config` it has no scores, and XLA runs it.

    Attributes:
        seconds, xla_seconds, note, measured, unmeasured: as for one product's `Choice`. What is
            known only of a whole family is shared among its chains by their expected times.
    """

    config: ChainConfig | None
    device: Device
    options: Options
    seconds: float = 0
    xla_seconds: float = 0
    note: str = ""
    measured: tuple[float, float | None] | None = None
    unmeasured: str = ""


@contextlib.contextmanager
def configuring(force: Force) -> Iterator[None]:
    """Lets `force` change the config of each chain that is planned inside the block."""
    token = _FORCE.set(force)
    try:
        yield
    finally:
        _FORCE.reset(token)


def kernel_name(chain: Chain) -> str:
    """A name for profiles, such as `chain_2_products_64x4096x4096`."""
    sizes = "x".join(
        str(n) for n in [chain.b * chain.r] * (chain.b * chain.r > 1) + [chain.m, chain.n]
    )
    return re.sub(r"\W", "_", f"chain_{chain.products}_products_{sizes}")


def runner(
    chain: Chain, config: ChainConfig | None, device: Device, interpret: bool
) -> Callable[..., Sequence[jax.Array]]:
    """The chain as a function of its inputs."""
    if config is None:
        return lambda *inputs: finishing.without_kernel(chain, inputs)
    return lambda *inputs: chain_backends.build(
        chain, config, device, kernel_name(chain), interpret
    )(*inputs)


def between_products(family: Family) -> int:
    """The bytes that separate kernels would move, though each held all its elementwise work.

    Every product of the plane's size, or of a narrow layer before it, is written once. Every sum
    then reads those that it is made from. A maximum comes free with its product.
    """
    chains = [link.chain for link in family.links if link.chain.is_kernel]
    ops = {op for link in family.links for op in link.ops if op.name in products.NAMES}
    made = ops - {sink.op for sink in family.plane.sinks}
    written = sum(op.output.size for op in made)
    sums = [total for chain in chains for total in chain.totals if total.op == "add"]
    reads = sum(sum("n" in x.names for x in find(total, Inner)) for total in sums)
    itemsize = max(chain.operand_type.itemsize for chain in chains)
    return itemsize * (written + max(written, reads * family.plane.size))


def _separately(family: Family, device: Device) -> float:
    """The seconds of one kernel for each product, erring on the fast side."""
    chains = [link.chain for link in family.links if link.chain.is_kernel]
    ops = {op for link in family.links for op in link.ops if op.name in products.NAMES}
    flops = sum(2 * op.output.size * products.axes(op).extent("k") for op in ops)
    compute = flops * max(map(costs.slowdown, chains)) / device.flops
    moved = between_products(family) + max(map(costs.least_bytes, chains))
    launches = len(ops) + 2 * any(sink.is_statistic for sink in family.plane.sinks)
    return launches * timing.LAUNCH + timing.overlapped(compute, moved / (0.9 * device.bandwidth))


def _deserves_trial(family: Family) -> bool:
    return family.plane.size >= _HUGE or any(sink.is_statistic for sink in family.plane.sinks)


class ChainChooser:
    """Chooses for the planes of one jaxpr, and remembers its rankings from draft to draft."""

    def __init__(self, options: Options, device: Device, referee: Referee) -> None:
        self._options, self._device, self._referee = options, device, referee
        self._ranked = functools.cache(self._rank)

    def _rank(self, chain: Chain) -> Ranking:
        options, ranking, refusal = self._options, list[tuple[ChainConfig, float]](), None
        for backend in ("triton",) if options.backend == "triton" else ("mosaic", "triton"):
            try:
                chain_backends.check(backend, chain, self._device)
                is_asked = options.interpret or options.backend == "triton"
                if backend == "triton" and not (is_asked or launch.available()):
                    raise Refusal("Triton is not installed", "pip install jax-triton")
            except Refusal as error:
                refusal = error
                continue
            found = chain_backends.estimates(backend, chain, self._device)
            ranking += itertools.islice(found, 1 if self._referee.is_idle else _MOST_RANKED)
            if ranking and options.backend != "auto":
                break
        if not ranking:
            raise refusal or Refusal("no tile of it fits in an SM's registers and shared memory")
        ranking.sort(key=lambda entry: entry[1])
        force = _FORCE.get()
        return [(force(chain, config) if force else config, seconds) for config, seconds in ranking]

    def choose(self, graph: Graph, family: Family) -> list[ChainChoice]:
        """A choice for each link. Raises `Refusal` to leave the products apart."""
        options, device = self._options, self._device
        kernels = [link for link in family.links if link.chain.is_kernel]
        rankings = {link: self._ranked(link.chain) for link in kernels}
        plans = [
            {link: ranking[min(place, len(ranking) - 1)] for link, ranking in rankings.items()}
            for place in range(max(map(len, rankings.values())))
        ]
        labelled = {"; ".join(f"{c.backend} ({c})" for c, _ in p.values()): p for p in plans}
        label, apart = next(iter(labelled)), _separately(family, device)
        expected = sum(seconds for _, seconds in plans[0].values())
        verdict = Verdict(unmeasured="measuring is off")
        if options.backend == "auto":
            margin = _MARGIN if device.measured else _OTHER_GPUS_MARGIN
            is_clear = expected <= apart * margin
            if is_clear or (_deserves_trial(family) and expected <= apart * _WORTH_A_TRIAL):
                verdict = self._judge(graph, family, labelled, expected, apart)
                if verdict.winner not in (None, XLA, *labelled):
                    verdict = Verdict(unmeasured="its stored trial chose no kernel that is known")
            # While a trial is still to run, the draft takes the chain.
            if not (is_clear or verdict.winner or verdict.unmeasured == PENDING):
                raise Refusal(
                    f"as one chain it is expected to take {expected * 1e6:.1f} µs, "
                    f"and product by product {apart * 1e6:.1f} µs",
                    'pass backend="mosaic" or "triton"',
                )
            label = verdict.winner or label
        if label == XLA:
            raise Refusal("as one chain it measured no faster than XLA", 'pass backend="mosaic"')

        def choice(link: Link) -> ChainChoice:
            if link not in rankings:
                return ChainChoice(None, device, options)
            config, seconds = labelled[label][link]
            share = seconds / sum(each for _, each in labelled[label].values())
            ours, xla = verdict.seconds.get(label), verdict.seconds.get(XLA)
            is_asked = options.backend in ("auto", config.backend)
            return ChainChoice(
                config,
                device,
                options,
                seconds,
                apart * share,
                "" if is_asked else "no Mosaic kernel can hold it on this GPU",
                (ours * share, xla and xla * share) if ours else None,
                verdict.unmeasured,
            )

        return list(map(choice, family.links))

    def _judge(
        self,
        graph: Graph,
        family: Family,
        labelled: dict[str, dict[Link, tuple[ChainConfig, float]]],
        expected: float,
        apart: float,
    ) -> Verdict:
        made = {value for link in family.links for value in link.outputs}
        inputs = list(
            dict.fromkeys(v for link in family.links for v in link.inputs if v not in made)
        )
        outputs = [value for link in family.links for value in link.outputs if value.op]

        def run(label: str, *arrays: jax.Array) -> list[jax.Array]:
            known, waiting = dict(zip(inputs, arrays, strict=True)), list(family.links)
            while link := next((x for x in waiting if known.keys() >= set(x.inputs)), None):
                config = labelled[label][link][0] if link.chain.is_kernel else None
                call = runner(link.chain, config, self._device, self._options.interpret)
                results = on_whole_buffers(call, link.inputs)(*map(known.get, link.inputs))
                known.update(zip(link.outputs, results, strict=True))
                waiting.remove(link)
            return [known[value] for value in outputs]

        first = family.links[0].chain
        return self._referee.judge(
            graph,
            {op for link in family.links for op in link.ops},
            (Alternative(x, inputs, outputs, functools.partial(run, x)) for x in labelled),
            key=fingerprint(tuple(link.chain.digest for link in family.links)),
            what=f"chain b={first.b} m={first.m} n={first.n} k={first.k}",
            seconds=expected,
            xla_seconds=apart,
        )
