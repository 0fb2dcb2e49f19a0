"""More spellings and shapes than the reference workloads have, in the same form."""

from __future__ import annotations

import statistics

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads import BF16, F32, Draw, Workload, int4_group, mkn, ragged

_GROUP = 128


def cross_entropy_grad(x: jax.Array, w: jax.Array, labels: jax.Array) -> tuple:
    import optax  # Optional: the other rows run without it.

    def loss(x: jax.Array, w: jax.Array) -> jax.Array:
        logits = jnp.dot(x, w, preferred_element_type=F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return jax.value_and_grad(loss, argnums=(0, 1))(x, w)


def scaled_product(x: jax.Array, w: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Both operands have 8 bits, and the weight is stored `[n,k]`."""
    total = jnp.int32 if x.dtype == jnp.int8 else F32
    product = jnp.dot(x, w.T, preferred_element_type=total)
    return (product.astype(F32) * rows[:, None] * columns[None, :]).astype(BF16)


def nf4_decode(x: jax.Array, codes: jax.Array, table: jax.Array, scale: jax.Array) -> jax.Array:
    return int4_group(x, table[codes.astype(jnp.int32)], scale)


def nibble_decode(x: jax.Array, packed: jax.Array, scale: jax.Array) -> jax.Array:
    """Each byte holds two neighbours along k, offset by 8."""
    codes = jnp.stack([packed & 15, packed >> 4], axis=1).reshape(-1, packed.shape[1])
    return int4_group(x, codes.astype(x.dtype) - 8, scale)


def rms_norm_projection(x: jax.Array, gain: jax.Array, w: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    normal = wide * lax.rsqrt(jnp.mean(jnp.square(wide), axis=-1, keepdims=True) + 1e-5)
    return (normal.astype(x.dtype) * gain) @ w


def _small_groups(d: Draw, m: int, groups: int, k: int, n: int) -> tuple:
    return d.normal(m, k), d.weight(groups, k, n), jnp.full(groups, m // groups, jnp.int32)


def _labelled(d: Draw, m: int, k: int, n: int) -> tuple:
    return d.normal(m, k), d.weight(k, n), d.ints(m, low=0, high=n)


def _scales(d: Draw, *sizes: int) -> list[jax.Array]:
    return [d.normal(size, dtype=F32, scale=0.01) for size in sizes]


def _fp8(d: Draw, m: int, k: int, n: int) -> tuple:
    operands = [d.normal(rows, k, dtype=jnp.float8_e4m3fn) for rows in (m, n)]
    return *operands, *_scales(d, m, n)


def _int8(d: Draw, m: int, k: int, n: int) -> tuple:
    operands = [d.ints(rows, k, low=-127, high=128, dtype=jnp.int8) for rows in (m, n)]
    return *operands, *_scales(d, m, n)


def _nf4(d: Draw, m: int, k: int, n: int) -> tuple:
    quantiles = [statistics.NormalDist().inv_cdf((i + 0.5) / 16) for i in range(16)]
    table = jnp.array([q / quantiles[-1] for q in quantiles], BF16)
    codes = d.ints(k, n, low=0, high=16, dtype=jnp.uint4)
    return d.normal(m, k), codes, table, d.normal(k // 64, n, scale=0.01)


def _nibbles(d: Draw, m: int, k: int, n: int) -> tuple:
    packed = d.ints(k // 2, n, low=0, high=256, dtype=jnp.uint8)
    return d.normal(m, k), packed, d.normal(k // _GROUP, n, scale=0.01)


def _normalised(d: Draw, m: int, k: int, n: int) -> tuple:
    return d.normal(m, k), d.normal(k), d.weight(k, n)


# fmt: off
EXTRAS = {
    "ragged_small_groups": Workload(
        "partition", ragged, _small_groups, lambda m, g, k, n: mkn(m, k, n),
        (1024, 256, 2048, 768), (32, 8, 72, 136)),
    "cross_entropy_grad": Workload(
        "reduction", cross_entropy_grad, _labelled, lambda *sizes: 3 * mkn(*sizes),
        (8192, 1024, 32768), (70, 72, 520)),
    "fp8_by_fp8": Workload(
        "broadcast", scaled_product, _fp8, mkn, (4096, 4096, 8192), (70, 144, 208)),
    "int8_by_int8": Workload(
        "broadcast", scaled_product, _int8, mkn, (4096, 4096, 8192), (70, 144, 208)),
    "nf4_decode": Workload("broadcast", nf4_decode, _nf4, mkn, (16, 8192, 28672), (5, 384, 160)),
    "nibble_decode": Workload(
        "broadcast", nibble_decode, _nibbles, mkn, (16, 8192, 28672), (5, 384, 160)),
    "rms_norm_projection": Workload(
        "reduction", rms_norm_projection, _normalised, mkn, (16384, 2048, 2048), (70, 136, 200)),
}
# fmt: on
