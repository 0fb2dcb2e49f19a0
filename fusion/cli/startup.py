"""Starts the program of `gemm-fusion run`, and turns fusion on once that has imported JAX.

Many programs set `JAX_PLATFORMS` or the like in their first lines, and JAX reads those as it is
imported. So this file is run as a script, and imports nothing of JAX or of its own package early.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pathlib
import runpy
import sys
import traceback
from collections.abc import Callable
from types import ModuleType

# Our own packages import JAX halfway through, which would be too soon to use them.
_AWAITED = ("jax", "fusion", "analysis", "pallas_kernels")


class _AfterImport(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Calls `action` once, when the first of the awaited packages has been imported."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
        if name not in _AWAITED:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        if spec is not None and spec.loader is not None:
            spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        spec = module.__spec__
        assert spec is not None
        loader = module.__loader__ = spec.loader = spec.loader_state
        loader.exec_module(module)
        self._action()


def _begin(backend: str, interpret: bool, report: bool) -> None:
    # The script's folder may hold a file with the name of one of our packages.
    sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
    try:
        importlib.import_module("fusion.cli.running").begin(backend, interpret, report)
    finally:
        del sys.path[0]


def _print_error(error: Exception) -> None:
    """Prints what Python would, which is without the frames that started the program."""
    frames = error.__traceback__
    while frames and (
        frames.tb_frame.f_globals is globals() or frames.tb_frame.f_globals is vars(runpy)
    ):
        frames = frames.tb_next
    if frames is None:
        traceback.print_exception(error.with_traceback(None))
    else:
        sys.excepthook(type(error), error.with_traceback(frames), frames)


def main() -> None:
    backend, *flags = sys.argv[1:5]
    is_module, interpret, report = (flag == "1" for flag in flags)
    del sys.argv[:5]
    target = sys.argv[0]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    sys.meta_path.insert(0, _AfterImport(lambda: _begin(backend, interpret, report)))
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        _print_error(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
