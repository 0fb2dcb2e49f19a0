"""Programs that ask for more work than they need, which "auto" rewrites, and near misses."""

from tests.random_programs import elementwise, operands
from tests.random_programs.builder import FLOATS, Builder, Value
from tests.random_programs.epilogues import pick_label, slice_result, transform


def _matrices(b: Builder, *shapes: tuple[int, ...]) -> list[Value]:
    dtype = b.pick(FLOATS)
    return [operands.operand(b, shape, dtype, int(b.chance(25)), 0.4) for shape in shapes]


def _extents(b: Builder, count: int) -> list[int]:
    return [b.pick((8, 16, 32) if b.aligned else (5, 1, 12, 23)) for _ in range(count)]


def part_of_a_product(b: Builder) -> list[Value]:
    m, k = b.small_extent(), b.small_extent()
    n, batch = m if b.chance(50) else b.small_extent(), (2,) * b.chance(25)
    y = b.let("{0} @ {1}", *_matrices(b, (*batch, m, k), (*batch, k, n)))
    y = b.let("{0}.mT", y) if b.chance(20) else y
    for _ in range(b.between(0, 2)):
        side = b.input(elementwise.broadcastable(b, y.shape), y.dtype)
        y = elementwise.combine(b, y, side) if b.chance(50) else elementwise.unary(b, y)
    match b.option({"diagonal": 2, "window": 3, "gathered": 3, "labelled": 1}):
        case "diagonal":
            function = b.pick(("diagonal", "trace"))
            return [b.let(f"jnp.{function}({{0}}, {b.between(-2, 2)}, -2, -1)", y)]
        case "window":
            return [slice_result(b, y) or y]
        case "gathered":
            points = tuple(_extents(b, b.between(0, 2)))
            return [operands.gather_along(b, y, b.between(0, y.rank - 1), points)]
    return pick_label(b, y)


def top_of_a_product(b: Builder) -> list[Value]:
    (m, k), n, batch = _extents(b, 2), b.pick((64, 131, 200)), (2,) * b.chance(25)
    y = b.let("{0} @ {1}", *_matrices(b, (*batch, m, k), (*batch, k, n)))
    for _ in range(b.between(0, 2)):
        side = b.input(elementwise.broadcastable(b, y.shape), y.dtype)
        y = elementwise.combine(b, y, side) if b.chance(50) else elementwise.unary(b, y)
    return [b.let(f"lax.top_k({{0}}, {b.between(1, 3)})[{b.between(0, 1)}]", y)]


def one_hot_rows(b: Builder) -> list[Value]:
    rows, width, count = b.small_extent(), b.small_extent(), b.small_extent()
    (table,), picks = _matrices(b, (rows, width)), b.indices((count,), rows)
    hot = b.pick((
        f"jax.nn.one_hot({{0}}, {rows}, dtype={table.dtype})",
        f"({{0}}[:, None] == jnp.arange({rows})).astype({table.dtype})",
        f"jnp.where(jnp.arange({rows}) == {{0}}[:, None], 1, 0).astype({table.dtype})",
        f"({{0}}[:, None] == jnp.arange({rows}) + 1).astype({table.dtype})",
        f"({{0}}[:, None] == jnp.arange({rows}) // 2).astype({table.dtype})",
        f"({{0}}[:, None] >= jnp.arange({rows})).astype({table.dtype})",
        f"jnp.where(jnp.arange({rows}) == {{0}}[:, None], 2, 0).astype({table.dtype})",
    ))  # fmt: skip
    y = b.let(b.pick(("{0} @ {1}", "{1}.T @ {0}.T")), b.let(hot, picks), table)
    return [transform(b, y, b.between(0, 1))]


def picked_matrices(b: Builder) -> list[Value]:
    tokens, experts, (k, n) = b.small_extent(), b.pick((2, 3, 8)), _extents(b, 2)
    x, w = _matrices(b, (tokens, k), (experts, k, n))
    each = b.pick(((), (2,)))
    picked = operands.gather_along(b, w, 0, (tokens, *each))
    templates = ("jnp.einsum('tk,t...kn->t...n', {0}, {1})", "jax.vmap(jnp.matmul)({0}, {1})")
    return [transform(b, b.let(b.pick(templates), x, picked), b.between(0, 1))]


def thin_products(b: Builder) -> list[Value]:
    count, k, n = _extents(b, 3)
    rows = (count, k), (count, n)
    outer = "jax.vmap(jnp.outer)({0}, {1})"
    template, shapes = b.pick((
        (f"jnp.square({outer}).sum(0)", rows),
        (f"jnp.abs({outer}).sum((1, 2))", rows),
        ("(jnp.einsum('bk,bn->bkn', {0}, {1}) ** 2).sum(0)", rows),
        ("jnp.tanh(jnp.einsum('bk,bn->bkn', {0}, {1})).sum(0)", rows),
        ("jnp.einsum('ni,cij,nj->nc', {0}, {1}, {0})", ((count, k), (n, k, k))),
        ("jnp.exp(-(({0}[:, None, :3] - {0}[:, :3]) ** 2).sum(-1)) @ {1}", rows),
        ("jnp.abs({0}[:, None, :4] * {0}[:, :4]).sum(-1) @ {1}[:, 0]", rows),
        ("jnp.einsum('bjd,bj->bd', {0}[{2}], {1})", ((24, k), (count, n))),
    ))  # fmt: skip
    return [b.let(template, *_matrices(b, *shapes), b.indices((count, n), 24))]


def products_of_one_array(b: Builder) -> list[Value]:
    m, k = b.pick(((32, 64), (64, 48)) if b.aligned else ((37, 29), (24, 50)))
    widths, batch = _extents(b, b.between(2, 4)), (2,) * b.chance(25)
    x, *weights = _matrices(b, (*batch, m, k), *((k, min(n, 16)) for n in widths))
    results = []
    for w in weights:
        if results and b.chance(20):  # It needs an earlier one, so it cannot join that.
            w = b.let("{0} * jnp.tanh({1}).max()", w, results[-1])
        spellings = ("{0} @ {1}", "jnp.einsum('kn,...mk->...nm', {1}, {0})", "{0} @ {1}[:, 0]")
        results.append(transform(b, b.let(b.pick(spellings), x, w), b.between(0, 2)))
    return results


STRUCTURES = {
    part_of_a_product: 5,
    top_of_a_product: 2,
    one_hot_rows: 2,
    picked_matrices: 2,
    thin_products: 3,
    products_of_one_array: 3,
}
