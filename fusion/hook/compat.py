"""The private JAX function that this folder wraps, and the workarounds that follow from it."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.xla_client import Client

# Only this function sees both the whole jaxpr and the shardings of the outermost `jit`, and nothing
# public runs for every `jit`.
HOOK = "jax._src.interpreters.mlir.lower_jaxpr_to_module"
_KEYWORDS = {"backend", "donated_args", "lowering_parameters", "num_partitions", "platforms"}


class Lowered(Protocol):
    """What the hooked function returns."""

    module: ir.Module


@dataclasses.dataclass(frozen=True)
class Request:
    """One call of the hooked function."""

    name: str
    jaxpr: core.Jaxpr
    _stock: Callable[..., Lowered]
    _keywords: dict[str, Any]

    @property
    def platforms(self) -> Sequence[str]:
        return self._keywords["platforms"]

    @property
    def devices(self) -> int:
        return self._keywords.get("num_partitions", 1)

    @property
    def donated(self) -> Sequence[bool]:
        """Whether each argument of the jaxpr is donated. JAX lists large constants before them."""
        marks = self._keywords["donated_args"]
        return marks[len(marks) - len(self.jaxpr.in_avals) :]

    @property
    def is_export(self) -> bool:
        return self._keywords["lowering_parameters"].for_export

    def lower(self, jaxpr: core.Jaxpr) -> Lowered:
        """Lowers a jaxpr of the same type in place of the one that was asked for."""
        return self._stock(self.name, _in_place_of(self.jaxpr, jaxpr), **self._keywords)

    @property
    def compiler(self) -> Client | None:
        """What will compile the module, unless it is lowered for devices that are not here."""
        client = self._keywords["backend"]
        if client is None or len(self.platforms) > 1 or len(client.devices()) < self.devices:
            return None
        return client if (client.platform == "cpu") == (self.platforms[0] == "cpu") else None

    def overriding(self, primitive: core.Primitive, rule: mlir.LoweringRule) -> Request:
        """The same request, with another rule for one primitive."""
        given = self._keywords["lowering_parameters"]
        rules = (*(given.override_lowering_rules or ()), (primitive, rule))
        changed = {"lowering_parameters": dataclasses.replace(given, override_lowering_rules=rules)}
        return dataclasses.replace(self, _keywords=self._keywords | changed)

    def draft(self, jaxpr: core.Jaxpr) -> ir.Module:
        """A module that will not be run, and so should not warn of unused donations."""
        kept = {"donated_args": [False] * len(self._keywords["donated_args"])}
        return dataclasses.replace(self, _keywords=self._keywords | kept).lower(jaxpr).module


def wrap_lowering(wrapper: Callable[[Request], Lowered]) -> bool:
    """Sends each later lowering to `wrapper`. Returns False if this JAX has no such hook."""
    path, _, name = HOOK.rpartition(".")
    try:
        stock = getattr(module := importlib.import_module(path), name)
    except (ImportError, AttributeError):
        return False
    if not inspect.signature(stock).parameters.keys() >= _KEYWORDS:
        return False

    @functools.wraps(stock)
    def lower(module_name: str, jaxpr: core.Jaxpr, **keywords: Any) -> Lowered:
        return wrapper(Request(module_name, jaxpr, stock, keywords))

    setattr(module, name, lower)
    return True


_instead_p = core.Primitive("instead")
_instead_p.multiple_results = True
mlir.register_lowering(
    _instead_p, lambda ctx, *args, original, run: mlir.lower_fun(run)(ctx, *args)
)


def _in_place_of(original: core.Jaxpr, jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr that runs `jaxpr`, and that JAX takes for `original` in all else.

    By now JAX has made arguments of the large constants of `original`, and it will match them up by
    the order in which it finds them again. So only `original` may be there for it to find.
    """
    if jaxpr is original:
        return original
    inputs = [core.Var(aval) for aval in original.in_avals]
    outputs = [core.Var(aval) for aval in original.out_avals]
    params = {"original": original, "run": core.jaxpr_as_fun(jaxpr)}
    eqn = core.new_jaxpr_eqn(inputs, outputs, _instead_p, params, original.effects)
    return core.Jaxpr((), inputs, outputs, [eqn], original.effects, original.debug_info)
