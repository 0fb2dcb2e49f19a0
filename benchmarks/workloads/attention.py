"""Attention, spelt as different code bases spell it, and its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.form import F32, Workload


def causal_attention(q, k, v, **options):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, **options)


def causal_attention_grad(q, k, v, cotangent, **options):
    out, pull = jax.vjp(functools.partial(causal_attention, **options), q, k, v)
    return out, pull(cotangent)


def vision_attention(q, k, v):
    """No mask, a softmax in the inputs' type, and extents that are no powers of two."""
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def window_attention(q, k, v):
    """Capped scores in a sliding window, masked with a large finite number."""
    b, t, h, d = q.shape
    q = q.reshape(b, t, k.shape[2], -1, d)
    scores = jnp.einsum("btkgd,bskd->btkgs", q, k, preferred_element_type=F32) * d**-0.5
    scores = 50 * jnp.tanh(scores / 50)
    gap = jnp.arange(t)[:, None] - jnp.arange(t)
    scores = jnp.where(((gap >= 0) & (gap < t // 8))[:, None, None], scores, -2.38e38)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("btkgs,bskd->btkgd", weights, v).reshape(b, t, h, d)


def packed_attention(q, k, v, documents):
    """Several documents in a sequence, so that the mask is data."""
    t = q.shape[2]
    mask = (documents[:, :, None] == documents[:, None, :]) & jnp.tril(jnp.ones((t, t), bool))
    scores = (q @ k.mT).astype(F32) * q.shape[-1] ** -0.5
    return jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)).astype(v.dtype) @ v


def packed_attention_grad(q, k, v, documents, cotangent):
    out, pull = jax.vjp(lambda *qkv: packed_attention(*qkv, documents), q, k, v)
    return out, pull(cotangent)


def pair_attention(q, k, v, bias, mask, gate):
    """A protein model's triangle attention: one bias for every row, small heads, and a gate."""
    scores = jnp.einsum("iqhd,ikhd->ihqk", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5
    scores += bias + 1e9 * (mask[:, None, None, :] - 1)
    out = jnp.einsum("ihqk,ikhd->iqhd", jax.nn.softmax(scores).astype(v.dtype), v)
    return out * jax.nn.sigmoid(gate)


def decode_attention(q, k, k_scale, v, v_scale, lengths):
    """One token for each sequence, against an int8 cache."""
    k, v = k.astype(q.dtype) * k_scale, v.astype(q.dtype) * v_scale
    scores = jnp.einsum("bgrd,bgsd->bgrs", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5
    filled = jnp.arange(k.shape[2]) < lengths[:, None, None, None]
    return jnp.einsum("bgrs,bgsd->bgrd", jax.nn.softmax(scores, where=filled).astype(q.dtype), v)


def _qkv(d, b, t, h, g, k):
    return d.normal(b, t, h, k), d.normal(b, t, g, k), d.normal(b, t, g, k)


def _documents(b, t):
    """Eight documents a sequence, of unequal lengths."""
    cuts = np.random.default_rng(0).integers(1, t, (b, 7))
    return (np.arange(t)[:, None] >= cuts[:, None]).sum(-1).astype(np.int32)


def _packed(d, b, h, t, k):
    return (*(d.normal(b, h, t, k) for _ in range(3)), jnp.asarray(_documents(b, t)))


def _packed_flops(b, h, t, k):
    lengths = np.concatenate([np.bincount(row) for row in _documents(b, t)])
    return 4 * h * k * int(np.sum(lengths * (lengths + 1) // 2))


def _pair(d, n, h, k):
    q, key, v, gate = (d.normal(n, n, h, k) for _ in range(4))
    return q, key, v, d.normal(h, n, n), (d.ints(n, n, low=0, high=10) > 0).astype(F32), gate


def _decode(d, b, g, r, s, k):
    def cache():
        codes = d.ints(b, g, s, k, low=-127, high=128, dtype=jnp.int8)
        return codes, jnp.abs(d.normal(b, g, s, 1, scale=0.01))

    return d.normal(b, g, r, k), *cache(), *cache(), d.ints(b, low=s * 7 // 8, high=s + 1)


# fmt: off
WORKLOADS = {
    "causal_attention": Workload("chain", causal_attention, _qkv,
        lambda b, t, h, g, k: 2 * b * h * t * t * k, (2, 4096, 32, 8, 128), (2, 150, 4, 2, 64)),
    "causal_attention_grad": Workload("chain", causal_attention_grad,
        lambda d, b, t, h, g, k: (*_qkv(d, b, t, h, g, k), d.normal(b, t, h, k)),
        lambda b, t, h, g, k: 6 * b * h * t * t * k, (2, 4096, 32, 8, 128), (2, 150, 4, 2, 64)),
    "vision_attention": Workload("chain", vision_attention, _qkv,
        lambda b, t, h, g, k: 4 * b * h * t * t * k, (64, 729, 16, 16, 72), (2, 81, 3, 3, 72)),
    "window_attention": Workload("chain", window_attention, _qkv,
        lambda b, t, h, g, k: 4 * b * h * k * (t // 8) * (t - t // 16), (1, 8192, 32, 16, 128), (1, 300, 4, 2, 64)),
    "packed_attention": Workload("chain", packed_attention, _packed, _packed_flops, (2, 16, 8192, 128), (2, 2, 300, 64)),
    "packed_attention_grad": Workload("chain", packed_attention_grad,
        lambda d, *s: (*_packed(d, *s), d.normal(*s)), lambda *s: 3 * _packed_flops(*s), (2, 16, 8192, 128), (2, 2, 300, 64)),
    "pair_attention": Workload("chain", pair_attention, _pair, lambda n, h, k: 4 * n**3 * h * k, (512, 4, 32), (19, 2, 32)),
    "decode_attention": Workload("chain", decode_attention, _decode,
        lambda b, g, r, s, k: 4 * b * g * r * s * k, (16, 8, 4, 16384, 128), (3, 2, 4, 200, 64)),
}
# fmt: on

PEERS = {
    "causal_attention": {"cudnn": functools.partial(causal_attention, implementation="cudnn")},
    "causal_attention_grad": {
        "cudnn": functools.partial(causal_attention_grad, implementation="cudnn")
    },
    "vision_attention": {
        "cudnn": functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    },
}
