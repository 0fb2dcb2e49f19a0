"""The families of programs, each aimed at its own kinds of fault."""

import dataclasses
import random
from collections.abc import Callable, Mapping

from tests.random_programs import (
    chains,
    consumers,
    sharing,
    shortcuts,
    specials,
    structures,
    transformations,
    writes,
)
from tests.random_programs.builder import Builder, Value
from tests.random_programs.choices import Choose
from tests.random_programs.subject import Program


@dataclasses.dataclass(frozen=True)
class Family:
    """Structures by weight.

    Attributes:
      share: its weight among the families.
      transformed: the percentage of its programs that go through JAX's transformations.
      may_be_exact: whether its structures can keep to small integers.
      backend: the only one that does what the family is aimed at.
    """

    structures: Mapping[Callable[[Builder], list[Value]], int]
    share: int
    transformed: int
    may_be_exact: bool = False
    backend: str | None = None


FAMILIES = {
    "products": Family(structures.STRUCTURES, share=3, transformed=0, may_be_exact=True),
    "transformed": Family(structures.STRUCTURES, share=3, transformed=100, may_be_exact=True),
    "sharing": Family(sharing.STRUCTURES, share=4, transformed=35),
    "specials": Family(specials.STRUCTURES, share=4, transformed=35),
    "shortcuts": Family(shortcuts.STRUCTURES, share=2, transformed=35, backend="auto"),
    "writes": Family(writes.STRUCTURES, share=4, transformed=30),
    "chains": Family(chains.STRUCTURES, share=6, transformed=55),
    "consumers": Family(consumers.STRUCTURES, share=4, transformed=35),
}


def family_of(seed: int) -> str:
    shares = [family.share for family in FAMILIES.values()]
    return random.Random(f"family {seed}").choices(list(FAMILIES), shares)[0]


def program(
    seed: int, family: str = "products", *, exact: bool | None = None, aligned: bool | None = None
) -> Program:
    """The program with this number. `exact` and `aligned` are drawn unless given."""
    return generate(random.Random(seed).randrange, family, exact=exact, aligned=aligned)


def generate(
    choose: Choose,
    family: str = "products",
    *,
    exact: bool | None = None,
    aligned: bool | None = None,
) -> Program:
    kind = FAMILIES[family]
    b = Builder(choose, exact=exact if kind.may_be_exact else False, aligned=aligned)
    structure = b.weighted(kind.structures)
    b.nans = structure not in structures.RAGGED
    outputs = b.one_of([structure])
    assert outputs is not None
    plain = b.finish(outputs)
    if plain.features & {"wants_gradient", "wants_tangent"} or b.chance(kind.transformed):
        return transformations.transform(b, plain)
    return plain
