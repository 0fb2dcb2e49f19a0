"""The instructions that the Hopper kernel is written in.

The kernel is the program of one thread. `gpu.Gpu` turns each call into Mosaic GPU IR, and
`simulator.Simulator` carries it out on NumPy arrays, so a CPU runs the very instructions that a GPU
does: the same swizzles, barrier phases and bit tricks.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from analysis.dtypes import DType

WARPGROUP = 128

type Static = int | np.ndarray
type Argument = Reg | Static


def static(values: Any, axis: int = 0) -> np.ndarray:
    """Integers known while emitting, laid along one of a `Reg`'s three axes."""
    return np.array(values, np.int64).reshape([-1 if d == axis else 1 for d in range(4)])


@dataclasses.dataclass(frozen=True, eq=False)
class Reg:
    """32-bit registers, or predicates, of one thread: `data + offset`.

    `data` has three axes of registers, which broadcast, and a last axis that is the machine's.
    In a fragment of a matrix they are: groups of 8 columns, the thread's 2 rows, its 2 columns.
    `offset` is kept apart so that addresses share a register and differ in an immediate.
    """

    machine: Machine
    data: np.ndarray
    offset: Static = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.data.shape, np.shape(self.offset))[:3]

    @property
    def whole(self) -> np.ndarray:
        """The registers with the offset added."""
        if not np.count_nonzero(self.offset):
            return self.data
        return self.machine.op("add", Reg(self.machine, self.data), self.offset).data

    def op(self, name: str, *others: Argument) -> Reg:
        return self.machine.op(name, self, *others)

    def __add__(self, other: Argument) -> Reg:
        if not isinstance(other, Reg):
            return Reg(self.machine, self.data, self.offset + other)
        total = Reg(self.machine, self.data).op("add", Reg(self.machine, other.data))
        return total + self.offset + other.offset

    def __mul__(self, factor: int) -> Reg:
        if factor == 1:
            return self
        return Reg(self.machine, self.data).op("mul", factor) + self.offset * factor

    def __floordiv__(self, divisor: int) -> Reg:
        return self if divisor == 1 else self.op("div.u32", divisor)

    def __mod__(self, divisor: int) -> Reg:
        return self.op("rem.u32", divisor)

    def __and__(self, other: Argument) -> Reg:
        return self.op("and", other)

    def __or__(self, other: Argument) -> Reg:
        return self.op("or", other)

    def __xor__(self, other: Argument) -> Reg:
        return self.op("xor", other)

    def __lshift__(self, count: Argument) -> Reg:
        return self.op("shl", count)

    def __rshift__(self, count: Argument) -> Reg:
        return self.op("shr.u32", count)

    def where(self, then: Argument, otherwise: Argument) -> Reg:
        return self.op("select", then, otherwise)

    def spread(self, shape: Sequence[int]) -> Reg:
        data = self.whole
        return Reg(self.machine, np.broadcast_to(data, (*shape, data.shape[3])))

    def take(self, axis: int, start: int, count: int = 1) -> Reg:
        """Some of the registers along an axis. An axis of size 1 is a broadcast, and stays."""

        def cut(array: Any) -> Any:
            if np.ndim(array) == 0 or array.shape[axis] == 1:
                return array
            return array[(slice(None),) * axis + (slice(start, start + count),)]

        return Reg(self.machine, cut(self.data), cut(self.offset))

    def reshaped(self, *shape: int) -> Reg:
        data = self.spread(self.shape).data
        return Reg(self.machine, data.reshape(*shape, data.shape[3]))


def join(parts: Sequence[Reg], axis: int) -> Reg:
    arrays = [part.whole for part in parts]
    common = list(
        np.broadcast_shapes(*((*a.shape[:axis], 1, *a.shape[axis + 1 :]) for a in arrays))
    )
    spread = (
        np.broadcast_to(a, (*common[:axis], a.shape[axis], *common[axis + 1 :])) for a in arrays
    )
    return Reg(parts[0].machine, np.concatenate(list(spread), axis))


@dataclasses.dataclass(frozen=True)
class Memory:
    """The kernel's argument `number`, addressed in units of `itemsize` bytes."""

    number: int
    itemsize: int


@dataclasses.dataclass(frozen=True)
class Matrix:
    """An operand of wgmma in shared memory: rows of `swizzle` bytes, from `address`.

    Its rows run along k, unless it is `transposed`; then the next `swizzle` bytes of a row are
    `leading` bytes further on.
    """

    address: Reg
    swizzle: int
    transposed: bool
    leading: int


class Machine(abc.ABC):
    """One thread of the kernel. Shared memory is addressed in bytes, from `shared`."""

    thread: Reg  # Within its warpgroup.
    warpgroup: Reg
    cluster: Reg
    peer: Reg  # The block's rank in its cluster.
    shared: Reg

    @abc.abstractmethod
    def constant(self, value: Static | bool) -> Reg: ...

    @abc.abstractmethod
    def op(self, name: str, *args: Argument) -> Reg:
        """An instruction without effects, named as in PTX, or a function of the math library."""

    @abc.abstractmethod
    def loop(
        self, count: Reg, carry: Sequence[Reg], body: Callable[[Reg, list[Reg]], Sequence[Reg]]
    ) -> list[Reg]: ...

    @abc.abstractmethod
    def when(self, condition: Reg, body: Callable[[], None]) -> None:
        """Runs `body` in the warps where `condition` holds."""

    @abc.abstractmethod
    def load(
        self,
        memory: Memory | None,
        at: Reg,
        size: int,
        mask: Reg | None = None,
        early: bool = False,
    ) -> list[Reg]:
        """The words of `size` bytes of `memory`, or of shared memory, and zero where masked.

        An `early` load is not moved down to its first use, nor is one of memory that is an output.
        """

    @abc.abstractmethod
    def store(
        self,
        memory: Memory | None,
        at: Reg,
        size: int,
        words: Sequence[Reg],
        mask: Reg | None = None,
    ) -> None: ...

    @abc.abstractmethod
    def add(self, memory: Memory, at: Reg, value: Reg, dtype: DType, mask: Reg | None) -> None:
        """Adds a 32-bit value to an element of `memory`, atomically."""

    @abc.abstractmethod
    def prefetch(self, memory: Memory, at: Reg, mask: Reg | None) -> None:
        """Asks for a line of `memory` to be brought into L2."""

    @abc.abstractmethod
    def load_matrices(self, at: Reg, transposed: bool) -> list[Reg]:
        """ldmatrix: four 8x8 matrices of 16-bit elements. Lane `l` gives the address of row `l`."""

    @abc.abstractmethod
    def store_matrices(self, at: Reg, words: Sequence[Reg]) -> None:
        """stmatrix, the inverse of `load_matrices`."""

    @abc.abstractmethod
    def shuffle(self, value: Reg, distance: int) -> Reg:
        """The value of the lane whose number differs in the bits of `distance`."""

    @abc.abstractmethod
    def in_any_lane(self, condition: Reg) -> Reg:
        """True in each warp where `condition` holds in some lane, and perhaps in others too."""

    @abc.abstractmethod
    def send(self, to: Reg, words: Sequence[Reg], barrier: Reg, mask: Reg) -> None:
        """st.async: two words to the cluster's other block, whose `barrier` counts their bytes."""

    @abc.abstractmethod
    def copy(self, to: Reg, memory: Memory, at: Reg, mask: Reg | None, cached: bool) -> None:
        """cp.async: 16 bytes to shared memory, or zeros where masked. `cached` ones stay in L1."""

    @abc.abstractmethod
    def fetch(
        self,
        to: Reg,
        view: int,
        corner: Sequence[Reg],
        shape: tuple[int, ...],
        barrier: Reg,
        both: bool,
    ) -> None:
        """TMA: a box of the array that is argument `view`, with zeros outside that array.

        It is swizzled unless it is one row. With `both`, each block of the cluster fetches half of
        the box for the two of them.
        """

    @abc.abstractmethod
    def make_barriers(self, arrivals: Sequence[tuple[Reg, int]]) -> None:
        """Initialises each barrier to expect so many arrivals. Every thread must call this."""

    @abc.abstractmethod
    def expect(self, barrier: Reg, size: int) -> None:
        """One arrival, which also waits for `size` bytes of `fetch` or `send`."""

    @abc.abstractmethod
    def arrive_after_copies(self, barrier: Reg) -> None:
        """An arrival from each thread, once its calls of `copy` have landed."""

    @abc.abstractmethod
    def arrive(self, barrier: Reg, condition: Reg | None = None) -> None:
        """An arrival from each warp, at this barrier of every block of the cluster."""

    @abc.abstractmethod
    def wait(self, barrier: Reg, parity: Reg) -> None: ...

    @abc.abstractmethod
    def fence_proxies(self) -> None:
        """Orders what threads did to shared memory before what TMA and wgmma do from now on."""

    @abc.abstractmethod
    def synchronise_warp(self) -> None:
        """Orders shared memory between the threads of a warp."""

    @abc.abstractmethod
    def synchronise_warpgroup(self) -> None:
        """Orders shared memory between the threads of a warpgroup, and its tensor cores."""

    @abc.abstractmethod
    def keep_registers(self, count: int) -> None:
        """Gives up or claims registers, so that each thread of this warpgroup has `count`."""

    @abc.abstractmethod
    def begin_products(self, registers: Sequence[Reg], lasting: Sequence[Reg] = ()) -> list[Reg]:
        """Makes `registers`, and then `lasting`, ready for the calls of `multiply` that follow.

        `lasting` are left operands that may be the same in every step of a loop.
        """

    @abc.abstractmethod
    def multiply(
        self, total: Reg, a: Reg | Matrix, b: Matrix, types: tuple[DType, DType], add: bool
    ) -> Reg:
        """wgmma: starts `total + a @ b` (or `a @ b`) on 64 rows and 32 bytes of k."""

    @abc.abstractmethod
    def commit_products(self) -> None:
        """Ends a group of `multiply` calls."""

    @abc.abstractmethod
    def await_products(self, pending: int, totals: Sequence[Reg] = ()) -> list[Reg]:
        """Waits until at most `pending` groups are running, and returns `totals` ready for use."""
