"""Everyday programs, most in JAX's default type, and of kinds that users report as slow."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.form import F16, F32, Workload, clouds, mkn


def film_f32(x, gamma, beta, w):
    return jnp.sin((x * jnp.expand_dims(gamma, 1) + jnp.expand_dims(beta, 1)) @ w)


def interleaved_glu(x, w, b):
    y = x @ w + b
    gate, linear = jnp.minimum(y[..., ::2], 7), jnp.clip(y[..., 1::2], -7, 7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (linear + 1)


def int4_zero_point(x, codes, scale, zero):
    w = (codes.astype(F16) - jnp.repeat(zero, 64, axis=1)) * jnp.repeat(scale, 64, axis=1)
    return jnp.einsum("bk,nk->bn", x, w)


def norm_linear(x, gain, w):
    h = x.astype(F32)
    return (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * gain).astype(x.dtype) @ w


def _example_grads(w, x, y):
    gradient = jax.grad(lambda w, x, y: jnp.square(jnp.tanh(x @ w) - y).sum())
    return jax.vmap(gradient, (None, 0, 0))(w, x, y)


def fisher_diagonal(w, x, y):
    """Each example's gradient is an outer product."""
    return jnp.square(_example_grads(w, x, y)).sum(0)


def example_grad_norms(w, x, y):
    return jnp.sqrt(jnp.square(_example_grads(w, x, y)).sum((1, 2)))


def quadratic_forms(x, matrices):
    return jnp.einsum("ni,cij,nj->nc", x, matrices, x)


def weighted_bags(table, rows, weights):
    return jnp.einsum("bjd,bj->bd", jnp.take(table, rows, axis=0), weights)


def gathered_matvec(x, w, which):
    """Each row picks its own matrix, as each token picks an expert or an adapter."""
    return jax.vmap(lambda row, i: row @ w[i])(x, which)


def one_hot_lookup(table, rows):
    """JAX 0.12.1 compiles this to a gather, and 0.11.2 to a product."""
    return jax.nn.one_hot(rows, len(table), dtype=table.dtype) @ table


def product_diagonal(a, b):
    return jnp.diag(a @ b)


def kernel_by_differences(a, b, v):
    return jnp.exp(-jnp.square(a[:, None] - b[None]).sum(-1)) @ v


def _examples(d, *sizes):
    *lead, k, n = sizes
    return d.weight(k, n, dtype=F32), d.f32(*lead, k), d.f32(*lead, n)


def _zero_point(d, m, k, n):
    codes, zero = (
        d.ints(n, k, low=0, high=16, dtype=jnp.uint4),
        d.ints(n, k // 64, low=6, high=10, dtype=F16),
    )
    return d.normal(m, k, dtype=F16), codes, d.normal(n, k // 64, dtype=F16, scale=0.01), zero


# fmt: off
WORKLOADS = {
    "film_f32": Workload("everyday", film_f32, lambda d, b, t, k: (d.f32(b, t, k), d.f32(b, k), d.f32(b, k), d.weight(k, k, dtype=F32)),
        lambda b, t, k: mkn(b * t, k, k), (16, 16384, 256), (3, 50, 72)),
    "interleaved_glu": Workload("everyday", interleaved_glu, lambda d, m, k, n: (d.normal(m, k), d.weight(k, n), d.normal(n)), mkn, (32768, 720, 2880), (70, 72, 144)),
    "int4_zero_point": Workload("everyday", int4_zero_point, _zero_point, mkn, (3, 14336, 8192), (3, 256, 136)),
    "norm_linear": Workload("everyday", norm_linear, lambda d, m, k, n: (d.normal(m, k), d.f32(k), d.weight(k, n)), mkn, (65536, 2048, 512), (70, 136, 72)),
    "fisher_diagonal": Workload("everyday", fisher_diagonal, _examples, lambda b, k, n: 2 * mkn(b, k, n), (2048, 1024, 1024), (9, 40, 24)),
    "example_grad_norms": Workload("everyday", example_grad_norms, _examples, lambda b, t, k, n: 2 * mkn(b * t, k, n), (256, 128, 2048, 2048), (3, 20, 40, 24)),
    "quadratic_forms": Workload("everyday", quadratic_forms, lambda d, m, c, k: (d.f32(m, k), d.weight(c, k, k, dtype=F32)),
        lambda m, c, k: c * mkn(m, k, k + 1), (100000, 20, 100), (70, 3, 20)),
    "weighted_bags": Workload("everyday", weighted_bags, lambda d, v, k, b, j: (d.f32(v, k), d.ints(b, j, low=0, high=v), d.f32(b, j)),
        lambda v, k, b, j: mkn(b, j, k), (262144, 512, 131072, 32), (50, 72, 9, 12)),
    "gathered_matvec": Workload("everyday", gathered_matvec, lambda d, b, g, k, n: (d.normal(b, k), d.weight(g, k, n), d.ints(b, low=0, high=g)),
        lambda b, g, k, n: mkn(b, k, n), (4096, 16, 512, 512), (7, 3, 72, 40)),
    "one_hot_lookup": Workload("everyday", one_hot_lookup, lambda d, v, k, b: (d.normal(v, k), d.ints(b, low=0, high=v)),
        lambda v, k, b: 0, (32000, 512, 32768), (150, 72, 37)),
    "product_diagonal": Workload("everyday", product_diagonal, lambda d, m, k: (d.f32(m, k), d.f32(k, m)), lambda m, k: 2 * m * k, (8000, 10), (70, 10)),
    "kernel_by_differences": Workload("everyday", kernel_by_differences, clouds, lambda m, n, k: mkn(m, n, 1), (40000, 40000, 2), (70, 90, 2)),
}
# fmt: on
