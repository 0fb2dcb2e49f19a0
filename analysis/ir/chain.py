"""`Chain`: a kernel in which products feed products, as a frozen value.

Its *scores* are values at each row `m` and column `n`, which never reach memory. They are
elementwise functions of `Inner` products, which sum over a short axis. `Total`s then sum them, or
their products with a matrix, over `n`. Attention is

    out[m, d] = Total(Decay(s), v[n, d]) / Total(Decay(s))    with s = Inner(q[m, d], k[n, d])

A short axis is a coordinate named by its depth of nesting and its extent, such as `d128`. The
digits of the batch are `b0`, `b1`, ..., and those that totals sum over beside `n` are `r0`, ...
"""

from __future__ import annotations

import dataclasses
import functools
import math

from analysis import dtypes
from analysis.ir.gemm import Array, Result
from analysis.ir.index import Index, Var, coordinate
from analysis.ir.nodes import Load, Node
from analysis.ir.terms import find, fingerprint

# The longest short axis. A block holds all of it, in registers or in shared memory.
MAX_WIDTH = 256
_DEPTHS = "defghklopq"
MAX_NESTING = len(_DEPTHS)


def short_axis(extent: int, nesting: int = 0) -> str:
    return f"{_DEPTHS[nesting]}{extent}"


def is_short(name: str) -> bool:
    return name[0] in _DEPTHS and name[1:].isdigit()


def extent_of(axis: str) -> int:
    return int(axis[1:])


def along(axis: str) -> Index:
    return coordinate(axis, extent_of(axis))


class Inner(Node):
    """The sum of `lhs * rhs` over a short `axis`. Operands have the tensor cores' type.

    In a finished `Chain`, only `rhs` varies along the columns, and only `lhs` along the rows.
    """

    lhs: Node
    rhs: Node
    axis: str

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return (self.lhs.names | self.rhs.names) - {self.axis}


class Decay(Node):
    """`exp(slope * (value - top))`, where `top` is the greatest `value` of the row.

    As a factor of a total's weight it can be summed online: from the greatest value so far, with
    the sum scaled down whenever that grows. A `top` that is not finite counts as zero.
    """

    value: Node
    slope: float


class Total(Node):
    """The sum ("add") or the maximum ("max") of `weight` over the coordinates `over`.

    "any" is the maximum of a weight that is 0 or 1, and matters only where a sum is not zero.

    With `values`, it is the sum of `weight * values`, on the tensor cores: the weight is first
    rounded to their type. They vary along the short `axis`, and so does the total.
    """

    op: str
    weight: Node
    values: Node | None
    axis: str
    over: tuple[str, ...]

    @functools.cached_property
    def names(self) -> frozenset[str]:
        own = self.weight.names | (self.values.names | {self.axis} if self.values else set())
        return own - set(self.over)


@dataclasses.dataclass(frozen=True)
class Chain:
    """All that one kernel computes.

    Attributes:
        batch, outer: the extents of the digits `b0`, ... and `r0`, ...
        results: each has one write. Those that vary along `n` are not summed over it.
        exact: f32 operands are multiplied in full, not as TF32.
    """

    inputs: tuple[Array, ...]
    batch: tuple[int, ...]
    outer: tuple[int, ...]
    m: int
    n: int
    results: tuple[Result, ...]
    exact: bool = False

    @functools.cached_property
    def inners(self) -> list[Inner]:
        return find(self.results, Inner)

    @functools.cached_property
    def totals(self) -> list[Total]:
        return find(self.results, Total)

    @functools.cached_property
    def keeps_n(self) -> bool:
        """Whether the results have an element for each score, as a bias's gradient has."""
        return any("n" in result.writes[0].address.names for result in self.results)

    @functools.cached_property
    def is_kernel(self) -> bool:
        """Without scores there is no matrix product, and XLA computes the results."""
        return bool(self.totals) or self.keeps_n

    @property
    def batch_digits(self) -> dict[str, int]:
        return {f"b{i}": size for i, size in enumerate(self.batch)}

    @property
    def outer_digits(self) -> dict[str, int]:
        return {f"r{i}": size for i, size in enumerate(self.outer)}

    @functools.cached_property
    def extents(self) -> dict[str, int]:
        """The extent of every coordinate."""
        names = {var.name for var in find(self.results, Var)} | {x.axis for x in self.inners}
        names |= {total.axis for total in self.totals if total.values}
        short = {name: extent_of(name) for name in sorted(names) if is_short(name)}
        return {**self.batch_digits, **self.outer_digits, "m": self.m, "n": self.n, **short}

    @property
    def b(self) -> int:
        return math.prod(self.batch)

    @property
    def r(self) -> int:
        return math.prod(self.outer)

    @property
    def k(self) -> int:
        """The multiply-adds that each score takes part in."""
        widths = [x.axis for x in self.inners if "n" in x.names]
        return sum(map(extent_of, widths + [t.axis for t in self.totals if t.values]))

    @property
    def products(self) -> int:
        return len(self.inners) + sum(total.values is not None for total in self.totals)

    @property
    def scores(self) -> int:
        return self.b * self.r * self.m * self.n

    @functools.cached_property
    def flops(self) -> int:
        """With no tile skipped."""
        nested = (x for x in self.inners if "n" not in x.names)
        each_row = sum(
            extent_of(x.axis) * math.prod(map(extent_of, filter(is_short, x.names))) for x in nested
        )
        return 2 * (self.scores * self.k + self.b * self.m * each_row)

    @property
    def operand_type(self) -> dtypes.DType:
        """The widest type that enters the tensor cores."""
        operands = [x.lhs for x in self.inners] + [t.values for t in self.totals if t.values]
        return max((x.dtype for x in operands), key=dtypes.bits)

    def bytes_read(self, roots: object) -> int:
        """The size of the inputs that the loads under `roots` read."""
        return sum(self.inputs[i].nbytes for i in {load.array for load in find(roots, Load)})

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint(self)

    def __hash__(self) -> int:
        return hash(self.digest)
