"""The table that tells each tile of rows which tiles of columns to visit.

A tile of scores is of one of three kinds:

- *skipped*, where no total gains anything;
- *interior*, wholly inside every mask, where a cheaper program serves;
- *edge*, for all others, computed as written.

A row of the table is a header, and then the tiles: edge, interior, skipped. Rows with the most work
come first, so that the SMs finish together. Where masks are data XLA computes the table on the
device, and otherwise it is a constant.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from analysis.dtypes import F32, I32
from analysis.ir.chain import Chain, Decay, Inner, Total
from analysis.ir.gemm import Array
from analysis.ir.nodes import Constant, Load, Node, constant
from analysis.ir.terms import find, rewrite
from pallas_kernels.chains import lowering
from pallas_kernels.chains.dense import Dense, Values
from pallas_kernels.chains.intervals import Intervals, is_product, is_worth_reading
from pallas_kernels.config import ChainConfig
from pallas_kernels.tiling.schedule import ceil_div

# The header: the tile of rows, and how many tiles are edge, interior, and of any kind.
TILE, EDGE, INTERIOR, EVERY, HEADER = range(5)
_MOST_ENTRIES = 1 << 20  # Beyond this, one table serves the whole batch.
# Balancing saves at most the time of one tile of rows. With fewer columns than this, sorting the
# rows on the device takes longer.
_WORTH_SORTING = 1024
# An added fill such as -1e9 hides a score only if the product is far smaller. A table may count on
# products within this bound, and then checks that from their operands.
_MODERATE = 2.0**26
# Reading a row of an operand for that takes about as long as this many of its scores.
SCORES_A_ROW = 128


def _loads_beside_products(roots: Sequence[Node]) -> list[Load]:
    """No bound looks inside a product."""
    blank = {x: constant(1, x.dtype) for x in find(roots, Node) if is_product(x)}
    return find(rewrite(tuple(roots), blank.get), Load)


def _exponents(weights: Sequence[Node]) -> list[Node]:
    """The scores whose exponentials are taken."""
    decaying = [decay.value for decay in find(weights, Decay)]
    return [*decaying, *(value for value, _, _ in lowering.shifts(weights).values())]


def _largest(product: Inner, dense: Dense) -> jax.Array:
    """A bound on a product's magnitude, with room for its roundings."""
    lhs, rhs = (jnp.abs(dense(x)).max().astype(F32) for x in (product.lhs, product.rhs))
    return lhs * rhs * (1.01 * dense.extents[product.axis])


class TileTable:
    """The table of a chain whose lowered totals are `totals`.

    Attributes:
        moderate: the products that it takes to be moderate.
        assumed: the conditions that interior tiles need not compute, with their values.
        is_static: whether no data decides the kinds of its tiles.
        digits: the digits of the batch that have tables of their own.
        rows: the rows of each such table. It is 1 if all tiles of rows visit the same tiles.
    """

    def __init__(
        self,
        chain: Chain,
        totals: Sequence[Total],
        config: ChainConfig,
        moderate: Sequence[Inner] = (),
    ) -> None:
        self._chain, self._config, self.moderate = chain, config, moderate
        self._totals = [total for total in totals if total.op != "any"]
        weights = [total.weight for total in self._totals]
        self._slopes = {decay.value: decay.slope for decay in find(weights, Decay)}
        exponentials = lowering.shifts(weights).values()
        self._limits = {shift: lowering.SHIFT_BOUND / slope for _, shift, slope in exponentials}
        self.assumed = {
            condition: value
            for condition, value in lowering.masks(weights, self._hides).items()
            if is_worth_reading(condition, chain)
        }
        self._bounded = [x.apply("abs").compare("le", limit) for x, limit in self._limits.items()]
        scores = [*self.assumed, *_exponents(weights)]
        data = [x for x in _loads_beside_products(scores) if is_worth_reading(x, chain)]
        self._is_masked = bool(self.assumed or data)
        self.is_static = not data

        self._tiles = ceil_div(chain.m, config.block_m), ceil_div(chain.n, config.block_n)
        varying = frozenset().union(*(x.names for x in (*data, *self.assumed)))
        self.rows = self._tiles[0] if "m" in varying or (data and self._bounded) else 1
        self.digits = {name: size for name, size in chain.batch_digits.items() if name in varying}
        if self.array.size > _MOST_ENTRIES:
            self.digits = {}

    @property
    def is_needed(self) -> bool:
        return self._is_masked or bool(self._bounded) or self._config.split > 1

    @property
    def array(self) -> Array:
        row = HEADER + self._tiles[1]
        return Array((*self.digits.values(), self.rows, self._config.split, row), I32)

    def _static_bounds(self, blocks: Mapping[str, int], digits: Collection[str]) -> Intervals:
        """Those that hold for any data whose shifts and products are within their bounds."""
        bounds = Intervals(self._chain, blocks, digits, (), np)
        for product in self.moderate:
            bounds.assume(product, -_MODERATE, _MODERATE)
        for shift, limit in self._limits.items():
            bounds.assume(shift, -limit, limit)
        return bounds

    def _gains_nothing(self, bounds: Intervals) -> Values:
        each = (
            bounds.vanishes(total.weight)
            if total.op == "add"
            else bounds.is_far_below(total.weight, self._slopes.get(total.weight, 1))
            for total in self._totals
        )
        return functools.reduce(operator.and_, each, np.asarray(bool(self._totals)))

    def _hides(self, condition: Node, value: bool) -> bool:
        """Whether a tile is skipped if `condition` has `value` all over it."""
        bounds = self._static_bounds({"m": self._chain.m, "n": self._chain.n}, ())
        bounds.assume(condition, value, value)
        with np.errstate(all="ignore"):
            return bool(np.all(self._gains_nothing(bounds)))

    def _kinds(self, inputs: Sequence[jax.Array], xp: ModuleType) -> Values:
        """0 for an edge tile, 1 for an interior one and 2 for one that is skipped."""
        blocks = {"m": self._config.block_m, "n": self._config.block_n}
        if xp is np:
            bounds, conditions = self._static_bounds(blocks, self.digits), self.assumed
        else:
            bounds = Intervals(self._chain, blocks, self.digits, inputs, xp)
            for product in self.moderate:
                largest = _largest(product, Dense(self._chain.extents, inputs))
                bounds.assume(product, -largest, largest)
            conditions = self.assumed | dict.fromkeys(self._bounded, True)
        whole = (xp.arange(self._tiles[1]) + 1) * self._config.block_n <= self._chain.n
        inside = [bounds.is_always(condition, value) for condition, value in conditions.items()]
        interior = functools.reduce(operator.and_, inside, whole).astype(np.int32)
        skipped = self._gains_nothing(bounds) if self._is_masked else False
        kinds = xp.where(skipped, np.int32(2), interior)
        if self.rows == 1 and kinds.ndim > 1:
            kinds = kinds.min(-2, keepdims=True)
        return xp.broadcast_to(kinds, (*self.digits.values(), self.rows, self._tiles[1]))

    @functools.cached_property
    def skipped_share(self) -> float:
        """Whatever the data, which may hide more. Shifts are taken to be within their bound."""
        if not self._is_masked:
            return 0.0
        with np.errstate(all="ignore"):
            return float(np.mean(self._kinds((), np) == 2))

    def compute(self, inputs: Sequence[jax.Array]) -> jax.Array:
        split = self._config.split
        with np.errstate(all="ignore"), jax.numpy_rank_promotion("allow"):
            if not self.is_static:
                with jax.numpy_dtype_promotion("standard"):
                    kinds, balance = self._kinds(inputs, jnp), self._chain.n >= _WORTH_SORTING
                    return jnp.asarray(_table(kinds, split, jnp, balance), I32)
            kinds = self._kinds((), np)
            table = jnp.asarray(_table(kinds, split, np), I32)
        dense = Dense(self._chain.extents, inputs)
        checks = [dense(x).all() for x in self._bounded]
        checks += [_largest(product, dense) <= _MODERATE for product in self.moderate]
        if not checks:
            return table
        # The constant table holds if all is within its bound. If not, all tiles are edges.
        holds = functools.reduce(operator.and_, checks)
        return jnp.where(holds, table, jnp.asarray(_table(np.zeros_like(kinds), split, np), I32))


def tile_table(chain: Chain, totals: Sequence[Total], config: ChainConfig) -> TileTable:
    """It counts on moderate products if the further tiles that it then skips pay for the check."""
    plain = TileTable(chain, totals, config)
    scores = _exponents([total.weight for total in totals])
    products = [x for x in find(scores, Inner) if not find((x.lhs, x.rhs), Inner)]
    cost = len(products) * SCORES_A_ROW * (1 / chain.m + 1 / chain.n)
    has_fill = any(_MODERATE < abs(x.value) < math.inf for x in find(scores, Constant))
    if not has_fill or plain.skipped_share + cost >= 1:
        return plain
    checking = TileTable(chain, totals, config, products)
    return checking if checking.skipped_share > plain.skipped_share + cost else plain


def _table(kinds: Values, split: int, xp: ModuleType, balance: bool = True) -> Values:
    edge, live = ((kinds < kind).sum(-1, keepdims=True, dtype=np.int32) for kind in (1, 2))
    count, tiles = kinds.shape[-1], xp.argsort(kinds, -1, stable=True)
    # Blocks that share a row take its tiles in turn. Those that would get none stay out.
    share, blocks = xp.arange(split)[:, None], xp.clip(live, 1, split)[..., None]

    def among(first: Values | int) -> Values:
        """How many of a row's `first` tiles each block takes."""
        return xp.where(share < blocks, (first - share + blocks - 1) // blocks, 0)

    tiles = tiles[..., None, :]
    if split > 1:
        places = xp.minimum(xp.arange(count) * blocks + share, count - 1)
        tiles = xp.take_along_axis(tiles, places, -1)
    edges, lives = among(edge[..., None]), among(live[..., None])
    numbers = xp.broadcast_to(xp.arange(kinds.shape[-2])[:, None, None], edges.shape)
    table = xp.concatenate([numbers, edges, lives - edges, among(count), tiles], -1)
    if math.prod(live.shape[-2:]) == 1 or not balance:
        return table
    return xp.take_along_axis(table, xp.argsort(-live, -2, stable=True)[..., None], -3)
