"""Index maps, guards and advances against NumPy, at every coordinate."""

import itertools
import math
import operator
import types

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import analysis
from analysis.ir import pointers
from analysis.ir.guard import where, within
from analysis.ir.index import Div, Index, Mod, Var, coordinate, flatten, substitute, unflatten
from analysis.ir.nodes import Apply, Constant, Holds, Load
from analysis.ir.terms import find

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
extents = st.sampled_from([1, 2, 3, 4, 6, 7, 12, 16, 24])
divisors = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 16, 48])


def value(term, at):
    """A map at the coordinates `at`, with the division of hardware, which needs no negatives."""
    match term:
        case Var(name, _, _):
            return at[name]
        case Div(numerator, divisor) | Mod(numerator, divisor):
            number = value(numerator, at)
            assert np.all(number >= 0), term
            return number // divisor if isinstance(term, Div) else number % divisor
    zero = np.zeros(np.broadcast_shapes(*map(np.shape, at.values())), int)
    return sum((value(atom, at) * stride for atom, stride in term.terms), zero + term.offset)


def holds(guard, at):
    return np.all([value(c, at) >= 0 for c in (Index.of(0), *guard.conditions)], axis=0)


def grid(**sizes):
    return dict(zip(sizes, np.indices(tuple(sizes.values())), strict=True))


def coordinates(**sizes):
    return {name: coordinate(name, size) for name, size in sizes.items()}


def expressions(*names):
    """Trees of arithmetic, which `compute` applies to maps and to NumPy arrays alike."""

    def grow(trees):
        return st.one_of(
            st.tuples(st.sampled_from(["add", "sub"]), trees, trees),
            st.tuples(st.sampled_from(["add", "mul"]), trees, st.integers(-12, 16)),
            st.tuples(st.sampled_from(["floordiv", "mod"]), trees, divisors),
            st.tuples(st.sampled_from(["floordiv", "mod"]), trees, divisors),
        )

    return st.recursive(st.sampled_from(names), grow, max_leaves=6)


def compute(tree, at):
    if isinstance(tree, tuple):
        return getattr(operator, tree[0])(compute(tree[1], at), compute(tree[2], at))
    return at[tree] if isinstance(tree, str) else tree


@seeded
@given(expressions("m", "k"), extents, extents)
def test_arithmetic_bounds_and_alignment(tree, m, k):
    index, at = compute(tree, coordinates(m=m, k=k)), grid(m=m, k=k)
    want = compute(tree, at)
    np.testing.assert_array_equal(value(index, at), want)
    assert index.bounds[0] <= want.min() and want.max() <= index.bounds[1]
    assert not np.any(want % index.alignment if index.alignment else want)


@seeded
@given(expressions("m", "k"), expressions("i", "j"), extents, extents)
def test_substitution_composes_maps(outer, inner, m, k):
    lanes, at = coordinates(i=m, j=9), grid(i=m, j=9)
    index = compute(outer, coordinates(m=m, k=k))
    composed = substitute(index, {"m": lanes["i"], "k": compute(inner, lanes) % k})
    want = compute(outer, {"m": at["i"], "k": compute(inner, at) % k})
    np.testing.assert_array_equal(value(composed, at), want)


@seeded
@given(st.lists(extents, min_size=1, max_size=3))
def test_digits_join_to_the_number_that_they_came_from(shape):
    size = math.prod(shape)
    digits = unflatten(coordinate("k", size), shape)
    got = [value(digit, grid(k=size)) for digit in digits]
    np.testing.assert_array_equal(got, np.unravel_index(np.arange(size), shape))
    assert flatten(digits, shape) is coordinate("k", size)


@seeded
@given(
    expressions("m", "k"), expressions("m", "k"), st.integers(-4, 12), st.integers(0, 12), extents
)
def test_guards(first, second, start, length, k):
    names, at = coordinates(m=12, k=k), grid(m=12, k=k)
    guard = within(compute(first, names), start, start + length) & where([compute(second, names)])
    a, b = compute(first, at), compute(second, at)
    want = (start <= a) & (a < start + length) & (b >= 0)
    np.testing.assert_array_equal(holds(guard, at), want)
    inside = {name: x[want] for name, x in at.items()}
    narrowed = substitute(compute(second, names), guard.narrowed())
    np.testing.assert_array_equal(value(narrowed, inside), b[want])


def assert_steps_by_its_advance(address, m, k, block_k):
    advance = pointers.advance(address, k, block_k)
    addresses = value(address, grid(m=m, k=k))
    pointer = addresses[:, :block_k]
    for step in range(1, -(-k // block_k)):
        want = addresses[:, step * block_k : (step + 1) * block_k]
        at = {**grid(m=m, lane=want.shape[1]), "step": step - 1}
        delta = value(advance.delta, at)
        pointer = pointer[:, : want.shape[1]] + delta
        np.testing.assert_array_equal(pointer, want)
        if advance.kind != "per-lane":
            assert np.all(delta == advance.at(0 if advance.kind == "constant" else step - 1))
            assert np.all(
                want - addresses[:, : want.shape[1]] == value(advance.travelled, {"step": step})
            )


@seeded
@given(
    expressions("m", "k", "k"),
    st.sampled_from([5, 16, 48, 97, 192]),
    st.sampled_from([2, 4, 16, 32]),
)
def test_stepping_by_the_advance_equals_computing_the_address(tree, k, block_k):
    assert_steps_by_its_advance(compute(tree, coordinates(m=3, k=k)), 3, k, block_k)


def test_kinds_of_advance():
    k, n = coordinate("k", 384), coordinate("n", 10)
    addresses = [n, k * 10 + n, k // 128 * 10 + n, k // 96 * 10 + n]
    assert [str(pointers.advance(address, 384, 64)) for address in addresses] == [
        "does not move",
        "640 a step",
        "0, 10, ...",
        "different for each lane",
    ]


@seeded
@given(expressions("k"), st.sampled_from([1, 7, 12, 48, 96]))
def test_fragments_spell_the_same_addresses(tree, k):
    address = compute(tree, coordinates(k=k))
    if (parts := pointers.fragments(address, "k", k)) is not None:
        digits = itertools.product(*(range(part.count) for part in parts[::-1]))
        offsets = [sum(d * p.stride for d, p in zip(ds, parts[::-1], strict=True)) for ds in digits]
        want = value(address, grid(k=k))
        np.testing.assert_array_equal(offsets, want - want[0])


# Movements, each applied with the module `xp`: to numbered elements in NumPy, and to a tracer.


def factors(size):
    return [n for n in range(1, size + 1) if size % n == 0]


def _pad(xp, x, axis, low, high, gap):
    if xp is jnp:
        return lax.pad(
            x,
            x.dtype.type(0),
            [(low, high, gap) if d == axis else (0, 0, 0) for d in range(x.ndim)],
        )
    places = low + np.arange(x.shape[axis]) * (gap + 1)
    padded = np.zeros((places[-1] + 1 + high, *np.delete(x.shape, axis)), x.dtype)
    padded[places] = np.moveaxis(x, axis, 0)
    return np.moveaxis(padded, 0, axis)


@st.composite
def movements(draw, shape):
    axis = draw(st.integers(0, len(shape) - 1))
    size, count, before = shape[axis], draw(st.integers(1, 3)), (slice(None),) * axis
    a, b = (draw(st.sampled_from(factors(n))) for n in (math.prod(shape), size))
    start = draw(st.integers(0, size - 1))
    stop = draw(st.integers(start + 1, size))
    order = draw(st.permutations(range(len(shape))))
    options = {
        "reshape": lambda xp, x: x.reshape(a, -1),
        "unmerge": lambda xp, x: x.reshape(*shape[:axis], b, -1, *shape[axis + 1 :]),
        "transpose": lambda xp, x: x.transpose(order),
        "reverse": lambda xp, x: xp.flip(x, axis),
        "slice": lambda xp, x: x[(*before, slice(start, stop, count))],
        "broadcast": lambda xp, x: xp.broadcast_to(x, (count, *shape)),
        "repeat": lambda xp, x: xp.repeat(x, count, axis),
        "tile": lambda xp, x: xp.tile(x, [count if d == axis else 1 for d in range(len(shape))]),
        "concatenate": lambda xp, x: xp.concatenate([x[(*before, slice(start, None))], x], axis),
        "stack": lambda xp, x: xp.stack([x, xp.flip(x, axis)], axis),
        "pad": lambda xp, x: _pad(xp, x, axis, start % 3, b % 3, count - 1),
    }
    return options[draw(st.sampled_from(list(options)))]


@st.composite
def moved_matrices(draw):
    """An array of the numbers from 1, a chain of movements, and the matrix that they give."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3))
    moved = source = np.arange(1, math.prod(shape) + 1).reshape(shape)
    chain = []
    for _ in range(draw(st.integers(1, 4))):
        chain.append(draw(movements(moved.shape)))
        moved = chain[-1](np, moved)
    matrix = moved.reshape(draw(st.sampled_from(factors(moved.size))), -1)

    def move(x):
        for movement in chain:
            x = movement(jnp, x)
        return x.reshape(matrix.shape)

    return types.SimpleNamespace(source=source, move=move, matrix=matrix)


def element(node, at):
    """The number of the element that an operand takes, or the constant that pads it."""
    match node:
        case Load(_, _, address, _):
            return value(address, at) + 1
        case Constant():
            return np.full(at["m"].shape, int(node.value))
        case Apply(_, "select", (Holds(_, guard), then, otherwise), _):
            result, chosen = np.zeros(at["m"].shape, int), holds(guard, at)
            for branch, mask in ((then, chosen), (otherwise, ~chosen)):
                result[mask] = element(branch, {name: x[mask] for name, x in at.items()})
            return result
    raise AssertionError(f"a movement left {node} in an operand")


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


@settings(seeded, max_examples=120)
@given(moved_matrices(), st.sampled_from([2, 4, 16]))
def test_movements_before_a_product(case, block_k):
    m, k = case.matrix.shape
    (found,) = analysis.analyze(
        lambda x, w: case.move(x) @ w, spec(*case.source.shape), spec(k, 2)
    ).fusions
    assert not found.stops
    stretches = [element(loop.lhs[0], grid(m=m, k=loop.extent)) for loop in found.gemm.loops]
    np.testing.assert_array_equal(np.concatenate(stretches, 1), case.matrix)
    for loop in found.gemm.loops:
        if not find(loop.lhs, Holds):
            for load in find(loop.lhs, Load):
                assert_steps_by_its_advance(load.address, m, loop.extent, block_k)


@settings(seeded, max_examples=80)
@given(moved_matrices(), st.data())
def test_movements_after_a_product(case, data):
    m = data.draw(st.sampled_from(factors(case.source.size)))
    n = case.source.size // m

    def fn(x, w):
        return case.move((x @ w).reshape(case.source.shape))

    (found,) = analysis.analyze(fn, spec(m, 2), spec(2, n)).fusions
    if found.stops:  # A broadcast or a pad of the product is left to XLA.
        program = str(jax.make_jaxpr(fn)(spec(m, 2), spec(2, n)))
        assert any(name in program for name in ("broadcast_in_dim", "tile", "pad")), found.stops
        return
    (result,), at = found.gemm.results, grid(m=m, n=n)
    written = np.zeros(case.matrix.size, int)
    for write in result.writes:
        inside = {name: x[holds(write.guard, at)] for name, x in at.items()}
        np.add.at(written, value(write.address, inside), inside["m"] * n + inside["n"] + 1)
    np.testing.assert_array_equal(written, case.matrix.ravel())
