"""The benchmark's rows: for each, its arguments and the programs that compete on them."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

import fusion
from analysis.program.tracing import Function
from benchmarks import drawn
from benchmarks.extras import EXTRAS
from benchmarks.results import BASELINE, FIRST_CALL, OURS, XLA_FLAGS
from benchmarks.workloads import F32, WORKLOADS, Draw, Workload, catalogue, int4_group
from fusion import targets

_MODELS = ("llama_decode", "moe_train", "dense_train")
_INT4_ROWS = (1, 3, 16, 33, 64, 65, 96, 128, 256, 512, 1024, 4096)
_COPIES = {
    f"copy_{pieces}_{side}": (pieces, axis)
    for side, axis in (("first", 0), ("last", 1))
    for pieces in (2, 8, 64)
}
SECTIONS: dict[str, tuple[str, ...]] = {
    **{subject: tuple(table) for subject, table in catalogue.SUBJECTS.items()},
    "peers": tuple(WORKLOADS),
    "splits": ("dsplit", "dsplit_dot", *_COPIES),
    "int4": tuple(f"int4_{rows}" for rows in _INT4_ROWS),
    "extras": tuple(EXTRAS),
    "drawn": tuple(f"drawn_{number}" for number in range(120)),
    "models": (*_MODELS, *(name + FIRST_CALL for name in _MODELS)),
}
# Roughly by the time they take to compile. These start first, so that none is the last to end.
SLOWEST = (
    *("decoder_train", "lora_train", "vision_train", "f32_train", "pair_stack", "prefill"),
    *("moe_train", "dense_train", "llama_decode", *(name + FIRST_CALL for name in _MODELS)),
    *("moe_grad", "moe", "mlp_grad", "cross_entropy_grad", "lm_head", "ragged", "nearest"),
)


@dataclasses.dataclass(frozen=True)
class Task:
    """One row, and the settings to run it under. `scratch` is a folder that all workers share."""

    section: str
    name: str
    size: str = "full"
    backend: str = "auto"
    flags: bool = True
    torch_mode: str = "default"
    rounds: int = 5
    scratch: str = ""
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Contender:
    """A program to time.

    Attributes:
        fuse: whether it runs under `fusion.fuse`.
        options: XLA's options for this compilation alone.
        repack: turns the case's arguments into this program's, outside the timing.
        checked: whether it must give the baseline's result.
        hand_picked: whether a library's kernel runs its largest products.
    """

    fn: Function
    fuse: bool = False
    options: Mapping[str, bool | int] | None = None
    repack: Callable[..., tuple] | None = None
    checked: bool = True
    hand_picked: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """Contenders, of which the one named `BASELINE` gives the expected result.

    Attributes:
        make: makes the arguments, the same ones each time.
        tolerance: the largest relative difference of a right result. That of bf16 programs which
            round in different places is a few times 2**-8.
        result: the part of the output to compare.
        description: what the program is, where its name does not say.
        donated: the positions of donated arguments, whose new values are the last results.
    """

    make: Callable[[], tuple]
    contenders: dict[str, Contender]
    flops: int = 0
    tolerance: float = 0.02
    result: Function = lambda output: output
    donated: tuple[int, ...] = ()
    description: str = ""


def _pair(fn: Function) -> dict[str, Contender]:
    return {BASELINE: Contender(fn), OURS: Contender(fn, fuse=True)}


def _plain_case(workload: Workload, task: Task) -> Case:
    make = functools.partial(workload.args, task.size)
    return Case(make, _pair(workload.fn), workload.flops(task.size))


def _flagged(fn: Function, *names: str) -> dict[str, Contender]:
    return {name: Contender(fn, options={XLA_FLAGS[name]: True}) for name in names}


def _tokamax(name: str) -> dict[str, Contender]:
    if name not in ("ragged", "swiglu") or not importlib.util.find_spec("tokamax"):
        return {}
    import tokamax

    if name == "ragged":
        return {"Tokamax": Contender(tokamax.ragged_dot)}
    gated = functools.partial(tokamax.gated_linear_unit, activation=jax.nn.silu)
    return {"Tokamax": Contender(gated, repack=lambda x, w: (x, w.reshape(len(w), 2, -1)))}


def _workload(task: Task) -> Case:
    workload = WORKLOADS[task.name]
    case = _plain_case(workload, task)
    if task.flags and workload.family != "partition":
        case.contenders.update(_flagged(workload.fn, "XLA v2"))
    if task.flags and task.name.startswith(("int", "fp8")):
        case.contenders.update(_flagged(workload.fn, "XLA sub"))
    case.contenders.update(_tokamax(task.name))
    return case


def _reference(task: Task) -> Case:
    """A workload other than the first twenty."""
    case = _plain_case(catalogue.ALL[task.name], task)
    if targets.present():
        for name, fn in catalogue.PEERS.get(task.name, {}).items():
            case.contenders[name] = Contender(fn, hand_picked=True)
    # Differences in rounding add up over a step's layers.
    tolerance = 0.05 if task.section == "steps" else case.tolerance
    donated = catalogue.DONATED.get(task.name, ())
    return dataclasses.replace(case, tolerance=tolerance, donated=donated)


def _drawn(task: Task) -> Case:
    number = int(task.name.removeprefix("drawn_"))
    program = drawn.program(task.seed, number)
    if task.size == "small":
        sizes = {axis: size % 7 + 2 for axis, size in program.sizes.items()}
        program = dataclasses.replace(program, sizes=sizes)
    # A quarter meet XLA's second pass of GEMM fusion, which is the default from JAX 0.12.1.
    options = {XLA_FLAGS["XLA v2"]: True} if task.flags and number % 4 == 3 else None
    contenders = {
        name: dataclasses.replace(contender, options=options)
        for name, contender in _pair(program.run).items()
    }
    text = f"seed {task.seed}, {program}" + " under XLA v2" * bool(options)
    return Case(
        program.args, contenders, program.flops, 0.05, donated=program.donated, description=text
    )


def _dsplit(task: Task) -> Case:
    batch, rows, depth = (16, 2048, 1024) if task.size == "full" else (2, 35, 72)

    def make() -> tuple:
        draw = Draw(0)
        return draw.normal(batch, rows, 3 * depth), draw.weight(depth, depth)

    def program(dsplit: Function) -> Function:
        if task.name == "dsplit":
            return lambda x, w: dsplit(x, 3)
        return lambda x, w: dsplit(x, 3)[1] @ w

    contenders = {
        BASELINE: Contender(program(jnp.dsplit)),
        OURS: Contender(program(fusion.dsplit), fuse=True),
    }
    return Case(make, contenders, tolerance=0 if task.name == "dsplit" else Case.tolerance)


def _split(task: Task) -> Case:
    if task.name not in _COPIES:
        return _dsplit(task)
    pieces, axis = _COPIES[task.name]
    side = 16384 if task.size == "full" else 128
    sizes = [side // pieces] * pieces
    contenders = {
        BASELINE: Contender(lambda x: jnp.split(x, pieces, axis)),
        OURS: Contender(lambda x: fusion.split_with_sizes_copy(x, sizes, axis)),
        "copy": Contender(jnp.copy, checked=False),
    }
    return Case(lambda: (Draw(0).normal(side, side, dtype=F32),), contenders, tolerance=0)


@jax.jit
def _dequantised(x: jax.Array, w: jax.Array, scale: jax.Array) -> tuple:
    return x, w.astype(x.dtype) * jnp.repeat(scale, len(w) // len(scale), axis=0)


def _int4(task: Task) -> Case:
    workload = WORKLOADS["int4_decode"]
    _, k, n = getattr(workload, task.size)
    sizes = int(task.name.removeprefix("int4_")), k, n
    contenders = _pair(int4_group) | {"bf16": Contender(jnp.matmul, repack=_dequantised)}
    return Case(lambda: workload.make(Draw(0), *sizes), contenders, workload.flops_of(*sizes))


def _model(task: Task) -> Case:
    from benchmarks.models import MODELS  # Needs Flax, unlike the other sections.

    model = MODELS[task.name.removesuffix(FIRST_CALL)]
    contenders = _pair(model.fn)
    if task.name.endswith(FIRST_CALL):
        # Beside the baseline, `fuse` would find the traces and XLA's tuning results in caches.
        del contenders[BASELINE]
    make = functools.partial(model.args, task.size)
    # Differences in rounding add up over the layers.
    return Case(make, contenders, tolerance=0.05, result=lambda output: output[0])


def build(task: Task) -> Case:
    builders: dict[str, Callable[[Task], Case]] = {
        **dict.fromkeys(catalogue.SUBJECTS, _reference),
        "workloads": _workload,
        "drawn": _drawn,
        "splits": _split,
        "int4": _int4,
        "extras": lambda task: _plain_case(EXTRAS[task.name], task),
        "models": _model,
    }
    return builders[task.section](task)
