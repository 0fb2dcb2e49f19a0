"""Whole steps under four shardings, with and without `fuse`.

    python -m benchmarks.meshes --topology tests/support/h100.pbtxt  # Compiles for 8 H100s.
    python -m benchmarks.meshes --interpret                          # Runs on 8 CPU devices.
    python -m benchmarks.meshes                                      # Runs on 1 GPU or on 8.

Only the arguments are sharded, on an automatic mesh. The steps themselves are unchanged.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import pathlib
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jax.experimental import topologies
from jax.tree_util import DictKey

import fusion
from analysis.rules.products import NAMES
from benchmarks.workloads import Draw, steps
from fusion.meshes.traffic import collective_bytes

type PyTree = object

# The devices along "data" and "model", and whether "data" cuts the weights too.
SHARDINGS = {
    "data": (8, 1, False),
    "fsdp": (8, 1, True),
    "tensor": (1, 8, False),
    "fsdp_tensor": (2, 4, True),
}
# As the workloads take them, with batches and heads that 8 devices divide.
SIZES = {
    "decoder_train": (8, 512, 2, 4096, 1024, 16, 8, 128, 4096),
    "vision_train": (16, 256, 2, 1000, 1024, 16),
    "decode": (8, 1, 1000, 1024, 2, 4096, 1024, 16, 8, 128, 4096),
}
SMALL_SIZES = {
    "decoder_train": (8, 16, 1, 128, 32, 16, 8, 16, 128),
    "vision_train": (8, 16, 2, 16, 128, 8),
    "decode": (8, 1, 20, 32, 1, 128, 32, 16, 8, 16, 128),
}
# Of a result's norm. Both programs round their activations to bf16, and in different places.
TOLERANCE = 0.05

# Each weight's axes: "f" is its first axis of features, and "t" is the heads, the inner width or
# the vocabulary. The encoder's layers are stacked, so its weights have one more axis.
_AXES = {
    **dict.fromkeys(("q", "k", "v", "gate", "up", "head"), "ft"),
    **dict.fromkeys(("o", "down", "embedding"), "tf"),
    "stem": "f-",
}
_STACKED_AXES = {
    "qkv": "-f-t-",
    "qkv_bias": "----t-",
    "o": "-t-f",
    "up": "-ft",
    "up_bias": "-t",
    "down": "-tf",
}


def shardings(name: str, args: PyTree, kind: str, devices: Sequence[jax.Device]) -> PyTree:
    """A sharding for each array that a step takes. The optimiser's follow the weights'."""
    data, model, is_fsdp = SHARDINGS[kind]
    shape = (data, model) if len(devices) > 1 else (1, 1)
    mesh = jax.sharding.Mesh(np.reshape(np.array(devices), shape), ("data", "model"))
    meaning = {"b": "data", "f": "data" if is_fsdp else None, "t": "model", "-": None}
    weights = _AXES | _STACKED_AXES if name == "vision_train" else _AXES

    def sharding(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.NamedSharding:
        if isinstance(path[-1], DictKey):
            axes = weights.get(str(path[-1].key), "")
        else:  # A count, an input, or a cache of keys or values.
            axes = "" if not x.ndim else "b" if len(path) == 1 else "b-t"
        return jax.NamedSharding(mesh, jax.P(*map(meaning.get, axes)))

    return jax.tree.map_with_path(sharding, args)


def arguments(name: str, sizes: Sequence[int]) -> tuple[PyTree, ...]:
    return steps.WORKLOADS[name].make(Draw(0), *sizes)


def difference(name: str, args: Sequence[PyTree], backend: str, interpret: bool) -> float:
    """Runs a step both ways, and gives the largest relative difference between two results.

    Raises unless kernels ran every product, and the results are sharded alike.
    """
    fn = steps.WORKLOADS[name].fn
    fused = fusion.fuse(fn, backend=backend, interpret=interpret, strict=True)
    ours, plain = (jax.tree.leaves(jax.jit(f)(*args)) for f in (fused, fn))
    largest = 0.0
    for x, y in zip(ours, plain, strict=True):
        if not x.sharding.is_equivalent_to(y.sharding, x.ndim):
            raise ValueError(f"A result is sharded as {x.sharding}, and not as {y.sharding}.")
        a, b = (np.array([s.data for s in z.addressable_shards], np.float64) for z in (x, y))
        largest = np.maximum(largest, np.linalg.norm(a - b) / (np.linalg.norm(b) or 1))
    return float(largest)


@dataclasses.dataclass(frozen=True)
class Row:
    """One step under one sharding. Each pair is that of `jax.jit`, and then that of `fuse`."""

    products: tuple[int, int]
    moved: tuple[int, int]
    temp: tuple[int, int]
    same_shardings: bool


def products_in_kernels(report: fusion.Report) -> int:
    return sum(name in NAMES for planned in report.fusions for name in planned.absorbed)


def compare(
    name: str, kind: str, devices: Sequence[jax.Device], sizes: Sequence[int], backend: str
) -> Row:
    """Compiles a step both ways. `products` are those in kernels on one device, and on the mesh."""
    fn, whole = steps.WORKLOADS[name].fn, jax.eval_shape(lambda: arguments(name, sizes))
    args = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        whole,
        shardings(name, whole, kind, devices),
    )

    def compiled(fn: Callable[..., PyTree]) -> jax.stages.Compiled:
        return jax.jit(fn, donate_argnums=steps.DONATED[name]).lower(*args).compile()

    def both[T](measure: Callable[[jax.stages.Compiled], T]) -> tuple[T, T]:
        return measure(plain), measure(fused)

    plain, fused = compiled(fn), compiled(fusion.fuse(fn, backend=backend))
    alone, spread = (fusion.explain(fn, *given, backend=backend) for given in (whole, args))
    results = jax.tree.leaves(jax.eval_shape(fn, *whole))
    pairs = zip(results, *both(lambda c: jax.tree.leaves(c.output_shardings)), strict=True)
    return Row(
        (products_in_kernels(alone), products_in_kernels(spread)),
        both(lambda c: collective_bytes(c).total()),
        both(lambda c: getattr(c.memory_analysis(), "temp_size_in_bytes", 0)),
        all(a.is_equivalent_to(b, x.ndim) for x, a, b in pairs),
    )


def _compile_all(cases: Iterable[tuple[str, str]], topology: str, backend: str) -> None:
    jax.devices()  # Loads the CUDA plugin.
    text = pathlib.Path(topology).read_text()
    gpus = topologies.get_topology_desc("h100", "cuda", target_config=text, topology="1x1x8")
    print("| step | sharding | products in kernels | MiB moved | temp MiB | results' shardings |")
    print("| --- " * 6 + "|")
    for name, kind in cases:
        row = compare(name, kind, gpus.devices, SIZES[name], backend)
        moved, temp = (f"{b / 2**20:.2f} of {a / 2**20:.2f}" for a, b in (row.moved, row.temp))
        counts = f"{row.products[1]} of {row.products[0]}"
        same = "same" if row.same_shardings else "DIFFERENT"
        print(f"| `{name}` | {kind} | {counts} | {moved} | {temp} | {same} |", flush=True)


def _run_all(cases: Iterable[tuple[str, str]], backend: str, interpret: bool) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices("cpu" if interpret else None)
    if len(devices) not in (1, 8):
        raise SystemExit(f"The meshes are for 1 device or 8, and there are {len(devices)}.")
    for name, kind in cases:
        whole = jax.device_get(arguments(name, (SMALL_SIZES if interpret else SIZES)[name]))
        args = jax.device_put(whole, shardings(name, whole, kind, devices))
        found = difference(name, args, backend, interpret)
        print(f"{name}, {kind}: results differ by at most {found:.2g} of their norm", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--topology", help="XLA's description of a GPU, to compile for 8 of them")
    parser.add_argument("--interpret", action="store_true", help="run small sizes on a CPU")
    parser.add_argument("--steps", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--shardings", nargs="+", choices=SHARDINGS, default=list(SHARDINGS))
    parser.add_argument("--backend", choices=["mosaic", "triton"], default="mosaic")
    options = parser.parse_args()
    cases = itertools.product(options.steps, options.shardings)
    if options.topology:
        _compile_all(cases, options.topology, options.backend)
    else:
        _run_all(cases, options.backend, options.interpret)


if __name__ == "__main__":
    main()
