"""Modules from XLA's own tests: all load and fuse, with XLA's strides and the right numbers.

    pytest -m slow tests/analysis/test_hlo_corpus.py --hlo-corpus=FOLDER

The folder's `index.json` records what XLA asserts of each module. Kernels run for real on a GPU
and are interpreted elsewhere. The reference is computed on the CPU in both cases.
"""

import dataclasses
import functools
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import analysis
import fusion
from analysis import Fragment
from fusion import oracle, targets

pytestmark = pytest.mark.slow

MOST_ELEMENTS = 2**20

#: Modules that cannot be run, with the error that says why.
NOT_RUN = {"device__BroadcastOfVectorConstantIsFused": "its values were left out of the text"}

#: Modules whose product stays with XLA, and why.
DECLINED = {"device__RejectDotInt4HLO": "do not write arrays of 4-bit elements"}

#: Modules that give NaN throughout, whatever their inputs: they compute sqrt(-1), or 0 / 0.
ALL_NAN = re.compile(r"HandlesNaNs|DoNotFuseTooManyParameters$")

#: Where XLA's fragments are not ours even after `in_our_terms`: ours, and the convention.
OTHER_FRAGMENTS = {
    "analysis__DynamicSliceIsSupported": {
        ("RHS", 0): ((Fragment(2, 64),), "XLA counts the array, and we the slice that is read"),
    },
    "analysis__PadWithTrivialDimension": {
        ("LHS", 1): (
            (Fragment(1, 251),),
            "XLA counts a split k whole; to us its parts are a batch",
        ),
        ("RHS", 1): ((Fragment(2048, 251),), "likewise"),
    },
}


@dataclasses.dataclass(frozen=True)
class Module:
    path: pathlib.Path
    facts: dict
    elements: int

    @property
    def name(self):
        return self.path.stem

    def load(self):
        return analysis.load_hlo(self.path.read_bytes(), self.path.name)


@functools.cache
def corpus(folder):
    if folder is None:
        return []
    files = json.loads(pathlib.Path(folder, "index.json").read_text())["files"]
    return [
        Module(pathlib.Path(folder, name), entry.get("facts", {}), entry["max_elements"])
        for name, entry in sorted(files.items())
    ]


def pytest_generate_tests(metafunc):
    modules = corpus(metafunc.config.getoption("--hlo-corpus"))
    selections = {
        "module": modules,
        "judged": [m for m in modules if {"verdict", "pass_changes_module"} & m.facts.keys()],
        "asserted": [m for m in modules if "iter_specs" in m.facts],
        "small": [m for m in modules if m.elements <= MOST_ELEMENTS],
    }
    for name, selected in selections.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, selected, ids=[m.name for m in selected])


def products(program):
    (call,) = jax.make_jaxpr(program)(*program.arg_specs).eqns
    return [eqn for eqn in call.params["jaxpr"].eqns if eqn.primitive.name == "dot_general"]


def test_every_product_is_in_a_fusion(module):
    found = analysis.analyze(module.load())
    if module.name in DECLINED:
        (reason,) = found.declined
        assert DECLINED[module.name] in reason.why
    else:
        assert found.fusions and not found.declined
    for fused in found.fusions:
        assert re.fullmatch(rf"{re.escape(module.path.name)}:[1-9]\d* \(\S+\)", fused.source)


def test_nothing_legal_is_left_outside_whatever_xla_decides(judged):
    stops = [stop for fused in analysis.analyze(judged.load()).fusions for stop in fused.stops]
    outside = {stop.primitive for stop in stops} - {"dot_general", "gemm_fusion"}
    # A kernel writes each element of its product once, so it cannot broadcast it.
    expected = {"broadcast_in_dim"} if "OutputBroadcastIsNotAccepted" in judged.name else set()
    if judged.name.endswith("DoNotFuseTooManyParameters"):
        expected = {"add"}  # Two kernels compare its result, so it is computed once.
    assert outside == expected, stops


def coordinate(dot, scope, dimension):
    """The coordinate and the extent of one dimension of a dot's operand or result."""
    contracted, batch = dot.params["dimension_numbers"]
    if scope == "OUTPUT":
        rows_end = dot.invars[0].aval.ndim - len(contracted[0])
        name = "b" if dimension < len(batch[0]) else "m" if dimension < rows_end else "n"
        return name, dot.outvars[0].aval.shape[dimension]
    side = ("LHS", "RHS").index(scope)
    name = "b" if dimension in batch[side] else "k" if dimension in contracted[side] else "mn"[side]
    return name, dot.invars[side].aval.shape[dimension]


def in_our_terms(fragments, extent):
    """XLA gives an axis of size 1 a fragment, and a broadcast none or one of count 1."""
    real = [f for f in fragments or () if f["sliced_count"] > 1]
    if not real and extent > 1:
        return (Fragment(0, extent),)
    return tuple(Fragment(f["stride"], f["sliced_count"], f["slice_start"]) for f in real)


def test_fragments_agree_with_xla(asserted):
    program = asserted.load()
    (fused,), (dot,) = analysis.analyze(program).fusions, products(program)
    found, expected = {}, {}
    for spec in asserted.facts["iter_specs"]:
        if spec["instruction"] == "root":
            (access,) = (access for access in fused.accesses if access.role == "result")
        else:
            access = fused.operand(int(re.fullmatch(r"parameter\((\d+)\)", spec["instruction"])[1]))
        name, extent = coordinate(dot, spec["scope"], spec["dimension"])
        key = spec["scope"], spec["dimension"]
        found[key], expected[key] = access.fragments(name), in_our_terms(spec["fragments"], extent)
    for key, (ours, _) in OTHER_FRAGMENTS.get(asserted.name, {}).items():
        assert expected[key] != ours, "this is no longer an exception"
        expected[key] = ours
    assert found == expected


def random_array(spec, rng):
    """Floats stay away from zero, as modules divide by them. Integers double as indices."""
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
    if dtype == np.bool_:
        return np.asarray(rng.random(spec.shape) < 0.5)
    if jnp.issubdtype(dtype, jnp.integer):
        signed = jnp.issubdtype(dtype, jnp.signedinteger) and spec.shape
        return rng.integers(-7 if signed else 1, 8, spec.shape).astype(dtype)
    signs = np.where(rng.random(spec.shape) < 0.4, -1, 1)
    return np.asarray(signs * rng.uniform(0.1, 1, spec.shape)).astype(dtype)


@pytest.mark.parametrize("backend", ["triton", "mosaic"])
def test_kernels_give_the_right_numbers(small, backend):
    if small.name in DECLINED:
        (reason,) = fusion.explain(small.load(), backend=backend).declined
        assert DECLINED[small.name] in reason.why
        return
    program, on_gpu = small.load(), targets.present() is not None
    rng = np.random.default_rng(0)
    args = [random_array(spec, rng) for spec in program.arg_specs]
    fused = jax.jit(fusion.fuse(program, backend=backend, interpret=not on_gpu, strict=True))
    if small.name in NOT_RUN:
        with pytest.raises(analysis.HloError, match=NOT_RUN[small.name]):
            fused(*args)
        return
    result = jax.device_get(fused(*args))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = oracle.evaluate(program, *args, tf32=on_gpu)
    oracle.compare(expected, result)
    for want in jax.tree.leaves(expected):
        has_numbers = np.isfinite(want.value + want.allowance).any()
        assert has_numbers != bool(ALL_NAN.search(small.name))
    for planned in fusion.explain(program, backend=backend).fusions:
        # Hopper's tensor cores have no full f32 product.
        assert planned.backend == ("triton" if planned.gemm.exact else backend), planned.note
