"""Compiles for an H100, or for another GPU, on a machine that has none."""

import functools
import importlib.util
import os
import pathlib
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies


@functools.cache
def devices(count=1, name=None, **fields):
    """H100s, or with `fields` of XLA's description changed, other GPUs of that `name`."""
    if not any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        if os.environ.get("FUSION_REQUIRE_H100_COMPILE"):
            pytest.fail("JAX's CUDA plugin is not installed")
        pytest.skip("needs JAX's CUDA plugin: pip install '.[crosscompile]'")
    jax.devices()
    text = pathlib.Path(__file__).with_name("h100.pbtxt").read_text()
    if name:
        text = text.replace("NVIDIA H100 80GB HBM3", name)
    if capability := fields.pop("capability", None):
        major, minor = divmod(capability, 10)
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        text = text.replace("major: 9", f"major: {major} minor: {minor}")
        text = text.replace("ACCELERATED_FEATURES", features)
    for field, value in fields.items():
        text = re.sub(rf"^  {field}: .*", f"  {field}: {value}", text, flags=re.MULTILINE)
    return topologies.get_topology_desc(
        name or "h100", "cuda", target_config=text, topology=f"1x1x{count}"
    ).devices


def compile_for_h100(fn, *args, donated=()):
    return compile_for(devices()[0], fn, *args, donated=donated)


def compile_for(gpu, fn, *args, donated=()):
    """`jax.jit(fn)` compiled for arguments of the shapes and types of `args`."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([gpu]), "device"), jax.P())
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(fn, donate_argnums=donated).lower(*specs).compile()


def kernel_calls(compiled):
    """The lines of the compiled program that launch one of our kernels."""
    targets = ('custom_call_target="mosaic_gpu', 'custom_call_target="triton_kernel_call')
    return [line for line in compiled.as_text().splitlines() if any(t in line for t in targets)]


def backends(compiled):
    """The back end of each launch. Even under `strict=True`, Triton takes what Mosaic cannot."""
    calls = kernel_calls(compiled)
    return ["mosaic" if 'custom_call_target="mosaic' in call else "triton" for call in calls]
