"""Lets the threads and processes that share a GPU take turns to time on it.

XLA runs kernels while it compiles, to tune them. So any number of trials may compile at once, or
one may be timed. The locks are the operating system's, and end with a process that dies.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator

_TURN_SECONDS = 120.0  # Nobody times for this long, unless the process has been stopped.
_QUIET_SECONDS = 3.0  # A longer compilation is not waited for: repeats make up for its noise.


def _open(card: str, purpose: str) -> int:
    path = os.path.join(tempfile.gettempdir(), f"jax-gemm-fusion-{card}-{purpose}.lock")
    try:
        # Linux refuses O_CREAT on another user's file in a shared folder, even if it exists.
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)


@contextlib.contextmanager
def _lock(card: str, purpose: str, patience: float, shared: bool = False) -> Iterator[bool]:
    """Holds a lock if it comes within `patience` seconds, and says whether it did."""
    import fcntl  # Windows has neither this nor JAX's GPUs, and must still import the package.

    descriptor, deadline, held = _open(card, purpose), time.monotonic() + patience, False
    try:
        while not held and time.monotonic() < deadline:
            try:
                fcntl.flock(
                    descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
                )
                held = True
            except BlockingIOError:
                time.sleep(0.005)
        yield held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def compiling(card: str) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        # Going through the turn keeps new compilations from starving one who waits to time.
        with _lock(card, "turn", _TURN_SECONDS, shared=True):
            held.enter_context(_lock(card, "quiet", _QUIET_SECONDS, shared=True))
        yield


@contextlib.contextmanager
def timing(card: str) -> Iterator[bool]:
    """Says whether the turn came."""
    with _lock(card, "turn", _TURN_SECONDS) as is_ours, _lock(card, "quiet", _QUIET_SECONDS):
        yield is_ours
