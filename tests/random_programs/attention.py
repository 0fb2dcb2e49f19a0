"""Attention, as different code bases spell it."""

import dataclasses

import numpy as np

from tests.random_programs.builder import Builder, Value
from tests.random_programs.subject import Bound

#: The scores of one program. More would only slow the oracle.
MAX_SCORES = 200_000

SOFTMAXES = {
    "jax.nn.softmax({0}, AXIS)": 8,
    "(lambda e: e / e.sum(AXIS, keepdims=True))(jnp.exp({0} - {0}.max(AXIS, keepdims=True)))": 2,
    "(lambda e: e * (1 / e.sum(AXIS, keepdims=True)))"
    "(jnp.exp({0} - lax.stop_gradient({0}.max(AXIS, keepdims=True))))": 1,
    "(lambda e: e / e.sum(AXIS, keepdims=True))"
    "(jnp.exp2(1.442695 * ({0} - {0}.max(AXIS, keepdims=True))))": 1,
    "jnp.exp({0} - jax.nn.logsumexp({0}, AXIS, keepdims=True))": 1,
    "jnp.exp(jax.nn.log_softmax({0}, AXIS))": 1,
}
_UNNORMALISED = ("jax.nn.sigmoid({0} - 3)", "jnp.square(jax.nn.relu({0})) / 16", "jnp.exp({0} - 4)")


@dataclasses.dataclass(frozen=True)
class Axes:
    """Extents by einsum letter, and the order of the scores' axes. A missing letter has no axis.

    They are the batch b, key heads h, query heads g of each, lengths t and s, and widths d and e.
    """

    extents: dict[str, int]
    scores: str = ""

    def spelt(self, letters: str) -> str:
        return "".join(letter for letter in letters if letter in self.extents)

    def shape(self, letters: str) -> tuple[int, ...]:
        return tuple(self.extents[letter] for letter in self.spelt(letters))

    def along(self, letters: str) -> tuple[int, ...]:
        """The shape of an array that varies with `letters`, and broadcasts to the scores."""
        return tuple(self.extents[axis] if axis in letters else 1 for axis in self.scores)

    def positions(self, letter: str) -> str:
        return f"jnp.arange({self.extents[letter]}).reshape({self.along(letter)})"


def _extents(b: Builder) -> dict[str, int]:
    lengths = (128, 256, 64, 192, 384) if b.aligned else (150, 33, 131, 200, 77, 270, 9)
    widths = (64, 128, 32, 16) if b.aligned else (64, 24, 40, 72, 20, 7)
    s, d = b.pick(lengths), b.pick(widths)
    t = {"self": s, "cross": b.pick(lengths), "decode": b.pick((1, 4))}[
        b.option({"self": 6, "cross": 3, "decode": 1})
    ]
    extents = {"t": t, "s": s, "d": d, "e": b.pick(widths) if b.chance(20) else d}
    size = t * s
    for letter, percent in b.shuffled((("b", 65), ("h", 80), ("g", 35))):
        if b.chance(percent):
            extent = b.pick((2, 1, 3, 2))
            extents[letter] = extent if size * extent <= MAX_SCORES else 1
            size *= extents[letter]
    return extents


def _dtype(b: Builder) -> str:
    return b.weighted({"bf16": 7, "f16": 2, "f32": 1})


def _lengths(b: Builder, axes: Axes) -> np.ndarray:
    """How many keys each sequence has. Some have one, and a few none."""
    s = axes.extents["s"]
    lengths = b.rng.integers(1, s + 1, axes.extents.get("b", 1))
    lengths[0] = b.weighted({int(lengths[0]): 6, s: 1, 1: 1, 0: 1})
    # With one key in every sequence, the true gradients of q and k are zero throughout. The oracle
    # then has no scale for the rounding error of a backward pass that sums in another order.
    lengths[-1] = max(lengths[-1], 2) if lengths.max() == 1 else lengths[-1]
    return lengths


def _mask_of(b: Builder, axes: Axes, kind: str, lengths: np.ndarray) -> Value:
    t, s = axes.extents["t"], axes.extents["s"]
    i, j = axes.positions("t"), axes.positions("s")
    match kind:
        case "causal":
            triangle = f"jnp.tril(jnp.ones(({t}, {s}), bool))"
            triangle += ".T" * (axes.scores.index("s") < axes.scores.index("t"))
            spellings = f"{i} >= {j}", f"{triangle}.reshape({axes.along('ts')})"
            return b.let(
                b.pick(
                    (*spellings, *spellings, f"{j} <= {i} + {s - t}", f"~({j} > {i})", f"{j} < {i}")
                )
            )
        case "window":
            width = b.pick((16, 64, 37, 130))
            return b.let(
                b.pick((f"({i} >= {j}) & ({i} - {j} < {width})", f"jnp.abs({i} - {j}) <= {width}"))
            )
        case "blocks":
            size = b.pick((64, 24, 128))
            return b.let(
                b.pick((f"{i} // {size} == {j} // {size}", f"({i} >= {j}) | ({j} < {size})"))
            )
        case "lengths":
            return b.let(f"{j} < {{0}}", b.given(lengths.reshape(axes.along("b")), "i32"))
        case "documents" if t == s:
            ids = b.given(np.sort(b.rng.integers(0, 4, (*axes.shape("b"), t))), "i32")
            return b.let(
                f"{{0}}.reshape({axes.along('bt')}) == {{0}}.reshape({axes.along('bs')})", ids
            )
    shape = axes.along(b.pick(("bts", "bs", "ts", "bhgts")))
    return b.given(b.rng.random(shape) < b.pick((0.7, 0.05)), "pred")


def _mask_kinds(b: Builder) -> list[str]:
    kinds = {"causal": 6, "window": 3, "blocks": 1, "lengths": 3, "documents": 2, "stored": 2}
    return [b.option(kinds) for _ in range(b.weighted({1: 6, 0: 2, 2: 2}))]


def _cache(b: Builder, axes: Axes, letters: str, dtype: str, lengths: np.ndarray | None) -> Value:
    """Keys or values. With `lengths`, what lies past them is not finite."""
    shape = axes.shape(letters)
    if lengths is not None:
        like = dataclasses.replace(axes, scores=axes.spelt(letters))
        past = np.arange(axes.extents["s"]).reshape(like.along("s")) >= lengths.reshape(
            like.along("b")
        )
        b.features.add("nan_under_mask")
        return b.given(np.where(past, b.pick((np.nan, np.inf)), b.data(shape, dtype)), dtype)
    if b.chance(7):
        b.features.add("int8_cache")
        scales = tuple(1 if x in "de" else axes.extents[x] for x in axes.spelt(letters))
        codes = b.cast(b.input(shape, "i8"), dtype)
        return b.let("{0} * {1}", codes, b.input(scales, dtype, 0.01))
    return b.input(shape, dtype)


def _changed_scores(b: Builder, axes: Axes, s: Value) -> Value:
    if b.chance(15):
        b.features.add("capped")
        s = b.let("20 * jnp.tanh({0} / 20)", s)
    match b.option({"no_bias": 7, "bias": 2, "slopes": 1}):
        case "bias":
            shape = axes.along(b.pick(("hgts", "bs", "bhgts", "ts")))
            return b.let("{0} + {1}", s, b.input(shape, s.dtype))
        case "slopes":
            distance = f"jnp.abs({axes.positions('t')} - {axes.positions('s')}).astype({s.dtype})"
            slopes = b.input(axes.along("hg"), s.dtype, 0.05)
            return b.let(f"{{0}} - jnp.abs({{1}}) * {distance}", s, slopes)
    return s


def _filled(b: Builder, s: Value, keep: Value) -> Value:
    lowest = "jnp.finfo({0}.dtype).min"
    large = "-3e4" if s.dtype == "f16" else b.pick(("-1e30", "-1e9"))
    fill = {"infinite_fill": "-jnp.inf", "lowest_fill": lowest, "finite_fill": large}[
        b.option({"infinite_fill": 4, "lowest_fill": 2, "finite_fill": 2})
    ]
    if b.chance(35) and (s.dtype != "f16" or fill != lowest):
        b.features.add("additive_mask")
        return b.let(f"{{0}} + jnp.where({{1}}, 0, {fill}).astype({s.dtype})", s, keep)
    return b.let(
        b.pick((f"jnp.where({{1}}, {{0}}, {fill})", f"jnp.where(~{{1}}, {fill}, {{0}})")), s, keep
    )


def _weights(b: Builder, s: Value, keep: Value | None, axis: int, kind: str) -> tuple[Value, Value]:
    """The weights, and the scores that they came from."""
    if kind == "softmax_where" and keep:
        return b.let(f"jax.nn.softmax({{0}}, {axis}, where={{1}})", s, keep), s
    if kind == "unnormalised":
        p = b.let(b.pick(_UNNORMALISED), s)
        return b.let(b.pick(("jnp.where({1}, {0}, 0)", "{0} * {1}")), p, keep) if keep else p, s
    s = _filled(b, s, keep) if keep else s
    if kind == "divided_late":
        return b.let(f"jnp.exp({{0}} - {{0}}.max({axis}, keepdims=True))", s), s
    if kind == "sink":  # One more logit takes weight, and has no value.
        top = b.let(f"jnp.maximum({{0}}.max({axis}, keepdims=True), 0.5)", s)
        e = b.let("jnp.exp({0} - {1})", s, top)
        return b.let(
            f"{{0}} / ({{0}}.sum({axis}, keepdims=True) + jnp.exp(0.5 - {{1}}))", e, top
        ), s
    return b.let(b.weighted(SOFTMAXES).replace("AXIS", str(axis)), s), s


def _einsum(b: Builder, axes: Axes, formula: str, x: Value, y: Value, wide: bool) -> Value:
    formula = "".join(c for c in formula if c in axes.extents or not c.isalpha())
    options = ", preferred_element_type=f32" * wide
    return b.let(f"jnp.einsum('{formula}', {{0}}, {{1}}{options})", x, y)


def attention(b: Builder) -> list[Value]:
    dtype, axes = _dtype(b), Axes(_extents(b))
    queries, keys = b.pick((("bthg", "bsh"), ("bhgt", "bhs"), ("bthg", "bsh"), ("tbhg", "sbh")))
    scores = b.weighted({"bhgts": 8, "bthgs": 2, "bhgst": 1})
    axes = dataclasses.replace(axes, scores=axes.spelt(scores))
    kinds, lengths = _mask_kinds(b), _lengths(b, axes)
    hidden = lengths if "lengths" in kinds and b.chance(35) else None
    key_axes = "bhds" if b.chance(10) else keys + "d"
    q = b.input(axes.shape(queries + "d"), dtype, b.pick((1, 1, 4)))
    k = _cache(b, axes, key_axes, dtype, hidden)
    has_unit_values = b.chance(12)
    if has_unit_values:
        v = b.given(np.ones(axes.shape(keys + "e")), dtype)
    else:
        v = _cache(b, axes, keys + "e", dtype, hidden)
    if "h" in axes.extents and "g" not in axes.extents and b.chance(25):
        k, v = _with_shared_heads(b, axes, k, key_axes), _with_shared_heads(b, axes, v, keys)

    scale, scaled = f"{{0}} * {axes.extents['d'] ** -0.5:.4}", b.pick(("scores", "scores", "q"))
    q = b.let(scale, q) if scaled == "q" else q
    score_type = b.option({"f32_scores": 6, "widened_scores": 2, "narrow_scores": 2})
    s = _einsum(b, axes, f"{queries}d,{key_axes}->{scores}", q, k, score_type == "f32_scores")
    s = b.cast(s, "f32") if score_type == "widened_scores" else s
    s = _changed_scores(b, axes, b.let(scale, s) if scaled == "scores" else s)
    keep = None
    for mask in (_mask_of(b, axes, kind, lengths) for kind in kinds):
        keep = b.let("{0} & {1}", keep, mask) if keep else mask
    axis = axes.scores.index("s") - len(axes.scores)
    kind = b.option(
        {"softmax": 12, "softmax_where": 3, "divided_late": 2, "sink": 1, "unnormalised": 2}
    )
    p, s = _weights(b, s, keep, axis, kind)

    used, is_dropped = p, b.chance(8)
    if is_dropped:
        b.features.add("dropout")
        used = b.let("jnp.where({1}, {0} / 0.6, 0)", p, b.input(p.shape, "pred"))
    result = scores.replace("s", "") if kind == "divided_late" else queries
    out = _einsum(b, axes, f"{scores},{keys}e->{result}e", b.cast(used, dtype), v, b.chance(35))
    if kind == "divided_late":
        out = b.let(f"{{0}} / {{1}}.sum({axis})[..., None]", out, p)
    if (
        has_unit_values
        and not is_dropped
        and kind not in ("sink", "unnormalised")
        and s.dtype == "f32"
    ):
        b.bounds.append(Bound(0, None, 0.97, 1.03, "the weights sum to 1"))
        return [out]
    out = _after(b, out, dtype)
    match b.option({"output_only": 16, "with_logsumexp": 2, "with_weights": 1}):
        case "with_logsumexp":
            return [out, b.let(f"jax.nn.logsumexp({{0}}, {axis})", s)]
        case "with_weights":
            return [out, p]
    return [out]


def _with_shared_heads(b: Builder, axes: Axes, x: Value, letters: str) -> Value:
    """Every head reads the first one's keys."""
    b.features.add("repeated_heads")
    axis, heads = axes.spelt(letters).index("h"), axes.extents["h"]
    first = b.let(f"lax.slice_in_dim({{0}}, 0, 1, axis={axis})", x)
    return b.let(
        b.pick((f"jnp.repeat({{0}}, {heads}, {axis})", f"jnp.broadcast_to({{0}}, {x.shape})")),
        first,
    )


def _after(b: Builder, out: Value, dtype: str) -> Value:
    match b.option({"returned": 6, "narrowed": 2, "gated": 1, "projected": 1}):
        case "narrowed":
            return b.cast(out, dtype)
        case "gated":
            return b.let("{0} * jax.nn.sigmoid({1})", out, b.input(out.shape, out.dtype))
        case "projected":
            w = b.input((out.shape[-1], b.small_extent()), dtype, out.shape[-1] ** -0.5)
            return b.let("{0} @ {1}", b.cast(out, dtype), w)
    return out


def library_attention(b: Builder) -> list[Value]:
    """`jax.nn.dot_product_attention`, with any of its options."""
    # XLA's CPU back end lacks the algorithm that it asks for on f16.
    dtype, extents = b.weighted({"bf16": 8, "f32": 1}), {"b": 1, "h": 1, "g": 1} | _extents(b)
    batch, groups, t, s, d = (extents[letter] for letter in "bhtsd")
    heads = groups * extents["g"]
    operands = [
        b.input((batch, *shape, d), dtype) for shape in ((t, heads), (s, groups), (s, groups))
    ]
    options = ["is_causal=True"] * b.chance(55) + ["scale=0.2"] * b.chance(15)
    if b.chance(20):
        options.append(f"local_window_size=({b.pick((20, 64, 100))}, {b.pick((0, 30))})")
    arrays = {
        "bias": lambda: b.input((b.pick((1, batch)), heads, t, s), b.pick((dtype, "f32"))),
        "mask": lambda: b.input((batch, 1, t, s), "pred"),
        "key_value_seq_lengths": lambda: b.given(b.rng.integers(1, s + 1, batch), "i32"),
        "query_seq_lengths": lambda: b.given(b.rng.integers(1, t + 1, batch), "i32"),
    }
    for name, make in arrays.items():
        if b.chance(15):
            options.append(f"{name}={{{len(operands)}}}")
            operands.append(make())
    call = ", ".join(["{0}, {1}, {2}", *options])
    return [_after(b, b.let(f"jax.nn.dot_product_attention({call})", *operands), dtype)]
