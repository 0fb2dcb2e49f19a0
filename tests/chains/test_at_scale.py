"""What only a GPU can show: long sequences, and a whole training run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fusion
from analysis.ir.chain import Chain
from tests.support import harness
from tests.support.attention import F32, causal, masked

pytestmark = pytest.mark.skipif(not harness.ON_GPU, reason="an interpreter would take hours")


def normal(count, *shape, dtype=jnp.bfloat16):
    return list(jax.random.normal(jax.random.key(0), (count, *shape), dtype))


def last_rows(q, k, v):
    """The last rows of causal attention, which see the most keys."""
    rows = len(k) - len(q) + jnp.arange(len(q))
    return masked(rows[:, None] >= jnp.arange(len(k)), q, k, v)


def test_attention_over_131072_tokens():
    q, k, v = normal(3, 131072, 128)
    compiled = jax.jit(fusion.fuse(causal)).lower(q, k, v).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes
    harness.assert_right(last_rows, (q[-16:], k, v), compiled(q, k, v)[-16:])


def test_a_gradient_over_65536_tokens():
    def gradients(attend):
        def pulled(q, k, v, cotangent):
            return jax.vjp(attend, q, k, v)[1](cotangent)

        return pulled

    q, k, v, cotangent = normal(4, 65536, 128)
    cotangent = cotangent.at[:-16].set(0)
    compiled = jax.jit(fusion.fuse(gradients(causal))).lower(q, k, v, cotangent).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * q.nbytes
    dq, dk, dv = compiled(q, k, v, cotangent)
    harness.assert_right(gradients(last_rows), (q[-16:], k, v, cotangent[-16:]), (dq[-16:], dk, dv))


def language_loss(params, tokens):
    embedding, layers = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    x = embedding[tokens[:, :-1]]
    for qkv, out, up, down in layers:
        h = jax.nn.standardize(x.astype(F32)).astype(x.dtype)
        heads = jnp.einsum("btd,dchk->cbhtk", h, qkv)
        x += jnp.einsum("bhtk,hkd->btd", causal(*heads), out)
        x += jax.nn.gelu(jax.nn.standardize(x.astype(F32)).astype(x.dtype) @ up) @ down
    logits = jnp.dot(x, embedding.T, preferred_element_type=F32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def test_training_follows_plain_jit_as_closely_as_plain_jit_follows_itself():
    random, optimizer = np.random.default_rng(0), optax.adam(1e-3)
    shapes = (512, 128), [[(128, 3, 2, 64), (2, 64, 128), (128, 512), (512, 128)]] * 2
    start = (
        0.05 * random.standard_normal(shapes[0], np.float32),
        [
            [0.05 * random.standard_normal(shape, np.float32) for shape in layer]
            for layer in shapes[1]
        ],
    )
    # Each sequence counts in steps of its own, so that a model must look back to predict it.
    first, stride = random.integers(512, size=(200, 8, 1)), random.integers(1, 9, (200, 8, 1))
    batches = ((first + stride * np.arange(513)) % 512).astype(np.int32)

    def curve(value_and_grad):
        @jax.jit
        def step(params, state, tokens):
            loss, grads = value_and_grad(params, tokens)
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(params, updates), state, loss

        params, state, losses = start, optimizer.init(start), []
        for tokens in batches:
            params, state, loss = step(params, state, tokens)
            losses.append(loss)
        return np.array(losses)

    def in_halves(params, tokens):
        halves = [plain(params, half) for half in jnp.split(tokens, 2)]
        return jax.tree.map(lambda a, b: (a + b) / 2, *halves)

    plain = jax.value_and_grad(language_loss)
    report = fusion.explain(plain, start, batches[0], backend="mosaic")
    assert sum(isinstance(kernel.gemm, Chain) for kernel in report.fusions) >= 6
    expected, fused = curve(plain), curve(fusion.fuse(plain, backend="mosaic"))
    drift, own_drift = (np.abs(x - expected).mean() for x in (fused, curve(in_halves)))
    print(
        f"loss {expected[0]:.3f} to {expected[-1]:.3f}, drift {drift:.2e} against {own_drift:.2e}"
    )
    assert expected[-1] < expected[0] / 2
    assert drift <= 2 * own_drift
