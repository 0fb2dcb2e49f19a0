"""A random program. It is kept as source text, so what is printed is what ran."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, ad_checkpoint, lax

DTYPES = {
    name: jnp.dtype(dtype)
    for name, dtype in {
        "f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16,
        "e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2, "e2m1": jnp.float4_e2m1fn,
        "i32": jnp.int32, "u32": jnp.uint32, "i16": jnp.int16, "i8": jnp.int8, "u8": jnp.uint8,
        "i4": jnp.int4, "u4": jnp.uint4, "pred": jnp.bool_,
    }.items()
}  # fmt: skip
NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = ("f32", "bf16", "f16")
#: The one axis of every mesh.
AXIS = "devices"


def floats(tree):
    """The leaves that a derivative is taken of."""
    return [leaf for leaf in jax.tree.leaves(tree) if NAMES.get(leaf.dtype) in FLOATS]


def per_device(fn, in_axes, check_vma):
    specs = tuple(P() if axis is None else P(AXIS) for axis in in_axes)
    return jax.shard_map(fn, in_specs=specs, out_specs=P(AXIS), check_vma=check_vma)


def auto_axes(fn):
    return jax.sharding.auto_axes(fn, out_sharding=P())


def unchanged(fn, *_, **__):
    return fn


#: What a program's source may name.
SCOPE = {
    "jax": jax, "jnp": jnp, "lax": lax, "named": ad_checkpoint.checkpoint_name, "floats": floats,
    **DTYPES,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Bound:
    """An invariant: however values are rounded, an output's sums along `axis` lie in a range.

    `axis` counts from the end, so that it survives a batch axis. With None, each element does.
    """

    output: int
    axis: int | None
    low: float
    high: float
    meaning: str

    def holds(self, result) -> np.ndarray:
        total = np.asarray(result).astype(np.float64)
        total = total if self.axis is None else total.sum(self.axis)
        return (self.low <= total) & (total <= self.high)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The type of a mesh's axis, and the axis of each argument that is sharded over it."""

    axis_type: jax.sharding.AxisType
    axes: tuple[int | None, ...]

    def shardings(self, mesh):
        specs = (P() if axis is None else P(*[None] * axis, AXIS) for axis in self.axes)
        return tuple(jax.NamedSharding(mesh, spec) for spec in specs)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Program:
    """A function and its arguments.

    Attributes:
      exact: the arguments are small integers, and the operations keep them so.
      aligned: extents and offsets are multiples of 8 or more.
      features: the names of the steps and types that went into it.
      free: the arguments that are random floats, as opposed to masks, indices and planted values.
    """

    source: str
    args: tuple[np.ndarray, ...]
    exact: bool
    aligned: bool
    features: frozenset[str]
    free: tuple[int, ...] = ()
    bounds: tuple[Bound, ...] = ()
    placement: Placement | None = None

    @property
    def fuses_inside(self) -> bool:
        """Whether the source says where `fuse` goes. Otherwise it goes around the whole."""
        return "fused" in self.features

    @functools.cached_property
    def fn(self):
        """The function, with no `fuse` and no mesh."""
        return self._define(fuse=unchanged, per_device=unchanged, auto_axes=unchanged)

    @functools.cached_property
    def types(self):
        """The shapes and types of its results."""
        return jax.eval_shape(self.fn, *self.args)

    def under(self, fuse):
        """The function as it runs on its mesh, with `fuse` in its place."""
        fn = self._define(fuse=fuse, per_device=per_device, auto_axes=auto_axes)
        return fn if self.fuses_inside else fuse(fn)

    def _define(self, **names):
        scope = SCOPE | names
        exec(compile(self.source, "<random program>", "exec"), scope)
        return scope["program"]

    def __repr__(self) -> str:
        notes = [*self.bounds, *[self.placement] * (self.placement is not None)]
        return "\n".join([self.source, *(f"# {note}" for note in notes)])
