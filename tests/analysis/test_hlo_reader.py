"""The HLO reader, checked against NumPy and against the functions that JAX printed as HLO."""

import io
import itertools
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import analysis
from analysis.hlo import HloError, load_hlo, source

PRODUCT = """\
HloModule product

ENTRY main {
  x = f32[2,3] parameter(0)
  w = f32[3,4] parameter(1)
  ROOT y = f32[2,4] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


def integers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def equations(program):
    (call,) = jax.make_jaxpr(program)(*program.arg_specs).eqns
    return call.params["jaxpr"].eqns


def primitives(program):
    return [equation.primitive.name for equation in equations(program)]


def entry(*instructions):
    return "ENTRY main {\n" + "\n".join(instructions) + "\n}"


def binary(opcode, element="f32"):
    scalar = f"{element}[]"
    return (
        f"body {{\n a = {scalar} parameter(0)\n b = {scalar} parameter(1)\n"
        f" ROOT c = {scalar} {opcode}(a, b)\n}}\n"
    )


FORMS = {
    "plain": PRODUCT,
    "no header": PRODUCT.replace("HloModule product", ""),
    "no keywords": PRODUCT.split("ENTRY")[1].replace("ROOT", ""),
    "bare instructions": "\n".join(PRODUCT.splitlines()[3:6]),
    "operand types": PRODUCT.replace("(x, w)", "(f32[2,3]{1,0} %x, f32[3,4]{1,0} %w)"),
    "metadata": PRODUCT.replace("={0}", '={0}, metadata={op_name="a//b/*é"}'),
    "comments": "# a\n// b = f32[]\n/* c\nmodule { */" + PRODUCT.replace("(0)", "(0) // é"),
    "crlf and mark": "\ufeff" + PRODUCT.replace("\n", "\r\n"),
    "indented": textwrap.indent(PRODUCT, "\t\xa0 "),
    "fenced": f"Run\n```sh\nls\n```\non this:\n```hlo\n{PRODUCT}```\nWhy is it slow?",
    "metadata of another release": PRODUCT.replace(
        "={0}", '={0}, metadata={op_name="{" creation_pass_id=3}, outer_dimension_partitions={2}'
    ),
    "logged": textwrap.indent(PRODUCT, "I0102 09:00:00.000001    12 dump.cc:3] "),
    "after prose": "It's this one:\n" + PRODUCT,
    "in a string literal": f'const char* text = R"({PRODUCT})";\nRun(text);',
    "utf-8": PRODUCT.encode("utf-8-sig"),
    "utf-16": PRODUCT.encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_module_reads_the_same(form):
    program = load_hlo(FORMS[form])
    (dot,) = equations(program)
    assert dot.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
    assert [(s.shape, s.dtype) for s in program.arg_specs] == [((2, 3), "f4"), ((3, 4), "f4")]


def test_a_program_runs_and_transforms():
    program, x, w = load_hlo(PRODUCT), integers(2, 3), integers(3, 4)
    assert program.name == "product"
    np.testing.assert_array_equal(program(x, w), x @ w)
    gradient = jax.grad(lambda x: program(x, w).sum())(x)
    np.testing.assert_array_equal(gradient, np.ones((2, 4)) @ w.T)
    with pytest.raises(TypeError, match=r"argument 1 of product must be f32\[3,4\], not f32\[2,3"):
        program(x, x)
    with pytest.raises(TypeError, match="takes 2 arrays, not 1"):
        program(x)


@pytest.mark.parametrize(
    ("attribute", "precision"),
    [
        ("", None),
        (", operand_precision={highest,high}", (lax.Precision.HIGHEST, lax.Precision.HIGH)),
        (", algorithm=dot_bf16_bf16_f32_x3", lax.DotAlgorithmPreset.BF16_BF16_F32_X3),
    ],
)
def test_a_dot_keeps_its_attributes(attribute, precision):
    text = entry(
        "w = bf16[3,5,4] parameter(1)",
        "x = s8[5,2,3] parameter(0)",
        "y = f32[5,2,4] dot(x, w), lhs_batch_dims={0}, rhs_batch_dims={1},",
        "  lhs_contracting_dims={2}, rhs_contracting_dims={0}" + attribute,
    )
    (dot,) = equations(load_hlo(text))
    assert dot.params["dimension_numbers"] == (((2,), (0,)), ((0,), (1,)))
    assert dot.params["precision"] == precision
    assert dot.params["preferred_element_type"] == np.float32


def test_calls_are_inlined_and_instructions_keep_their_written_names():
    def callee(name, root):
        return f"{name} {{\n p = f32[2] parameter(0)\n ROOT r = f32[2] {root}\n}}\n"

    program = load_hlo(
        callee("f", "negate(p)")
        + callee("g", "fusion(p), kind=kLoop, calls=f")
        + callee("h", "abs(p)")
        + entry(
            "p = f32[2] parameter(0)",
            "a = f32[2] call(p), to_apply=g",
            'b = f32[2] custom-call(a), custom_call_target="__triton", called_computations={h}',
            "c = f32[2] sqrt(b)",
        )
    )
    named = [(e.primitive.name, str(e.source_info.name_stack)) for e in equations(program)]
    assert named == [("neg", "r"), ("abs", "r"), ("sqrt", "c")]


def memory_view(memory, shape, minor_to_major):
    """The array that `memory` holds under a layout, by address arithmetic."""
    addresses, stride = np.zeros(shape, int), 1
    for axis in minor_to_major:
        addresses += stride * np.indices(shape)[axis]
        stride *= shape[axis]
    return memory[addresses]


@pytest.mark.parametrize("layout", list(itertools.permutations(range(3))), ids=str)
def test_a_bitcast_reads_the_same_memory(layout):
    memory, order = np.arange(24, dtype=np.int32), ",".join(map(str, layout))
    program = load_hlo(
        entry(
            f"p = s32[2,3,4]{{{order}}} parameter(0)",
            "a = s32[3,8]{0,1} bitcast(p)",
            "b = s32[4,2,3]{1,2,0} bitcast(p)",
            "t = (s32[3,8], s32[4,2,3]) tuple(a, b)",
        )
    )
    a, b = program(memory_view(memory, (2, 3, 4), layout))
    np.testing.assert_array_equal(a, memory_view(memory, (3, 8), (0, 1)))
    np.testing.assert_array_equal(b, memory_view(memory, (4, 2, 3), (1, 2, 0)))
    assert set(primitives(program)) == {"transpose", "reshape"}


def test_a_bitcast_may_change_the_element_width():
    program = load_hlo(
        "p = u16[2,2] parameter(0)\na = u32[2] bitcast(p)\nb = u8[8] bitcast(p)\nt = tuple(a, b)"
    )
    x = integers(2, 2, dtype=np.uint16)
    for result in program(x):
        np.testing.assert_array_equal(result, x.ravel().view(result.dtype))


def test_constants_of_every_encoding():
    cases = [
        ("pred[2]", "{true, false}", [1, 0]),
        ("s4[3]", "{-8, 7, -1}", [-8, 7, -1]),
        ("s16[2]", "{-300, 2}", [-300, 2]),
        ("s32[2,2]{0,1}", "{{1, -2}, {3, 4}}", [[1, -2], [3, 4]]),
        ("u64[]", str(2**64 - 1), 2**64 - 1),
        ("bf16[2]", "{-inf, 1.5}", [-np.inf, 1.5]),
        ("f8e4m3fn[]", "448", 448),
        ("f64[]", "0.1", 0.1),
        ("c64[]", "(1, -2)", 1 - 2j),
    ]
    lines = [f"c{i} = {shape} constant({text})" for i, (shape, text, _) in enumerate(cases)]
    root = f"t = tuple({', '.join(f'c{i}' for i in range(len(cases)))})"
    results = load_hlo(entry(*lines, root))()
    assert [np.asarray(x).tolist() for x in results] == [value for *_, value in cases]


@pytest.mark.parametrize(
    ("opcode", "init", "expected"),
    [
        ("add", "0", ["reduce_sum"]),
        ("maximum", "-inf", ["reduce_max"]),
        ("minimum", "1", ["reduce_min", "min"]),
    ],
)
def test_a_familiar_reduction_becomes_its_own_primitive(opcode, init, expected):
    program = load_hlo(
        binary(opcode)
        + entry(
            "x = f32[5,2] parameter(0)",
            f"i = f32[] constant({init})",
            "r = f32[5] reduce(x, i), dimensions={1}, to_apply=body",
        )
    )
    assert primitives(program) == expected
    x = integers(5, 2)
    np.testing.assert_array_equal(program(x), getattr(np, opcode).reduce(x, 1, initial=float(init)))


def test_indices_out_of_range_follow_xla_and_not_lax():
    program = load_hlo(
        "first {\n p = f32[2] parameter(0)\n}\n"
        "last {\n p = f32[2] parameter(0)\n n = f32[2] negate(p)\n}\n"
        + entry(
            "t = (f32[5], s32[]) parameter(0)",
            "x = f32[5] get-tuple-element(t), index=0",
            "i = s32[] get-tuple-element(t), index=1",
            "s = f32[2] dynamic-slice(x, i), dynamic_slice_sizes={2}",
            "c = f32[2] conditional(i, s, s), branch_computations={first, last}",
        )
    )
    assert program(np.arange(1, 6, dtype=np.float32), np.int32(-2)).tolist() == [-1, -2]


def test_forms_that_lax_lacks():
    program = load_hlo(
        entry(
            "x = f32[3,2] parameter(0)",
            "h = bf16[3,2] convert(x)",
            "mixed = f32[3,2] add(x, h)",
            "turned = f32[2,4,3] broadcast(x), dimensions={2,0}",
            "i = s32[2,3] constant({{2, 0, 9}, {1, 0, -1}})",
            "picked = f32[3] gather(x, i), offset_dims={}, collapsed_slice_dims={0,1},",
            "  start_index_map={0,1}, index_vector_dim=0, slice_sizes={1,1}",
            "least = (f32[3,1], s32[3,1]) topk(x), k=1, largest=false",
            "t = tuple(mixed, turned, picked, least)",
        )
    )
    x = integers(3, 2)
    mixed, turned, picked, (least, _) = program(x)
    np.testing.assert_array_equal(mixed, 2 * x)
    np.testing.assert_array_equal(turned, np.broadcast_to(x.T[:, None], (2, 4, 3)))
    np.testing.assert_array_equal(picked, x[[2, 0, 2], [1, 0, 0]])
    np.testing.assert_array_equal(least, x.min(1, keepdims=True))


def layer(x, w):
    h = jax.nn.relu(jnp.repeat(x, 2, axis=0)[1:10:2, ::-1] @ w)
    h = jnp.pad(jnp.concatenate([h, -h], axis=1), 1).T
    return jax.nn.softmax(jnp.where(jnp.tri(*h.shape, dtype=bool), h, -9)), h.astype(jnp.int8)


def loops(x, w):
    def step(total, row):
        return lax.cond(row[0] > 0, lambda: total + row @ w, lambda: -total), total.max()

    return lax.scan(step, w[0], x)


def indexing(x, w):
    i = x[:, 0].astype(jnp.int32)
    picked = jnp.take_along_axis(x, abs(i)[:, None], axis=1)
    return w[i], picked, w.at[i].add(1), w.at[jnp.array([3, 1])].set(7), x.argmax(1), x.cumsum(0)


def ordering(x, w):
    special = x.at[0, :4].set(jnp.array([jnp.nan, -0.0, 0.0, -jnp.inf]))
    return jnp.argsort(special, axis=1), jnp.sort(w, axis=0, descending=True), lax.top_k(x, 2)


def windows(x, w):
    def pooled(x):
        return lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 1), "SAME").sum()

    image, kernel = x.reshape(1, 5, 3, 2), w.reshape(3, 2, 1, 4)
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}
    return jax.grad(pooled)(x), lax.conv_general_dilated(image, kernel, (2, 1), "SAME", **options)


def mathematics(x, w):
    functions = (
        lax.erfc,
        jnp.tanh,
        jnp.expm1,
        jnp.cos,
        jnp.sign,
        jnp.cbrt,
        jnp.arctan,
        jnp.fft.rfft,
    )
    bits = (w.astype(jnp.int32) << 3 >> 1) ^ 5
    rounded = lax.reduce_precision(x / 3, 5, 2), jnp.round(x / 2)
    return [f(x) for f in functions], rounded, bits % 3, lax.population_count(bits), (w > 0).any(0)


PRINTERS = {
    "stablehlo": lambda lowered: lowered.as_text(debug_info=True),
    "optimised hlo": lambda lowered: lowered.compile().as_text(),
}


@pytest.mark.parametrize(
    ("function", "printer"),
    [
        *((f, "stablehlo") for f in (layer, loops, indexing, ordering, windows, mathematics)),
        *((f, "optimised hlo") for f in (layer, loops, indexing, ordering)),
    ],
)
def test_what_jax_prints_computes_what_jax_computes(function, printer):
    with jax.default_device(jax.devices("cpu")[0]):
        args = integers(5, 6), integers(6, 4, seed=1)
        lowered = jax.jit(function).lower(*args)
        actual = load_hlo(PRINTERS[printer](lowered))(*args)
        expected = lowered.compile()(*args)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


def test_a_ragged_dot_stays_one_primitive():
    traced = jax.jit(lax.ragged_dot).trace(integers(6, 3), integers(2, 3, 4), np.int32([2, 4]))
    (ragged,) = equations(load_hlo(traced.lower(lowering_platforms=("cuda",)).as_text()))
    name = "ragged_dot_dimension_numbers"
    assert ragged.params[name] == traced.jaxpr.eqns[0].params[name]


@pytest.mark.parametrize(
    ("instruction", "name", "cause"),
    [
        ('custom-call(x), custom_call_target="__cublas$gemm"', "__cublas$gemm", "cublas"),
        ("collective-permute(x), source_target_pairs={{0,1}}", "collective-permute", "permute"),
        ("constant({...})", "elided_constant", "values were left out"),
    ],
)
def test_an_unknown_operation_traces_and_refuses_to_run(instruction, name, cause):
    program = load_hlo(entry("x = f32[64] parameter(0)", f"y = f32[64] {instruction}"))
    (call,) = equations(program)
    assert (call.primitive.name, call.params["name"]) == ("opaque_hlo", name)
    assert call.outvars[0].aval.shape == (64,)
    with pytest.raises(HloError, match=f"not run, because of `y`.*{cause}"):
        program(integers(64))


STABLEHLO = """\
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = stablehlo.abs %x : tensor<2xf32>
  return %y : tensor<2xf32>
}
"""
BAD_INPUT = {
    "two modules": (PRODUCT + PRODUCT, 8, "a second module"),
    "two entries": (
        STABLEHLO.replace("main", "f") + STABLEHLO.replace("main", "g"),
        None,
        "@f, @g",
    ),
    "empty": (" \n// nothing\n", None, "empty"),
    "binary": (b"\x7fELF\x02\x01\x00", None, "binary"),
    "prose": ("module.hlo", None, "expected HLO or StableHLO text, found 'module.hlo'"),
    "opcode": (PRODUCT.replace("dot", "dott"), 6, "Unknown opcode: dott"),
    "fenced": ("Look:\r\n```\r\n" + PRODUCT.replace("(x, w)", "(x, v)"), 8, "does not exist: v"),
    "truncated": (PRODUCT[:-2], 6, "ends too soon"),
    "result": (PRODUCT.replace("[2,4]", "[2,5]"), 6, r"declared as f32\[2,5\].*f32\[2,4\]"),
    "operands": (PRODUCT.replace("[3,4]", "[7,4]"), 6, "dot `y`.*contracting dimensions"),
    "layout": (PRODUCT.replace("[3,4]", "[3,4]{0,0}"), 5, r"layout \[0, 0\]"),
    "dynamic": (PRODUCT.replace("[3,4]", "[3,<=4]"), 5, "dynamic dimension"),
    "bitcast": ("p = f32[4] parameter(0)\nb = f32[5] bitcast(p)", 2, "differ in size"),
    "call": (binary("add") + entry("c = f32[] call(), to_apply=body"), 7, "`body` takes"),
    "unplaced": (PRODUCT.replace("[3,4]", "[3,-1]"), 5, "invalid syntax, in `w = f32"),
    "abort": (entry("p = f32[] parameter(1)"), 3, "invalid parameter number"),
    "stablehlo": (STABLEHLO.replace("abs", "abz"), 2, "'stablehlo.abz' is unknown"),
    "no function": ("module {\n}", 1, "`main`"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_line_with_its_place_and_cause(case):
    text, line, cause = BAD_INPUT[case]
    with pytest.raises(HloError, match=cause) as caught:
        load_hlo(text)
    assert caught.value.line == line
    assert "\n" not in str(caught.value)


def test_text_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_TEXT_SIZE", 100)
    with pytest.raises(HloError, match="over the limit of 100"):
        load_hlo(PRODUCT)


def nested_calls(depth, calls_each):
    text = "level0 {\n v0 = f32[] parameter(0)\n n = f32[] negate(v0)\n}\n"
    for level in range(depth):
        calls = [f"v{i + 1} = f32[] call(v{i}), to_apply=level{level}\n" for i in range(calls_each)]
        text += f"level{level + 1} {{\n v0 = f32[] parameter(0)\n{''.join(calls)}}}\n"
    return text


def test_calls_that_multiply_past_the_limit_are_refused():
    with pytest.raises(HloError, match="over the limit of 2,000,000 instructions"):
        load_hlo(nested_calls(depth=40, calls_each=2))


def test_depth_is_not_bound_by_the_recursion_limit():
    assert primitives(load_hlo(nested_calls(depth=1500, calls_each=1))) == ["neg"]
    chain = [f"v{i + 1} = f32[] negate(v{i})" for i in range(1500)]
    assert primitives(load_hlo(entry("v0 = f32[] parameter(0)", *chain))) == ["neg"] * 1500


# Modules as other tools write them.

MATRIX = "tensor<2x2xf32>"
DOT = (
    f"stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ({MATRIX}, {MATRIX}) -> {MATRIX}"
)


def function(header, body=f"%y = {DOT}", arguments=f"%a: {MATRIX}, %b: {MATRIX}"):
    return f"func.func {header}({arguments}) -> {MATRIX} {{\n{body}\nreturn %y : {MATRIX}\n}}\n"


def lowered_product():
    return jax.jit(lambda a, b: jnp.matmul(a, b)).lower(*[np.ones((2, 2), "f")] * 2).compiler_ir()


def bytecode():
    lowered_product().operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


CALL = f"%y = func.call @inner(%a, %b) : ({MATRIX}, {MATRIX}) -> {MATRIX}"
ENTRIES = {
    "named as its module": lambda: f"module @forward {{\n{function('@forward')}}}",
    "quoted": lambda: function('private @"a/b c"'),
    "after its callee": lambda: function("@inner") + function("@outer", CALL),
    "beside an unused helper": lambda: function("private @unused") + function("@outer"),
    "generic": lambda: (
        lowered_product().operation.get_asm(print_generic_op_form=True).replace("main", "layer")
    ),
    "bytecode": bytecode,
    "exported": lambda: (
        jax.export.export(jax.jit(jnp.matmul))(*[np.ones((2, 2), "f")] * 2).mlir_module_serialized
    ),
}


@pytest.mark.parametrize("write", ENTRIES.values(), ids=ENTRIES)
def test_the_entry_of_a_stablehlo_module_is_found(write):
    a, b = integers(2, 2), integers(2, 2, seed=1)
    np.testing.assert_array_equal(load_hlo(write())(a, b), a @ b)


def test_a_constant_in_a_resource_is_read_or_else_elided():
    a, b = integers(2, 2), integers(2, 2, seed=1)
    body = f"%b = stablehlo.constant dense_resource<weight> : {MATRIX}\n%y = {DOT}"
    text = function("@forward", body, f"%a: {MATRIX}")
    blob = (
        f'{{-# dialect_resources: {{ builtin: {{ weight: "0x04000000{b.tobytes().hex()}" }} }} #-}}'
    )
    np.testing.assert_array_equal(load_hlo(text + blob)(a), a @ b)
    assert analysis.analyze(load_hlo(text)).fusions
    with pytest.raises(HloError, match="values were left out"):
        load_hlo(text)(a)


@pytest.mark.parametrize(
    ("attributes", "why"),
    [
        ('"__cublas$lt$matmul$f8"', "already a call of cuBLAS"),
        ('"__cudnn$fmhaSoftmax", api_version=API_VERSION_UNSPECIFIED', "already a call of cuDNN"),
        ('"Mine", called_computations={product}', "inside, a `Mine`"),
        ('"Mine"', None),
    ],
)
def test_a_product_that_the_reader_cannot_open_is_mentioned(attributes, why):
    call = f"y = f32[2,4] custom-call(x), custom_call_target={attributes}"
    text = PRODUCT.replace("ENTRY main", "product") + entry("x = f32[2,3] parameter(0)", call)
    found = [(r.source, why in r.why) for r in analysis.analyze(load_hlo(text)).declined]
    assert found == ([("<hlo>:10 (y)", True)] if why else [])
