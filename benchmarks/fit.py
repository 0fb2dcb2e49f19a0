"""Fits the cost models' constants to the records of `benchmarks.sweep`, and prints them."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import scipy.optimize

from analysis import idioms, summary
from analysis.driver import Grow, fuse_products
from analysis.graph import Graph
from analysis.grow import PARTS
from analysis.reasons import Refusal
from benchmarks import shapes
from fusion import baseline
from pallas_kernels.config import MosaicConfig, TritonConfig
from pallas_kernels.device import H100
from pallas_kernels.mosaic import costs as mosaic
from pallas_kernels.mosaic.kernel import MosaicKernel
from pallas_kernels.program import oriented
from pallas_kernels.triton import costs as triton

# No benchmark has prologues heavy enough to show these, so they keep their reasoned values.
_HELD = {"throughput", "exact", "chase"}
_STIFFNESS = 0.25  # How strongly a constant is held to its present value.


@dataclasses.dataclass(frozen=True)
class Sample:
    backend: str
    model: Callable[[], float]
    outside: float  # XLA's kernels for the parts that were not absorbed.
    seconds: float
    weight: float


def _sample(grow: Grow, variant: dict[str, Any], weight: float) -> Sample:
    (chosen,) = variant["chosen"]
    fusion = grow(frozenset(chosen["parts"])).fusion
    passes = baseline.pass_seconds(grow(PARTS), H100)
    if chosen["backend"] == "mosaic":
        config = MosaicConfig(**chosen["config"])
        work = mosaic.work(MosaicKernel(fusion, config, H100, "probe", False).plan)
        model = functools.partial(mosaic.seconds, fusion, config, work, H100)
    else:
        tiling = TritonConfig(**chosen["config"])
        work = triton.work(oriented(fusion, tiling))
        model = functools.partial(triton.seconds, fusion, tiling, work, H100)
    outside = sum(time for part, time in passes.items() if part not in chosen["parts"])
    return Sample(chosen["backend"], model, outside, variant["seconds"], weight)


def samples(record: dict[str, Any]) -> Iterator[Sample]:
    """The measurements of one record, if its program has a single product."""
    name, _, sizes = record["task"][0].partition(":")
    workload = shapes.WORKLOADS[name]
    extents = tuple(map(int, sizes.split(","))) if sizes else workload.full
    graph = Graph(
        summary.trace(workload.fn, jax.eval_shape(lambda: shapes.arguments(name, extents)))
    )
    idioms.restate(graph)
    grows: list[Grow] = []

    def keep(grow: Grow) -> Any:
        grows.append(grow)
        raise Refusal("it is only being looked at")

    fuse_products(graph, keep, {})
    for variant in record.get("variants", {}).values():
        if len(grows) == 1 and variant.get("chosen"):
            # Long kernels are measured more exactly, and matter more.
            yield _sample(grows[0], variant, weight=3 if variant["seconds"] > 4e-5 else 1)


def fit(constants: dict[str, float], measured: Sequence[Sample]) -> float:
    """Changes `constants` in place, and returns the spread of log(expected / measured)."""
    measured = [sample for sample in measured if np.isfinite(sample.model())]
    names = [name for name in constants if name not in _HELD]
    start = np.array([constants[name] for name in names])
    weights = np.array([sample.weight for sample in measured])

    def errors(change: np.ndarray) -> np.ndarray:
        constants.update(zip(names, (start * np.exp(change)).tolist(), strict=True))
        return np.log([(s.model() + s.outside) / s.seconds for s in measured])

    def residuals(change: np.ndarray) -> np.ndarray:
        return np.concatenate([weights * errors(change), _STIFFNESS * change])

    best = scipy.optimize.least_squares(
        residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.15, max_nfev=8
    )
    return float(errors(best.x).std())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=pathlib.Path)
    lines = [
        line for path in parser.parse_args(argv).files for line in path.read_text().splitlines()
    ]
    measured = [sample for line in lines for sample in samples(json.loads(line))]
    for backend, constants in (("mosaic", mosaic.FIT), ("triton", triton.FIT)):
        if own := [sample for sample in measured if sample.backend == backend]:
            spread = fit(constants, own)
            print(f"{backend}: {len(own)} kernels, within a factor of {np.exp(spread):.2f}")
            print(json.dumps({name: float(f"{value:.3g}") for name, value in constants.items()}))


if __name__ == "__main__":
    main()
