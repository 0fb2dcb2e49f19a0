"""No knob of a config changes what a kernel computes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from benchmarks.workloads import int4_group, swiglu
from pallas_kernels import backends
from pallas_kernels.config import TritonConfig
from pallas_kernels.cost import timing
from pallas_kernels.mosaic.machine.cluster import RaceError
from pallas_kernels.mosaic.machine.simulator import Simulator
from pallas_kernels.mosaic.roles.pipeline import Ring
from pallas_kernels.tiling.program import branches
from tests.support import harness
from tests.support.harness import Case


def scaled(x, row, w, bias):
    return jax.nn.relu((x * row) @ w + bias)


def nearest(x, w):
    y = jnp.dot(x, w, preferred_element_type=jnp.float32)
    return y.argmin(1), y.sum(0)


# Each has more tiles than the simulator has blocks, and more steps than stages.
PROGRAMS = {
    "scaled": Case(scaled, "bf16[264,200] bf16[200] bf16[200,72] bf16[72]"),
    "gated": Case(swiglu, "f16[200,320] f16[320,256]"),
    "quantised": Case(int4_group, "bf16[24,640] s4[640,384] bf16[5,384]"),
    "grouped": Case(lax.ragged_dot, "bf16[300,192] bf16[4,192,136]", np.int32([130, 0, 3, 160])),
    "reducing": Case(nearest, "bf16[200,192]~2 bf16[192,136]~2"),
    "unaligned": Case(jnp.matmul, "bf16[131,203] bf16[203,77]"),
}

BASE = {
    backend: {"block_m": block_m, "block_n": 64, "block_k": 64, "stages": 3}
    for backend, block_m in (("mosaic", 128), ("triton", 64))
}
PINGPONG = {"pingpong": True, "block_m": 64}

TILINGS = [
    ("mosaic", "scaled", {}),
    ("mosaic", "scaled", {"block_m": 256, "stages": 2}),
    ("mosaic", "scaled", {**PINGPONG, "band": 2}),
    ("mosaic", "scaled", {"cluster": "m", "unit_k": 32}),
    ("mosaic", "quantised", {**PINGPONG, "swap": True, "block_n": 32, "rings": 2, "unit_k": 16}),
    ("mosaic", "scaled", {**PINGPONG, "cluster": "n"}),
    ("mosaic", "scaled", {"swap": True}),
    ("mosaic", "gated", {"pingpong": True, "cluster": "m"}),
    ("mosaic", "gated", {"swap": True}),
    ("mosaic", "gated", {"block_m": 256, "cluster": "n"}),
    (
        "mosaic",
        "quantised",
        {"swap": True, "pingpong": True, "block_n": 32, "block_k": 128, "split_k": 2},
    ),
    ("mosaic", "quantised", {"swap": True, "block_n": 8, "cluster": "m"}),
    ("mosaic", "grouped", {**PINGPONG, "cluster": "n"}),
    ("mosaic", "grouped", {"cluster": "m", "band": 1}),
    ("mosaic", "grouped", {**PINGPONG, "swap": True}),
    ("mosaic", "reducing", {"cluster": "n"}),
    ("mosaic", "reducing", {**PINGPONG, "swap": True}),
    ("mosaic", "unaligned", {"repack": True}),
    ("mosaic", "unaligned", {**PINGPONG, "split_k": 3, "cluster": "m"}),
    ("triton", "scaled", {"band": 2, "stages": 1}),
    ("triton", "scaled", {"block_m": 128, "warps": 8, "block_k": 32}),
    ("triton", "unaligned", {"swap": True, "split_k": 4}),
    ("triton", "gated", {"swap": True}),
    ("triton", "quantised", {"swap": True, "block_n": 16, "block_k": 128, "split_k": 3}),
    ("triton", "grouped", {"swap": True, "band": 1}),
    ("triton", "reducing", {"swap": True, "warps": 2}),
]


@pytest.mark.parametrize(
    "specs", ["s8[131,203] s8[203,77]", "f32[70,301] f32[301,64]", "bf16[3,40,67] s8[3,67,270]"]
)
def test_one_kernel_pads_unaligned_operands_of_any_type(specs):
    def product(x, w):
        return jnp.matmul(x, w, preferred_element_type="int32" if x.dtype == "int8" else None)

    kernel = harness.check(product, specs, backend="mosaic", config={"repack": True}).kernel
    assert "padded first" in kernel.emit()


LONG_REDUCTIONS = {
    "min": lambda y: (y + 99).min(1),
    "argmax": lambda y: ((y - 99).argmax(1), (y - 99).max(1)),
    "logsumexp": lambda y: jax.nn.logsumexp(y - 99, 1),
    "columns": lambda y: (y + 1).sum(0),
    "pairs": lambda y: (y + 1).reshape(len(y), -1, 2).sum(2),
}


@pytest.mark.parametrize("reduce", LONG_REDUCTIONS.values(), ids=LONG_REDUCTIONS)
@pytest.mark.parametrize(
    "backend, knobs", [("triton", {}), ("mosaic", {}), ("mosaic", {"cluster": "n"})], ids=str
)
def test_only_the_last_tile_of_a_long_reduction_masks_its_padding(backend, knobs, reduce):
    """With a cluster, one block of the last pair lies wholly past the edge."""

    def fn(x, w):
        return reduce(jnp.dot(x, w, preferred_element_type=jnp.float32))

    m, n = (1030, 24) if reduce is LONG_REDUCTIONS["columns"] else (70, 530)
    specs, config = f"bf16[{m},64]~2 bf16[64,{n}]~2", BASE[backend] | knobs
    planned = harness.check(fn, specs, backend=backend, config=config, outside=None).kernel
    kernel = backends.build(planned.gemm, planned.config, planned.device)
    has_edge = reduce is not LONG_REDUCTIONS["pairs"]  # No pair lies across the edge.
    assert len(branches(getattr(kernel, "plan", kernel).program.body)) == 1 + has_edge


@pytest.mark.parametrize("k", [8, 72, 144, 168, 184])
@pytest.mark.parametrize("fn", [jnp.matmul, lambda x, w: jnp.exp(x) @ w], ids=["bare", "prologue"])
def test_the_last_step_multiplies_no_more_padding_than_it_must(fn, k, monkeypatch):
    multiply, calls = Simulator.multiply, []
    monkeypatch.setattr(Simulator, "multiply", lambda *args: calls.append(1) or multiply(*args))
    config = BASE["mosaic"] | PINGPONG | {"unit_k": 32}
    harness.check(fn, f"bf16[64,{k}] bf16[{k},64]", backend="mosaic", config=config)
    assert harness.ON_GPU or len(calls) == math.ceil(k / 16)


@harness.on_each_backend
def test_a_sum_over_a_batch_refuses_to_split_k(backend):
    def fn(x, w):
        return jnp.abs(x @ w).sum(0)

    with harness.forcing({"split_k": 2}):
        report = fusion.explain(fn, *harness.arrays("f32[3,64,256] f32[3,256,64]"), backend=backend)
    assert "cannot split k" in report.declined[0].why


def spell(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize("backend, program, knobs", TILINGS, ids=spell)
def test_a_tiling(backend, program, knobs):
    config = BASE[backend] | knobs
    kernel = PROGRAMS[program].check(backend, config=config).kernel
    assert {name: getattr(kernel.config, name) for name in config} == config


@pytest.fixture
def simulate():
    """Runs a Mosaic kernel on the host, where the simulator's errors keep their types."""
    case = PROGRAMS["gated"]
    args = harness.arrays(*case.specs)
    with harness.forcing(BASE["mosaic"]):
        (planned,) = fusion.explain(case.fn, *args, backend="mosaic").fusions
    kernel = backends.build(planned.gemm, planned.config, planned.device, interpret=True)
    return lambda: kernel.launch.simulate(*(args[i] for i in planned.arguments))


def test_the_race_detector_catches_a_stage_released_while_a_product_reads_it(simulate, monkeypatch):
    simulate()
    honest = Simulator.await_products
    monkeypatch.setattr(
        Simulator, "await_products", lambda self, pending, *rest: honest(self, 2 * pending, *rest)
    )
    with pytest.raises(RaceError, match="another may be using"):
        simulate()


def test_the_race_detector_catches_a_missing_wait(simulate, monkeypatch):
    monkeypatch.setattr(Ring, "wait", lambda self, barrier, slot, parities: parities)
    with pytest.raises(RaceError):
        simulate()


def test_the_race_detector_catches_a_stage_that_is_never_released(simulate, monkeypatch):
    monkeypatch.setattr(Simulator, "arrive", lambda *_: None)
    with pytest.raises(RaceError, match="deadlock"):
        simulate()


def test_threads_copy_a_broadcast_through_l1_and_a_gather_past_it():
    def fn(x, scale, order, w):
        return (x[order] * jnp.repeat(scale, 67, axis=0)) @ w

    specs = "bf16[50,128] bf16[3,128] s32[201]<50 bf16[128,64]"
    planned = harness.check(fn, specs, backend="mosaic", config=BASE["mosaic"]).kernel
    (stretch,) = backends.build(planned.gemm, planned.config, planned.device).plan.stretches
    cached = {planned.arguments[t.array]: t.is_broadcast for t in stretch.tiles if not t.box}
    assert cached == {0: False, 1: True}


@pytest.mark.parametrize(
    "fn, specs, unit",
    [
        (lambda x, order, w: x[order] @ w, "bf16[50,128] s32[70]<50 bf16[128,64]", "wgmma read"),
        (lambda x, w: jnp.abs(x) @ w, "bf16[70,1024] bf16[1024,64]", "TMA wrote"),
    ],
    ids=["copied_then_multiplied", "read_then_refilled"],
)
def test_the_race_detector_catches_a_missing_proxy_fence(fn, specs, unit, monkeypatch):
    args = harness.arrays(specs)
    with harness.forcing(BASE["mosaic"]):
        (planned,) = fusion.explain(fn, *args, backend="mosaic").fusions
    launch = backends.build(planned.gemm, planned.config, planned.device, interpret=True).launch
    inputs = [args[i] for i in planned.arguments]
    launch.simulate(*inputs)
    monkeypatch.setattr(Simulator, "fence_proxies", lambda self: None)
    with pytest.raises(RaceError, match=f"{unit} .* no proxy fence"):
        launch.simulate(*inputs)


@pytest.mark.parametrize("split_k", [1, 2])
def test_the_cost_model_counts_the_loops_of_the_program(split_k):
    def joined(a, b, w):
        return jnp.concatenate([a, b], 1) @ w

    def trips(fn, specs, split_k):
        (kernel,) = fusion.explain(fn, *harness.arrays(specs), backend="triton").fusions
        return timing.trips(kernel.gemm, TritonConfig(64, 64, 64, 2, split_k=split_k))

    found = trips(joined, "bf16[8,100] bf16[8,256] bf16[356,8]", split_k)
    assert found == timing.Trips(steps=(2 + 4) / split_k, epilogues=1)
    summed = trips(lambda x, w: jnp.tanh(x @ w).sum(0), "bf16[3,8,128] bf16[3,128,8]", 1)
    assert summed == timing.Trips(steps=3 * 2, epilogues=3)
