"""A 16-bit sum by key runs in f32, where keys may collide and a wider table costs little."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from tests.support import harness

BF16, F32 = jnp.bfloat16, jnp.float32
LOOKUPS = {
    "indexed": lambda table, tokens: table[tokens],
    "taken": lambda table, tokens: jnp.take(table, tokens, axis=0),
    "by columns": lambda table, tokens: table.T[:, tokens].T,
    "mapped": lambda table, tokens: jax.vmap(lambda i: table[i])(tokens),
}


def embedding_grad(lookup):
    def fn(table, tokens, w, cotangent):
        return jax.vjp(lambda table: lookup(table, tokens) @ w, table)[1](cotangent)[0]

    return fn


def is_widened(fn, *specs, **options):
    with pytest.MonkeyPatch.context() as patch:  # No kernel takes the sum into its epilogue.
        patch.setattr("analysis.compat.wants_determinism", lambda: True)
        report = fusion.explain(fn, *specs, **options)
    return any("sums in f32" in reason.why for reason in report.shortcuts)


def specs(words, tokens=8192, width=512, columns=512, dtype=BF16):
    shapes = (words, width), (tokens,), (width, columns), (tokens, columns)
    return map(jax.ShapeDtypeStruct, shapes, (dtype, jnp.int32, dtype, dtype))


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_small_table_is_widened_however_it_is_read(lookup):
    assert is_widened(embedding_grad(lookup), *specs(words=2))


def test_few_terms_are_widened_if_they_crowd_a_tiny_table():
    fn = embedding_grad(LOOKUPS["taken"])
    assert is_widened(fn, *specs(words=32, width=12))
    assert not is_widened(fn, *specs(words=1024, width=12))


def test_a_large_table_is_widened_only_in_a_long_program():
    fn = embedding_grad(LOOKUPS["taken"])
    assert not is_widened(fn, *specs(words=8192))
    assert is_widened(fn, *specs(words=8192, columns=1 << 17))
    assert not is_widened(fn, *specs(words=1 << 20, columns=1 << 24))


def test_what_has_no_contention_is_left_alone():
    fn = embedding_grad(LOOKUPS["taken"])
    assert not is_widened(fn, *specs(words=2, dtype=F32))
    assert not is_widened(fn, *specs(words=2, tokens=64))
    assert not is_widened(fn, *specs(words=2), backend="triton")


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_the_sum_is_rounded_once_and_keeps_its_rules_for_indices(dtype, mode):
    def fn(table, keys, rows, w):
        return table.at[keys].add(rows, mode=mode), table @ w

    table, keys, rows, w = harness.arrays("f32[5,256]~2 s32[4096]~7 f32[4096,256]~2 f32[256,8]")
    want = harness.on_cpu(fn, table, keys, rows, w)[0].astype(dtype)  # These sums are exact.
    args = table.astype(dtype), keys, rows.astype(dtype), w.astype(dtype)
    assert is_widened(fn, *args)
    got, _ = jax.jit(fusion.fuse(fn, interpret=not harness.ON_GPU))(*args)
    np.testing.assert_array_equal(got, want)
