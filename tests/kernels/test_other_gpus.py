"""Kernels are planned for the GPU that a program is compiled for, and compile for it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fusion
from pallas_kernels import device
from tests.support import h100, harness

pytestmark = harness.cross_compiles

# By capability: the name, SMs, bytes of shared memory a block, bytes a second, and GHz.
GPUS = {
    80: ("NVIDIA A100-SXM4-80GB", 108, 166912, 2039e9, 1.41),
    89: ("NVIDIA L4", 58, 101376, 300e9, 2.04),
    100: ("NVIDIA B200", 148, 232448, 7672e9, 1.965),
    110: ("NVIDIA Thor", 20, 232448, 273e9, 1.575),
    120: ("NVIDIA RTX PRO 6000", 188, 101376, 1792e9, 2.6),
}


def gpu_of(capability):
    name, cores, shared_memory, bandwidth, clock = GPUS[capability]
    (gpu,) = h100.devices(
        name=name,
        capability=capability,
        core_count=cores,
        shared_memory_per_block_optin=shared_memory,
        memory_bandwidth=int(bandwidth),
        clock_rate_ghz=clock,
    )
    return gpu


def test_an_h100_is_described_as_the_one_that_was_measured():
    assert device.describe(h100.devices()[0]) == device.H100


@pytest.mark.parametrize("capability", GPUS)
def test_a_gpu_is_described_by_its_own_figures(capability):
    name, cores, shared_memory, bandwidth, _ = GPUS[capability]
    found = device.describe(gpu_of(capability))
    assert (found.name, found.capability, found.cores) == (name, capability, cores)
    assert (found.shared_memory, found.measured) == (shared_memory, False)
    assert 0.85 < found.bandwidth / bandwidth < 0.92


def test_a_gpu_that_is_too_new_is_left_to_xla_with_a_reason():
    (gpu,) = h100.devices(name="NVIDIA Next", capability=130)
    report = fusion.explain(jnp.dot, *harness.arrays("bf16[8,8] bf16[8,8]"), device=gpu)
    assert "capability 13.0" in report.declined[0].why


def experts(x, w, extents):
    return lax.ragged_dot(x, w, extents).astype(jnp.float8_e4m3fn)


def dequantised(x, codes, scales):
    return x @ (codes.astype(x.dtype) * jnp.repeat(scales, 128, 0))


def integer_product(x, w):
    return jnp.dot(x, w, preferred_element_type=jnp.int32)


SAMPLE = [
    (lambda x, w: jax.nn.gelu(x @ w), "bf16[4096,1024] bf16[1024,4096]"),
    (dequantised, "bf16[16,1024] s4[1024,4096] bf16[8,4096]"),
    (integer_product, "s8[512,512] s8[512,1024]"),
    (lambda x, w: jax.nn.logsumexp(x @ w, 1), "f32[512,512] f32[512,1024]"),
    (lambda x: fusion.split_with_sizes_copy(x, [8, 56], axis=1), "f8e4m3fn[64,64]"),
]


def assert_compiles(capability, fn, specs):
    gpu, args = gpu_of(capability), harness.arrays(specs)
    try:
        h100.compile_for(gpu, jnp.sin, jnp.ones(8))
    except jax.errors.JaxRuntimeError as error:
        if "ptxas too old" not in str(error):
            raise
        pytest.skip(f"the installed ptxas does not know capability {capability / 10}")
    # Under "auto" a kernel is also held against the GPU's shared memory.
    with fusion.plan.chooser.choose_with(lambda found: next(c for c in found if c.config)):
        assert set(h100.backends(h100.compile_for(gpu, fusion.fuse(fn), *args))) == {"triton"}


def test_an_fp8_result_compiles_for_a_gpu_without_fp8():
    assert_compiles(80, experts, "bf16[256,128] bf16[4,128,64] s32[4]")


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize(("fn", "specs"), SAMPLE, ids=[specs for _, specs in SAMPLE])
def test_a_sample_of_kernels_compiles(fn, specs, capability):
    assert_compiles(capability, fn, specs)
