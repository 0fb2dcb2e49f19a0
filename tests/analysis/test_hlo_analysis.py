"""The analysis at the level of HLO: what is absorbed, each operand's fragments, and its advance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from analysis import Fragment, analyze, load_hlo
from fusion import oracle, targets

MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"

BROADCAST_ALONG_K = """
a = f16[2] parameter(0)
row = f16[1,2] reshape(a)
rows = f16[1,4000,2] broadcast(row), dimensions={0,2}
lhs = f16[4000,2] reshape(rows)
b = f16[3,4000] parameter(1)
y = f16[2,3] dot(lhs, b), lhs_contracting_dims={0}, rhs_contracting_dims={1}
"""

BROADCAST_IN_EPILOGUE = """
x = f32[16,6464] parameter(0)
w = f32[64,6464] parameter(1)
y = f32[16,64] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
y3 = f32[1,16,64] reshape(y)
c = f32[64] parameter(2)
row = f32[1,64] reshape(c)
rows = f32[1,16,64] broadcast(row), dimensions={0,2}
scaled = f32[1,16,64] multiply(y3, rows)
"""

BROADCAST_WITHIN_AN_AXIS = f"""
x = bf16[5,7] parameter(0)
twice = bf16[2,5,7] broadcast(x), dimensions={{1,2}}
lhs = bf16[10,7] reshape(twice)
w = bf16[7,12] parameter(1)
y = bf16[10,12] dot(lhs, w), {MATMUL}
"""

GROUP_SCALES = f"""
x = bf16[8,384] parameter(0)
codes = s8[384,80] parameter(1)
scales = bf16[GROUPS,80] parameter(2)
spread = bf16[GROUPS,SIZE,80] broadcast(scales), dimensions={{0,2}}
flat = bf16[384,80] reshape(spread)
wide = bf16[384,80] convert(codes)
w = bf16[384,80] multiply(wide, flat)
y = bf16[8,80] dot(x, w), {MATMUL}
"""


def only_fusion(text):
    found = analyze(load_hlo(text))
    assert not found.declined
    (fused,) = found.fusions
    return fused


def with_lhs(*instructions):
    """A product whose left operand, `lhs`, is f32[24,16] and is made from parameter 1."""
    product = f"y = f32[24,8] dot(lhs, w), {MATMUL}"
    return only_fusion("\n".join(["w = f32[16,8] parameter(0)", *instructions, product]))


def test_a_broadcast_along_k_does_not_move():
    fused = only_fusion(BROADCAST_ALONG_K)
    a, b = fused.operand(0), fused.operand(1)
    assert a.strides == {"m": (Fragment(1, 2),), "k": (Fragment(0, 4000),)}
    assert b.strides == {"n": (Fragment(4000, 3),), "k": (Fragment(1, 4000),)}
    assert [(x.advance(64).kind, x.advance(64).at(5)) for x in (a, b)] == [
        ("constant", 0),
        ("constant", 64),
    ]


def test_a_broadcast_in_the_epilogue_has_stride_zero():
    fused = only_fusion(BROADCAST_IN_EPILOGUE)
    assert {"broadcast_in_dim", "mul"} <= set(fused.absorbed) and not fused.stops
    assert fused.operand(2, "epilogue").strides == {
        "m": (Fragment(0, 16),),
        "n": (Fragment(1, 64),),
    }


def test_a_broadcast_within_an_axis_is_two_fragments():
    x = only_fusion(BROADCAST_WITHIN_AN_AXIS).operand(0)
    assert x.fragments("m") == (Fragment(7, 5), Fragment(0, 2))
    assert x.fragments("k") == (Fragment(1, 7),)


@pytest.mark.parametrize("backend", ["triton", "mosaic"])
@pytest.mark.parametrize(
    "text",
    [BROADCAST_ALONG_K, BROADCAST_IN_EPILOGUE, BROADCAST_WITHIN_AN_AXIS],
    ids=["along k", "in the epilogue", "within an axis"],
)
def test_one_kernel_reads_the_parameters_and_is_right(text, backend):
    program, on_gpu = load_hlo(text), targets.present() is not None
    (planned,) = fusion.explain(program, backend=backend).fusions
    assert planned.backend == backend and not planned.stops
    assert sorted(planned.arguments) == list(range(len(program.arg_specs)))
    rng = np.random.default_rng(0)
    args = [rng.normal(size=spec.shape).astype(spec.dtype) for spec in program.arg_specs]
    fused = fusion.fuse(program, backend=backend, interpret=not on_gpu, strict=True)
    oracle.check(program, args, fused(*args), tf32=on_gpu)


@pytest.mark.parametrize(
    ("size", "kind", "moves"),
    [(64, "constant", [80, 80, 80, 80]), (128, "periodic", [0, 80, 0, 80])],
)
def test_a_group_scale_moves_once_a_group(size, kind, moves):
    text = GROUP_SCALES.replace("GROUPS", str(384 // size)).replace("SIZE", str(size))
    scales = only_fusion(text).operand(2)
    assert scales.fragments("k") == (Fragment(0, size), Fragment(80, 384 // size))
    assert scales.advance(64).kind == kind
    assert [scales.advance(64).at(step) for step in range(4)] == moves


def test_a_group_that_straddles_tiles_moves_lane_by_lane():
    advance = (
        only_fusion(GROUP_SCALES.replace("GROUPS", "4").replace("SIZE", "96"))
        .operand(2)
        .advance(64)
    )
    assert advance.kind == "per-lane"
    assert (advance.at(0, lane=31), advance.at(0, lane=32)) == (0, 80)


@pytest.mark.parametrize(
    ("instructions", "m", "k"),
    [
        (
            ["x = f32[16,24] parameter(1)", "lhs = f32[24,16] transpose(x), dimensions={1,0}"],
            [(1, 24)],
            [(24, 16)],
        ),
        (
            ["x = f32[16,24]{1,0} parameter(1)", "lhs = f32[24,16]{0,1} bitcast(x)"],
            [(1, 24)],
            [(24, 16)],
        ),
        (
            ["x = f32[1,4,1,6,16] parameter(1)", "lhs = f32[24,16] reshape(x)"],
            [(16, 24)],
            [(1, 16)],
        ),
        (
            ["x = f32[30,40] parameter(1)", "lhs = f32[24,16] slice(x), slice={[2:26], [3:19]}"],
            [(40, 24, 2)],
            [(1, 16, 3)],
        ),
        (
            ["x = f32[48,16] parameter(1)", "lhs = f32[24,16] slice(x), slice={[0:48:2], [0:16]}"],
            [(32, 24)],
            [(1, 16)],
        ),
        (
            ["x = f32[] parameter(1)", "lhs = f32[24,16] broadcast(x), dimensions={}"],
            [(0, 24)],
            [(0, 16)],
        ),
        (
            [
                "x = f32[4,16,6] parameter(1)",
                "t = f32[4,6,16] transpose(x), dimensions={0,2,1}",
                "lhs = f32[24,16] reshape(t)",
            ],
            [(1, 6), (96, 4)],
            [(6, 16)],
        ),
    ],
    ids=["transpose", "bitcast", "merge", "slice", "step", "scalar", "transpose and merge"],
)
def test_movements_become_fragments(instructions, m, k):
    x = with_lhs(*instructions).operand(1)
    assert x.fragments("m") == tuple(Fragment(*f) for f in m)
    assert x.fragments("k") == tuple(Fragment(*f) for f in k)


def test_a_reversal_moves_backwards():
    x = with_lhs(
        "x = f32[24,16] parameter(1)", "lhs = f32[24,16] reverse(x), dimensions={1}"
    ).operand(1)
    assert [(f.stride, f.count) for f in x.fragments("k")] == [(-1, 16)]
    assert x.advance(8).at(0) == -8


def test_a_transposed_result_has_fragments_too():
    fused = only_fusion(f"""
        x = f32[24,16] parameter(0)
        w = f32[16,8] parameter(1)
        y = f32[24,8] dot(x, w), {MATMUL}
        t = f32[8,24] transpose(y), dimensions={{1,0}}""")
    (result,) = (access for access in fused.accesses if access.role == "result")
    assert result.strides == {"m": (Fragment(1, 24),), "n": (Fragment(24, 8),)}


def test_an_unknown_call_is_a_boundary_named_by_its_line_and_instruction():
    fused = with_lhs(
        "x = f32[24,16] parameter(1)",
        'library = f32[24,16] custom-call(x), custom_call_target="a_users_kernel"',
        "lhs = f32[24,16] tanh(library)",
    )
    assert fused.absorbed == ("tanh", "dot_general")
    assert fused.source == "<hlo>:5 (y)"
    assert [stop.source for stop in fused.stops] == ["<hlo>:3 (library)"]


def test_a_declined_product_is_named_too():
    text = f"x = c64[4,4] parameter(0)\nsquare = c64[4,4] dot(x, x), {MATMUL}"
    (reason,) = analyze(load_hlo(text, "complex.hlo")).declined
    assert reason.source == "complex.hlo:2 (square)" and "complex64" in reason.why


def test_stablehlo_gives_the_analysis_of_the_function_that_it_came_from():
    def fn(x, w, scales):
        return jax.nn.relu(x @ (w * jnp.repeat(scales, 32, axis=0)))

    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8, 128), (128, 16), (4, 16)]]
    (direct,) = analyze(fn, *args).fusions
    read = only_fusion(jax.jit(fn).lower(*args).as_text())
    assert not read.stops
    assert [read.operand(i).strides for i in range(3)] == [
        direct.operand(i).strides for i in range(3)
    ]
