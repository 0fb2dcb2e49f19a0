"""The split functions against NumPy."""

from functools import partial
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from pallas_kernels.triton import launch, split_copy
from tests.support import h100


def numbered(shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def assert_same_pieces(actual, expected):
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got), want, strict=True)


def primitives(fn, *args):
    return [eqn.primitive.name for eqn in jax.make_jaxpr(fn)(*args).eqns]


@pytest.mark.parametrize(
    ("shape", "cuts"),
    [
        ((4, 6, 8), 2),
        ((8, 4, 12), 4),
        ((12, 8, 16), 4),
        ((16, 16, 8), 2),
        ((20, 10, 15), 5),
        ((4, 6, 8), [2]),
        ((4, 6, 8), [4]),
        ((6, 8, 10), [2, 6]),
        ((8, 4, 12), [3, 6, 9]),
        ((10, 5, 15), [5, 10]),
        ((4, 6, 8, 3), 2),
        ((8, 4, 12, 5), 4),
        ((6, 8, 10, 7), [2, 6]),
        ((10, 5, 15, 3), [5, 10]),
    ],
)
def test_dsplit(shape, cuts):
    x = numbered(shape)
    assert_same_pieces(fusion.dsplit(x, cuts), np.dsplit(x, cuts))


@pytest.mark.parametrize(
    ("cuts", "depths"),
    [
        ([], [8]),
        ([-2], [6, 2]),
        ([-20], [0, 8]),
        ([3, 20], [3, 5, 0]),
        ([6, 2], [6, 0, 6]),
        ([2**40], [8, 0]),
        ((3, np.int8(5)), [3, 2, 3]),
        (np.int64(2), [4, 4]),
        (np.array(4), [2, 2, 2, 2]),
        (np.array([2], np.uint8), [2, 6]),
        (jnp.array([1, 7]), [1, 6, 1]),
        ([jnp.int32(1)], [1, 7]),
        (range(2, 8, 3), [2, 3, 3]),
    ],
)
def test_dsplit_reads_indices_as_numpy_does(cuts, depths):
    pieces = jax.eval_shape(lambda x: fusion.dsplit(x, cuts), numbered((2, 3, 8)))
    assert [piece.shape[2] for piece in pieces] == depths


@pytest.mark.parametrize("seed", range(12))
def test_every_function_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([0, 1, 2, 3, 4, 6], rng.integers(1, 5), p=[0.05, *[0.19] * 5]))
    dtypes = [np.float32, jnp.bfloat16, np.int8, bool, np.complex64, jnp.int4]
    x = numbered(shape, dtypes[seed % len(dtypes)])
    axis = int(rng.integers(-x.ndim, x.ndim))
    indices = rng.integers(-8, 9, rng.integers(0, 4)).tolist()
    count = int(rng.integers(1, 8))
    divisor = int(np.gcd(12 if seed % 2 else 2, shape[axis]))
    sizes = rng.multinomial(shape[axis], [0.25] * 4)
    by_sizes = np.split(x, np.cumsum(sizes)[:-1], axis)
    cases = [
        (lambda x: fusion.split(x, indices, axis), np.split(x, indices, axis)),
        (lambda x: fusion.split(x, divisor, axis), np.split(x, divisor, axis)),
        (lambda x: fusion.tensor_split(x, count, axis), np.array_split(x, count, axis)),
        (lambda x: fusion.tensor_split(x, indices, axis), np.array_split(x, indices, axis)),
        (lambda x: fusion.split_with_sizes(x, sizes, axis), by_sizes),
        (lambda x: fusion.split_with_sizes_copy(x, sizes, axis), by_sizes),
        (lambda x: fusion.hsplit(x, indices), np.hsplit(x, indices)),
    ]
    if x.ndim >= 2:
        cases.append((lambda x: fusion.vsplit(x, indices), np.vsplit(x, indices)))
    if x.ndim >= 3:
        cases.append((lambda x: fusion.dsplit(x, indices), np.dsplit(x, indices)))
    results = jax.jit(lambda x: [fn(x) for fn, _ in cases])(x)
    for result, (_, expected) in zip(results, cases, strict=True):
        assert_same_pieces(result, expected)


def test_random_keys_split():
    keys = jax.random.split(jax.random.key(0), 5)
    for split in (fusion.split_with_sizes, fusion.split_with_sizes_copy):
        assert (split(keys, [2, 0, 3])[2] == keys[2:]).all()


def test_an_empty_piece_at_the_seam_of_a_concatenation():
    def joined(split):
        parts = [numbered((2, 3)), numbered((2, 0)), numbered((2, 1))]
        return jax.jit(lambda: split(jnp.concatenate(parts, 1), [3, 3], 1))()

    assert [piece.shape[1] for piece in joined(fusion.split)] == [3, 0, 1]
    # Once JAX compiles this, `fusion.compat.slice_in_dim` can go.
    with pytest.raises(ValueError, match="SmallVector"):
        joined(jnp.split)


SPLITS = {
    "tiling": (lambda x: fusion.split(x, [2, 2, 5], 1), [(0, 2), (2, 2), (2, 5), (5, 8)]),
    "overlapping": (lambda x: fusion.split(x, [6, 2], 1), [(0, 6), (6, 6), (2, 8)]),
    "unused piece": (lambda x: fusion.split(x, 2, 1)[1:], [(4, 8)]),
    "copy": (lambda x: fusion.split_with_sizes_copy(x, [3, 0, 5], 1), [(0, 3), (3, 3), (3, 8)]),
}


@pytest.mark.parametrize("name", SPLITS)
def test_transformations_agree_with_slicing(name):
    split, ranges = SPLITS[name]

    def transformed(fn, x, stack):
        def loss(x):
            return sum((i + 1) * jnp.sum(piece**3) for i, piece in enumerate(fn(x)))

        mapped = [jax.vmap(fn, dim)(jnp.moveaxis(stack, 0, dim)) for dim in range(3)]
        return jax.grad(loss)(x), jax.hessian(loss)(x), jax.jvp(fn, (x,), (x + 1,)), mapped

    def sliced(x):
        return [x[:, start:stop] for start, stop in ranges]

    args = numbered((2, 8)), numbered((3, 2, 8))
    actual, expected = (jax.jit(transformed, static_argnums=0)(fn, *args) for fn in (split, sliced))
    assert_same_pieces(jax.tree.leaves(actual), jax.tree.leaves(expected))


def test_a_split_is_one_equation_and_its_transpose_one_concatenation():
    x = numbered((2, 8))
    split = SPLITS["tiling"][0]
    assert primitives(split, x) == ["split_view"]
    assert primitives(SPLITS["copy"][0], x) == ["split_copy"]
    assert primitives(jax.linear_transpose(split, x), split(x)) == ["concatenate"]


def test_a_copy_of_the_whole_array_is_a_fresh_buffer():
    x = jnp.arange(4.0)
    (piece,) = fusion.split_with_sizes_copy(x, [4])
    assert piece.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()


@pytest.mark.parametrize(
    ("shape", "axis", "sizes", "dtype"),
    [
        ((64, 96), 0, [32, 32], np.float32),
        ((40000,), 0, [0, 1, 8191, 0, 16, 31792], np.int8),
        ((70, 1, 400), 2, [64, 8, 4, 2, 1, 321], jnp.bfloat16),
        ((3, 10, 6), 1, [1, 0, 4, 5], bool),
        ((5, 128), 1, [2] * 64, jnp.float8_e4m3fn),
        ((1100, 1000), 1, [996, 3, 1], np.uint32),  # Two bands, the second cut short.
        ((2, 1_100_000), 1, [4, 1_099_996], np.int32),  # A band for each row.
        ((0, 4), 1, [1, 3], np.float32),
    ],
)
def test_the_copy_kernel_interpreted(shape, axis, sizes, dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, (*shape, 4), np.uint8)
    x = bits[..., : np.dtype(dtype).itemsize].copy().view(dtype)[..., 0]
    ranges = tuple(pairwise(accumulate(sizes, initial=0)))
    copy = partial(split_copy.split_copy, axis=axis, ranges=ranges, capability=90, interpret=True)
    expected = np.split(x, np.cumsum(sizes)[:-1], axis)
    for got, want in zip(jax.jit(copy)(x), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert np.asarray(got).tobytes() == want.tobytes()


@pytest.mark.skipif(not launch.available(), reason="needs Triton")
def test_a_copy_is_one_launch_wherever_a_kernel_can_run():
    h100.devices()  # Lowering a Triton kernel needs the CUDA plugin.

    def copy(x):
        return fusion.split_with_sizes_copy(x, [8, 0, 3, x.shape[1] - 11], 1)

    def launches(fn, shape, dtype=np.float32, sharding=None):
        traced = jax.jit(fn).trace(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.custom_call")

    assert launches(copy, (2, 2**32), bool) == 1
    assert launches(copy, (4, 32), np.complex64) == 0
    mesh = jax.sharding.AbstractMesh((2,), ("rows",))
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    mapped = jax.shard_map(copy, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec)
    assert launches(copy, (4, 32), sharding=rows) == 0
    assert launches(mapped, (4, 32), sharding=rows) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fusion.dsplit(x, 2), ValueError, r"rank 3 .* \(4, 6\)"),
        (lambda x: fusion.vsplit(x[0], 2), ValueError, r"rank 2 .* \(6,\)"),
        (lambda x: fusion.hsplit(x[0, 0], 2), ValueError, r"rank 1 .* \(\)"),
        (lambda x: fusion.split(x, 0), ValueError, "positive .* got 0"),
        (lambda x: fusion.tensor_split(x, -3), ValueError, "positive .* got -3"),
        (lambda x: fusion.split(x, 4, 1), ValueError, "4 does not divide 6"),
        (lambda x: fusion.split(x, 2, 2), ValueError, r"axis 2, .* \(4, 6\)"),
        (lambda x: fusion.split(x, 2, 1.0), TypeError, "axis .* 1.0"),
        (lambda x: fusion.split(x, 2.0), TypeError, "integer .* 2.0"),
        (lambda x: fusion.split(x, True), TypeError, "integer .* True"),
        (lambda x: fusion.split(x, "2"), TypeError, "integer .* '2'"),
        (lambda x: fusion.split(x, [[1, 2]]), ValueError, r"\[\[1, 2\]\]"),
        (lambda x: fusion.split_with_sizes(x, [5, -1]), ValueError, r"negative.* \[5, -1\]"),
        (lambda x: fusion.split_with_sizes(x, [1, 2]), ValueError, r"to 4.* \[1, 2\] sum to 3"),
        (lambda x: fusion.split_with_sizes(x, 4), TypeError, "scalar 4"),
        (lambda x: fusion.split_with_sizes_copy(x, [1.5, 2.5]), TypeError, r"\[1.5, 2.5\]"),
        (lambda x: fusion.split_with_sizes_copy(x, jnp.ones(4)), TypeError, r"1\., 1\."),
        (lambda x: fusion.split(fusion.partition(x, [4]), 2, 1), TypeError, "r.map"),
        (lambda x: jax.jit(fusion.split)(x, 2), TypeError, "partition"),
        (lambda x: jax.jit(fusion.split_with_sizes)(x, [1, 3]), TypeError, "partition"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(numbered((4, 6)))
