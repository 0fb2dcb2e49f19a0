"""Idioms and shortcuts apply to the shards of a `shard_map`, whichever of its arrays vary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import fusion
from tests.support import harness
from tests.support.laws import at_any_size


def picked(x, w, i):
    return jax.vmap(lambda row, which: row @ w.reshape(4, 16, 8)[which % 4])(x, i)


def gaussians(x, w, i):
    return jnp.exp(-jnp.abs(x[:, None, :3] - w.T[:, :3]).sum(-1)) @ w[0]


PROGRAMS = {
    "top_k": lambda x, w, i: lax.top_k(x @ w, 2)[0],
    "diagonal": lambda x, w, i: jnp.diag(x @ w),
    "one_hot": lambda x, w, i: jax.nn.one_hot(i, 16) @ w,
    "picked": picked,
    "fisher": lambda x, w, i: ((x[:, :, None] * (x @ w)[:, None]) ** 2).sum(0),
    "gaussians": gaussians,
}
VARYING = {
    "rows": (P("d"), P(), P("d")),
    "weights": (P(), P(None, "d"), P()),
}


def on_shards(fn, varying, check_vma):
    """`fn` in a `shard_map`, and its arguments."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "d")
    specs = VARYING[varying]
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("d"), check_vma=check_vma)
    columns = 32 * (mesh.size if varying == "weights" else 1)
    return mapped, harness.arrays(f"f32[24,16]~2 f32[16,{columns}]~2 s32[24]<16")


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("varying", ["rows", pytest.param("weights", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", PROGRAMS.values(), ids=PROGRAMS)
def test_a_shortcut_applies_to_each_shard(fn, varying, check_vma):
    mapped, args = on_shards(fn, varying, check_vma)
    with at_any_size():
        assert fusion.explain(mapped, *args).shortcuts
        result = jax.jit(fusion.fuse(mapped, interpret=not harness.ON_GPU))(*args)
    np.testing.assert_allclose(result, jax.jit(mapped)(*args), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loss_on_each_shard_stores_no_logits(check_vma):
    def loss(x, w, i):
        return jax.nn.log_softmax(x @ w)[jnp.arange(len(i)), i]

    mapped, args = on_shards(loss, "rows", check_vma)
    (kernel,) = fusion.explain(mapped, *args, backend="triton").fusions
    assert all(result.array.size <= 24 for result in kernel.gemm.results)
    result = harness.fused(mapped, "triton")(*args)
    np.testing.assert_allclose(result, jax.jit(mapped)(*args), rtol=1e-4, atol=1e-5)


def test_an_empty_piece_still_varies_between_devices():
    def local(x, w):
        empty, rest = jnp.split(x @ w, [0], axis=1)
        return jnp.cumsum(empty * x[:, :1]).sum() + rest

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "rows")
    specs = {"mesh": mesh, "in_specs": (P("rows"), P()), "out_specs": P("rows")}
    x, w = np.ones((32, 16), np.float32), np.ones((16, 16), np.float32)
    kernel = fusion.fuse(local, backend="triton", interpret=True, strict=True)
    fused = jax.shard_map(kernel, **specs)
    np.testing.assert_array_equal(jax.jit(fused)(x, w), x @ w)
