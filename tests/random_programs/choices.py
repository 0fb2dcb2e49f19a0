"""Every random decision, made through one function that Hypothesis or a seeded generator gives."""

from collections.abc import Callable, Mapping, Sequence

#: Given a count, returns an index below it. Index 0 leads to the simplest program.
type Choose = Callable[[int], int]


class Choices:
    def __init__(self, choose: Choose) -> None:
        self._choose = choose

    def between(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""
        return low + (self._choose(high - low + 1) if high > low else 0)

    def pick[T](self, options: Sequence[T]) -> T:
        return options[self.between(0, len(options) - 1)]

    def weighted[T](self, weights: Mapping[T, int]) -> T:
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])

    def chance(self, percent: int) -> bool:
        return self.between(0, 99) >= 100 - percent

    def shuffled[T](self, items: Sequence[T]) -> list[T]:
        left = list(items)
        return [left.pop(self.between(0, len(left) - 1)) for _ in items]
