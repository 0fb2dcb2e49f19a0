"""A result that takes the buffer of an input which the kernel also reads."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fusion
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
