"""One program on one back end."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

import jax

import fusion
from tests.random_programs.builder import Program
from tests.random_programs.verdict import compile_strictly
from tests.random_programs.widened import widened

#: Subjects with no kernels. They test the generator and the oracle.
CONTROLS: dict[str, Callable[..., Any]] = {"xla": lambda fn: fn, "widened": widened}


@dataclasses.dataclass(frozen=True)
class Reach:
    """How many kernels a back end emitted for a program, and how many products it left."""

    kernels: int = 0
    declined: int = 0


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def tiling_picker(seed: int) -> Callable[[Sequence[Any]], Any]:
    """Even seeds take the planner's best candidate, and odd ones any of them."""

    def pick(candidates: Sequence[Any]) -> Any:
        if seed % 2 == 0:
            return candidates[0]
        return random.Random(f"{seed} {len(candidates)}").choice(candidates)

    return pick


def run(program: Program, backend: str, seed: int) -> tuple[Any, Reach]:
    """The program's result on the host. `seed` picks the tilings."""
    args = jax.device_put(program.args)
    if backend in CONTROLS:
        return jax.device_get(compile_strictly(CONTROLS[backend](program.fn))(*args)), Reach()
    with fusion.planning.choose_with(tiling_picker(seed)):
        report = fusion.explain(program.fn, *args, backend=backend)
        # The reach is read from the report, so the run must leave no more to XLA than it does.
        strict = backend != "auto" and not report.declined
        fused = fusion.fuse(program.fn, backend=backend, interpret=not on_gpu(), strict=strict)
        result = jax.device_get(compile_strictly(fused)(*args))
    kernels = sum(backend in ("auto", kernel.backend) for kernel in report.fusions)
    return result, Reach(kernels, len(report.declined))
