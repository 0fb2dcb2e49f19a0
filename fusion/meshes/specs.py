"""How an array is cut between devices.

Each mesh axis is split into axes of prime size, its digits. Then a part of an axis, which Shardy
uses where a reshape spreads 8 devices over 4 groups of 2 heads, is no special case.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType


class Digit(NamedTuple):
    """One digit of a device's number. `before` is the product of the sizes of the higher ones."""

    before: int
    size: int


type Digits = tuple[Digit, ...]
type Spec = tuple[Digits, ...]
"""For each axis of an array, the digits that it is sharded over, major first."""


def parts(digits: Digits) -> int:
    return math.prod(digit.size for digit in digits)


def replicated(rank: int) -> Spec:
    return ((),) * rank


def shard_shape(shape: Sequence[int], spec: Spec) -> tuple[int, ...]:
    return tuple(size // parts(digits) for size, digits in zip(shape, spec, strict=True))


def divides(shape: Sequence[int], spec: Spec) -> bool:
    return not any(size % parts(digits) for size, digits in zip(shape, spec, strict=True))


def contains(held: Spec, wanted: Spec) -> bool:
    """Whether each device's shard under `wanted` is a part of the one that it already holds."""
    return all(new[: len(old)] == old for old, new in zip(held, wanted, strict=True))


def _primes(number: int) -> Iterator[int]:
    prime = 2
    while number > 1:
        if number % prime:
            prime += 1
        else:
            number //= prime
            yield prime


@dataclasses.dataclass(frozen=True)
class Grid:
    """The devices of a program, as the mesh that it mentions first."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def mesh(self) -> AbstractMesh:
        return AbstractMesh(self.sizes, self.names, (AxisType.Auto,) * len(self.sizes))

    @property
    def digits(self) -> Digits:
        sizes = [prime for size in self.sizes for prime in _primes(size)]
        return tuple(Digit(math.prod(sizes[:i]), size) for i, size in enumerate(sizes))

    def span(self, before: int, size: int) -> Digits | None:
        """The digits of an axis of any mesh of these devices, or None if it cuts across one."""
        found = tuple(digit for digit in self.digits if before <= digit.before < before * size)
        is_exact = parts(found) == size and (not found or found[0].before == before)
        return found if is_exact else None

    def tiles(self, spec: Spec) -> np.ndarray:
        """For each device and each axis of an array, which of the parts the device holds."""
        numbers, places = np.arange(self.size), np.zeros((self.size, len(spec)), int)
        for axis, digits in enumerate(spec):
            for before, size in digits:
                value = numbers // (self.size // (before * size)) % size
                places[:, axis] = places[:, axis] * size + value
        return places

    def _name(self, digits: Digits) -> tuple[str, ...] | None:
        """The axes that make up `digits`, or None if they hold only a part of one."""
        befores = itertools.accumulate(self.sizes, lambda a, b: a * b, initial=1)
        spans = {
            name: self.span(before, size) or ()
            for name, before, size in zip(self.names, befores, self.sizes, strict=False)
        }
        names = tuple(name for digit in digits for name in spans if spans[name][:1] == (digit,))
        return names if tuple(d for name in names for d in spans[name]) == digits else None

    def naming(self, wanted: Iterable[Digits]) -> Grid:
        """This grid if it has names for all that is `wanted`, or else one that names each digit."""
        if all(self._name(digits) is not None for digits in wanted):
            return self
        names = tuple(f"digit{i}" for i in range(len(self.digits)))
        return Grid(names, tuple(digit.size for digit in self.digits))

    def axes(self, digits: Digits) -> tuple[str, ...]:
        if (names := self._name(digits)) is None:
            raise ValueError(f"No axes of {self} make up {digits}.")
        return names

    def spell(self, spec: Spec) -> jax.P:
        return jax.P(*(self.axes(digits) or None for digits in spec))
