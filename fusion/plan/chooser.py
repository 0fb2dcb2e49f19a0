"""Chooses, for one product, what to absorb, which back end runs it, and under which config."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

from analysis.dtypes import BF16, F16
from analysis.grow.driver import Grow
from analysis.grow.growth import PARTS, Growth
from analysis.reasons import Refusal
from fusion.options import Options
from fusion.plan import baseline, tuning_cache
from pallas_kernels import backends
from pallas_kernels.config import Config
from pallas_kernels.cost import timing
from pallas_kernels.device import Device
from pallas_kernels.triton import launch

# A kernel must be expected to take at most this share of XLA's time. The model is most exact for
# long kernels. It was fitted on 16-bit operands on one kind of GPU, and is trusted less elsewhere.
_LONG_MARGIN, _MARGIN, _OTHER_TYPES_MARGIN, _UNMEASURED_MARGIN = 0.92, 0.82, 0.8, 0.6
# To keep an array of this many bytes out of memory, a kernel need only be expected to beat XLA.
_HUGE = 512 << 20
_REFINED = 6


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to run a product. With no `config`, XLA runs it.

    Attributes:
        seconds: the expected time, with that of XLA's kernels for the parts not absorbed.
        key: names the product and all that could be absorbed, the same for each of its candidates.
    """

    growth: Growth
    config: Config | None
    seconds: float
    key: str


@dataclasses.dataclass(frozen=True)
class Choice:
    """A chosen kernel. `note` says why it is not on the back end that was asked for."""

    config: Config
    device: Device
    options: Options
    seconds: float
    xla_seconds: float
    note: str = ""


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


def _forced(growth: Growth, usable: list[str], device: Device) -> list[Candidate]:
    """All of the fusion, on the first back end that can take it."""
    for backend in usable:
        found = backends.estimates(backend, growth.fusion, device)
        # Padded copies are left to "auto": here a kernel reads the program's own arrays.
        kept = [(c, t) for c, t in found if t < float("inf") and not getattr(c, "repack", False)]
        if kept:
            return [Candidate(growth, config, time, growth.fusion.digest) for config, time in kept]
    return []


def _automatic(grow: Grow, usable: list[str], device: Device, limit: float) -> list[Candidate]:
    """Each back end on each choice of parts that could be fast enough."""
    whole = grow(PARTS)
    passes = baseline.pass_seconds(whole, device)
    candidates = []
    for count in range(len(passes) + 1):
        for left in itertools.combinations(passes, count):
            absorbed = PARTS - set(left)
            growth = grow(absorbed)
            outside = functools.partial(baseline.left_seconds, passes, absorbed)
            if _PICK.get() is None and outside() + _floor(growth, device) > limit:
                continue
            for backend in usable:
                for config, seconds in backends.estimates(backend, growth.fusion, device):
                    if seconds < float("inf"):
                        total = seconds + outside(config.split_k)
                        candidates.append(Candidate(growth, config, total, whole.fusion.digest))
                        limit = min(limit, total)
    return candidates


def _limit(growth: Growth, xla: float, device: Device) -> float:
    """The expected time under which a kernel is taken."""
    if not device.measured:
        return xla * _UNMEASURED_MARGIN - timing.LAUNCH
    if any(array.dtype in (BF16, F16) for array in growth.operands):
        # For the shortest kernels, even a wrong guess costs less than a launch.
        short = min(xla * _MARGIN + 0.7 * timing.LAUNCH, xla)
        return max(short, xla * _LONG_MARGIN - 2 * timing.LAUNCH)
    return xla * _OTHER_TYPES_MARGIN - timing.LAUNCH


def _floor(growth: Growth, device: Device) -> float:
    """What no kernel can beat."""
    fusion = growth.fusion
    compute = fusion.flops * min(fusion.operand_type.itemsize, 2) / 2 / device.flops
    return timing.LAUNCH + max(compute, timing.least_bytes(fusion) / device.bandwidth)


def _refine(candidates: list[Candidate], device: Device) -> list[Candidate]:
    """Sorts the candidates, checking the leaders until one of them stays in the lead."""
    waiting = sorted(candidates, key=lambda c: c.seconds, reverse=True)
    checked: list[Candidate] = []
    hopeless: list[Candidate] = []  # These use up no checks, or they could hide a good one.
    while waiting:
        best = min((c.seconds for c in checked), default=float("inf"))
        if best <= waiting[-1].seconds * 1.001 or len(checked) == _REFINED:
            break
        candidate = waiting.pop()
        with contextlib.suppress(Refusal):
            exact = _checked(candidate, device)
            (checked if exact.seconds < float("inf") else hopeless).append(exact)
    return sorted(checked, key=lambda c: c.seconds) + waiting[::-1] + hopeless


def _checked(candidate: Candidate, device: Device) -> Candidate:
    assert candidate.config is not None
    extra = backends.correction(candidate.growth.fusion, candidate.config, device)
    return dataclasses.replace(candidate, seconds=candidate.seconds + extra)


def _sparing_memory(candidates: list[Candidate], whole: Growth, xla: float) -> list[Candidate]:
    """Puts first the best kernel that stores no huge array, if it is faster than XLA."""
    arrays = dict(zip(("lhs", "rhs", "epilogue"), (*whole.operands, whole.product), strict=True))
    huge = {part for part in baseline.passes(whole) if arrays[part].nbytes >= _HUGE}
    sparing = [c for c in candidates if c.config and huge <= c.growth.parts]
    if not huge or not sparing:
        return candidates
    return sorted(candidates, key=lambda c: c is not sparing[0] or c.seconds >= xla)


def choose(grow: Grow, options: Options, device: Device) -> tuple[Growth, Choice]:
    """The kernel for a product. Raises `Refusal` to leave the product to XLA."""
    whole = grow(PARTS)
    if _PICK.get() is None and (
        tuned := tuning_cache.lookup(whole.fusion.digest, device, options.interpret)
    ):
        with choose_with(tuned.pick):
            return choose(grow, options, device)
    usable, note = _usable(whole, options, device)
    xla = baseline.seconds(whole, device)
    if options.backend == "auto":
        limit = _limit(whole, xla, device)
        candidates = _refine(_automatic(grow, usable, device, limit), device)
        place = sum(1 for _ in itertools.takewhile(lambda c: c.seconds < limit, candidates))
        candidates.insert(place, Candidate(whole, None, xla, whole.fusion.digest))
        if device.measured:
            candidates = _sparing_memory(candidates, whole, xla)
    else:
        candidates = _refine(_forced(whole, usable, device), device)
    pick = _PICK.get()
    while candidates:
        chosen = pick(candidates) if pick else candidates[0]
        if chosen.config is None:
            best = min((c.seconds for c in candidates if c.config), default=_floor(whole, device))
            raise Refusal(
                f"XLA is expected to be about as fast ({xla * 1e6:.1f} µs) "
                f"as a kernel ({best * 1e6:.1f} µs)",
                'measure it with fusion.autotune, or pass backend="mosaic" or "triton"',
            )
        with contextlib.suppress(Refusal):
            backends.correction(chosen.growth.fusion, chosen.config, device)
            if options.backend not in ("auto", chosen.config.backend):
                note = note or "its arrays or its tiles are too large for a Mosaic kernel"
            else:
                note = ""
            return chosen.growth, Choice(chosen.config, device, options, chosen.seconds, xla, note)
        candidates = [candidate for candidate in candidates if candidate is not chosen]
    raise Refusal("no tile of it fits in a core's registers and shared memory")
