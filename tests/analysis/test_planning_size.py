"""Whatever a program's shape, each kernel is of bounded size and few are planned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import analysis
import fusion
from analysis.ir.nodes import Load
from analysis.ir.terms import find, walk
from fusion.plan import chooser
from tests.support import harness
from tests.support.harness import arrays

SQUARE = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)


def butterflies(x):
    for stage in range(8):
        pairs = x.reshape(256, -1, 2, 2**stage)
        low, high = pairs[:, :, 0], pairs[:, :, 1]
        x = jnp.stack([low + high, low - high], 2).reshape(256, 256)
    return x


def repeat(count, step):
    def repeated(x):
        for _ in range(count):
            x = step(x)
        return x

    return repeated


BRANCHING = {
    "butterflies": butterflies,
    "stencil": repeat(20, lambda x: jnp.roll(x, 1, 0) + jnp.roll(x, -3, 1)),
    "transposes": repeat(30, lambda x: x[::-1] * x.T),
    "gathers": repeat(12, lambda x: x[x[0].astype(int)] - x[x[1].astype(int)]),
    "pads": repeat(15, lambda x: jnp.pad(x[2:], ((1, 1), (0, 0))) + x),
    "slices": lambda x: jnp.concatenate([x[i : i + 1] * i for i in range(256)]),
    "shuffles": repeat(
        20, lambda x: x.reshape(32, 8, 256).transpose(2, 0, 1).reshape(256, 256) + x
    ),
}


@pytest.mark.parametrize("step", BRANCHING.values(), ids=BRANCHING)
def test_a_kernel_is_small_however_its_surroundings_branch(step):
    def everywhere(x, w, b):
        return step(step(x) @ step(w) + step(b))

    (gemm,) = (f.gemm for f in analysis.analyze(everywhere, SQUARE, SQUARE, SQUARE).fusions)
    assert len(find(gemm, Load)) < 200 and len(walk(gemm)) < 4000


def test_a_report_of_nested_reshapes_is_short():
    shuffle = repeat(20, lambda x: x.reshape(60, 143).T.reshape(132, 65).T.reshape(130, 66))
    args = arrays("bf16[130,66] bf16[66,66]")
    assert (
        len(str(fusion.explain(lambda x, w: shuffle(shuffle(x) @ w), *args, backend="triton")))
        < 5000
    )


CHAINS = {
    "f32": lambda x: jnp.sin(x) + 0.5,
    "f16": lambda x: x * 0.75 + 0.25,
    "f8e4m3fn": lambda x: x * 0.75 + 0.25,
    "s8": lambda x: jax.lax.div(x * 5 + 1, np.int8(3)),
}


@pytest.mark.parametrize("backend", ["triton", pytest.param("mosaic", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "dtype", ["f16", *(pytest.param(t, marks=pytest.mark.slow) for t in CHAINS if t != "f16")]
)
def test_the_deepest_expression_is_emitted(dtype, backend):
    chain = repeat({"f32": 60, "f16": 25}.get(dtype, 8), CHAINS[dtype])

    def fn(x, w, b):
        wide = jnp.int32 if dtype == "s8" else jnp.float32
        return chain(jnp.dot(chain(x), w, preferred_element_type=wide).astype(b.dtype) + chain(b))

    args = arrays(f"{dtype}[16,32]~1 {dtype}[32,16]~1 {dtype}[16,16]~1")
    result = harness.run(fn, *args, backend=backend, outside=None, reads=()).result
    want = harness.on_cpu(fn, *args)
    np.testing.assert_allclose(result.astype("f"), want.astype("f"), rtol=0.01)


MANY = {
    "summed": lambda x, ws: sum(jnp.tanh(x @ w) for w in ws),
    "of_one_cast": lambda x, ws: [jnp.tanh(x.astype(jnp.float32) @ w) for w in ws],
    "stacked": lambda x, ws: jnp.stack([x @ w for w in ws]).max(0),
    "left_operands": lambda x, ws: sum(w @ x for w in ws),
}


@pytest.mark.parametrize(
    "name", ["summed", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MANY)[1:])]
)
def test_more_products_of_one_kind_take_no_more_planning(name):
    def choices(count):
        asked = []

        def keep_with_xla(candidates):
            asked.append(candidates)
            return next(c for c in candidates if c.config is None)

        small = jax.ShapeDtypeStruct((16, 16), jnp.bfloat16)
        with chooser.choose_with(keep_with_xla):
            assert len(fusion.explain(MANY[name], small, [small] * count).declined) == count
        return len(asked)

    assert choices(100) <= 25
