"""A program under construction."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tests.random_programs.choices import Choices, Choose
from tests.random_programs.subject import DTYPES, FLOATS, NAMES, SCOPE, Bound, Program

type Shape = tuple[int, ...]

#: No step grows an array past this many elements, or an axis past this extent.
MAX_ELEMENTS = 150_000
MAX_EXTENT = 520

_AWKWARD = (2, 1, 3, 5, 6, 7, 12, 13, 15, 17, 24, 30, 31, 33, 36, 48, 63, 65, 67, 96, 100, 127, 129)
_LONG = (192, 200, 255, 257, 288)
_ALIGNED = {64: 6, 128: 6, 192: 1, 256: 2, 8: 1, 16: 1, 32: 1, 72: 1, 80: 1, 136: 1}


@dataclasses.dataclass(frozen=True)
class Value:
    """A variable of the program. It formats as its name."""

    name: str
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def replaced(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape` with any number of extents in the place of one."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def fits(shape: Shape) -> bool:
    return math.prod(shape) <= MAX_ELEMENTS and max(shape, default=0) <= MAX_EXTENT


def subscript(axis: int, index: str) -> str:
    return f"[{':, ' * axis}{index}]"


class Builder(Choices):
    def __init__(self, choose: Choose, *, exact: bool | None, aligned: bool | None) -> None:
        super().__init__(choose)
        drawn = self.chance(35), self.chance(45)
        self.exact = drawn[0] if exact is None else exact
        self.aligned = drawn[1] if aligned is None else aligned
        #: Offsets and the widths of pieces are multiples of this, where the extent allows.
        self.grain = self.pick((64, 8, 16, 32)) if self.aligned else 1
        self.rng = np.random.default_rng(self.between(0, 2**16))
        #: Whether NaN may reach a product.
        self.nans = True
        self.features: set[str] = set()
        self.bounds: list[Bound] = []
        self._inputs: dict[Value, np.ndarray] = {}
        self._free: list[int] = []
        self._lines: list[str] = []
        self._count = 0

    def extent(self) -> int:
        if self.aligned:
            return self.weighted(_ALIGNED)
        return self.pick(self.weighted({_AWKWARD: 70, _LONG: 9, (0,): 1}))

    def small_extent(self) -> int:
        """For programs whose point is not their shape. It is at least 2."""
        return self.pick((64, 128, 32, 72, 16) if self.aligned else (5, 12, 24, 33, 48, 67, 130))

    def divisor(self, extent: int) -> int | None:
        """A divisor of `extent` from 2 to itself; when aligned, one that leaves whole grains."""
        divisors = [d for d in range(2, extent + 1) if extent % d == 0]
        divisors = [d for d in divisors if extent // d % self.grain == 0] or divisors
        return self.pick(divisors) if divisors else None

    def margin(self) -> int:
        """How many elements to leave beside a slice."""
        return self.grain * self.between(0, 2 if self.aligned else 9)

    def pieces(self, extent: int, count: int) -> list[int]:
        """Widths that add up to `extent`. Some may be zero."""
        grain = self.grain if extent >= count * self.grain else math.gcd(extent, self.grain, 8)
        spare = int(extent >= 2 * grain and not self.chance(10))
        cuts = sorted(
            grain * self.between(spare, extent // grain - spare) for _ in range(count - 1)
        )
        return [int(width) for width in np.diff([0, *cuts, extent])]

    def one_of[T](self, steps: Sequence[Callable[..., T | None]], *args: Any) -> T | None:
        """The result of a random step among those that apply. The others return None."""
        left = list(steps)
        while left:
            step = left.pop(self.between(0, len(left) - 1))
            if (result := step(self, *args)) is not None:
                self.features.add(step.__name__)
                return result
        return None

    def option(self, weights: Mapping[str, int]) -> str:
        """A weighted choice among names, which is noted as a feature."""
        self.features.add(name := self.weighted(weights))
        return name

    def given(self, data: Any, dtype: str) -> Value:
        """A new argument that holds `data`."""
        data = np.asarray(data).astype(DTYPES[dtype])
        value = Value(f"a{len(self._inputs)}", data.shape, dtype)
        self._inputs[value] = data
        self.features.add(dtype)
        return value

    def held_by(self, argument: Value) -> np.ndarray:
        return self._inputs[argument]

    def data(self, shape: Shape, dtype: str, scale: float = 1.0) -> np.ndarray:
        if dtype == "pred":
            return self.rng.random(shape) < 0.6
        if self.exact:
            return self.rng.integers(0 if dtype[0] == "u" else -2, 3, shape).astype(np.float64)
        if jnp.issubdtype(DTYPES[dtype], jnp.integer):
            limits = jnp.iinfo(DTYPES[dtype])
            return self.rng.integers(max(limits.min, -256), min(limits.max, 256) + 1, shape)
        return np.asarray(scale * self.rng.standard_normal(shape))

    def input(self, shape: Shape, dtype: str, scale: float = 1.0) -> Value:
        data = self.data(shape, dtype, scale)
        if self.nans and dtype in FLOATS and data.size > 64 and self.chance(1):
            data.flat[self.between(0, data.size - 1)] = np.nan
            self.features.add("nan")
        if dtype in FLOATS:
            self._free.append(len(self._inputs))
        return self.given(data, dtype)

    def indices(self, shape: Shape, extent: int, *, hostile: bool = True) -> Value:
        """Positions on an axis. With `hostile`, some lie just or far outside it."""
        dtype = self.weighted({"i32": 6, "u32": 1, "i16": 1, "u8": int(extent < 256)})
        limits = np.iinfo(DTYPES[dtype])
        data = self.rng.integers(0, max(extent, 1), shape)
        if hostile:
            edges = [-1, -extent, -extent - 1, extent, extent + 1, limits.min, limits.max]
            outside = self.rng.choice(np.clip(edges, limits.min, limits.max), shape)
            data = np.where(self.rng.random(shape) < (0.2 if shape else 0.6), outside, data)
        return self.given(data, dtype)

    def let_many(self, expression: str, *operands: Value) -> list[Value]:
        """Appends a line that unpacks `expression`, in which `{0}`, `{1}`... are the operands."""
        return self._assign(expression, operands, unpack=True)

    def let(self, expression: str, *operands: Value) -> Value:
        return self._assign(expression, operands, unpack=False)[0]

    def _assign(self, expression: str, operands: Sequence[Value], *, unpack: bool) -> list[Value]:
        text = expression.format(*operands)
        types = {v.name: jax.ShapeDtypeStruct(v.shape, DTYPES[v.dtype]) for v in operands}
        results = jax.tree.leaves(jax.eval_shape(lambda xs: eval(text, SCOPE | xs), types))
        values = [
            Value(f"v{i}", result.shape, NAMES[result.dtype])
            for i, result in enumerate(results, self._count)
        ]
        self._count += len(values)
        targets = ", ".join(map(str, values))
        targets = f"[{targets}]" if unpack and len(values) == 1 else targets
        self._lines.append(f"    {targets} = {text}  # {', '.join(map(_type, values))}")
        return values

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.let(f"{{0}}.astype({dtype})", x)

    def finish(self, outputs: Sequence[Value]) -> Program:
        parameters = [
            f"    {value},  # {_type(value)}"
            + (f" = {data.tolist()}" if data.dtype.kind in "iu" and data.size <= 12 else "")
            for value, data in self._inputs.items()
        ]
        returned = f"    return {', '.join(map(str, outputs))}"
        source = "\n".join(["def program(", *parameters, "):", *self._lines, returned])
        args = tuple(self._inputs.values())
        features, free, bounds = frozenset(self.features), tuple(self._free), tuple(self.bounds)
        return Program(source, args, self.exact, self.aligned, features, free, bounds)


def slots(count: int) -> str:
    """A list of the first `count` operands, for `Builder.let`."""
    return "[" + ", ".join(f"{{{i}}}" for i in range(count)) + "]"


def _type(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"
