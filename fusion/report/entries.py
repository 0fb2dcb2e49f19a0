"""What a report is made of: kernels, what is left to XLA, and the whole program's totals."""

from __future__ import annotations

import collections
import dataclasses

from analysis.api import Access, Fusion
from analysis.ir.chain import Chain
from analysis.ir.gemm import GemmFusion
from analysis.reasons import Reason
from fusion.report.spelling import spell_bytes, spell_seconds, spell_strides
from pallas_kernels import backends, chain_backends
from pallas_kernels.config import ChainConfig, Config
from pallas_kernels.device import Device

type Json = dict[str, object]


@dataclasses.dataclass(frozen=True)
class PlannedFusion(Fusion):
    """A fusion, and the kernel that runs it.

    Attributes:
        name: the kernel's name in profiles.
        bytes_saved: the traffic to memory that leaving this one product to XLA would add.
        seconds, xla_seconds: what the cost model expects of the kernel, and of XLA alone.
        note: why the back end is not the one that was asked for.
        measured: the times of its trial, with its neighbours: its own, and XLA's if that was timed.
        unmeasured: without them, why the cost model decided.
        module, phase: its named scope or its module's class, and its pass under a derivative.
        runs: how often the scans around it run it in one call.
        products: the primitive and the types of each product that it computes.
        skipped: the share of its tiles that a mask lets it skip, or None if data decides.
    """

    name: str
    config: Config | ChainConfig
    device: Device
    bytes_saved: int
    seconds: float
    xla_seconds: float
    note: str
    measured: tuple[float, float | None] | None = None
    unmeasured: str = ""
    module: str = ""
    phase: str = ""
    runs: int = 1
    products: tuple[str, ...] = ()
    skipped: float | None = 0.0

    @property
    def backend(self) -> str:
        return self.config.backend

    @property
    def is_measured(self) -> bool:
        """Whether it and XLA were both timed."""
        return self.measured is not None and self.measured[1] is not None

    @property
    def times(self) -> tuple[float, float]:
        """Its own seconds and XLA's: both measured, or else both estimated."""
        kernel, xla = self.measured or (0.0, None)
        return (self.seconds, self.xla_seconds) if xla is None else (kernel, xla)

    @property
    def extents(self) -> str:
        gemm = self.gemm
        return f"b={gemm.b} " * (gemm.b > 1) + f"m={gemm.m} n={gemm.n} k={gemm.k}"

    def _kernel(self) -> backends.Kernel | chain_backends.ChainKernel:
        match self.gemm, self.config:
            case Chain() as chain, ChainConfig() as tiling:
                return chain_backends.build(chain, tiling, self.device, self.name)
        assert isinstance(self.gemm, GemmFusion) and isinstance(self.config, Config)
        return backends.build(self.gemm, self.config, self.device, self.name)

    def emit(self) -> str:
        """The kernel as text."""
        return self._kernel().source

    @property
    def scratch_bytes(self) -> int:
        """The memory for its partial results, and for padded or transposed copies of operands."""
        own = *self.gemm.inputs, *(result.array for result in self.gemm.results)
        launched, shared = (
            collections.Counter(array.nbytes for array in arrays)
            for arrays in (self._kernel().arrays, own)
        )
        return sum((launched - shared).elements())

    @property
    def block_k(self) -> int:
        """How much of the summed axis the kernel takes in one step."""
        return self.config.block_n if isinstance(self.config, ChainConfig) else self.config.block_k

    def advance(self, access: Access) -> str | None:
        return str(access.advance(self.block_k)) if "k" in access.extents else None

    def spell_skipped(self) -> str:
        if self.skipped is None:
            return "the tiles that its masks hide, which are data"
        return f"{self.skipped:.0%} of its tiles" if self.skipped else ""

    @property
    def uses_atomics(self) -> bool:
        """Whether it sums by key, so that the last bits of a float may differ from run to run."""
        return isinstance(self.gemm, GemmFusion) and any(x.adds for x in self.gemm.updates)

    def spell_updates(self) -> str:
        updates = self.gemm.updates if isinstance(self.gemm, GemmFusion) else ()
        return ", ".join(f"{x.array} {'with atomics' if x.adds else 'in place'}" for x in updates)

    def to_dict(self) -> Json:
        gemm = self.gemm
        plain = "name product source scope module phase runs backend note skipped unmeasured"
        return {
            **{name: getattr(self, name) for name in plain.split()},
            "products": list(self.products),
            "uses_atomics": self.uses_atomics,
            "extents": {"b": gemm.b, "m": gemm.m, "n": gemm.n, "k": gemm.k},
            "config": dataclasses.asdict(self.config),
            "absorbed": list(self.absorbed),
            "bytes_saved": self.bytes_saved,
            "expected_seconds": {"kernel": self.seconds, "xla": self.xla_seconds},
            "measured_seconds": self.measured
            and dict(zip(("kernel", "xla"), self.measured, strict=True)),
            "accesses": [self._access_to_dict(access) for access in self.accesses],
            "stops": [dataclasses.asdict(stop) for stop in self.stops],
        }

    def _access_to_dict(self, access: Access) -> Json:
        return {
            "role": access.role,
            "array": str(access.array),
            "argument": access.argument,
            "address": str(access.address),
            "strides": {
                axis: parts and [dataclasses.asdict(part) for part in parts]
                for axis, parts in access.strides.items()
            },
            "advance": self.advance(access),
        }

    def spell_times(self) -> str:
        kernel, xla = self.measured or (self.seconds, self.xla_seconds)
        against = f" against XLA's {spell_seconds(xla)}" if xla else ""
        why = f"; not measured, as {self.unmeasured}" if self.unmeasured else ""
        basis = "measured with its neighbours" if self.measured else f"estimated{why}"
        return f"{spell_seconds(kernel)}{against}, {basis}"

    def _spell_access(self, access: Access) -> str:
        name = f"argument {access.argument} " * (access.argument is not None) + str(access.array)
        advance = self.advance(access)
        return f"{name}: {spell_strides(access)}" + (f"; advance: {advance}" if advance else "")

    def __str__(self) -> str:
        counts = collections.Counter(self.absorbed)
        absorbed = (name + f" ({count})" * (count > 1) for name, count in counts.items())
        lines = [
            ("in", spell_context(self.module, self.phase)),
            *(("with", product) for product in self.products[1:]),
            ("back end", f"{self.backend} ({self.config})" + f", as {self.note}" * bool(self.note)),
            ("absorbed", ", ".join(absorbed)),
            ("updates", self.spell_updates()),
            ("skips", self.spell_skipped()),
            ("saves", spell_bytes(self.bytes_saved)),
            ("time", self.spell_times()),
            *((access.role, self._spell_access(access)) for access in self.accesses),
            *(("outside", str(stop)) for stop in self.stops),
        ]
        body = (f"  {label:<9} {text}" for label, text in lines if text)
        return "\n".join([f"{self.product} at {self.source}", *body])


@dataclasses.dataclass(frozen=True)
class Leftover(Reason):
    """A product or other work that XLA runs, with why.

    Attributes:
        seconds: an estimate of its time, with that of the elementwise work that XLA fuses into it.
        module, phase, runs: as for a `PlannedFusion`.
    """

    seconds: float = 0.0
    module: str = ""
    phase: str = ""
    runs: int = 1


@dataclasses.dataclass(frozen=True)
class Totals:
    """Estimates for one call of the whole program, on one device.

    Attributes:
        seconds, xla_seconds: its time with `fuse` and without. They differ by the sum of the
            kernels' gains, of which some may be measured.
        peak_bytes, xla_peak_bytes: the most memory in use at once, beside arguments and results.
    """

    seconds: float
    xla_seconds: float
    peak_bytes: int
    xla_peak_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """What `fuse` does with each matrix product.

    Attributes:
        declined: the products that are left to XLA.
        assumed: there was no GPU to plan for.
        outside: XLA's other work, as far as it is next to a product.
        fused_share: the share of the products' FLOPs, as they are written, that kernels run.
        totals: missing if the plans were collected one by one, with no program around them.
        shortcuts: the operations that a rule of algebra replaced by less work, each with how.
    """

    fusions: tuple[PlannedFusion, ...]
    declined: tuple[Leftover, ...]
    device: Device
    assumed: bool
    outside: tuple[Leftover, ...] = ()
    fused_share: float = 0.0
    totals: Totals | None = None
    shortcuts: tuple[Reason, ...] = ()

    @property
    def bytes_saved(self) -> int:
        return sum(fusion.bytes_saved for fusion in self.fusions)

    @property
    def gpu(self) -> str:
        return f"{self.device.name}{' (assumed: no GPU is present)' if self.assumed else ''}"

    @property
    def headline(self) -> str:
        if not self.fusions and not self.declined and not self.shortcuts:
            return f"No matrix product to fuse. Planned for {self.gpu}."
        counts = f"{len(self.fusions)} fused, {len(self.declined)} left to XLA"
        counts += f", {len(self.shortcuts)} rewritten" * bool(self.shortcuts)
        atomic = sum(fusion.uses_atomics for fusion in self.fusions)
        counts += f", {atomic} with atomics" * bool(atomic)
        return f"{counts}. Planned for {self.gpu}."


def spell_context(module: str, phase: str) -> str:
    """Such as `layer_0/up, backward`."""
    return ", ".join(filter(None, (module, phase)))
