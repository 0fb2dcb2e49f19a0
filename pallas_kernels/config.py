"""The knobs of a kernel. None of them changes what it computes."""

from __future__ import annotations

import dataclasses
from typing import ClassVar


def _knobs(config: Config | ChainConfig) -> list[str]:
    """The stages, and each later field that is not at its default."""
    others = (
        field.name if value is True else f"{field.name}={value}"
        for field in dataclasses.fields(config)[4:]
        if (value := getattr(config, field.name)) != field.default
    )
    return [f"{config.stages} stages", *others]


@dataclasses.dataclass(frozen=True)
class Config:
    """What both emitters share.

    Attributes:
        block_m, block_n, block_k: the tile of one accumulator, and the k taken in one step.
        stages: steps whose operands are in flight at once.
        split_k: blocks that share the k of one tile. Their partial sums are added in order.
        band: tiles along m that are taken together before moving along n, for reuse in L2.
        swap: compute the transposed product, so that the right operand is on the left.
    """

    backend: ClassVar[str]

    block_m: int
    block_n: int
    block_k: int
    stages: int
    split_k: int = 1
    band: int = 8
    swap: bool = False

    @property
    def row_width(self) -> int:
        """The columns of a row that can meet in one statistic."""
        return self.block_n

    @property
    def reduced_rows(self) -> int:
        """The rows of a tile that share one partial result of a reduction down its columns."""
        return self.block_m

    def __str__(self) -> str:
        return ", ".join((f"{self.block_m}x{self.block_n}x{self.block_k}", *_knobs(self)))


@dataclasses.dataclass(frozen=True)
class TritonConfig(Config):
    backend: ClassVar[str] = "triton"

    warps: int = 4


@dataclasses.dataclass(frozen=True)
class MosaicConfig(Config):
    """Two warpgroups compute. They share a tile by rows, or with `pingpong` take tiles in turn.

    Attributes:
        rings: with 2, each ping-pong warpgroup has a producer and stages of its own and never waits
            for its turn, so that its prologues, too, run under the other's products.
        unit_k: how much of k a prologue computes in registers before it starts the product.
        cluster: "m" or "n" pairs blocks along that axis; they load what they share once.
        repack: a kernel first pads the rows of operands that are not aligned to 16 bytes.
        prepare: XLA first copies right operands that wgmma could not read as they are stored.
    """

    backend: ClassVar[str] = "mosaic"

    pingpong: bool = False
    rings: int = 1
    unit_k: int = 64
    cluster: str = ""
    repack: bool = False
    prepare: bool = False

    @property
    def row_width(self) -> int:
        return self.block_n * (2 if self.cluster == "n" else 1)

    @property
    def reduced_rows(self) -> int:
        return 16  # Those of a warp.

    @property
    def sharing(self) -> int:
        """Warpgroups at work on one tile."""
        return 1 if self.pingpong else 2

    @property
    def rows(self) -> int:
        """Rows of a tile that one warpgroup computes."""
        return self.block_m // self.sharing


@dataclasses.dataclass(frozen=True)
class ChainConfig:
    """The knobs of a kernel in which products feed products.

    Attributes:
        block_m, block_n: a tile of scores. On Mosaic each consumer warpgroup has 64 of its rows.
        stages: tiles of columns that are in flight at once.
        split: blocks that share the columns of one tile of rows. XLA combines their totals.
        warps: on Triton, the size of a block.
        pingpong: on Mosaic, consumers take turns at the work between their products.
        overlap: on Mosaic, a step's last products run on into the next step.
    """

    backend: str
    block_m: int
    block_n: int
    stages: int
    split: int = 1
    warps: int = 4
    pingpong: bool = False
    overlap: bool = False

    def __str__(self) -> str:
        return ", ".join((f"{self.block_m}x{self.block_n}", *_knobs(self)))
