"""Products whose results go somewhere: in place, by key, through a norm, or through a split sum."""

from tests.random_programs import elementwise, operands
from tests.random_programs.builder import Builder, Value, replaced
from tests.random_programs.epilogues import epilogue, transform
from tests.random_programs.structures import group_sizes
from tests.random_programs.subject import FLOATS


def _product(b: Builder, k: int = 0) -> Value:
    """A dense, batched or grouped product, with a prologue now and then."""
    b.nans = False  # Left to XLA, a grouped product spreads one group's NaN over the others.
    dtype, m = b.pick(FLOATS), b.small_extent()
    k, n = k or b.small_extent(), b.small_extent()
    kind = b.option({"dense": 5, "batched": 2, "grouped": 2})
    x = operands.operand(b, (2, m, k) if kind == "batched" else (m, k), dtype, b.between(0, 1))
    w = operands.operand(b, (3, k, n) if kind == "grouped" else (k, n), dtype, 0, k**-0.5)
    if kind == "grouped":
        return b.let("lax.ragged_dot({0}, {1}, {2})", x, w, group_sizes(b, 3, m))
    return b.let("{0} @ {1}", x, w)


def _value(b: Builder) -> Value:
    y = _product(b)
    changed = transform(b, y, b.between(0, 2))
    return changed if changed.rank and changed.size else y


def _also(b: Builder, table: Value, y: Value) -> tuple[Value, ...]:
    """Now and then, the array as it was or the product itself is needed too."""
    return b.weighted({(): 6, (table,): 1, (y,): 1})


def slice_update(b: Builder) -> list[Value]:
    y = _value(b)
    table = b.input(tuple(extent + b.margin() for extent in y.shape), y.dtype)
    starts = ", ".join(f"{{{2 + axis}}}.astype(i32)" for axis in range(y.rank))
    indices = (b.indices((), extent) for extent in table.shape)
    updated = b.let(f"lax.dynamic_update_slice({{0}}, {{1}}, [{starts}])", table, y, *indices)
    return [updated, *_also(b, table, y)]


def scatter(b: Builder) -> list[Value]:
    y = _value(b)
    axis, extent = b.between(0, y.rank - 1), b.small_extent()
    table, keys = b.input(replaced(y.shape, axis, extent), y.dtype), (y.shape[axis],)
    method, mode = b.option({"set": 1, "add": 1}), b.pick((None, "clip", "drop"))
    template = f"{{0}}.at[{':, ' * axis}{{2}}].{method}({{1}}, mode={mode!r})"
    return [b.let(template, table, y, b.indices(keys, extent)), *_also(b, table, y)]


def sum_by_key(b: Builder) -> list[Value]:
    y, count, is_sorted = _value(b), b.pick((1, 7, 40)), b.chance(50)
    keys = b.indices(y.shape[:1], count, hostile=not is_sorted)
    keys = b.let("jnp.sort({0})", keys) if is_sorted else keys
    template = f"jax.ops.segment_sum({{0}}, {{1}}, {count}, indices_are_sorted={is_sorted})"
    return [transform(b, b.let(template, y, keys), b.between(0, 1))]


def new_state(b: Builder) -> list[Value]:
    """Results of their inputs' types, which take those buffers if they are donated."""
    y, states = _value(b), []
    for _ in range(b.between(1, 3)):
        old = b.input(y.shape, y.dtype)
        old = b.let("jnp.flip({0}, -1)", old) if b.chance(15) else old
        states.append(y := elementwise.combine(b, y, old))
    return b.shuffled(states)


def norm(b: Builder) -> list[Value]:
    y = _product(b)
    y = elementwise.combine(b, y, b.input(y.shape, y.dtype)) if b.chance(40) else y
    if heads := b.chance(40) and b.divisor(y.shape[-1]):
        y = b.let(f"{{0}}.reshape({(*y.shape[:-1], heads, -1)})", y)
    y = b.cast(y, "f32") if b.chance(50) else y
    along = f"axis={b.weighted({-1: 6, 0: 1})}, keepdims=True"
    template = b.pick((
        f"{{0}} * lax.rsqrt(jnp.mean({{0}} * {{0}}, {along}) + 1e-3)",
        f"({{0}} - {{0}}.mean({along})) / jnp.sqrt({{0}}.var({along}) + 1e-2)",
        f"{{0}} / (jnp.linalg.norm({{0}}, {along}) + 1e-2)",
        f"{{0}} / (jnp.abs({{0}}).max({along}) + 1e-2)",
        f"jax.nn.softmax({{0}}, {along.split(',', maxsplit=1)[0]})",
    ))  # fmt: skip
    return epilogue(b, b.let(template, y))


def long_sum(b: Builder) -> list[Value]:
    """Few tiles and many steps of k, which blocks can share."""
    return epilogue(b, _product(b, k=b.pick((512, 448) if b.aligned else (520, 509))))


STRUCTURES = {slice_update: 2, scatter: 3, sum_by_key: 2, new_state: 2, norm: 4, long_sum: 3}
