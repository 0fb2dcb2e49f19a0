"""Reductions of a product that never reaches memory, and reductions that feed one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from pallas_kernels import backends
from tests.support import h100, harness
from tests.support.harness import Case, arrays, check, each, on_each_backend

BF16, F32 = jnp.bfloat16, jnp.float32
KINDS = (jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin)
ALL = "reduce_sum reduce_max reduce_min argmax argmin"
# Several tiles along each axis, the last ones partial.
_TILE = {"block_m": 64, "block_n": 64}
SMALL_TILES = {"mosaic": {**_TILE, "pingpong": True}, "triton": _TILE}


def dot(x, w):
    return jnp.matmul(x, w, preferred_element_type=F32)


def assert_product_not_stored(kernel):
    gemm = kernel.gemm
    assert all(result.array.size < gemm.b * gemm.m * gemm.n for result in gemm.results), str(kernel)


def tiled(fn, *specs, backend, **plan):
    outcome = check(fn, *specs, backend=backend, config=SMALL_TILES[backend], **plan)
    assert_product_not_stored(outcome.kernel)
    return outcome.result


VIEWS = {
    "n": (lambda y: y, 1),
    "m": (lambda y: y, 0),
    "both": (lambda y: y, None),
    "minor_part_of_n": (lambda y: y.reshape(-1, 3, 48), 2),
    "major_part_of_n": (lambda y: y.reshape(-1, 3, 48), 1),
    "runs_that_tiles_cut": (lambda y: y.reshape(-1, 4, 36), 2),
    "part_of_m": (lambda y: y.reshape(15, 5, -1), 1),
}


@on_each_backend
@pytest.mark.parametrize("view, axis", VIEWS.values(), ids=VIEWS)
def test_every_kind_over_each_axis_with_ties(backend, view, axis):
    def fn(x, w, bias):
        y = view(jnp.abs(dot(x, w) + bias))
        return [kind(y, axis) for kind in KINDS]

    args = arrays("bf16[75,24]~1 bf16[24,144]~1 f32[144]~1")
    result = tiled(fn, *args, backend=backend, absorbs=f"abs {ALL}")
    harness.assert_same(result, harness.on_cpu(fn, *args))


@on_each_backend
def test_padding_enters_no_reduction(backend):
    """A padded element of the product is 0, which is beyond all the real ones."""

    def fn(x, w):
        y = dot(x, w)
        return [(y.min(axis), (-y).argmax(axis), jnp.log(y).sum(axis)) for axis in (0, 1)]

    x, w = arrays("f16[67,20]<4 f16[20,131]<4")
    tiled(fn, x + 1, w + 1, backend=backend, absorbs="log reduce_min argmax reduce_sum")


@on_each_backend
def test_nan_and_infinities_give_what_jax_gives(backend):
    def fn(x, w, bias):
        y = dot(x, w) + bias
        return [kind(y, 1) for kind in KINDS], jax.nn.logsumexp(y, 1)

    x, w = arrays("bf16[9,16]~2 bf16[16,131]~2")
    bias = np.zeros((9, 131), F32)
    bias[0], bias[1], bias[2] = -np.inf, np.inf, np.nan
    bias[3, [70, 130]], bias[4, :128], bias[5, 64:] = np.nan, -np.inf, -np.inf
    bias[6, [5, 100]], bias[7, [3, 129]], bias[8, 130] = (np.inf, -np.inf), (np.inf, np.nan), 1e30
    exact, smooth = tiled(fn, x, w, bias, backend=backend, absorbs=f"{ALL} exp_sum", outside=None)
    want = harness.on_cpu(fn, x, w, bias)
    harness.assert_same((exact, smooth[[0, 1, 2, 3, 6, 7]]), (want[0], want[1][[0, 1, 2, 3, 6, 7]]))


OTHERS = {
    "mean": Case(
        lambda x, w: jnp.mean(jnp.square(x @ w), 1), "bf16[70,40] bf16[40,131]", outside=None
    ),
    "batched": Case(lambda x, w: dot(x, w).max((0, 2)), "f16[3,20,40] f16[3,40,70]"),
    "integers": Case(
        lambda x, w: jnp.dot(x, w, preferred_element_type=jnp.int32).sum(0), "s8[70,64] s8[64,131]"
    ),
    "logsumexp_over_m": Case(
        lambda x, w: jax.nn.logsumexp(dot(x, w) * 30, 0), "bf16[131,40] bf16[40,70]", outside=None
    ),
}


@on_each_backend
@each(OTHERS)
def test_other_reductions(backend, case):
    assert_product_not_stored(case.check(backend).kernel)


@on_each_backend
def test_the_product_is_stored_beside_its_statistics(backend):
    def fn(x, w):
        y = x @ w
        return y, y.astype(F32).sum(0), jnp.square(y.astype(F32)).sum(1), y.max(1)

    y, *_, top = check(
        fn, "bf16[70,40] bf16[40,136]", backend=backend, absorbs="reduce_sum reduce_max"
    ).result
    harness.assert_same(top, y.max(1))


def by_optax(logits, labels):
    return pytest.importorskip("optax").softmax_cross_entropy_with_integer_labels(logits, labels)


def by_hand(logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    return jnp.log(jnp.exp(shifted).sum(-1)) - shifted[jnp.arange(len(labels)), labels]


LOSSES = {
    "optax": by_optax,
    "by_hand": by_hand,
    "log_softmax": lambda y, labels: (
        -jnp.take_along_axis(jax.nn.log_softmax(y), labels[:, None], 1)
    ),
    "one_hot": lambda y, labels: (
        -(jax.nn.one_hot(labels, y.shape[1]) * jax.nn.log_softmax(y)).sum(1)
    ),
}


@on_each_backend
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_cross_entropy_needs_no_logits_in_memory(backend, loss):
    def fn(x, w, labels):
        return loss(dot(x, w), labels).mean()

    specs = "bf16[37,40] bf16[40,211] s32[37]<211"
    tiled(fn, specs, backend=backend, absorbs="exp_sum iota", outside=None, reads=range(3))


def loss_and_gradients(x, w, labels):
    return jax.value_and_grad(lambda x, w: by_optax(dot(x, w), labels).mean(), (0, 1))(x, w)


@on_each_backend
def test_the_gradient_of_cross_entropy(backend):
    specs = "bf16[37,264] bf16[264,211] s32[37]<211"  # Too wide for a chain.
    options = {"kernels": 3, "absorbs": "exp_sum iota", "outside": None, "reads": range(3)}
    kernels = check(loss_and_gradients, specs, backend=backend, **options).kernels
    assert sum(result.array.size == 37 * 211 for k in kernels for result in k.gemm.results) <= 1


@harness.cross_compiles
@pytest.mark.parametrize("backend", ["auto", "mosaic"])
def test_the_gradient_of_cross_entropy_stores_the_logits_at_most_once(backend):
    m, k, n = 8192, 1024, 32768
    specs = map(jax.ShapeDtypeStruct, [(m, k), (k, n), (m,)], [BF16, BF16, jnp.int32])
    compiled = h100.compile_for_h100(fusion.fuse(loss_and_gradients, backend=backend), *specs)
    assert h100.kernel_calls(compiled)
    logits = m * n * 4
    # Less than a bf16 copy more.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.25 * logits


def test_a_long_history_of_an_operand_leaves_room_for_the_epilogue():
    def fn(x, w, labels):
        for _ in range(6):
            x = sum(x * i for i in range(12))
        return jnp.sum(jnp.where(jnp.arange(64) == labels[:, None], x @ w.T, 0), 1)

    args = harness.arrays("f32[32,16] f32[64,16] s32[32]<64")
    (kernel,) = fusion.explain(fn, *args, backend="triton").fusions
    assert {"transpose", "iota", "eq"} <= set(kernel.absorbed)


@on_each_backend
def test_a_kernel_and_xla_round_a_value_that_both_compute_alike(backend):
    def centred(column, scale, w):
        x = jnp.broadcast_to(column * scale, (32, 64)).astype(F32)
        return (x - x.mean(-1, keepdims=True)).astype(BF16) @ w

    specs = "bf16[32,1] bf16[] bf16[64,16]"
    run = harness.run(centred, specs, backend=backend, absorbs="mul sub", outside=None, reads=[0])
    assert not run.result.any()


def mean_magnitude_norm(x, gain, w):
    wide = x.astype(F32)
    return (wide / jnp.mean(jnp.abs(wide), -1, keepdims=True) * gain).astype(x.dtype) @ w


def layer_norm(x, gain, w):
    centred = x - x.mean(-1, keepdims=True)
    return (centred / jnp.sqrt(x.var(-1, keepdims=True) + 1e-3) * gain) @ w


@on_each_backend
@pytest.mark.parametrize("fn", [mean_magnitude_norm, layer_norm])
def test_row_statistics_come_in_as_a_broadcast(backend, fn):
    specs = "bf16[70,128] bf16[128] bf16[128,48]"
    kernel = check(fn, specs, backend=backend, absorbs="mul", outside=None, reads=range(3)).kernel
    made = [
        x
        for x, argument in zip(kernel.gemm.inputs, kernel.arguments, strict=True)
        if argument is None
    ]
    assert made and all(array.size <= 70 for array in made)


@on_each_backend
def test_a_reduction_of_both_axes_leaves_no_partial_result_for_each_row(backend):
    def fn(x, w):
        return jnp.square(dot(x, w)).sum((1, 2))

    specs = "bf16[3,200,24]~2 bf16[3,24,136]~2"
    kernel = check(fn, specs, backend=backend, config=SMALL_TILES[backend]).kernel
    *_, partials = backends.build(kernel.gemm, kernel.config, kernel.device).arrays
    assert partials.size == 3 * {"mosaic": 13, "triton": 4}[backend] * 3
    if not harness.ON_GPU:
        fused = fusion.fuse(fn, backend=backend, strict=True)
        assert h100.backends(h100.compile_for_h100(fused, *arrays(specs))) == [backend]
