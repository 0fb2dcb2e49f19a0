"""Runs a function through one emitter, and holds it to the contract and to its expected plan.

On a GPU the kernels are real; elsewhere they are interpreted. References come from the CPU.
"""

import contextlib
import dataclasses
import re

import jax
import numpy as np
import pytest

import fusion
from analysis import dtypes
from fusion import oracle, targets
from fusion.plan import chooser
from pallas_kernels import backends
from pallas_kernels.device import H100

ON_GPU = jax.default_backend() == "gpu"
BACKENDS = ("mosaic", "triton")
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
cross_compiles = pytest.mark.skipif(ON_GPU, reason="it compiles without running, so needs no GPU")

_TYPES = {name: dtype for dtype, name in dtypes.NAMES.items()}


def arrays(*specs):
    """Seeded arguments. A string such as "bf16[8,16] s8[16,4] s32[5]<8" stands for random arrays.

    Floats are normal, and integers cover their type. With "<8", either are whole numbers from 0
    to 7, and with "~8" from -8 to 8. Anything but a string stands for itself.
    """
    rng = np.random.default_rng(0)

    def draw(word):
        name, sizes, kind, limit = re.fullmatch(r"(\w+)\[([\d,]*)\]([<~]?)(\d*)", word).groups()
        dtype, shape = _TYPES[name], [int(size) for size in sizes.split(",") if size]
        if kind:
            lo, hi = (0, int(limit) - 1) if kind == "<" else (-int(limit), int(limit))
        elif dtypes.is_float(dtype):
            return np.asarray(rng.standard_normal(shape)).astype(dtype)
        else:
            lo, hi = dtypes.limits(dtype)
        return np.asarray(rng.integers(lo, hi + 1, shape)).astype(dtype)

    return [x for s in specs for x in (map(draw, s.split()) if isinstance(s, str) else [s])]


def forcing(knobs):
    """Inside this block, every kernel has the planner's best config but for `knobs`.

    With a `block_m` among them, the planner's options for its own tile return to their defaults.
    """

    def pick(candidates):
        best = candidates[0]
        config = best.config
        if "block_m" in knobs:
            config = type(config)(config.block_m, config.block_n, config.block_k, config.stages)
        config = dataclasses.replace(config, **knobs)
        backends.build(best.growth.fusion, config, targets.present() or H100)
        return dataclasses.replace(best, config=config)

    return chooser.choose_with(pick) if knobs else contextlib.nullcontext()


def fused(fn, backend):
    return jax.jit(fusion.fuse(fn, backend=backend, strict=True, interpret=not ON_GPU))


def kernels(lowered):
    """The line of each kernel launch in a lowered program."""
    launch = re.compile(r"custom_call @(xla_ffi_python_|triton_kernel_call|mosaic_gpu)")
    return list(filter(launch.search, lowered.as_text().splitlines()))


def on_cpu(fn, *args):
    """What plain JAX gives."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(fn)(*jax.device_get(args)))


def assert_right(fn, args, result, reference=None):
    """Holds `result` to the contract. `reference` is another spelling of `fn` to judge it by."""
    args, result, fn = jax.device_get(args), jax.device_get(result), reference or fn
    with jax.default_device(jax.devices("cpu")[0]):
        expected = oracle.evaluate(fn, *args, tf32=ON_GPU)
    try:
        oracle.compare(expected, result)
    except oracle.ContractError:  # The contract also allows twice the error of plain JAX.
        oracle.compare(expected, result, on_cpu(fn, *args))


def assert_same(got, want):
    """Equal in structure, in type and at every element, where NaN equals NaN."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = map(np.asarray, pair)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype in dtypes.NAMES:  # NumPy does not see the NaNs of types that are not its own.
            a, b = a.astype(np.float64), b.astype(np.float64)
        np.testing.assert_array_equal(a, b)


def assert_plan(report, backend, *, kernels=1, absorbs="", outside="", reads=None):
    """Asserts what the kernels of `report` hold.

    Args:
        kernels: how many there are.
        absorbs: primitives that must be inside them.
        outside: the only primitives that may be left beside them, or None for any.
        reads: the arguments that they must read in place. By default they read nothing else.
    """
    assert not report.declined, str(report)
    assert [kernel.backend for kernel in report.fusions] == [backend] * kernels, str(report)
    absorbed = {name for kernel in report.fusions for name in kernel.absorbed}
    assert set(absorbs.split()) <= absorbed, str(report)
    if outside is not None:
        left = {stop.primitive for kernel in report.fusions for stop in kernel.stops}
        assert left <= set(outside.split()), str(report)
    read = {argument for kernel in report.fusions for argument in kernel.arguments}
    assert None not in read if reads is None else set(reads) <= read, str(report)


@dataclasses.dataclass(frozen=True)
class Run:
    result: object
    kernels: tuple

    @property
    def kernel(self):
        (only,) = self.kernels
        return only


def run(fn, *specs, backend, config=None, **plan):
    """Runs `fn` on `arrays(*specs)`, once its plan is as `assert_plan(**plan)` expects."""
    args = arrays(*specs)
    with forcing(config):
        report = fusion.explain(fn, *args, backend=backend)
        assert_plan(report, backend, **plan)
        lowered = fused(fn, backend).lower(*args)
    # Both `explain` and `strict` speak of the plan. Only the program shows that it was followed.
    assert bool(kernels(lowered)) == bool(report.fusions), "no kernel was launched"
    return Run(jax.device_get(lowered.compile()(*args)), report.fusions)


def check(fn, *specs, reference=None, **options):
    """`run`, and the result must be right."""
    args = arrays(*specs)
    outcome = run(fn, *args, **options)
    assert_right(fn, args, outcome.result, reference)
    return outcome


class Case:
    """The arguments of `check`, as a row of a table."""

    def __init__(self, fn, *specs, **options):
        self.fn, self.specs, self.options = fn, specs, options

    def check(self, backend, **options):
        return check(self.fn, *self.specs, backend=backend, **self.options | options)


def each(cases):
    """Parametrises a test by `case`, from a table of them by name."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases)
