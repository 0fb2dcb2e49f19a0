"""`enable` and `disable`."""

from __future__ import annotations

import contextlib

from fusion.hook import programs
from fusion.options import ENABLED, Options


def _switch_to(options: Options | None) -> contextlib.AbstractContextManager[None]:
    """Changes the setting at once, and returns a context that changes it back as it ends."""
    earlier = ENABLED.get_global()
    ENABLED.set_global(options)
    return _Restoring(earlier)


class _Restoring(contextlib.AbstractContextManager[None]):
    def __init__(self, earlier: Options | None) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        ENABLED.set_global(self._earlier)

    def __repr__(self) -> str:
        options = ENABLED.get_global()
        return f"Fusion is on, with backend={options.backend!r}." if options else "Fusion is off."


def enable(
    *, backend: str = "auto", interpret: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Fuses every `jax.jit` in the process from now on, as if its function were in `fuse`.

    In a `with` statement, the earlier setting returns at the end of the block. A function that was
    compiled under another setting is compiled again. One in `fuse` keeps its own options.

    Args:
        backend, interpret: as for `fuse`.
    """
    options = Options(backend, interpret)
    programs.install()
    return _switch_to(options)


def disable() -> contextlib.AbstractContextManager[None]:
    """Undoes `enable`, for good or for the block of a `with`. It does not affect `fuse`."""
    return _switch_to(None)
