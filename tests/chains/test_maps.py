"""Loops whose short steps are independent run them together, and no other loop changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from analysis.program.graph import Graph, evaluate, transparent_body
from fusion.plan import short_steps
from pallas_kernels.device import H100
from tests.support import harness

# Sums of products of these are exact.
SPECS = "f32[24,8]~2 f32[8,8]~2 s32[]<2"


def layer(x, w):
    return jnp.maximum(x @ w, 0) - x.max(-1, keepdims=True)


def rows(x, start, size=4, axis=0):
    return lax.dynamic_slice_in_dim(x, start, size, axis)


def put(array, tile, start, axis=0):
    return lax.dynamic_update_slice_in_dim(array, tile, start, axis)


def over_starts(starts, reverse=False):
    def fn(x, w, n):
        def step(out, start):
            return put(out, layer(rows(x, start), w), start), start

        return lax.scan(step, -x, starts(n), reverse=reverse)

    return fn


def counted(step, first=0, last=6):
    return lambda x, w, n: lax.fori_loop(first, last, lambda i, out: step(i, out, x, w, n), -x)


def counting(first, update, reverse=False):
    def fn(x, w, n):
        def step(count, tile):
            return update(count), (tile @ w + count, count)

        return lax.scan(step, first(n), x.reshape(6, 4, 8), reverse=reverse)

    return fn


def downwards(x, w, n):
    def step(state, _):
        start, out = state
        return (start - 4, put(out, layer(rows(x, start), w), start)), start

    return lax.scan(step, (20, -x), length=6, reverse=True)


def in_a_corner(i, out, x, w, n):
    """The other start is data, and is clamped."""
    n = n.astype(i.dtype)
    tile = lax.dynamic_slice(x, (4 * i, 5 * n + 1), (4, 4))
    return lax.dynamic_update_slice(out, tile @ w[:4, :2], (4 * i, -3 * n - 2))


def with_a_key(x, w, n):
    def step(args):
        key, tile = args
        return tile @ w + jax.random.randint(key, (4, 8), 0, 9)

    return lax.map(step, (jax.random.split(jax.random.key(n, impl="rbg"), 6), x.reshape(6, 4, 8)))


def summing(x, w, n):
    return lax.scan(lambda total, row: (total + row @ w, total), x[0], x)


def applying(x, w, n):
    return lax.scan(lambda out, i: (out.at[i].apply(jnp.abs), x[i] @ w), x, jnp.arange(6))


def with_a_ref(x, w, n):
    def step(row):
        ref = jax.new_ref(row @ w)
        ref[0] = 1.0
        return ref[...]

    return lax.map(step, x)


def keeping_each_state(x, w, n):
    def step(out, i):
        out = put(out, layer(rows(x, 4 * i), w), 4 * i)
        return out, out

    return lax.scan(step, -x, jnp.arange(6))


def in_chunks(count):
    """Each step sums over `count` chunks of the weight, in a loop of its own."""

    def fn(x, w, n):
        def step(tile):
            def chunk(total, part):
                return total + tile @ part, total.max()

            return lax.scan(chunk, jnp.full((4, 8 // count), n, x.dtype), parts, reverse=True)

        parts = jnp.stack(jnp.split(w, count, 1))
        return lax.map(step, x.reshape(6, 4, 8))

    return fn


MAPS = {
    "one_chunk": in_chunks(1),
    "one_chunk_with_constant_results": lambda x, w, n: lax.map(
        lambda row: lax.scan(lambda total, _: (total @ w, (0.5, 1, True)), row, length=1), x
    ),
    "one_counted_chunk": lambda x, w, n: lax.map(
        lambda row: lax.fori_loop(2, 3, lambda i, total: total @ w + i, row), x
    ),
    "map": lambda x, w, n: lax.map(lambda row: layer(row, w), x),
    "map_in_batches": lambda x, w, n: lax.map(lambda row: layer(row, w), x[1:], batch_size=5),
    "map_over_weights": lambda x, w, n: lax.map(lambda v: x @ v, jnp.stack([w, -w, w.T, w * w])),
    "a_result_that_does_not_vary": lambda x, w, n: lax.map(lambda row: (row @ w, w[n]), x),
    "constant_results": lambda x, w, n: lax.map(lambda r: (r @ w, 1.5, np.int8(3), True), x),
    "starts_from_a_range": over_starts(lambda n: jnp.arange(0, 24, 4)),
    "starts_from_numpy": over_starts(lambda n: np.arange(3, 19, 4)),
    "starts_from_the_end": over_starts(lambda n: jnp.arange(-16, 0, 4)),
    "starts_in_reverse": over_starts(lambda n: jnp.arange(6) * 4, reverse=True),
    "counted": counted(lambda i, out, x, w, n: put(out, layer(rows(x, i * 4), w), i * 4), 1, 5),
    "columns": counted(lambda i, out, x, w, n: put(out, x @ rows(w, i, 1, 1), i + 2, 1)),
    "indexed": counted(lambda i, out, x, w, n: out.at[i + 7].set(layer(x[i], w))),
    "indexed_columns": counted(lambda i, out, x, w, n: out.at[:, i].set(x @ w[i])),
    "under_vmap": lambda x, w, n: jax.vmap(MAPS["indexed"], (0, None, None))(
        jnp.stack([x, -x]), w, n
    ),
    "in_a_corner": counted(in_a_corner),
    "downwards": downwards,
    "a_counter_from_data": counting(lambda n: n, lambda count: count + 3),
    "a_counter_in_reverse": counting(lambda n: n, lambda count: count - 3, reverse=True),
    "a_counter_that_wraps": counting(lambda n: jnp.int8(100), lambda count: count + 50),
}
OTHERS = {
    "two_chunks": in_chunks(2),
    "overlapping": over_starts(lambda n: jnp.arange(0, 18, 3)),
    "with_gaps": over_starts(lambda n: jnp.arange(0, 20, 5)),
    "clamped": over_starts(lambda n: jnp.arange(2, 24, 4)),
    "shuffled": over_starts(lambda n: np.array([0, 8, 4, 12])),
    "starts_from_data": over_starts(lambda n: jnp.arange(0, 16, 4) + n),
    "recurrent": counted(lambda i, out, x, w, n: put(out, rows(out, 4 * i - 4) @ w, 4 * i)),
    "one_place": counted(lambda i, out, x, w, n: put(out, rows(x, 4 * i) @ w, n)),
    "diagonal": counted(lambda i, out, x, w, n: out.at[i, i].set(x[i] @ w[0])),
    "part_of_a_row": counted(lambda i, out, x, w, n: out.at[i, 2:].set(x[i] @ w[:, 2:])),
    "added": counted(lambda i, out, x, w, n: out.at[i].add(x[i] @ w)),
    "applied": applying,
    "dropped": counted(lambda i, out, x, w, n: out.at[i + 20].set(x[i] @ w)),
    "doubling": counting(lambda n: n, lambda count: count + count),
    "a_float_counter": counting(lambda n: 0.1, lambda count: count + 0.1),
    "summing": summing,
    "keeping_each_state": keeping_each_state,
    "branching": lambda x, w, n: lax.map(lambda r: lax.cond(r[0] > 0, jnp.abs, jnp.sin, r @ w), x),
    "a_ref": with_a_ref,
    "random": with_a_key,
    "printing": lambda x, w, n: lax.map(lambda r: (jax.debug.print(""), r @ w)[1], x),
}


def merged(fn, *args):
    graph = Graph(jax.make_jaxpr(fn)(*args))
    return graph, [x.why for x in short_steps.merge_short_steps(graph, transparent_body, H100)]


def loops(graph):
    return [op.params["length"] for op in graph.ops if op.name == "scan"]


@pytest.mark.parametrize("in_pairs", [False, True])
@pytest.mark.parametrize("fn", MAPS.values(), ids=MAPS)
def test_merged_steps_give_the_same_results(fn, in_pairs, monkeypatch):
    if in_pairs:
        monkeypatch.setattr(short_steps, "_steps_at_once", lambda *_: 2)
    *args, _ = harness.arrays(SPECS)
    graph, reasons = merged(fn, *args, np.int32(0))
    assert len(reasons) == 1 and len(loops(graph)) == in_pairs

    @jax.jit
    def run(*arrays):
        return evaluate(graph.ops, dict(zip(graph.inputs, arrays, strict=True)), graph.outputs)

    for n in np.int32([0, 1]):
        harness.assert_same(run(*args, n), jax.tree.leaves(jax.jit(fn)(*args, n)))


@pytest.mark.parametrize("name", ["starts_from_numpy", "indexed", "in_a_corner", "downwards"])
def test_with_64_bit_counters(name, monkeypatch):
    with jax.enable_x64():
        test_merged_steps_give_the_same_results(MAPS[name], True, monkeypatch)


@pytest.mark.parametrize("fn", OTHERS.values(), ids=OTHERS)
def test_other_loops_stay(fn):
    graph, reasons = merged(fn, *harness.arrays(SPECS))
    assert not reasons and len(loops(graph)) == 1


@pytest.mark.parametrize(
    ("steps", "rows", "left"),
    [(64, 128, []), (4096, 128, [8]), (4099, 128, [4099]), (4, 8192, [4])],
    ids=["all", "as_many_as_fit", "no_divisor", "long_steps"],
)
def test_only_short_steps_merge_and_only_within_a_bound_on_memory(steps, rows, left):
    def fn(x, w):
        return lax.map(lambda tile: (tile @ w).max(-1), x)

    shapes = (steps, rows, 512), (512, 2048)
    graph, _ = merged(fn, *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    assert loops(graph) == left
