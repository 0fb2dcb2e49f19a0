"""Whole steps, sharded over two processes of four CPU devices each."""

import os
import socket
import subprocess
import sys

import pytest

from benchmarks import meshes
from tests.support import ROOT

WORKER = """
import functools, sys, warnings, jax
from jaxlib import _jax

# Gloo would listen on the address of the host's name.
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 4)
address, rank, name, kind = sys.argv[1:]
import fusion
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address,
                           cluster_detection_method="deactivate", initialization_timeout=60)
from benchmarks import meshes

warnings.simplefilter("error", fusion.KernelBuildWarning)
whole = jax.device_get(meshes.arguments(name, meshes.SMALL_SIZES[name]))
args = jax.tree.map(
    lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
    whole,
    meshes.shardings(name, whole, kind, jax.devices()),
)
print(jax.process_count(), meshes.difference(name, args, "triton", interpret=True))
"""


def differences(name, kind):
    """How far the fused step is from the plain one, on each process's shards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, str(rank), name, kind],
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [worker.communicate(timeout=600)[0].split() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [words[-2:-1] for words in printed] == [["2"]] * 2
    return [float(words[-1]) for words in printed]


@pytest.mark.slow
def test_a_step_gives_plain_jits_results_across_two_processes():
    assert max(differences("decode", "fsdp_tensor")) < meshes.TOLERANCE
