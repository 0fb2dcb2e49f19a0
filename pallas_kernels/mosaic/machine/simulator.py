"""The machine's instructions on NumPy arrays, whose last axis is the threads of a warpgroup."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from analysis.dtypes import F32, I8, I32, U8, U32, DType
from pallas_kernels.mosaic.machine.cluster import Barrier, Cluster
from pallas_kernels.mosaic.machine.instructions import (
    WARPGROUP,
    Argument,
    Machine,
    Matrix,
    Memory,
    Reg,
    Static,
)
from pallas_kernels.mosaic.machine.semantics import OPS
from pallas_kernels.scalar import host

_THREAD = np.arange(WARPGROUP)
_LANE = _THREAD % 32


def _swizzled(address: np.ndarray, swizzle: int) -> np.ndarray:
    return address ^ (address >> 7 & swizzle // 16 - 1) << 4


def _packed(words: Sequence[Reg], size: int) -> np.ndarray:
    """The `size` bytes that each thread stores, along a new last axis."""
    data = np.stack(np.broadcast_arrays(*(word.whole for word in words)), -1)
    return np.ascontiguousarray(data.astype(f"u{min(size, 4)}"))


@functools.cache
def _fragment(groups: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each register of a fragment of `8 * groups` columns."""
    group, half, element, thread = np.indices((groups, 2, 2, WARPGROUP))
    return thread // 32 * 16 + thread % 32 // 4 + 8 * half, 8 * group + thread % 4 * 2 + element


@functools.lru_cache(maxsize=1024)
def _matrix_bytes(
    start: int, swizzle: int, transposed: bool, leading: int, rows: int
) -> np.ndarray:
    """The addresses of the 32 bytes of k in each row of an operand of wgmma."""
    row, byte = np.indices((rows, 32))
    if not transposed:
        return _swizzled(start + row * swizzle + byte, swizzle)
    along = 2 * row + byte % 2
    return _swizzled(
        start + along // swizzle * leading + byte // 2 * swizzle + along % swizzle, swizzle
    )


class Simulator(Machine):
    """Warpgroup number `thread` of `cluster`, which is number `number` of the grid."""

    def __init__(
        self, cluster: Cluster, number: int, thread: int, buffers: Sequence[host.Buffer]
    ) -> None:
        self._cluster, self._id, self._buffers = cluster, thread, buffers
        self._peer, warpgroup = divmod(thread, cluster.warpgroups)
        self._block = cluster.blocks[self._peer]
        self._clock = np.zeros((2, cluster.threads), np.int64)
        self._tick()
        self._groups: list[list[np.ndarray]] = [[]]  # What running products read; the last is open.
        self.thread = self.constant(_THREAD)
        self.warpgroup = self.constant(warpgroup)
        self.cluster = self.constant(number)
        self.peer = self.constant(self._peer)
        self.shared = self.constant(0)

    def _tick(self) -> None:
        self._clock[0, self._id] += 1

    def _array(self, value: Argument) -> np.ndarray:
        if isinstance(value, Reg):
            return value.whole
        array = np.array(value, ndmin=4)
        return array if array.dtype == bool else array.astype(U32)

    def _index(self, at: Reg) -> np.ndarray:
        return at.data.view(I32).astype(np.int64) + at.offset

    def _uniform(self, value: Reg) -> int:
        (number,) = np.unique(self._index(value))
        return int(number)

    def constant(self, value: Static | bool) -> Reg:
        return Reg(self, self._array(value))

    def op(self, name: str, *args: Argument) -> Reg:
        return Reg(self, OPS[name](*map(self._array, args)))

    def loop(
        self, count: Reg, carry: Sequence[Reg], body: Callable[[Reg, list[Reg]], Sequence[Reg]]
    ) -> list[Reg]:
        for step in range(self._uniform(count)):
            carry = body(self.constant(step), list(carry))
        return list(carry)

    def when(self, condition: Reg, body: Callable[[], None]) -> None:
        if condition.data.any():
            body()

    def _shared(self, addresses: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        block = self._block
        block.access(addresses, self._id, self._clock, write=values is not None, by_threads=True)
        if values is not None:
            block.memory[addresses] = values
        return block.memory[addresses]

    def _places(
        self, memory: Memory | None, at: Reg, size: int, mask: Reg | None
    ) -> tuple[Any, Any]:
        """The elements that an access covers, along a new last axis, and its mask."""
        count = size // (memory.itemsize if memory else 1)
        start, wanted = np.broadcast_arrays(self._index(at), True if mask is None else mask.data)
        if np.any(start[wanted] % count):
            raise IndexError(f"a kernel made a misaligned access of {size} bytes")
        return start[..., None] + np.arange(count), wanted[..., None]

    def load(
        self,
        memory: Memory | None,
        at: Reg,
        size: int,
        mask: Reg | None = None,
        early: bool = False,
    ) -> list[Reg]:
        places, wanted = self._places(memory, at, size, mask)
        data = self._buffers[memory.number].read(places, wanted) if memory else self._shared(places)
        words = np.ascontiguousarray(data).view(f"u{min(size, 4)}").astype(U32)
        return [Reg(self, words[..., i]) for i in range(words.shape[-1])]

    def store(
        self,
        memory: Memory | None,
        at: Reg,
        size: int,
        words: Sequence[Reg],
        mask: Reg | None = None,
    ) -> None:
        if memory:
            places, wanted = self._places(memory, at, size, mask)
            buffer = self._buffers[memory.number]
            buffer.write(places, _packed(words, size).view(buffer.flat.dtype), wanted)
        else:
            self._shared(*self._bytes(at, size, words, mask))

    def _bytes(
        self, at: Reg, size: int, words: Sequence[Reg], mask: Reg | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The addresses and the values of the bytes that a store puts in shared memory."""
        places, wanted = self._places(None, at, size, mask)
        places, data, wanted = np.broadcast_arrays(places, _packed(words, size).view(U8), wanted)
        return places[wanted], data[wanted]

    def add(self, memory: Memory, at: Reg, value: Reg, dtype: DType, mask: Reg | None) -> None:
        at = Reg(self, np.broadcast_to(at.whole, (*at.shape, WARPGROUP)))
        places, wanted = self._places(memory, at, memory.itemsize, mask)
        self._buffers[memory.number].add(places, value.whole.view(dtype)[..., None], wanted)

    def prefetch(self, memory: Memory, at: Reg, mask: Reg | None) -> None:
        self.load(memory, at, memory.itemsize, mask)

    def _matrix_places(self, at: Reg, transposed: bool) -> list[np.ndarray]:
        """For each of four matrices, the addresses of each thread's four bytes."""
        rows = np.broadcast_to(self._index(at), (*at.shape, WARPGROUP))
        if np.any(rows % 16):
            raise IndexError("a kernel gave ldmatrix or stmatrix a misaligned row")
        byte = np.arange(4)
        across, along = _LANE[:, None] // 4, _LANE[:, None] % 4 * 2 + byte // 2
        row, column = (along, across) if transposed else (across, along)
        first = (_THREAD - _LANE)[:, None]
        return [rows[..., first + 8 * i + row] + 2 * column + byte % 2 for i in range(4)]

    def load_matrices(self, at: Reg, transposed: bool) -> list[Reg]:
        data = (self._shared(places) for places in self._matrix_places(at, transposed))
        return [Reg(self, np.ascontiguousarray(x).view(U32)[..., 0]) for x in data]

    def store_matrices(self, at: Reg, words: Sequence[Reg]) -> None:
        for places, word in zip(self._matrix_places(at, False), words, strict=True):
            data = np.ascontiguousarray(np.broadcast_to(word.whole, places.shape[:-1])[..., None])
            self._shared(places, data.view(U8))

    def shuffle(self, value: Reg, distance: int) -> Reg:
        return Reg(
            self, np.broadcast_to(value.whole, (*value.shape, WARPGROUP))[..., _THREAD ^ distance]
        )

    def in_any_lane(self, condition: Reg) -> Reg:
        return Reg(self, condition.data.any(-1, keepdims=True))

    def send(self, to: Reg, words: Sequence[Reg], barrier: Reg, mask: Reg) -> None:
        places, data = self._bytes(to, 8, words, mask)
        other = self._cluster.blocks[1 - self._peer]
        other.access(places, self._id, self._clock, write=True, by_threads=False)
        other.memory[places] = data
        self._signal([other], barrier, 0, -data.size)

    def copy(self, to: Reg, memory: Memory, at: Reg, mask: Reg | None, cached: bool) -> None:
        self.store(None, to, 16, self.load(memory, at, 16, mask))

    def fetch(
        self,
        to: Reg,
        view: int,
        corner: Sequence[Reg],
        shape: tuple[int, ...],
        barrier: Reg,
        both: bool,
    ) -> None:
        source = self._buffers[view]
        whole, size, start = source.array.shape, source.flat.itemsize, self._uniform(to)
        starts = list(map(self._uniform, corner))
        rows = np.arange(math.prod(shape[:-1])).reshape(1 + both, -1)[self._peer if both else 0]
        row_bytes = shape[-1] * size
        if starts[-1] * size % 16 or whole[-1] * size % 16 or (start + rows[0] * row_bytes) % 128:
            raise IndexError("a kernel gave TMA a misaligned box")
        within = (*np.unravel_index(rows[:, None], shape[:-1]), np.arange(shape[-1]))
        at = np.broadcast_arrays(*map(np.add, starts, within))
        inside = np.all([(x >= 0) & (x < n) for x, n in zip(at, whole, strict=True)], 0)
        data = source.read(np.ravel_multi_index(at, whole, "clip"), inside).view(U8)
        places = start + rows[:, None] * row_bytes + np.arange(row_bytes)
        places = _swizzled(places, row_bytes if max(shape[:-1]) > 1 else 16)
        for block in self._cluster.blocks if both else [self._block]:
            block.access(places, self._id, self._clock, write=True, by_threads=False)
            block.check_fenced(places, self._clock, write=True)
            block.memory[places] = data
            block.barriers[self._uniform(barrier)].signal(self._clock, 0, -data.size)
        self._tick()

    def make_barriers(self, arrivals: Sequence[tuple[Reg, int]]) -> None:
        start = np.zeros_like(self._clock)
        for block in self._cluster.blocks:
            for barriers, count in arrivals:
                for address in self._index(barriers).flat:
                    block.barriers.setdefault(int(address), Barrier(count, count, start, start))

    def _signal(self, blocks: Sequence[Any], barrier: Reg, arrivals: int, size: int = 0) -> None:
        for block in blocks:
            for address in self._index(barrier).flat:
                block.barriers[int(address)].signal(self._clock, arrivals, size)
        self._tick()

    def expect(self, barrier: Reg, size: int) -> None:
        self._signal([self._block], barrier, 1, size)

    def arrive_after_copies(self, barrier: Reg) -> None:
        self._signal([self._block], barrier, WARPGROUP)

    def arrive(self, barrier: Reg, condition: Reg | None = None) -> None:
        if condition is None or condition.data.all():
            self._signal(self._cluster.blocks, barrier, WARPGROUP // 32)

    def wait(self, barrier: Reg, parity: Reg) -> None:
        state, current = self._block.barriers[self._uniform(barrier)], self._uniform(parity)
        self._cluster.wait_until(self._id, lambda: state.phase % 2 != current)
        self._clock = np.maximum(self._clock, state.released)

    def fence_proxies(self) -> None:
        self._clock[1] = self._clock[0]
        self._tick()

    def synchronise_warp(self) -> None:
        """The threads of a simulated warpgroup are always in step."""

    def synchronise_warpgroup(self) -> None:
        self.fence_proxies()

    def keep_registers(self, count: int) -> None:
        """A simulated thread has as many registers as it likes."""

    def begin_products(self, registers: Sequence[Reg], lasting: Sequence[Reg] = ()) -> list[Reg]:
        return [*registers, *lasting]

    def _matrix(self, matrix: Matrix, rows: int, dtype: DType) -> np.ndarray:
        start = self._uniform(matrix.address)
        places = _matrix_bytes(start, matrix.swizzle, matrix.transposed, matrix.leading, rows)
        self._groups[-1].append(places[:, ::2])
        self._block.check_fenced(places[:, ::2], self._clock, write=False)
        return self._block.memory[places].view(dtype)

    def multiply(
        self, total: Reg, a: Reg | Matrix, b: Matrix, types: tuple[DType, DType], add: bool
    ) -> Reg:
        groups, kind = total.shape[0], I32 if types[0] == I8 else F32
        if isinstance(a, Matrix):
            left = self._matrix(a, 64, types[0])
        else:
            words = np.empty((64, 8), U32)
            row, column = (x[:, :, :1] for x in _fragment(2))
            words[row, column // 2] = a.whole
            left = words.view(types[0])
        result = host.product(left, self._matrix(b, 8 * groups, types[1]).T)[_fragment(groups)]
        return Reg(self, (total.whole.view(kind) + result if add else result).view(U32))

    def commit_products(self) -> None:
        self._groups.append([])

    def await_products(self, pending: int, totals: Sequence[Reg] = ()) -> list[Reg]:
        # A product reads its operands until it is awaited.
        while len(self._groups) > pending + 1:
            read = np.concatenate([places.ravel() for places in self._groups.pop(0)])
            self._block.access(read, self._id, self._clock, write=False, by_threads=False)
        return list(totals)


def run(
    program: Callable[[Machine], None],
    clusters: int,
    shape: tuple[int, int],
    shared_memory: int,
    buffers: Sequence[host.Buffer],
) -> None:
    """Runs a grid of `clusters` one after another, each of `shape` blocks by warpgroups."""

    def run_cluster(number: int) -> None:
        cluster = Cluster(*shape, shared_memory)
        cluster.run(lambda thread: program(Simulator(cluster, number, thread, buffers=buffers)))

    for number in range(clusters):
        run_cluster(number)
