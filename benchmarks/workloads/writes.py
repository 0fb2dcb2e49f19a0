"""Results that are selected, summed by key, normalised or written in place."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.form import F32, Workload, mkn


def retrieve(queries, documents):
    return lax.top_k(jnp.dot(queries, documents.T, preferred_element_type=F32), 10)


def message_sum(nodes, src, dst, w):
    messages = jax.nn.silu(jnp.concatenate([nodes[src], nodes[dst]], axis=-1) @ w)
    return jax.ops.segment_sum(messages.astype(F32), dst, len(nodes), indices_are_sorted=True)


def post_norm(x, w, residual, gain, shift):
    return jax.nn.standardize((x @ w + residual).astype(F32)).astype(x.dtype) * gain + shift


def cache_write(x, gain, w, cos, sin, keys, values, positions):
    """The first half of a decoder's layer. Each sequence writes at its own position."""
    h = x.astype(F32)
    h = (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6)).astype(x.dtype) * gain
    b, _, groups, d = keys.shape
    q, k, v = jnp.split((h @ w).reshape(b, -1, d), [4 * groups, 5 * groups], axis=1)

    def rotate(p):
        lo, hi = jnp.split(p, 2, axis=-1)
        c, s = cos[positions][:, None], sin[positions][:, None]
        return jnp.concatenate([lo * c - hi * s, hi * c + lo * s], axis=-1)

    at = jnp.arange(b), positions
    return rotate(q), keys.at[at].set(rotate(k)), values.at[at].set(v)


def adam_update(x, dy, w, mean, variance):
    """A weight's gradient, used at once."""
    g = jnp.dot(x.T, dy, preferred_element_type=F32)
    mean, variance = 0.9 * mean + 0.1 * g, 0.99 * variance + 0.01 * g * g
    return w - 1e-3 * mean / (jnp.sqrt(variance) + 1e-8), mean, variance


def thin_gelu(x, w, bias):
    """Few tiles and a long k, under an epilogue that is not linear."""
    return jax.nn.gelu(x @ w + bias)


def _messages(d, v, e, k):
    src, dst = (d.ints(e, low=0, high=v) for _ in range(2))
    return d.normal(v, k), src, jnp.sort(dst), d.weight(2 * k, k)


def _cache(d, b, k, s, g, head):
    tables = (d.normal(s, head // 2) for _ in range(2))
    caches = (d.normal(b, s, g, head) for _ in range(2))
    return (
        d.normal(b, k),
        d.normal(k),
        d.weight(k, 6 * g * head),
        *tables,
        *caches,
        d.ints(b, low=0, high=s),
    )


def _adam(d, m, k, n):
    w, mean, spread = (d.normal(k, n, dtype=F32) for _ in range(3))
    return d.normal(m, k), d.normal(m, n, scale=m**-0.5), w, mean, spread * spread + 0.1


# fmt: off
WORKLOADS = {
    "retrieve": Workload("write", retrieve, lambda d, m, k, n: (d.normal(m, k), d.normal(n, k)), mkn, (1024, 384, 1000000), (70, 72, 515)),
    "message_sum": Workload("write", message_sum, _messages, lambda v, e, k: mkn(e, 2 * k, k), (65536, 2097152, 128), (23, 300, 64)),
    "post_norm": Workload("write", post_norm,
        lambda d, m, k, n: (d.normal(m, k), d.weight(k, n), d.normal(m, n), d.normal(n), d.normal(n)), mkn, (131072, 512, 512), (70, 136, 200)),
    "cache_write": Workload("write", cache_write, _cache, lambda b, k, s, g, head: mkn(b, k, 6 * g * head), (16, 4096, 2048, 8, 128), (3, 136, 20, 2, 64)),
    "adam_update": Workload("write", adam_update, _adam, mkn, (4096, 4096, 14336), (136, 72, 200)),
    "thin_gelu": Workload("write", thin_gelu, lambda d, m, k, n: (d.normal(m, k), d.weight(k, n), d.normal(n)), mkn, (32, 65536, 1024), (5, 2100, 72)),
}
# fmt: on

DONATED = {"cache_write": (5, 6), "adam_update": (2, 3, 4)}
