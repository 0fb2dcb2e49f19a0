"""Each rewrite of a fusion keeps what it computes, by an evaluation of the fusion in NumPy."""

import dataclasses
import functools
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import analysis
from analysis.grow import algebra
from analysis.ir.guard import Guard
from analysis.ir.index import Div, Index, Mod, Var
from analysis.ir.nodes import Accumulator, Apply, Constant, Holds, Load
from tests.support.harness import arrays
from tests.support.laws import assert_equal, drawn, lawful

F32 = jnp.float32
_OPERATIONS = {"add": np.add, "mul": np.multiply, "select": np.where}


def value(term, at, inputs, sums=()):
    """A term at the coordinates `at`, in float64."""
    of = functools.partial(value, at=at, inputs=inputs, sums=sums)
    match term:
        case Var(name):
            return at[name]
        case Div(number, divisor) | Mod(number, divisor):
            return of(number) // divisor if isinstance(term, Div) else of(number) % divisor
        case Index(terms, offset):
            return sum((of(atom) * stride for atom, stride in terms), offset)
        case Guard(conditions) | Holds(_, Guard(conditions)):
            return functools.reduce(np.logical_and, (of(c) >= 0 for c in conditions), True)
        case Constant():
            return float(term.value)
        case Load(_, array, address):
            return inputs[array].astype(np.float64).take(of(address), mode="clip")
        case Accumulator(_, number):
            return sums[number]
        case Apply(_, op, args):
            return _OPERATIONS.get(op, lambda x: x)(*map(of, args))


@np.errstate(all="ignore")
def evaluate(fusion, inputs):
    """The one result of a fusion, which is written once or summed."""
    (result,), extents = fusion.results, fusion.extents
    shape = (*extents.values(), 1)
    at = dict(zip(extents, np.indices(shape, sparse=True), strict=False))
    total = np.zeros(shape)
    for loop in fusion.loops:
        along = {**at, "k": np.arange(loop.extent)}
        terms = value(loop.lhs[0], along, inputs) * value(loop.rhs[0], along, inputs)
        total += np.broadcast_to(terms, (*shape[:-1], loop.extent)).sum(-1, keepdims=True)
    (write,), out = result.writes, np.zeros(result.array.size)
    places, values = (value(term, at, inputs, [total]) for term in (write.address, write.value))
    np.add.at(out, np.broadcast_to(places, shape), np.broadcast_to(values, shape))
    return out


UNAPPLIED = {
    "factor_scale": lambda operand: (operand, None),
    "regroup_batch": lambda fusion: fusion,
    "order_digits": lambda fusion: fusion,
    "batch_reduced_runs": lambda fusion: fusion,
    "widen_fp8": lambda fusion: fusion,
    "split_loop": lambda loop: (loop,),
}


@dataclasses.dataclass
class Law:
    rule: str
    fn: object
    specs: str
    applies: bool = True

    @functools.cached_property
    def fusions(self):
        args = arrays(self.specs.replace("~", ""))
        (rewritten,) = analysis.analyze(self.fn, *args).fusions
        with mock.patch.object(algebra, self.rule, UNAPPLIED[self.rule]):
            (plain,) = analysis.analyze(self.fn, *args).fusions
        assert (rewritten.gemm != plain.gemm) == self.applies
        return rewritten, plain


def dequantised(x, codes, scale):
    return x @ (codes.astype(F32) * scale)


def joined(*pieces):
    *left, w = pieces
    return jnp.concatenate(left, 1) @ w


LAWS = {
    # An infinite scale is a documented departure, so these are finite.
    "scale_of_columns": Law("factor_scale", dequantised, "f32[2,3]~ s8[3,4] f32[4]~"),
    "scale_of_a_mask": Law("factor_scale", dequantised, "f32[2,3]~ pred[3,4] f32[]~"),
    "scale_along_k": Law("factor_scale", dequantised, "f32[2,3] s8[3,4] f32[3,1]", False),
    "scale_on_floats": Law("factor_scale", dequantised, "f32[2,3] bf16[3,4] f32[4]", False),
    "shared_keys": Law(
        "regroup_batch", lambda q, k: q @ jnp.repeat(k, 3, 0), "f32[6,2,3] f32[2,3,4]"
    ),
    "shared_queries": Law(
        "regroup_batch", lambda q, k: jnp.tile(q, (3, 1, 1)) @ k, "f32[2,2,3] f32[6,3,4]"
    ),
    "summed_batch": Law("regroup_batch", lambda x, w: (x @ w).sum(0), "f32[3,2,3]~ f32[3,3,4]~"),
    "greatest_of_a_batch": Law(
        "regroup_batch", lambda x, w: (x @ w).max(0), "f32[3,2,3]~ f32[3,3,4]~", False
    ),
    "rows_transposed": Law(
        "order_digits", lambda x, w: x.transpose(2, 1, 0) @ w, "f32[2,3,32] f32[2,4]~"
    ),
    "columns_transposed": Law(
        "order_digits",
        lambda x, w: (x @ w.transpose(0, 3, 1, 2).reshape(2, -1)).T,
        "f32[5,2]~ f32[2,2,3,33]",
    ),
    "transposed_rows_summed_across": Law(
        "order_digits", lambda x, w: (x.transpose(2, 1, 0) @ w).sum(2), "f32[2,3,32]~ f32[2,4]~"
    ),
    "transposed_rows_summed_away": Law(
        "order_digits",
        lambda x, w: (x.transpose(2, 1, 0) @ w).sum(1),
        "f32[2,3,32]~ f32[2,4]~",
        False,
    ),
    "runs_of_columns": Law(
        "batch_reduced_runs",
        lambda x, w: (x @ w).reshape(2, 3, 2, 35).sum(3),
        "f32[2,3,2]~ f32[2,2,70]~",
    ),
    "runs_of_rows": Law(
        "batch_reduced_runs", lambda x, w: (x @ w).sum(1), "f32[3,36,2]~ f32[2,4]~"
    ),
    "aligned_runs": Law(
        "batch_reduced_runs", lambda x, w: (x @ w).sum(1), "f32[3,48,2]~ f32[2,4]~", False
    ),
    "fp8_into_f32": Law(
        "widen_fp8",
        lambda x, w: jnp.dot(x, w, preferred_element_type=F32),
        "f8e5m2[2,3] f8e4m3fn[3,4]",
    ),
    "concatenation": Law("split_loop", joined, "f16[2,1] f16[2,3] f16[2,2] f16[6,3]"),
    "reversed_pad": Law(
        "split_loop", lambda x, w: jnp.pad(x, ((0, 0), (1, 2)))[:, ::-1] @ w, "f16[2,3] f16[6,3]"
    ),
    "unequal_seams": Law(
        "split_loop",
        lambda a, b, c, d: joined(a, b, jnp.concatenate([c, d])),
        "f16[2,1] f16[2,4] f16[3,2] f16[2,2]",
    ),
}


@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
@lawful
@given(data=st.data())
def test_a_rewrite_changes_no_value(law, data):
    args = data.draw(drawn(law.specs))
    got, want = (evaluate(f.gemm, [args[i] for i in f.arguments]) for f in law.fusions)
    assert_equal(got, want, rtol=1e-6)
