"""A plan as a whole: its last trial, and what its launches cost a short program or a loop."""

import re
import types

import jax
import jax.experimental
import jax.numpy as jnp
import pytest

import fusion
from analysis.reasons import Refusal
from fusion import stopwatch
from fusion.plan import overall, referee
from tests.support.measuring import SPECS, fused, layer, module, report, spec, two_layers

pytestmark = pytest.mark.usefixtures("cache")


def test_a_plan_whose_kernels_win_alone_but_lose_together_goes_to_xla(watch, monkeypatch):
    def stopwatch_(calls, *how):
        return watch(calls, *how) | ({"the plan": 2.0} if "the plan" in calls else {})

    monkeypatch.setattr(overall, "_CLEAR_WIN", 0)
    monkeypatch.setattr(stopwatch, "queued", stopwatch_)
    reasons = report(two_layers).declined
    assert len(reasons) == 2 and all("the whole function measured" in r.why for r in reasons)


@pytest.mark.parametrize("xla, is_kept", [(0.55, False), (2.0, True)], ids=["narrowly", "clearly"])
def test_so_does_a_plan_whose_chain_won_only_narrowly(watch, monkeypatch, xla, is_kept):
    def stopwatch_(calls, *how):
        return watch(calls, *how) | ({"the plan": 3.0} if "the plan" in calls else {})

    watch.xla = xla
    monkeypatch.setattr(referee, "_HOPELESS", 1e9)
    monkeypatch.setattr(stopwatch, "queued", stopwatch_)
    found = report(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, [spec(256, 16)] * 3)
    assert bool(found.fusions) == is_kept


def test_a_brief_program_must_win_by_the_hosts_clock_and_a_loop_outlast_its_launches(
    watch, monkeypatch
):
    def looped(x, scale, w):
        def step(x, _):  # Each needs the one before, so they cannot be merged.
            return -x, layer(x, scale, w)

        return jax.lax.scan(step, x, length=10**5)[1]

    def stopwatch_(calls, device, with_host):
        return watch(calls, device, with_host) | ({"XLA": 0.1} if with_host else {})

    monkeypatch.setattr(referee.Referee, "on_gpu", True)
    monkeypatch.setattr(stopwatch, "queued", stopwatch_)
    assert "so short that a kernel's launch" in report().declined[0].why
    monkeypatch.setattr(overall, "SMALLEST_SECONDS", 0)
    assert "the whole function measured" in report().declined[0].why
    assert "the steps of its loop are so short" in report(looped).declined[0].why
    assert "dot_general" in module(looped)
    monkeypatch.setattr(overall, "_HOST_LAUNCH", 0)
    assert report(looped).fusions and "dot_general" not in module(looped)


@pytest.mark.parametrize("rows, is_fused", [(1024, False), (16384, True)])
def test_with_measuring_off_a_program_must_outlast_the_hosts_call(rows, is_fused, monkeypatch):
    def fusions(**options):
        args = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(rows, 512), (512, 4096)])
        return fusion.explain(lambda x, w: jnp.abs(x @ w), *args, measure=False, **options).fusions

    monkeypatch.setattr(referee.Referee, "on_gpu", False)
    assert fusions()
    monkeypatch.setattr(referee.Referee, "on_gpu", True)
    assert bool(fusions()) == is_fused and fusions(backend="mosaic")


def test_a_loop_counts_all_its_steps_against_the_hosts_call(monkeypatch):
    def decode(x, stack, scale):
        return jax.lax.scan(lambda x, w: (x @ (w.astype(x.dtype) * scale), None), x, stack)[0]

    monkeypatch.setattr(referee.Referee, "on_gpu", True)
    args = spec(8, 2048), spec(32, 2048, 2048, dtype=jnp.int8), spec(2048)
    assert fusion.explain(decode, *args, measure=False, device="h100").fusions


@pytest.mark.parametrize("is_refused", [False, True], ids=["is no step", "is refused"])
def test_a_small_product_beside_a_loop_leaves_the_loops_plan_alone(is_refused, monkeypatch):
    def loss(x, stack, head):
        def attend(x, w):
            return x + jax.nn.dot_product_attention(*jnp.einsum("bthd,cde->cbthe", x, w)), None

        pooled = jax.lax.scan(attend, x, stack)[0].mean((0, 1))
        return jnp.square(jnp.tanh(pooled @ head)).sum()

    def objection(referee, plain, *rest, real=overall.objection):
        is_outside = any(op.name == "scan" for op in plain.ops)
        return Refusal("it lost") if is_refused and is_outside else real(referee, plain, *rest)

    monkeypatch.setattr(referee.Referee, "on_gpu", True)
    monkeypatch.setattr(overall, "objection", objection)
    args = spec(1, 4096, 16, 64), spec(4, 3, 64, 64), spec(64, 1024)
    found = fusion.explain(jax.grad(loss, (1, 2)), *args, measure=False, device="h100")
    reasons = [reason.why for reason in found.declined]
    assert ("it lost" in reasons) == is_refused and not any("its loop" in why for why in reasons)
    assert found.totals.peak_bytes < 16 * 4096 * 4096 * 2  # One layer's scores.


@pytest.mark.parametrize("width", [64, 320], ids=["in chains", "one by one"])
def test_so_must_a_brief_program_of_many_products(width, watch, monkeypatch):
    def deep(x, w):
        for _ in range(12):
            x = jnp.tanh(x @ w)
        return x

    def stopwatch_(calls, device, with_host):
        return watch(calls, device, with_host) | ({"XLA": 0.1} if with_host else {})

    monkeypatch.setattr(referee.Referee, "on_gpu", True)
    monkeypatch.setattr(stopwatch, "queued", stopwatch_)
    found = report(deep, [jax.ShapeDtypeStruct((width, width), jnp.bfloat16)] * 2)
    assert not found.fusions and "the whole function measured" in found.declined[0].why


def test_only_the_plan_pays_for_its_launches_though_both_sides_step_one_state(monkeypatch):
    def update(x, scale, w):
        return w - x.T @ layer(x, scale, w)

    def on_a_gpu(calls, device, with_host, queued=stopwatch.queued):
        if not with_host:
            return {label: 1.0 if label == "XLA" else 0.5 for label in calls}
        return queued(calls, types.SimpleNamespace(platform="gpu"), with_host)

    monkeypatch.setattr(referee.Referee, "on_gpu", True)
    monkeypatch.setattr(overall, "SMALLEST_SECONDS", 0)
    monkeypatch.setattr(stopwatch, "queued", on_a_gpu)
    monkeypatch.setattr(stopwatch, "_HOST_BURST", 2)
    monkeypatch.setattr(stopwatch, "_gpu_clock", lambda device: None)
    monkeypatch.setattr(stopwatch._Queue, "sample", lambda self: self._call() and 3e-6)
    found = fusion.explain(jax.jit(fused(update), donate_argnums=2), *SPECS)
    assert not found.fusions
    assert re.search("measured 3.0 µs under XLA .* and their launches", found.declined[0].why)
