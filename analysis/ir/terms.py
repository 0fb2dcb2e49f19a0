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
from collections.abc import Callable, Iterable
from typing import Any, cast, dataclass_transform

_INTERNED: weakref.WeakValueDictionary[tuple[object, ...], object] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()
# Most terms are dropped at once and soon wanted again, with all that was cached on them.
_RECENT: collections.deque[object] = collections.deque(maxlen=1 << 14)
_FIELD_NAMES: dict[type, tuple[str, ...]] = {}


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


def _field_names(value: object) -> tuple[str, ...]:
    """Those of a dataclass. Any other value has none."""
    if (kind := type(value)) not in _FIELD_NAMES:
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        _FIELD_NAMES[kind] = tuple(field.name for field in fields)
    return _FIELD_NAMES[kind]


def _terms_in(value: object) -> list[Term]:
    """The outermost terms in a nest of tuples, lists and dataclasses, in order."""
    found, pending = [], [value]
    while pending:
        if isinstance(part := pending.pop(), Term):
            found.append(part)
        elif isinstance(part, tuple | list):
            pending += reversed(part)
        else:
            pending += [getattr(part, name) for name in reversed(_field_names(part))]
    return found


def _spelling(part: object) -> str:
    if isinstance(part, Term):
        return part.digest
    if names := _field_names(part):
        part = tuple(getattr(part, name) for name in names)
    return f"({','.join(map(_spelling, part))})" if isinstance(part, tuple) else str(part)


def fingerprint(value: object) -> str:
    """A stable digest of terms, and of tuples and dataclasses that hold them."""
    return hashlib.blake2b(_spelling(value).encode(), digest_size=12).hexdigest()


# These two recurse at the top level. A nested function that calls itself is a reference cycle,
# which would keep each call's table alive for the collector to find.
def _visit(terms: Iterable[Term], seen: dict[Term, None]) -> None:
    for term in terms:
        if term not in seen:
            _visit(term.children, seen)
            seen[term] = None


def _rewritten(value: Any, rule: Callable[[Any], Any], done: dict[Term, object]) -> Any:
    if isinstance(value, Term):
        if (new := done.get(value)) is None:
            if (new := rule(value)) is None:
                new = value.rebuilt(*_rewritten(value.fields, rule, done))
            done[value] = new
        return new
    if isinstance(value, tuple):
        return tuple([x if type(x) is int else _rewritten(x, rule, done) for x in value])
    if names := _field_names(value):
        return type(value)(**{name: _rewritten(getattr(value, name), rule, done) for name in names})
    return value


def walk(roots: object) -> list[Term]:
    """Every term under `roots` once, each after its children."""
    seen: dict[Term, None] = {}
    _visit(_terms_in(roots), seen)
    return list(seen)


def find[T: Term](roots: object, kind: type[T]) -> list[T]:
    """The terms of one kind under `roots`."""
    return [term for term in walk(roots) if isinstance(term, kind)]


def rewrite[T](roots: T, rule: Callable[[Any], Any]) -> T:
    """Replaces terms from the top down. `rule` returns a replacement, or None to look inside."""
    return _rewritten(roots, rule, {})
