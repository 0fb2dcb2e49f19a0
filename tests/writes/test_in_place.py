"""A result that takes the buffer of an input which the kernel also reads."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import fusion
from analysis.grow import limits
from benchmarks.workloads import writes
from tests.support import h100, harness
from tests.support.harness import on_each_backend

F32 = jnp.float32


def run(fn, specs, donated, backend):
    """The inputs that each kernel overwrites, once the results are shown to be right."""
    args = harness.arrays(specs)
    report = fusion.explain(jax.jit(fn, donate_argnums=donated), *args, backend=backend)
    fused = fusion.fuse(fn, backend=backend, strict=True, interpret=not harness.ON_GPU)
    result = jax.jit(fused, donate_argnums=donated)(*map(jnp.array, args))
    harness.assert_right(fn, args, result)
    return [[kernel.arguments[x.base] for x in kernel.gemm.updates] for kernel in report.fusions]


def momentum(x, dy, w, m):
    m = 0.9 * m + jnp.dot(x.T, dy, preferred_element_type=F32)
    return w - 0.1 * m, m


STATE = "bf16[40,200] bf16[40,192] f32[200,192] f32[200,192]"
SQUARE = "bf16[136,136] bf16[136,136] bf16[136,136]"
CASES = {
    "optimiser": (momentum, STATE, (2, 3), {2, 3}),
    "crossed results": (lambda *xs: momentum(*xs)[::-1], STATE, (2, 3), {2, 3}),
    "one of two": (momentum, STATE, (3,), {3}),
    "nothing donated": (momentum, STATE, (), set()),
    "residual": (lambda x, w, r: x @ w + r, SQUARE, (2,), {2}),
    "gated": (
        lambda x, w, r: jnp.multiply(*jnp.split(x @ w, 2, 1)) + r,
        "bf16[136,40] bf16[40,128] bf16[136,64]",
        (2,),
        {2},
    ),
    "also an operand": (lambda x, w, r: r @ w + r + x, SQUARE, (2,), set()),
    "read elsewhere": (lambda x, w, r: x @ w + r + r.T, SQUARE, (2,), set()),
    "reduced too": (lambda x, w, r: (x @ w + r, (x @ w * r).max(1)), SQUARE, (2,), None),
}


@on_each_backend
@pytest.mark.parametrize(("fn", "specs", "donated", "taken"), CASES.values(), ids=CASES)
def test_a_donated_input_is_overwritten_only_where_it_is_read(fn, specs, donated, taken, backend):
    overwritten = run(fn, specs, donated, backend)
    assert overwritten and taken in (None, set(overwritten[0]))


def accumulated(xs, dys):
    def step(total, pair):
        return total + jnp.dot(pair[0].T, pair[1], preferred_element_type=F32), None

    return lax.scan(step, jnp.zeros((xs.shape[2], dys.shape[2])), (xs, dys))[0]


def repeated(x, w):
    def body(state):
        return state[0] + 1, jnp.tanh(state[1] + x @ w * state[0].astype(x.dtype))

    return lax.while_loop(lambda state: state[0] < 3, body, (0, x))


@on_each_backend
@pytest.mark.parametrize(
    ("fn", "specs"),
    [(accumulated, "bf16[3,40,72] bf16[3,40,64]"), (repeated, "bf16[72,64] bf16[64,64]")],
)
def test_a_carry_is_updated_in_place(fn, specs, backend):
    assert [len(each) for each in run(fn, specs, (), backend)] == [1]


@harness.cross_compiles
@on_each_backend
def test_an_optimiser_step_copies_nothing(backend):
    workload = writes.WORKLOADS["adam_update"]
    fused = fusion.fuse(workload.fn, backend=backend, strict=True)
    compiled = h100.compile_for_h100(fused, *jax.eval_shape(workload.args), donated=(2, 3, 4))
    assert h100.backends(compiled) == [backend]
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20
    assert " copy(" not in compiled.as_text()


def train(optimiser, weights, state, x):
    def loss(weights):
        y = functools.reduce(lambda h, w: jnp.tanh(h @ w.astype(h.dtype)), weights, x)
        return jnp.square(y.astype(F32)).mean()

    updates, state = optimiser.update(jax.grad(loss)(weights), state, weights)
    return optax.apply_updates(weights, updates), state


SCHEDULE = optax.warmup_cosine_decay_schedule(0.1, 0.2, 10, 100)
OPTIMISERS = {"adamw": optax.adamw(SCHEDULE), "momentum": optax.sgd(0.1, 0.9, nesterov=True)}


@pytest.mark.parametrize("optimiser", OPTIMISERS.values(), ids=OPTIMISERS)
def test_each_update_of_a_deep_model_follows_its_own_gradient(optimiser):
    weights = [jax.ShapeDtypeStruct((64, 64), F32)] * 40
    args = weights, jax.eval_shape(optimiser.init, weights), *harness.arrays("bf16[72,64]")
    step = jax.jit(functools.partial(train, optimiser), donate_argnums=(0, 1))
    report = fusion.explain(step, *args, backend="triton")
    updated = [kernel.arguments[x.base] for kernel in report.fusions for x in kernel.gemm.updates]
    assert set(updated) >= set(range(len(weights)))


@harness.cross_compiles
def test_a_weight_is_not_copied_for_the_other_product_that_reads_it():
    optimiser, (x, *weights) = optax.sgd(0.1), [jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)] * 4
    step = fusion.fuse(functools.partial(train, optimiser), backend="mosaic")
    compiled = h100.compile_for_h100(step, weights, optimiser.init(weights), x, donated=0)
    assert sum("output_to_operand_aliasing" in x for x in h100.kernel_calls(compiled)) == 3
    assert " copy(" not in compiled.as_text()


def test_updates_that_are_moved_up_are_right(monkeypatch):
    monkeypatch.setattr(limits, "LOOKAHEAD", 24)
    optimiser, (x, *weights) = (
        OPTIMISERS["momentum"],
        harness.arrays("f32[40,32] " + "f32[32,32] " * 4),
    )
    weights = [w / 8 for w in weights]
    step, args = functools.partial(train, optimiser), (weights, optimiser.init(weights), x)
    fused = fusion.fuse(step, backend="triton", strict=True, interpret=not harness.ON_GPU)
    result = jax.jit(fused, donate_argnums=(0, 1))(*jax.tree.map(jnp.array, args))
    harness.assert_right(step, args, result)
