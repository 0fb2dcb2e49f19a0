"""The benchmark's workloads: right at small sizes, and within their memory at full size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from benchmarks.extras import EXTRAS
from benchmarks.goals import MARKS
from benchmarks.shapes import ALIGNED
from benchmarks.workloads import WORKLOADS, Draw, steps
from benchmarks.workloads.catalogue import ALL, DONATED
from tests.support import h100, harness
from tests.support.harness import on_each_backend

_ANY = {"outside": None}
PLANS = {
    "plain": {},
    "plain_odd": {},
    "bias_gelu": {"absorbs": "add tanh"},
    "row_broadcast": {"absorbs": "broadcast_in_dim mul"},
    "adaln": {"absorbs": "broadcast_in_dim mul add"},
    "joiner": {"absorbs": "add max"},
    "gqa_scores": {"absorbs": "broadcast_in_dim mul"},
    "int8_decode": {"absorbs": "convert_element_type mul"},
    "int4_decode": {"absorbs": "convert_element_type mul reshape"},
    "int4_batch": {"absorbs": "convert_element_type mul reshape"},
    "fp8_block_decode": {"absorbs": "convert_element_type mul reshape"},
    "swiglu": {"absorbs": "slice logistic mul"},
    "qkv_rope": {"absorbs": "slice transpose concatenate"},
    "edge_mlp": {"absorbs": "gather concatenate logistic"},
    "mlp_grad": {"kernels": 6, "absorbs": "logistic concatenate", "reads": (0, 1, 2), **_ANY},
    "ragged": {},
    "moe": {"kernels": 2, "absorbs": "gather logistic", "reads": (0, 3, 4), **_ANY},
    "moe_grad": {"kernels": 6, "absorbs": "gather logistic", "reads": (0, 3, 4), **_ANY},
    "lm_head": {"absorbs": "reduce_max exp_sum", **_ANY},
    "nearest": {"absorbs": "sub reduce_min", "outside": "reduce_sum", "reads": (0, 1)},
}

# MiB of temporary memory at full size. The others may have 1.
TEMPORARY = {
    "plain": 0, "plain_odd": 96, "int8_decode": 16, "int4_decode": 16, "int4_batch": 64,
    "fp8_block_decode": 16, "edge_mlp": 8, "mlp_grad": 353, "moe": 256, "moe_grad": 768,
    "lm_head": 96, "nearest": 40,
}  # fmt: skip
CUBLAS_WORKSPACE = 32


class HostDraw(Draw):
    """Draws with NumPy, where JAX would compile a program for each array."""

    def normal(self, *shape, dtype=jnp.bfloat16, scale=1.0):
        return (self._rng.standard_normal(shape) * scale).astype(dtype)

    def ints(self, *shape, low, high, dtype=np.int32):
        return self._rng.integers(low, high, shape).astype(dtype)


@on_each_backend
@pytest.mark.parametrize("size", ["small", "aligned"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_right(name, size, backend):
    if harness.ON_GPU and (size == "aligned") != (backend == "mosaic"):
        pytest.skip("each emitter compiles a workload once, at the size that it is meant for")
    workload = WORKLOADS[name]
    args = workload.make(HostDraw(0), *(workload.small if size == "small" else ALIGNED[name]))
    harness.check(workload.fn, *args, backend=backend, **PLANS[name])


@functools.cache
def full_size(name):
    return jax.eval_shape(WORKLOADS[name].args)


@harness.cross_compiles
@pytest.mark.filterwarnings("error::fusion.KernelBuildWarning")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_compiles_for_an_h100_within_its_memory(name):
    compiled = h100.compile_for_h100(fusion.fuse(WORKLOADS[name].fn), *full_size(name))
    report = fusion.explain(WORKLOADS[name].fn, *full_size(name))
    assert report.fusions or name == "plain", str(report)
    paddings = sum(getattr(kernel.config, "repack", False) for kernel in report.fusions)
    assert len(h100.kernel_calls(compiled)) == len(report.fusions) + paddings
    limit = TEMPORARY.get(name, 1) + CUBLAS_WORKSPACE * bool(report.declined)
    assert compiled.memory_analysis().temp_size_in_bytes / 2**20 <= limit


@pytest.mark.slow
@harness.cross_compiles
@pytest.mark.parametrize("name", [name for name in MARKS if name not in steps.WORKLOADS])
def test_a_marked_workload_stays_within_its_memory_with_no_trials(name):
    fused, args = fusion.fuse(ALL[name].fn, measure=False), jax.eval_shape(ALL[name].args)
    compiled = h100.compile_for_h100(fused, *args, donated=DONATED.get(name, ()))
    limit = MARKS[name].temp_mib + CUBLAS_WORKSPACE * ("__cublas" in compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes / 2**20 <= limit


@pytest.mark.parametrize("name", EXTRAS)
def test_auto_fuses_the_other_spellings_that_kernels_are_known_to_win(name):
    report = fusion.explain(EXTRAS[name].fn, *jax.eval_shape(EXTRAS[name].args))
    assert report.fusions, str(report)
    # A loss in pieces has one bare product, which cuBLAS runs as fast.
    assert len(report.declined) == (name == "cross_entropy_grad"), str(report)


@harness.cross_compiles
@pytest.mark.parametrize(
    "name", ["adaln", "int4_decode", "swiglu", "edge_mlp", "ragged", "lm_head"]
)
def test_a_workload_compiles_for_an_h100_on_triton(name):
    fn = fusion.fuse(WORKLOADS[name].fn, backend="triton", strict=True)
    (call,) = h100.kernel_calls(h100.compile_for_h100(fn, *full_size(name)))
    assert "triton" in call
