"""The short forms of `erf` and `erfc` that bf16 results take, at every value of that type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests.support import harness

BF16 = jnp.bfloat16


@harness.on_each_backend
@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_each_result_is_within_a_quarter_of_a_rounding(name, backend):
    def fn(x, w, values):
        return jnp.where(x @ w == 0, getattr(jax.lax, name)(values).astype(jnp.float32), 0)

    values = np.arange(1 << 16, dtype=np.uint16).view(BF16).reshape(256, 256)
    zeros = np.zeros((256, 16), BF16), np.zeros((16, 256), BF16)
    got = harness.run(fn, *zeros, values, backend=backend, absorbs=name).result
    with np.errstate(invalid="ignore"):
        want = getattr(special, name)(values.astype(np.float64))
    np.testing.assert_allclose(got, want, rtol=2**-10, atol=2 * jnp.finfo(BF16).smallest_normal)
    is_exact = np.isinf(values) | (values == 0)
    harness.assert_same(got[is_exact], want[is_exact].astype(np.float32))
    assert np.array_equal(np.signbit(got[values == 0]), np.signbit(want[values == 0]))


@harness.on_each_backend
def test_an_exact_gelu_and_its_gradient(backend):
    def fn(x, w, cotangent):
        y, pull = jax.vjp(lambda h: jax.nn.gelu(h, approximate=False), x @ w / 4)
        return y, *pull(cotangent)

    harness.check(fn, "bf16[70,72] bf16[72,136] bf16[70,136]", backend=backend, absorbs="erfc")
