"""What the rules ask about the operations that made a value."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from analysis import compat
from analysis.program.graph import Op, Value, bind_off_mesh
from analysis.rules import products, support

type Replacement = tuple[Callable[..., jax.Array | Sequence[jax.Array]], Sequence[Value]] | None

DEPTH = 24
CAST = "convert_element_type"


def is_plain(op: Op) -> bool:
    """Rules leave alone what is empty, symbolic or sharded, even over an axis of one device."""
    if any(any(compat.mesh_axes(value.aval)) for value in (*op.inputs, *op.outputs)):
        return False
    return all(isinstance(size, int) and size for value in op.inputs for size in value.shape)


def is_private(value: Value) -> bool:
    """Whether one operation alone reads `value`, and only once."""
    return len(value.users) == 1 and not value.returned


def made_by(value: Value, *names: str) -> Op | None:
    return value.op if value.op is not None and value.op.name in names else None


def history(value: Value, *names: str) -> tuple[Value, list[Op]]:
    """Follows first operands back through operations of `names`: to where, and those in order."""
    steps: list[Op] = []
    while len(steps) < DEPTH and (op := made_by(value, *names)):
        steps.append(op)
        value = op.inputs[0]
    return value, steps[::-1]


def replay(steps: Sequence[Op], first: jax.Array, others: Iterable[jax.Array] = ()) -> jax.Array:
    """Applies the `steps` of a history to another array. `others` are their further operands."""
    others = iter(others)
    for op in steps:
        first = op.primitive.bind(first, *(next(others) for _ in op.inputs[1:]), **op.params)
    return first


def cone(value: Value) -> tuple[list[Op], list[Value]]:
    """The cheap operations that make `value`, in order, and the arrays that they start from."""
    ops: dict[Op, None] = {}
    leaves: dict[Value, None] = {}

    def visit(v: Value, depth: int) -> None:
        if v.op is None or v.op.name not in support.RECOMPUTABLE or depth > DEPTH:
            if v.scalar is None:
                leaves[v] = None
        elif v.op not in ops:
            for operand in v.op.inputs:
                visit(operand, depth + 1)
            ops[v.op] = None

    visit(value, 0)
    return list(ops), list(leaves)


def spelling(op: Op, args: Sequence[Value]) -> list[Op]:
    """Copies of the operations from `args` to `op`, which changes to the graph leave alone."""
    found: dict[Op, None] = {}

    def visit(op: Op) -> None:
        for value in op.inputs:
            if value.op is not None and value not in args and value.op not in found:
                visit(value.op)
        found[op] = None

    visit(op)
    return [dataclasses.replace(op, inputs=list(op.inputs)) for op in found]


def tabulate(ops: Sequence[Op], given: Mapping[Value, np.ndarray], value: Value) -> np.ndarray:
    """Evaluates a small integer computation now, on no mesh."""

    def run(*arrays: jax.Array) -> jax.Array:
        known = dict(zip(given, arrays, strict=True))

        def read(v: Value) -> jax.Array:  # A literal has its mesh in its type.
            return known[v] if v in known else jnp.asarray(np.array(v.constant, v.dtype))

        for op in ops:
            results = bind_off_mesh(op, list(map(read, op.inputs)))
            known = dict(zip(op.outputs, results, strict=True)) | known
        return read(value)

    def now(x64: bool) -> np.ndarray:
        with jax.enable_x64(x64):
            return np.asarray(jax.jit(run)(*given.values())).ravel()

    # Another thread has neither the caller's trace nor its mesh, whose devices may be absent.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(now, jax.config.jax_enable_x64).result()


def is_positive_zero(value: Value) -> bool:
    number = history(value, "broadcast_in_dim", CAST)[0].scalar
    return number is not None and bool(number == 0) and not np.signbit(np.real(number))


def plus_zero(x: jax.Array) -> jax.Array:
    """`0 + x`, which is never a negative zero. XLA would drop the addition."""
    return jnp.where(x == 0, jnp.zeros_like(x), x)


def shows_signed_zeros(value: Value) -> bool:
    """Whether the sign of a zero in `value` could reach a result. No product shows it."""
    while not value.returned and [user.name for user in value.users] in (["transpose"], [CAST]):
        value = value.users[0].output
    return value.returned or not all(user.name in products.NAMES for user in value.users)


def follows_product(value: Value) -> bool:
    return any(made_by(leaf, *products.NAMES) for leaf in cone(value)[1])


def feeds_product(value: Value) -> bool:
    reached = {value}
    for _ in range(DEPTH):
        users = [user for v in reached for user in v.users]
        if any(user.name in products.NAMES for user in users):
            return True
        reached = {user.output for user in users if user.name in support.RECOMPUTABLE}
    return False
