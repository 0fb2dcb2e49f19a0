"""Immutable, interned expression trees: the base of index maps and of kernel values.

Equal terms are the same object, so comparing or hashing one costs nothing however large it is, and
a subexpression that appears twice is emitted once.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeGuard, cast, dataclass_transform

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_INTERNED: weakref.WeakValueDictionary[tuple[object, ...], object] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()
# Most terms are dropped at once and soon wanted again, with all that was cached on them.
_RECENT: collections.deque[object] = collections.deque(maxlen=1 << 14)


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interning(type):
    def __init__(cls, name: str, bases: tuple[type, ...], body: dict[str, object]) -> None:
        super().__init__(name, bases, body)
        dataclasses.dataclass(cast(type[Any], cls), frozen=True, eq=False, repr=False)

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        term = _INTERNED.get(key)
        if term is None:
            with _LOCK:
                term = _INTERNED.setdefault(key, super().__call__(*fields))
            _RECENT.append(term)
        return term


class Term(metaclass=_Interning):
    """A node of an expression. Fields are given by position, and may be tuples of terms."""

    @functools.cached_property
    def fields(self) -> tuple[Any, ...]:
        names: tuple[str, ...] = self.__match_args__
        return tuple(getattr(self, name) for name in names)

    @functools.cached_property
    def children(self) -> tuple[Term, ...]:
        return tuple(_terms_in(self.fields))

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The coordinates that this term varies with."""
        return frozenset().union(*(child.names for child in self.children))

    @functools.cached_property
    def digest(self) -> str:
        """A fingerprint that is the same in every process."""
        return fingerprint((type(self).__name__, self.fields))

    def rebuilt(self, *fields: Any) -> Any:
        """This kind of term with other fields, simplified."""
        return type(self)(*fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.fields!r}"


def _is_record(value: object) -> TypeGuard[DataclassInstance]:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Term)


def _terms_in(value: object) -> Iterator[Term]:
    if isinstance(value, Term):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _terms_in(item)
    elif _is_record(value):
        for field in dataclasses.fields(value):
            yield from _terms_in(getattr(value, field.name))


def fingerprint(value: object) -> str:
    """A stable digest of terms, and of tuples and dataclasses that hold them."""

    def spell(part: object) -> str:
        if isinstance(part, Term):
            return part.digest
        if _is_record(part):
            part = tuple(getattr(part, field.name) for field in dataclasses.fields(part))
        return f"({','.join(map(spell, part))})" if isinstance(part, tuple) else str(part)

    return hashlib.blake2b(spell(value).encode(), digest_size=12).hexdigest()


def walk(roots: object) -> list[Term]:
    """Every term under `roots` once, each after its children."""
    seen: dict[Term, None] = {}

    def visit(terms: Iterable[Term]) -> None:
        for term in terms:
            if term not in seen:
                visit(term.children)
                seen[term] = None

    visit(_terms_in(roots))
    return list(seen)


def find[T: Term](roots: object, kind: type[T]) -> list[T]:
    """The terms of one kind under `roots`."""
    return [term for term in walk(roots) if isinstance(term, kind)]


def rewrite[T](roots: T, rule: Callable[[Any], Any]) -> T:
    """Replaces terms from the top down. `rule` returns a replacement, or None to look inside."""
    done: dict[Term, object] = {}

    def visit(value: Any) -> Any:
        if type(value) is int:
            return value
        if isinstance(value, Term):
            if value not in done:
                new = rule(value)
                done[value] = value.rebuilt(*map(visit, value.fields)) if new is None else new
            return done[value]
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if _is_record(value):
            parts = {f.name: visit(getattr(value, f.name)) for f in dataclasses.fields(value)}
            return type(value)(**parts)
        return value

    return visit(roots)
