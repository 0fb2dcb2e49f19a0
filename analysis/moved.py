"""Keeps the import paths of an earlier release working, for programs and for pickles."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Mapping
from types import ModuleType


class _Forwarder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, moves: Mapping[str, str]) -> None:
        self._moves = moves

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in self._moves else None

    def exec_module(self, module: ModuleType) -> None:
        # `import` returns whatever a loader leaves in `sys.modules`.
        sys.modules[module.__name__] = importlib.import_module(self._moves[module.__name__])


def forward(package: str, moves: Mapping[str, str]) -> None:
    """Makes each former module of `package` another name for the module that it became."""
    paths = {f"{package}.{old}": f"{package}.{new}" for old, new in moves.items()}
    sys.meta_path.append(_Forwarder(paths))

    def attribute(name: str) -> ModuleType:
        if name not in moves:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    # Importing a package used to make its modules its attributes, as in `fusion.planning.choose`.
    vars(sys.modules[package])["__getattr__"] = attribute
