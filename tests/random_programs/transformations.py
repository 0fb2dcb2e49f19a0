"""JAX's transformations around any program, with `fuse` at any depth among them, on any mesh.

A step defines a new `program` that calls the last one. It returns None if it does not apply. The
leaves of the old result come first in the new one, or the step drops the program's bounds.
"""

import contextlib
import dataclasses
import itertools

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from tests.random_programs.builder import Builder
from tests.random_programs.subject import (
    AXIS,
    FLOATS,
    NAMES,
    Placement,
    Program,
    floats,
    unchanged,
)

#: The length of a batch, of a scan and of a mesh's axis.
COPIES = 2
_POLICIES = (
    "jax.checkpoint_policies.dots_saveable",
    "jax.checkpoint_policies.save_only_these_names('kept')",
    "jax.checkpoint_policies.everything_saveable",
    "None",
)


def _names(indices) -> str:
    return "".join(f"a{i}, " for i in indices).removesuffix(" ")


def _all(p: Program) -> str:
    return _names(range(len(p.args)))


def _wrapped(p: Program, *lines: str, **changes) -> Program:
    """A program of `lines`, in which `INNER` is `p`'s function."""
    inner, new = f"f{p.source.count('def ')}", dataclasses.replace(p, **changes)
    types = ", ".join(f"{NAMES[x.dtype]}{list(x.shape)}" for x in new.args)
    body = "".join(f"\n    {line}" for line in lines).replace("INNER", inner)
    source = p.source.replace("def program(", f"def {inner}(")
    return dataclasses.replace(new, source=f"{source}\ndef program({_all(new)}):  # {types}{body}")


def _some_free(b: Builder, p: Program, percent: int) -> list[int]:
    return [i for i in p.free if b.chance(percent)] or [b.pick(p.free)]


def _like(b: Builder, types) -> tuple[np.ndarray, ...]:
    return tuple(b.data(x.shape, NAMES[x.dtype]).astype(x.dtype) for x in types)


def _stacked(b: Builder, p: Program) -> tuple[tuple[int | None, ...], tuple[np.ndarray, ...]]:
    """Gives some arguments a leading axis. Returns `vmap`'s axes, and the arguments."""
    mapped = _some_free(b, p, 40)
    args = (
        np.stack([x, b.rng.permutation(x.ravel()).reshape(x.shape)]) if i in mapped else x
        for i, x in enumerate(p.args)
    )
    return tuple(0 if i in mapped else None for i in range(len(p.args))), tuple(args)


def fused(b: Builder, p: Program) -> Program:
    return _wrapped(p, f"return fuse(INNER)({_all(p)})")


def checkpoint(b: Builder, p: Program) -> Program:
    return _wrapped(p, f"return jax.checkpoint(INNER, policy={b.pick(_POLICIES)})({_all(p)})")


def vmap(b: Builder, p: Program) -> Program:
    axes, args = _stacked(b, p)
    return _wrapped(p, f"return jax.vmap(INNER, {axes})({_all(p)})", args=args)


def scan(b: Builder, p: Program) -> Program:
    """Over stacked arguments. A result of some other argument's type becomes the next one."""
    axes, args = _stacked(b, p)
    sliced = _names(i for i, axis in enumerate(axes) if axis is not None)
    fed_back = (
        (f"a{i}", f"jnp.tanh(floats(y)[{j}])")
        for i, (j, y) in itertools.product(p.free, enumerate(floats(p.types)))
        if axes[i] is None and (y.shape, y.dtype) == (args[i].shape, args[i].dtype)
    )
    carry, following = next(fed_back, ("count", "count + 1"))
    return _wrapped(
        p,
        f"def step({carry}, xs):",
        f"    {sliced} = xs",
        f"    y = INNER({_all(p)})",
        f"    return {following}, y",
        "count = 0",
        f"return lax.scan(step, {carry}, ({sliced}), reverse={b.chance(25)})[1]",
        args=args,
    )


def cond(b: Builder, p: Program) -> Program:
    nothing = "lambda *xs: jax.tree.map(jnp.zeros_like, INNER(*xs))"
    line = f"return lax.cond(a{len(p.args)}, INNER, {nothing}, {_all(p)})"
    return _wrapped(p, line, args=(*p.args, np.array(True)))


def shard_map(b: Builder, p: Program) -> Program:
    axes, args = _stacked(b, p)
    line = f"return per_device(jax.vmap(INNER, {axes}), {axes}, {b.chance(50)})({_all(p)})"
    return _wrapped(p, line, args=args)


def auto_axes(b: Builder, p: Program) -> Program:
    return _wrapped(p, f"return auto_axes(INNER)({_all(p)})")


def vjp(b: Builder, p: Program) -> Program | None:
    if not (cotangents := _like(b, floats(p.types))):
        return None
    varied = _names(_some_free(b, p, 80))
    keeps_result = b.chance(90 if "wants_results" in p.features else 60)
    given = _names(range(len(p.args), len(p.args) + len(cotangents)))
    return _wrapped(
        p,
        f"def varied({varied}):",
        f"    y = INNER({_all(p)})",
        "    return floats(y), y",
        f"_, pull, y = jax.vjp(varied, {varied} has_aux=True)",
        f"return {'y, ' * keeps_result}pull([{given}])",
        args=p.args + cotangents,
        bounds=p.bounds * keeps_result,
    )


def jvp(b: Builder, p: Program) -> Program:
    varied = _some_free(b, p, 60)
    tangents = _like(b, [p.args[i] for i in varied])
    given = _names(range(len(p.args), len(p.args) + len(tangents)))
    function = f"lambda {_names(varied)}: floats(INNER({_all(p)}))"
    line = f"return jax.jvp({function}, ({_names(varied)}), ({given}))"
    return _wrapped(p, line, args=p.args + tangents, bounds=())


def loss(b: Builder, p: Program) -> Program | None:
    if not (results := floats(p.types)):
        return None
    weights = _like(b, [jax.ShapeDtypeStruct(y.shape, np.float32) for y in results])
    given = _names(range(len(p.args), len(p.args) + len(weights)))
    pairs = f"zip(floats(INNER({_all(p)})), [{given}])"
    line = f"return sum((y.astype(f32) * weight).sum() for y, weight in {pairs})"
    return _wrapped(p, line, args=p.args + weights, bounds=())


def grad(b: Builder, p: Program) -> Program | None:
    result = p.types
    if getattr(result, "shape", None) != () or NAMES[result.dtype] not in FLOATS:
        return None
    function, varied = b.pick(("value_and_grad", "grad")), tuple(_some_free(b, p, 80))
    return _wrapped(p, f"return jax.{function}(INNER, {varied})({_all(p)})", bounds=())


def _steps(b: Builder, p: Program, mesh: str) -> list:
    """The steps to take, from the inside out."""
    wrappers = {checkpoint: 4, scan: 3, vmap: 2, cond: 1}
    steps = [b.weighted(wrappers) for _ in range(b.weighted({0: 5, 1: 4, 2: 1}))]
    steps = [checkpoint, *steps[1:]] if "wants_checkpoint" in p.features else steps
    steps += {"manual_mesh": [shard_map], "auto_axes": [auto_axes]}.get(mesh, [])
    derivatives = {(vjp,): 9, (loss, grad): 9, (jvp,): 1, (loss, grad, loss, grad): 1}
    if "wants_tangent" in p.features:
        steps.append(jvp)
    elif "wants_gradient" in p.features or b.chance(75):
        steps += b.weighted(derivatives)
    if steps and b.chance(50):
        steps.insert(b.between(0, len(steps) - 1), fused)
    return steps


def _traces(p: Program) -> bool:
    """Whether plain JAX takes the program on its mesh."""
    assert p.placement is not None
    mesh = AbstractMesh((COPIES,), (AXIS,), axis_types=(p.placement.axis_type,))
    shardings = p.placement.shardings(mesh)
    types = (
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s)
        for x, s in zip(p.args, shardings, strict=True)
    )
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            jax.eval_shape(p.under(unchanged), *types)
    except Exception:  # JAX has many errors for a sharding that it cannot infer.
        return False
    return True


def _on_a_mesh(b: Builder, p: Program, mesh: str) -> Program:
    """Shards the arguments. Explicit types refuse many ways, so simpler ones are tried next."""

    def even_axes(x: np.ndarray) -> list[int]:
        return [axis for axis, extent in enumerate(x.shape) if extent and extent % COPIES == 0]

    anyhow = [b.pick((None, *even_axes(x))) for x in p.args]
    leading = [
        0 if 0 in even_axes(x) and x.shape[:1] == p.args[0].shape[:1] else None for x in p.args
    ]
    nowhere = [None] * len(p.args)
    axis_type = AxisType.Auto if mesh == "automatic_mesh" else AxisType.Explicit
    attempts = [anyhow, leading, leading[:1] + nowhere[1:], nowhere]
    if mesh == "manual_mesh":
        axis_type, attempts = AxisType.Auto, [nowhere]
    placed = (dataclasses.replace(p, placement=Placement(axis_type, tuple(a))) for a in attempts)
    return next(filter(_traces, placed), p)


def transform(b: Builder, p: Program) -> Program:
    if not p.free:
        return p
    mesh = b.weighted(
        {"": 14, "explicit_mesh": 2, "automatic_mesh": 2, "manual_mesh": 2, "auto_axes": 1}
    )
    new = p
    for step in _steps(b, p, mesh):
        if (wrapped := step(b, new)) is None:
            continue
        wrapped = dataclasses.replace(wrapped, features=wrapped.features | {step.__name__})
        # JAX refuses some, such as `vmap` of most ragged products, or a pad's gradient by its fill.
        with contextlib.suppress(NotImplementedError, TypeError):
            _ = wrapped.types
            new = wrapped
    if not mesh:
        return new
    new = _on_a_mesh(b, new, mesh)
    return dataclasses.replace(new, features=new.features | {mesh}) if new.placement else p
