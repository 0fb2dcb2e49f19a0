"""The ways to run one product, ranked by the cost model."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Sequence

from analysis import dtypes
from analysis.grow.driver import Grow
from analysis.grow.growth import HEAD, PARTS, TAIL, Growth
from analysis.ir.gemm import GemmFusion
from analysis.program.graph import Op
from analysis.reasons import Refusal
from analysis.rules import products
from fusion.plan import baseline
from fusion.plan.neighbours import Costs
from pallas_kernels import backends
from pallas_kernels.config import Config, MosaicConfig
from pallas_kernels.cost import timing
from pallas_kernels.device import Device

_REFINED = 5  # The leaders get exact estimates until so many sizes of tile have one.
_BEYOND = {HEAD: "lhs", TAIL: "epilogue"}  # The part that each of these goes with.
_DULL = {
    *products.NAMES,
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type"),
}


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to run a product. With no `config`, XLA runs it.

    Attributes:
        seconds: the expected time, with that of XLA's kernels for the parts not absorbed.
        key: names the product and all that could be absorbed, the same for each of its candidates.
        in_place: the fusion as it writes over donated inputs, which changes how it reads them.
    """

    growth: Growth
    config: Config | None
    seconds: float
    key: str
    in_place: GemmFusion | None = None

    @property
    def label(self) -> str:
        """Such as `mosaic (128x256x64, 4 stages) with epilogue+lhs`."""
        if self.config is None:
            return "XLA"
        parts = "+".join(sorted(self.growth.parts)) or "nothing"
        return f"{self.config.backend} ({self.config}) with {parts}"

    @property
    def product(self) -> str:
        """Names the product for people, as in `bf16 m=16 n=4096 k=4096`."""
        gemm = self.growth.fusion
        batch = f" b={gemm.b}" * (gemm.b > 1)
        return f"{dtypes.NAMES[gemm.operand_type]}{batch} m={gemm.m} n={gemm.n} k={gemm.k}"


def kernel_name(gemm: GemmFusion, absorbed: Iterable[Op]) -> str:
    """A name for profiles, such as `gemm_logistic_mul_4096x2816x1024`."""
    words = list(dict.fromkeys(op.name for op in absorbed if op.name not in _DULL))[:4]
    sizes = "x".join(str(n) for n in [gemm.b] * (gemm.b > 1) + [gemm.m, gemm.n, gemm.k])
    return re.sub(
        r"\W", "_", "_".join(["grouped_gemm" if gemm.partition else "gemm", *words, sizes])
    )


def floor(growth: Growth, device: Device) -> float:
    """The seconds that no kernel can beat."""
    fusion = growth.fusion
    compute = fusion.flops * min(fusion.operand_type.itemsize, 2) / 2 / device.flops
    return timing.LAUNCH + max(compute, timing.least_bytes(fusion) / device.bandwidth)


def forced(grow: Grow, usable: Sequence[str], device: Device) -> list[Candidate]:
    """All of the fusion on the first back end that takes it, less the ends that fit no tile."""
    parts = dict.fromkeys([grow.whole.parts, grow.whole.parts - {HEAD}, PARTS])
    for backend, growth in itertools.product(usable, map(grow, parts)):
        found = backends.estimates(backend, growth.fusion, device)
        # Padded copies are left to "auto": here a kernel reads the program's own arrays.
        kept = [(c, t) for c, t in found if t < math.inf and not getattr(c, "repack", False)]
        if kept:
            digest = grow(PARTS).fusion.digest
            return _refine([Candidate(growth, *estimate, digest) for estimate in kept], device)
    return []


def automatic(
    grow: Grow,
    usable: Sequence[str],
    device: Device,
    costs: Costs,
    limit: float,
    slack: float = 1,
) -> list[Candidate]:
    """Each back end on each choice of parts that could be fast enough.

    Args:
        limit, slack: parts are passed over if they cannot take less than `limit`, or than `slack`
            times the best so far.
    """
    key, passes = grow(PARTS).fusion.digest, costs.passes
    candidates: list[Candidate] = []
    for count in range(len(passes) + 1):
        for left in itertools.combinations(passes, count):
            absorbed = grow.whole.parts - set(left)
            if any(end in absorbed and part not in absorbed for end, part in _BEYOND.items()):
                continue
            growth = grow(absorbed)
            around = costs.beside(growth)
            if around + baseline.left_seconds(passes, absorbed) + floor(growth, device) > limit:
                continue
            for backend in usable:
                candidates += (found := _on(backend, growth, key, device, costs))
                limit = min([limit, *(slack * candidate.seconds for candidate in found)])
    return _refine(candidates, device)


def labelled(
    label: str, grow: Grow, usable: Sequence[str], device: Device, costs: Costs
) -> Candidate | None:
    """The candidate with this label, if there is one, found without ranking the others."""
    backend, absorbed = label.partition(" ")[0], label.rpartition(" ")[2]
    parts = frozenset(absorbed.split("+")) - {"nothing"}
    if backend not in usable or not parts <= grow.whole.parts:
        return None
    found = _on(backend, grow(parts), grow(PARTS).fusion.digest, device, costs)
    return next((verified(each, device) for each in found if each.label == label), None)


def _on(backend: str, growth: Growth, key: str, device: Device, costs: Costs) -> list[Candidate]:
    """One back end's kernels for `growth`, each with the time of all that it leaves to XLA."""
    gemm, around, found = costs.in_place(growth), costs.beside(growth), []
    for config, seconds in backends.estimates(backend, gemm, device):
        if seconds < math.inf:
            left = baseline.left_seconds(costs.passes, growth.parts, config.split_k)
            found.append(Candidate(growth, config, seconds + around + left, key, gemm))
    return found


def _refine(candidates: list[Candidate], device: Device) -> list[Candidate]:
    """Sorts the candidates, checking the leaders until one of them stays in the lead."""
    waiting = sorted(candidates, key=lambda c: c.seconds, reverse=True)
    checked: list[Candidate] = []
    hopeless: list[Candidate] = []  # These use up no checks, or they could hide a good one.
    while waiting:
        best = min((c.seconds for c in checked), default=math.inf)
        tiles = {(c.config.block_m, c.config.block_n) for c in checked if c.config}
        if best <= waiting[-1].seconds * 1.001 or len(tiles) == _REFINED:
            break
        if exact := verified(waiting.pop(), device):
            (checked if exact.seconds < math.inf else hopeless).append(exact)
    return sorted(checked, key=lambda c: c.seconds) + waiting[::-1] + hopeless


def verified(candidate: Candidate, device: Device) -> Candidate | None:
    """The candidate with an exact estimate, or None if its kernel cannot exist."""
    assert candidate.config is not None
    with contextlib.suppress(Refusal):
        gemm = candidate.in_place or candidate.growth.fusion
        extra = backends.correction(gemm, candidate.config, device)
        return dataclasses.replace(candidate, seconds=candidate.seconds + extra)
    return None


def shortlist(candidates: list[Candidate]) -> list[Candidate]:
    """The planner's choice, then the other kernels, with those like an earlier one moved back."""
    seen: collections.Counter[Hashable] = collections.Counter()
    ranked = []
    for place, candidate in enumerate(candidates):
        if config := candidate.config:
            turns = (config.pingpong, config.rings) if isinstance(config, MosaicConfig) else None
            tile = (config.backend, config.block_m, config.block_n, turns)
            family = (config.backend, candidate.growth.parts, config.swap)
            repeats = min(seen[tile] + seen[family] / 3, 100)
            ranked.append((candidate.seconds * 1.07**repeats, place, candidate))
            seen.update((tile, family))
    return [candidates[0], *(candidate for _, place, candidate in sorted(ranked) if place)]
