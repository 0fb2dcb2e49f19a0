"""Tiles that the ring brings to an epilogue, and those that it must leave to the threads."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.workloads import adaln, qkv_rope
from pallas_kernels import backends
from tests.support import harness
from tests.support.harness import Case

TILE = {"block_m": 128, "block_n": 192, "block_k": 64, "stages": 4}
XW = "bf16[272,128] bf16[128,384]"
EXTENTS = np.int32([130, 0, 3, 150])
ORDER = np.random.default_rng(0).permutation(272).astype(np.int32)


def residual(x, w, r):
    return x @ w + r


def beside(read):
    return lambda x, w, *rest: x @ w + read(*rest)


def gated(x, w, gate, r):
    return x @ w * gate + r


# Each with its knobs, and how many of its loads the ring brings.
CASES = {
    "whole tiles": (Case(residual, "bf16[384,128] bf16[128,384] bf16[384,384]"), {}, 1),
    "edges": (Case(residual, "f16[267,136] f16[136,264] f16[267,264]"), {}, 1),
    "few rows": (Case(residual, "bf16[5,64] bf16[64,640] bf16[5,640]"), {}, 1),
    "short batches": (Case(residual, "bf16[3,40,64] bf16[3,64,200] bf16[3,40,200]"), {}, 1),
    "f32": (Case(residual, XW, "f32[272,384]"), {}, 1),
    "s32": (Case(residual, "s8[272,128] s8[128,384] s32[272,384]<99"), {"block_k": 128}, 1),
    "two types": (Case(gated, XW, "bf16[272,384] f32[272,384]"), {"block_n": 128}, 2),
    "more than the ring holds": (Case(gated, XW, "bf16[272,384] bf16[272,384]"), {"stages": 3}, 1),
    "a panel over a stage": (Case(residual, XW, "f32[272,384]"), {"block_n": 64}, 0),
    "ping-pong": (Case(residual, XW, "bf16[272,384]"), {"pingpong": True}, 0),
    "tall tiles in clusters": (
        Case(residual, "bf16[600,64] bf16[64,384] bf16[600,384]"),
        {"block_m": 256, "block_n": 128, "cluster": "n"},
        1,
    ),
    "a prologue": (
        Case(adaln, "bf16[3,128,192] bf16[3,192] bf16[3,192] bf16[3,192] bf16[192,192]"),
        {"cluster": "m", "unit_k": 32},
        1,
    ),
    "a gathered operand": (
        Case(lambda x, w, r, i: x[i] @ w + r, XW, "bf16[272,384]", ORDER), {}, 1,
    ),
    "ragged": (
        Case(
            lambda x, w, e, r: lax.ragged_dot(x, w, e) + r,
            "bf16[300,64] bf16[4,64,256]", EXTENTS, "bf16[300,256]",
        ),
        {},
        1,
    ),
    "pieces": (
        Case(qkv_rope, "bf16[2,128,256] bf16[256,768] bf16[128,64] bf16[128,64]"),
        {"block_n": 64},
        2,
    ),
    "sliced": (Case(beside(lambda r: r[8:, 40:424]), XW, "bf16[280,512]"), {}, 1),
    "gathered": (Case(beside(lambda r, i: r[i]), XW, "bf16[272,384]", ORDER), {}, 0),
    "padded": (Case(beside(lambda r: jnp.pad(r, ((5, 0), (0, 0)))), XW, "bf16[267,384]"), {}, 0),
    "reversed": (Case(beside(lambda r: r[::-1]), XW, "bf16[272,384]"), {}, 0),
    "rows that wrap": (
        Case(beside(lambda r: r[64:-320].reshape(272, 384)), XW, "bf16[104832]"), {}, 0,
    ),
    "unaligned": (Case(residual, "bf16[272,64] bf16[64,196] bf16[272,196]"), {}, 0),
}  # fmt: skip


@pytest.mark.parametrize("case, knobs, count", CASES.values(), ids=CASES)
def test_the_ring_brings_the_boxes_that_it_has_room_for(case, knobs, count):
    planned = case.check("mosaic", config=TILE | knobs).kernel
    plan = backends.build(planned.gemm, planned.config, planned.device).plan
    assert len(plan.brought) == count
    assert ("producer, into the next" in planned.emit()) == bool(count)


def window(rng, m, n):
    """Some `[m, n]` view of a flat array, given an index that is known only when it runs."""
    top, left, spare, offset = (rng.choice([0, 0, step]) for step in (3, 40, 72, 64))
    pitch, cut = left + n + spare, rng.randrange(8, n, 8)
    views = [
        lambda x, at: x[top : top + m, left : left + n],
        lambda x, at: lax.dynamic_slice(x, (at, left), (m, n)),
        lambda x, at: lax.dynamic_slice(x, (top, 8 * at), (m, n)),
        lambda x, at: jnp.hstack([x[top : top + m, :cut], x[:m, left + cut : left + n]]),
        lambda x, at: jnp.vstack([x[top : top + 64, :n], x[: m - 64, left : left + n]]),
        lambda x, at: jnp.tile(x[:128, left : left + n], (3, 1))[:m],
    ]
    view, rows = rng.choice(views), top + m + 2
    size = (rows + 1) * pitch + rng.choice([0, 0, 8])
    return size, lambda r, at: view(r[offset : offset + rows * pitch].reshape(rows, pitch), at)


@pytest.mark.parametrize("seed", range(12))
def test_any_window_of_an_array_is_read_right(seed):
    rng = random.Random(seed)
    m, n = rng.choice([131, 256]), rng.choice([128, 200, 256])
    size, read = window(rng, m, n)
    specs = f"bf16[{m},64] bf16[64,{n}] {rng.choice(['bf16', 'f32'])}[{size}] s32[]~3"
    knobs = {"block_n": rng.choice([64, 128]), "cluster": rng.choice(["", "m", "n"])}
    harness.check(
        beside(read), specs, backend="mosaic", config=TILE | knobs, outside=None, reads=[]
    )
