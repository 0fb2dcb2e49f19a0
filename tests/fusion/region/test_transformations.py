"""`fuse` inside and outside each of JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, io_callback
from jax.experimental import pallas as pl

import fusion
from benchmarks.workloads import WORKLOADS
from tests.support import h100
from tests.support.fusing import check, integers, kernels
from tests.support.harness import assert_same

X, W, STACK = integers(8, 16), integers(16, 16), integers(3, 16, 16)
POLICIES = jax.checkpoint_policies


def layer(x, w):
    return jax.nn.relu((x + x[:1]) @ w)


def loss(x, w):
    return jnp.sum(checkpoint_name(layer(x, w), "hidden") * x)


def remat_grad(policy):
    return lambda f: jax.grad(jax.checkpoint(f, policy=policy), (0, 1))


TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(f, (0, 1)),
    "value_and_grad": jax.value_and_grad,
    "vjp": lambda f: lambda x, w: jax.vjp(f, x, w)[1](2.0),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w.T)),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x, w.T),
    "hessian": lambda f: lambda x, w: jax.hessian(f)(x[:2], w),
    "grad_of_grad": lambda f: jax.grad(lambda x, w: jnp.sum(jax.grad(f)(x, w) * x), 1),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (None, 1))(x, jnp.stack([w, w.T], 1)),
    "vmap_of_grad": lambda f: lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(x[:, None], w),
    "checkpoint": remat_grad(None),
    "checkpoint_dots": remat_grad(POLICIES.dots_saveable),
    "checkpoint_names": remat_grad(POLICIES.save_only_these_names("hidden")),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_fuse_composes_on_either_side(fuse, transform):
    assert check(transform(fuse(loss)), transform(loss), X, W)
    assert check(fuse(transform(loss)), transform(loss), X, W)


def test_transformations_need_no_outer_jit(fuse):
    assert_same(jax.value_and_grad(fuse(loss))(X, W), jax.value_and_grad(loss)(X, W))
    assert_same(jax.vmap(fuse(layer), (None, 0))(X, STACK), jax.vmap(layer, (None, 0))(X, STACK))


def test_fuse_of_fuse_is_one_region(fuse):
    inner = fuse(jnp.dot)
    assert len(check(fuse(lambda x, w: jax.nn.relu(inner(x + x[:1], w))), layer, X, W)) == 1


def test_an_inner_fuse_keeps_its_own_options(fuse):
    outer = fusion.fuse(lambda x, w: fuse(layer)(x, w) + 1)
    assert len(check(outer, lambda x, w: layer(x, w) + 1, X, W)) == 1


def test_closed_over_tracers_are_differentiated(fuse):
    assert check(
        jax.grad(lambda w: fuse(lambda x: loss(x, w))(X)), jax.grad(lambda w: loss(X, w)), W
    )


def test_no_gradient_is_computed_that_nobody_asked_for(fuse):
    def backward(argnums):
        return jax.jit(jax.grad(fuse(lambda x, w: jnp.sum(x @ w * X)), argnums)).lower(X, W)

    assert [len(kernels(backward(argnums))) for argnums in (0, 1, (0, 1))] == [1, 1, 2]


# Residuals.


def saved(fn, *args):
    """The type of each array that the backward pass keeps, other than the arguments."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.tree.leaves(jax.vjp(fn, *args)[1]))(*args)
    kept = [v for v in jaxpr.outvars if v.aval.shape and v not in jaxpr.invars]
    return sorted(v.aval.str_short(short_dtypes=True) for v in kept)


@pytest.mark.parametrize(
    ("name", "count"), [("joiner", 0), ("int4_batch", 0), ("adaln", 1), ("swiglu", 2)]
)
def test_a_region_saves_nothing_larger_than_a_product(fuse, name, count):
    workload = WORKLOADS[name]
    args = jax.eval_shape(lambda: workload.args("small"))
    assert len(saved(fuse(workload.fn), *args)) <= count < len(saved(workload.fn, *args))


def test_dropout_saves_its_mask_and_not_its_random_bits(fuse):
    def dropped(x, w):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0) @ w

    assert saved(fuse(dropped), X, W) == ["bool[8,16]"]
    gradient = TRANSFORMATIONS["grad"]
    check(
        gradient(lambda x, w: fuse(dropped)(x, w).sum()),
        gradient(lambda x, w: dropped(x, w).sum()),
        X,
        W,
    )


def test_a_scan_does_not_save_its_dequantised_weights(fuse):
    def model(x, scales):
        def step(x, layer):
            return x @ (layer[0].astype(x.dtype) * layer[1]), None

        return lax.scan(step, x, (quantised, scales))[0].sum()

    quantised, scales = STACK.astype(jnp.int8), integers(3, 16)
    assert "f32[3,16,16]" in saved(model, X, scales)
    assert "f32[3,16,16]" not in saved(fuse(model), X, scales)
    check(jax.grad(fuse(model), (0, 1)), jax.grad(model, (0, 1)), X, scales)


@pytest.mark.parametrize(
    "policy", [None, POLICIES.dots_saveable, POLICIES.save_only_these_names("wide")]
)
def test_a_checkpoint_saves_what_its_policy_says(fuse, policy):
    def block(x, w):
        return jnp.sin(checkpoint_name(x[:, None] + x, "wide") @ w)

    expected = saved(jax.checkpoint(block, policy=policy), X, W)
    assert saved(fuse(jax.checkpoint(block, policy=policy)), X, W) == expected
    assert saved(jax.checkpoint(fuse(block), policy=policy), X, W) == expected


def wide_loss(x, w, through=lambda y: y):
    """Its product is larger than its gradient."""
    return jnp.sum(through(x @ w) ** 2)


TALL, FLAT = integers(32, 4), integers(4, 32)


@pytest.mark.parametrize("scale", [1.0, 0.0, -3.0])
def test_a_loss_keeps_its_gradient_for_any_cotangent(fuse, scale):
    def pulled(f):
        return lambda x, w, scale: jax.vjp(f, x, w)[1](scale)

    assert saved(fuse(wide_loss), TALL, FLAT) == ["f32[32,4]", "f32[4,32]"]
    check(pulled(fuse(wide_loss)), pulled(wide_loss), TALL, FLAT, jnp.float32(scale))


def in_a_scan(layer):
    return lambda y: lax.scan(lambda y, _: (layer(y), None), y, length=2)[0]


@pytest.mark.parametrize(
    "wrap", [jax.checkpoint, in_a_scan, lambda f: in_a_scan(jax.checkpoint(f))]
)
def test_a_loss_keeps_its_gradient_across_layers_unless_one_clips(fuse, wrap):
    def loss(layer):
        return lambda x, w: wide_loss(x, w, wrap(layer))

    def pulled(f):
        return lambda x, w: jax.vjp(f, x, w)[1](4.0)

    assert saved(fuse(loss(jnp.abs)), TALL, FLAT) == ["f32[32,4]", "f32[4,32]"]
    for layer in (jnp.abs, clipped):
        check(pulled(fuse(loss(layer))), pulled(loss(layer)), TALL, FLAT)


@pytest.mark.parametrize("transform", ["grad_of_grad", "vmap_of_grad", "checkpoint", "hessian"])
def test_a_loss_that_keeps_its_gradient_composes(fuse, transform):
    def run(f):
        return lambda x, w: TRANSFORMATIONS[transform](lambda x, w: f(jnp.tile(x, (8, 1)), w))(x, w)

    check(run(fuse(wide_loss)), run(wide_loss), TALL, FLAT)


def test_a_loss_over_scanned_attention_stacks_no_scores():
    def layer(x, w):
        return jax.nn.softmax((x @ w) @ x.T) @ x, None

    def loss(x, ws, head):
        return jax.nn.logsumexp(lax.scan(layer, x, ws)[0] @ head, 1).mean()

    args = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(512, 32), (3, 32, 32), (32, 768)]]
    step = jax.grad(fusion.fuse(loss, backend="triton", interpret=True), (1, 2))
    assert "3,512,512" not in str(jax.make_jaxpr(step)(*args))


@jax.custom_vjp
def clipped(y):
    return y


clipped.defvjp(lambda y: (y, None), lambda _, g: (jnp.clip(g, -1, 1),))


@pytest.mark.parametrize(
    "through, scale",
    [(clipped, 4.0), (lambda y: y.astype("float16").astype("float32") * 2**-14, 2.0**28)],
    ids=["a rule that clips", "a scale that keeps f16 in range"],
)
def test_a_cotangent_does_not_cross_what_depends_on_its_size(fuse, through, scale):
    def scaled(wrap):
        return jax.grad(lambda x, w: scale * wrap(lambda x, w: wide_loss(x, w, through))(x, w))

    assert np.any(scaled(jax.jit)(TALL, FLAT))
    check(scaled(fuse), scaled(jax.jit), TALL, FLAT)


@pytest.mark.parametrize(("name", "most"), [("joiner", 1600), ("int4_batch", 462), ("swiglu", 176)])
@pytest.mark.slow
def test_grad_of_fuse_needs_as_little_memory_as_fuse_of_grad(name, most):
    workload = WORKLOADS[name]
    args = jax.eval_shape(workload.args)
    floats = tuple(i for i, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.floating))

    def loss(*args):
        return jnp.sum(jnp.square(workload.fn(*args).astype(jnp.float32)))

    programs = [
        h100.compile_for_h100(fn, *args)
        for fn in (jax.grad(fusion.fuse(loss), floats), fusion.fuse(jax.grad(loss, floats)))
    ]
    assert all(map(h100.kernel_calls, programs))
    outside, inside = (p.memory_analysis().temp_size_in_bytes / 2**20 for p in programs)
    print(f"{name}: grad(fuse) {outside:.0f} MiB, fuse(grad) {inside:.0f} MiB")
    assert outside <= 1.1 * min(inside, most)


# Users' derivative rules. Each is wrong on purpose, so that ignoring it shows.


@jax.custom_jvp
def steep(x):
    return 2 * x


steep.defjvp(lambda x, t: (steep(x[0]), steep(x[0]) * t[0]))


@jax.custom_vjp
def flipped(x, w):
    return x @ w


flipped.defvjp(lambda x, w: (x @ w, (steep(x), w)), lambda kept, g: (-g @ kept[1].T, kept[0].T @ g))


@pytest.mark.parametrize("order", ["grad", "grad_of_grad"])
@pytest.mark.parametrize("rule", [lambda x, w: steep(x) @ w, flipped], ids=["jvp", "vjp"])
def test_custom_derivatives_are_kept(fuse, rule, order):
    def total(x, w):
        return jnp.sum(rule(x, w) * x)

    def second(f):
        return jax.grad(lambda x, w: jnp.sum(jax.grad(f, 1)(x, w) * w))

    transform = TRANSFORMATIONS["grad"] if order == "grad" else second
    assert check(transform(fuse(total)), transform(total), X, W)


# Control flow.


def scanned(x, stack, **options):
    return lax.scan(lambda x, w: (jnp.clip(x @ w.T, -2, 2), x[0]), x, stack, **options)


CONTROL_FLOW = {
    "scan": scanned,
    "reverse_unrolled_scan": lambda x, s: scanned(x, s, reverse=True, unroll=2),
    "while": lambda x, s: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], s[c[0]])), (0, x)
    ),
    "cond": lambda x, s: lax.cond(x[0, 0] > 0, layer, lambda x, w: x @ w.T, x, s[0]),
    "checkpoint": lambda x, s: jax.checkpoint(layer)(x, s[0]),
    "nested": lambda x, s: lax.map(lambda x: jax.checkpoint(scanned)(x, s), jnp.stack([x, -x])),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_bodies_are_fused(fuse, name):
    fn = CONTROL_FLOW[name]
    assert check(fuse(fn), fn, X, STACK)
    report = fusion.explain(fn, X, STACK, backend="triton")
    assert len(report.fusions) == (2 if name == "cond" else 1)


@pytest.mark.parametrize("name", ["scan", "cond", "nested"])
def test_backward_bodies_are_fused(fuse, name):
    def total(x, stack):
        return sum(y.sum() for y in jax.tree.leaves(CONTROL_FLOW[name](x, stack)))

    assert check(jax.grad(fuse(total), (0, 1)), jax.grad(total, (0, 1)), X, STACK)


def test_a_scanned_layer_reads_its_weights_in_the_stack(fuse):
    (planned,) = fusion.explain(scanned, X, STACK, backend="triton").fusions
    assert "dynamic_slice" in planned.absorbed
    assert "test_transformations.py" in planned.source
    assert STACK.shape in [array.shape for array in planned.gemm.inputs]
    assert "dynamic_slice" in jax.jit(scanned).lower(X, STACK).as_text()
    assert not re.search(
        r"dynamic_slice.*3x16x16", jax.jit(fuse(scanned)).lower(X, STACK).as_text()
    )


def rematerialised(x, stack, **options):
    layer = jax.checkpoint(lambda x, w: (jnp.clip(x @ w, -2, 2), None))
    return jax.grad(lambda stack: lax.scan(layer, x, stack, **options)[0].sum())(stack)


def accumulated(x, stack):
    layer = jax.checkpoint(lambda x, w: jnp.clip(jnp.clip(x @ w, -2, 2) @ w, -2, 2))
    return lax.map(jax.grad(lambda w: jnp.square(layer(x, w)).sum()), stack)


@pytest.mark.parametrize(
    ("fn", "is_kept"),
    [
        (rematerialised, False),
        (functools.partial(rematerialised, unroll=True), True),
        (accumulated, True),
    ],
    ids=["passes apart", "unrolled", "passes together"],
)
def test_a_checkpoint_keeps_its_barrier_only_where_xla_could_merge_the_passes(fn, is_kept, fuse):
    args = integers(16, 32), integers(3, 32, 32)
    check(fuse(fn), fn, *args)
    text = jax.jit(fuse(fn)).lower(*args).as_text()
    assert bool(re.search(r"\.(dynamic_)?slice .*3x32x32", text)) == is_kept


def test_an_epilogue_reads_its_slice_in_the_stack(fuse):
    def recurrent(h, xs, w):
        return lax.scan(lambda h, x: (jnp.sign(h @ w + x), None), h, xs)[0]

    args = X, integers(3, *X.shape), STACK[0]
    assert check(fuse(recurrent), recurrent, *args)
    (planned,) = fusion.explain(recurrent, *args, backend="triton").fusions
    assert (3, *X.shape) in [array.shape for array in planned.gemm.inputs]


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"unroll": 2}], ids=str)
def test_a_scanned_layer_writes_its_results_in_their_stacks(fuse, options):
    def layers(x, stack):
        def layer(x, w):
            y = jnp.sign(x @ w)
            return y, (y, 1.5, y.sum(), y.astype(jnp.int32), x)

        return lax.scan(layer, x, stack, **options)

    assert check(fuse(layers), layers, X, STACK)
    (planned,) = fusion.explain(layers, X, STACK, backend="triton").fusions
    assert "dynamic_update_slice" in planned.absorbed


def test_equal_layers_in_checkpoints_share_their_kernels(fuse, monkeypatch):
    def model(x, *weights):
        for w in weights:
            x = jax.checkpoint(lambda x, w: jnp.sin(x @ w))(x, w)
        return x.sum()

    def built(depth):
        calls, build = [], fusion.lowering.backends.build
        with monkeypatch.context() as patch:
            patch.setattr(
                fusion.lowering.backends, "build", lambda *a: calls.append(a) or build(*a)
            )
            jax.jit(fuse(jax.grad(model))).lower(X, *[W] * depth)
        return len(calls)

    assert 0 < built(3) == built(6)


# What is not a product passes through.


def test_random_keys_pass_through(fuse):
    def noisy(key, x, w):
        key, used = jax.random.split(key)
        return jax.random.key_data(key), (x * jax.random.bernoulli(used, 0.5, x.shape)) @ w

    assert check(fuse(noisy), noisy, jax.random.key(0), X, W)


def test_effects_keep_their_order(fuse, capsys):
    def chatty(x, stack):
        def step(x, w):
            jax.debug.print("before {}", x.sum(), ordered=True)
            x = x @ w
            io_callback(lambda total: print("after", total), None, x.sum(), ordered=True)
            return x + 1, None

        jax.debug.print("start", ordered=True)
        x = lax.scan(step, x, stack[:2])[0] @ stack[2]
        jax.debug.print("end {}", x.sum(), ordered=True)

    printed = []
    for fn in (chatty, fuse(chatty)):
        jax.jit(fn)(X, STACK)
        jax.effects_barrier()
        printed.append(capsys.readouterr().out.splitlines())
    assert printed[0] == printed[1] and len(printed[0]) == 6


def test_refs_are_read_and_written_in_order(fuse):
    def update(ref, x, stack):
        y = x @ ref[...]
        ref[...] = stack[0]

        def step(_, w):
            ref[:8] += x @ w
            return None, ref[0]

        return y, x @ ref[...], lax.scan(step, None, stack)[1]

    fused, plain = jax.new_ref(W), jax.new_ref(W)
    assert_same(fuse(update)(fused, X, STACK), jax.jit(update)(plain, X, STACK))
    assert_same(fused[...], plain[...])
    (planned, *_) = fusion.explain(update, fused, X, STACK, backend="triton").fusions
    assert planned.gemm.m == 8


def test_a_local_ref_is_differentiated(fuse):
    def total(x, w):
        ref = jax.new_ref(x)
        ref[...] = ref[...] @ w
        return jnp.sum(ref[...] * x)

    assert check(jax.grad(fuse(total), (0, 1)), jax.grad(total, (0, 1)), X, W)


def test_other_pallas_calls_and_callbacks_pass_through(fuse):
    def double(source, target):
        target[...] = 2 * source[...]

    def fn(x, w):
        x = pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x @ w)
        return jax.pure_callback(np.sign, x, x) @ w

    assert check(fuse(fn), fn, X, W)


def test_checkify_sees_inside_a_region(fuse):
    def fn(x, w, row):
        checkify.check(row >= 0, "row {} is negative", row)
        return (x @ w)[row]

    errors = checkify.user_checks | checkify.index_checks
    checked = jax.jit(checkify.checkify(fuse(fn), errors))
    error, result = checked(X, W, jnp.int32(1))
    assert error.get() is None
    assert_same(result, (X @ W)[1])
    assert "row -1 is negative" in checked(X, W, jnp.int32(-1))[0].get()
    assert "out-of-bounds" in checked(X, W, jnp.int32(8))[0].get()
    assert kernels(checked.lower(X, W, jnp.int32(1)))
