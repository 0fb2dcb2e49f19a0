"""What `fuse` takes and returns, what it caches, and what it says about bad input."""

import collections
import dataclasses
import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from pallas_kernels.triton import launch
from tests.support import h100, harness
from tests.support.fusing import check, fuse, integers, kernels
from tests.support.harness import assert_same

X, W = integers(8, 16), integers(16, 16)


def layer(x, w):
    """One layer."""
    return jax.nn.relu(x @ w)


def lower_for(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,))


# Arguments and results.


def test_pytrees_keywords_and_constants():
    Pair = collections.namedtuple("Pair", "y nothing")

    def fn(params, *, x):
        return {"out": Pair((x @ params["w"][0]) @ np.asarray(W) + X, None), "same": x}

    expected = jax.jit(fn)({"w": [W]}, x=X)
    assert_same(fuse(fn)({"w": [W]}, x=np.asarray(X)), expected)
    assert_same(jax.jit(fuse(fn))({"w": [W]}, x=X), expected)


def test_other_leaves_reach_the_function_unchanged_and_may_be_returned():
    def fn(x, w, repeats, activation, label):
        for _ in range(repeats):
            x = activation(x @ w)
        return x, repeats, activation, label

    y, *rest = fuse(fn)(X, W, 2, jnp.sign, "a")
    assert rest == [2, jnp.sign, "a"] and type(rest[0]) is int
    assert_same(y, fn(X, W, 2, jnp.sign, "a")[0])


def test_equal_scalars_that_trace_differently_are_told_apart():
    fused = fuse(lambda x, w, s: (1 / (jnp.abs(x @ w) * s), repr(s)))
    for scale in (1, 1.0, True, 0.0, -0.0):
        assert fused(X, W, scale)[1] == repr(scale)


def test_an_unhashable_leaf_is_read_on_every_call():
    @dataclasses.dataclass
    class Settings:
        scale: float

    fused, settings = fuse(lambda x, w, s: x @ w * s.scale), Settings(2.0)
    assert_same(fused(X, W, settings), X @ W * 2)
    settings.scale = 3.0
    assert_same(fused(X, W, settings), X @ W * 3)


def test_weak_types_are_kept():
    def fn(x, w, scale):
        return x @ w * scale, scale + 1

    args = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16), 2.0
    assert jax.eval_shape(fuse(fn), *args) == jax.eval_shape(fn, *args)
    assert check(fuse(fn), fn, *args)


def test_it_decorates_functions_and_methods():
    class Layer:
        @fuse()
        def apply(self, x):
            return x @ W

    assert_same(Layer().apply(X), X @ W)
    fused = fuse(layer)
    assert (fused.__name__, fused.__doc__) == ("layer", "One layer.")
    assert inspect.signature(fused) == inspect.signature(layer)


def test_static_arguments_donation_and_ahead_of_time_compilation():
    def fn(x, w, negate):
        return -(x @ w) if negate else x @ w

    jitted = jax.jit(fuse(fn), static_argnames="negate", donate_argnames="x")
    compiled, x = jitted.lower(jax.typeof(X), W, negate=True).compile(), X + 0
    assert_same(compiled(x, W), -(X @ W))
    assert x.is_deleted()


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, jax.grad, lambda f: jax.vmap(f, (0, None))],
    ids=["alone", "jit", "grad", "vmap"],
)
def test_a_second_call_neither_traces_nor_compiles(transform):
    events = []

    def listen(event, duration, **_):
        events.append(event)

    def fn(x, w):
        events.append("python")
        return layer(x, w).sum()

    fused, other = transform(fuse(fn)), X + 1
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fused(X, W)
        assert events.count("python") == 1 and any("backend_compile" in e for e in events)
        events.clear()
        fused(other, W)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    # JAX reports a trace, even a cached one, whenever it transforms a `jit` outside another.
    assert not [event for event in events if "jaxpr_trace" not in event]


# Arguments that change.


class Counter:
    def __init__(self):
        self.count, self.seen = 0, []

    @functools.cached_property
    def scale(self):
        return 2.0


@pytest.mark.parametrize(
    ("make", "change", "path"),
    [
        (lambda: {"cache": X}, lambda s, y: s.update(cache=y), "args[0]['cache']"),
        (lambda: {"a": X, "n": 0}, lambda s, y: s.pop("n"), "args[0]['n']"),
        (lambda: ([X],), lambda s, y: s[0].append(y), "args[0][0][1]"),
        (Counter, lambda s, y: setattr(s, "count", 1), "args[0].count"),
        (Counter, lambda s, y: setattr(s, "_last", y), "args[0]._last"),
        (Counter, lambda s, y: s.seen.append(y), "args[0].seen"),
    ],
)
def test_an_argument_that_changes_is_an_error_with_a_remedy(make, change, path):
    def step(state, x):
        change(state, x @ W)

    with pytest.raises(ValueError, match=rf"step changed .* {re.escape(path)} .*Return the new"):
        fuse(step)(make(), X)


def test_an_argument_may_fill_its_own_cache():
    assert_same(fuse(lambda c, x: x @ W * c.scale)(Counter(), X), X @ W * 2)


class Tracked:
    """As a Keras model: tables with keys that cannot be sorted, and references in a circle."""

    def __init__(self):
        self.by_kind = {int: 2.0, "other": 3.0, None: 4.0}
        self.owners = [self]
        self.owners.append(self.owners)
        self.mask, self.sizes = np.ones(3), {8, 16}

    def step(self, x):
        self.mask, self.sizes, self.by_kind = np.ones(3), {16, 8}, dict(self.by_kind)
        return x @ W * self.by_kind[int]


@jax.tree_util.register_pytree_node_class
class Negated:
    """A pytree whose leaves are computed as it is flattened."""

    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w

    def tree_flatten(self):
        return ({"w": -self.w},), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(-children[0]["w"])


def test_an_argument_that_is_as_it_was_is_not_refused():
    assert_same(fuse(Tracked.step)(Tracked(), X), X @ W * 2)
    assert_same(fuse(lambda x, held: x @ held[0].w)(X, [Negated(W)]), X @ W)


def test_a_change_to_a_pytree_with_computed_leaves_is_still_an_error():
    def step(held, x):
        held.w = x.T @ x

    with pytest.raises(ValueError, match=re.escape("changed its argument args[0].w")):
        fuse(step)(Negated(W), X)


# Profiles.


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_each_kernel_has_a_name_and_its_own_scope_and_line(backend):
    def model(x, w):
        with jax.named_scope("first"):
            x = jnp.tanh(x @ w)
        with jax.named_scope("second"):
            return jnp.tanh(x @ w) + 0, x.sum()

    args = [jax.ShapeDtypeStruct((320, 320), jnp.bfloat16)] * 2  # Too wide for one chain.
    compiled = h100.compile_for_h100(fusion.fuse(model, backend=backend, strict=True), *args)
    calls, text = h100.kernel_calls(compiled), compiled.as_text()
    start = inspect.getsourcelines(model)[1]
    for call, scope, line in zip(calls, ("first", "second"), (start + 2, start + 4), strict=True):
        assert re.search(rf'op_name="[^"]*/{scope}/[^"]*gemm_tanh\w*_320x320x320', call)
        frame = re.search(r"stack_frame_id=(\d+)", call)[1]
        location = re.search(rf"\n{frame} {{file_location_id=(\d+)", text)[1]
        assert re.search(
            rf"\n{location} {{file_name_id=\d+ function_name_id=\d+ line={line} ", text
        )


@harness.cross_compiles
def test_products_that_differ_only_in_the_shapes_of_their_arrays_share_a_compiled_kernel():
    def model(x, y, w):
        return jnp.tanh(x @ w), jnp.tanh(y.reshape(2, 128, 256) @ w), jnp.tanh(x @ w.T)

    args = harness.arrays("bf16[256,256] bf16[2,128,4,64] bf16[256,256]")
    compiled = h100.compile_for_h100(fusion.fuse(model, backend="mosaic", strict=True), *args)
    hashes = [
        re.search(r'kernel_hash = "(.*?)", ', call)[1] for call in h100.kernel_calls(compiled)
    ]
    assert (len(hashes), len(set(hashes))) == (3, 2)


# Bad input.


def test_an_unknown_back_end_is_named():
    for start in (lambda: fusion.fuse(layer, backend="cuda"), lambda: fusion.fuse(backend="cuda")):
        with pytest.raises(ValueError, match=r"'cuda'.*'auto', 'mosaic', 'triton'"):
            start()


def test_only_a_function_can_be_fused():
    with pytest.raises(TypeError, match=r"takes a function.*'triton'"):
        fusion.fuse("triton")


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_a_kernel_back_end_on_a_cpu_asks_for_interpret(backend):
    with pytest.raises(RuntimeError, match=rf"'{backend}' needs an NVIDIA GPU.*interpret=True"):
        lower_for("cpu", fusion.fuse(layer, backend=backend), X, W)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_auto_leaves_other_platforms_to_xla(platform):
    assert not kernels(lower_for(platform, fusion.fuse(layer), X, W))
    with pytest.raises(fusion.NotFusedError, match=rf"test_api.py.*no kernels for {platform}"):
        lower_for(platform, fusion.fuse(layer, strict=True), X, W)


def test_missing_triton_says_what_to_install(monkeypatch):
    monkeypatch.setattr(launch, "available", lambda: False)
    with pytest.raises(ImportError, match="pip install jax-triton"):
        lower_for("cuda", fusion.fuse(layer, backend="triton"), X, W)
    # Only Triton has a product in full f32.
    exact = functools.partial(jnp.dot, precision="highest")
    assert not kernels(lower_for("cuda", fusion.fuse(exact), X, W))
    with pytest.raises(fusion.NotFusedError, match="pip install jax-triton"):
        lower_for("cuda", fusion.fuse(exact, strict=True), X, W)


@pytest.mark.parametrize(
    ("x", "w", "why"),
    [(X * 1j, W * 1j, "complex64"), (X[:0], W, "empty"), (X[:, :0], W[:0], "empty")],
    ids=["complex", "no rows", "no contraction"],
)
def test_operands_that_no_kernel_holds_go_to_xla_with_a_reason(x, w, why):
    assert_same(fuse(jnp.dot, strict=False)(x, w), jnp.dot(x, w))
    with pytest.raises(fusion.NotFusedError, match=why):
        fuse(jnp.dot)(x, w)


def test_shape_errors_of_jax_arrive_unchanged():
    messages = []
    for fn in (jax.jit(layer), fuse(layer)):
        with pytest.raises(TypeError) as caught:
            fn(X, W[:7])
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
