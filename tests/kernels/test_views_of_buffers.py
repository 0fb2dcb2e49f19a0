"""XLA never hands a kernel a pointer into the middle of a buffer that is badly aligned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from tests.support import harness
from tests.support.h100 import compile_for_h100, kernel_calls


def sliced(layer, flat, stack, w):
    return layer(flat[1:-7].reshape(67, 64), w)


def dynamically_sliced(layer, flat, stack, w):
    return lax.map(lambda x: layer(x, w[:33]), flat[: 2 * 65 * 33].reshape(2, 65, 33))


def written_into_a_stack(layer, flat, stack, w):
    return lax.dynamic_update_slice(stack, layer(flat[:-8].reshape(67, 64), w), (3, 0))


VIEWS = pytest.mark.parametrize("outer", [sliced, dynamically_sliced, written_into_a_stack])
SPECS = "bf16[4296]~1 bf16[80,24]~1 bf16[64,24]~1"


def layer(x, w):
    return jnp.abs(x @ w)


@harness.cross_compiles
@harness.on_each_backend
@VIEWS
def test_no_kernel_is_inside_a_fusion_of_views(outer, backend):
    fused = fusion.fuse(layer, backend=backend, strict=True)
    compiled = compile_for_h100(lambda *args: outer(fused, *args), *harness.arrays(SPECS))
    assert kernel_calls(compiled)
    assert "kind=kCustom" not in compiled.as_text()


@pytest.mark.skipif(not harness.ON_GPU, reason="only a GPU's kernels take pointers")
@harness.on_each_backend
@VIEWS
def test_a_kernel_runs_on_a_slice(outer, backend):
    args, fused = harness.arrays(SPECS), harness.fused(layer, backend)
    got = jax.jit(lambda *args: outer(fused, *args))(*args)
    np.testing.assert_array_equal(got, outer(layer, *args))
