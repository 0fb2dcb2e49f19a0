"""Fits the cost models' constants to the records of `benchmarks.sweep`, and prints them."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from analysis import api, idioms
from analysis.grow.driver import Grow, fuse_products
from analysis.grow.growth import PARTS, Growth
from analysis.ir.gemm import GemmFusion
from analysis.program.graph import Graph
from analysis.reasons import Refusal
from benchmarks import shapes
from benchmarks.pool import Record
from fusion.plan import baseline
from pallas_kernels import backends
from pallas_kernels.config import Config, MosaicConfig, TritonConfig
from pallas_kernels.cost import timing
from pallas_kernels.cost.work import Work
from pallas_kernels.device import H100
from pallas_kernels.mosaic.cost import costs as mosaic
from pallas_kernels.tiling.tiler import oriented
from pallas_kernels.triton import costs as triton

# A sweep says too little about these, so they keep their reasoned or separately measured values.
_HELD = {"full_f32_slowdown", "gather_cycles", "issue_cycles"}
_STIFFNESS = 0.001  # How strongly a constant is held to its present value.
_REGRET = 8  # The weight of a bad choice, against that of a bad estimate.
_STEPS = (0.3, 0.1, 0.03, 0.2, 0.05, 0.015, 0.1, 0.03, 0.01)  # In the logarithm of a constant.
_DOUBT = 0.008  # Kernels whose estimates are this close to the least might be chosen.


@dataclasses.dataclass(frozen=True)
class Sample:
    """One kernel's measured `seconds`, which should be `model() + outside`."""

    case: str
    gemm: GemmFusion
    config: Config
    work: Work
    outside: float
    seconds: float

    def model(self) -> float:
        costs: Any = mosaic if self.config.backend == "mosaic" else triton
        return costs.seconds(self.gemm, self.config, self.work, H100)

    @property
    def weight(self) -> float:
        """Long kernels are measured more exactly, and matter more."""
        return 3 if self.seconds > 4e-5 else 1


def _sample(case: str, grow: Grow, chosen: Record, seconds: float) -> Sample:
    gemm = grow(frozenset(chosen["parts"])).fusion
    config: Config
    if chosen["backend"] == "mosaic":
        config = MosaicConfig(**chosen["config"])
        work = backends.mosaic_work(gemm, config, H100)
    else:
        config = TritonConfig(**chosen["config"])
        work = triton.work(oriented(gemm, config))
    passes = baseline.pass_seconds(grow(PARTS), H100)
    outside = baseline.left_seconds(passes, set(chosen["parts"]), config.split_k)
    return Sample(case, gemm, config, work, outside, seconds)


def _is_kernel_of(gemm: GemmFusion, name: str) -> bool:
    return re.search(rf"[_x]{gemm.m}x{gemm.n}x{gemm.k}(_|$)", name) is not None


def _only(sample: Sample, kernels: Sequence[tuple[str, float]]) -> Iterator[Sample]:
    """A program's only product. Reductions that come before it are no part of any fusion."""
    before = itertools.takewhile(lambda kernel: not _is_kernel_of(sample.gemm, kernel[0]), kernels)
    unrelated = sum(time for name, time in before if "reduce" in name)
    if any(_is_kernel_of(sample.gemm, name) for name, _ in kernels):
        yield dataclasses.replace(sample, outside=sample.outside + unrelated)


def _alone(sample: Sample, kernels: Sequence[tuple[str, float]]) -> Iterator[Sample]:
    """One of a program's several products, if its kernel can be told from the others."""
    gemm = sample.gemm
    times = [time for name, time in kernels if _is_kernel_of(gemm, name)]
    if len(times) == 1 and sample.config.split_k == 1:
        case, others = f"{sample.case} {gemm.digest}", timing.helpers(gemm, sample.config, H100)
        yield dataclasses.replace(sample, case=case, outside=-others, seconds=times[0])


def _replayed(case: str, jaxpr: core.Jaxpr, variant: Record) -> Iterator[Sample]:
    choices, found = {chosen["key"]: chosen for chosen in variant["chosen"]}, []

    def choose(grow: Grow) -> tuple[Growth, None]:
        if (chosen := choices.get(grow(PARTS).fusion.digest)) is None:
            raise Refusal("XLA ran it")
        found.append(_sample(case, grow, chosen, variant["seconds"]))
        return grow(frozenset(chosen["parts"])), None

    graph = Graph(jaxpr)
    idioms.restate(graph)
    fused, declined = fuse_products(graph, choose, {})
    for sample in found:
        yield from (_alone if fused[1:] or declined else _only)(sample, variant["kernels"])


def samples(record: Record) -> Iterator[Sample]:
    """The measurements of one record."""
    case = record["task"][0]
    specs = jax.eval_shape(lambda: shapes.case(case)[1])
    jaxpr = api.trace(shapes.WORKLOADS[case.partition(":")[0]].fn, specs)
    for variant in record.get("variants", {}).values():
        if variant.get("chosen"):
            yield from _replayed(case, jaxpr, variant)


def fit(constants: dict[str, float], measured: Sequence[Sample]) -> float:
    """Changes `constants` in place, and returns the spread of log(expected / measured)."""
    measured = [sample for sample in measured if np.isfinite(sample.model())]
    names = [name for name in constants if name not in _HELD]
    start = np.array([constants[name] for name in names])
    weights = np.array([sample.weight for sample in measured])

    def errors(change: np.ndarray) -> np.ndarray:
        constants.update(zip(names, (start * np.exp(change)).tolist(), strict=True))
        return np.log([(s.model() + s.outside) / s.seconds for s in measured])

    _, cases = np.unique([sample.case for sample in measured], return_inverse=True)
    times = np.log([sample.seconds for sample in measured])

    def above_least(x: np.ndarray) -> np.ndarray:
        least = np.full(len(x), np.inf)
        np.minimum.at(least, cases, x)
        return x - least[cases]

    def badness(change: np.ndarray) -> float:
        error = errors(change)
        # What counts most is the time lost to a product's best kernel by those it might get.
        odds = np.exp(-above_least(times + error) / _DOUBT)
        regret = odds / np.bincount(cases, odds)[cases] * above_least(times)
        misses = np.hypot(error, 0.1) + _REGRET * regret
        return float(np.average(misses, weights=weights) + _STIFFNESS * change @ change)

    # Choices flip, so there is no gradient to follow. One constant moves at a time.
    best = np.zeros(len(names))
    least = badness(best)
    for size in _STEPS:
        for step in (*np.eye(len(names)) * size, *np.eye(len(names)) * -size):
            while (value := badness(best + step)) < least:
                best, least = best + step, value
    return float(errors(best).std())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=pathlib.Path)
    lines = [
        line for path in parser.parse_args(argv).files for line in path.read_text().splitlines()
    ]
    measured = [sample for line in lines for sample in samples(json.loads(line))]
    for backend, constants in (("mosaic", vars(mosaic.RATES)), ("triton", vars(triton.RATES))):
        if own := [sample for sample in measured if sample.config.backend == backend]:
            spread = fit(constants, own)
            print(f"{backend}: {len(own)} kernels, within a factor of {np.exp(spread):.2f}")
            print(json.dumps({name: float(f"{value:.3g}") for name, value in constants.items()}))


if __name__ == "__main__":
    main()
