"""Lets the threads and processes that share a GPU take turns to time on it.

One trial is timed at once. XLA also runs kernels while it compiles a product, to tune it. So no
such compilation starts during a turn, and a turn waits a little for those under way. The locks are
the operating system's, and end with a process that dies.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator

_TURN_SECONDS = 120.0  # Nobody times for this long, unless the process has been stopped.
QUIET_SECONDS = 1.0  # A longer compilation is not waited for: repeats make up for its noise.


def _open(card: str, purpose: str) -> int:
    path = os.path.join(tempfile.gettempdir(), f"jax-gemm-fusion-{card}-{purpose}.lock")
    try:
        # Linux refuses O_CREAT on another user's file in a shared folder, even if it exists.
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)


def _take(descriptor: int, shared: bool) -> bool:
    import fcntl  # Windows has neither this nor JAX's GPUs, and must still import the package.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _lock(card: str, purpose: str, patience: float, shared: bool = False) -> Iterator[bool]:
    """Holds a lock if it comes within `patience` seconds, and says whether it did."""
    descriptor, deadline = _open(card, purpose), time.monotonic() + patience
    try:
        while not (held := _take(descriptor, shared)) and time.monotonic() < deadline:
            time.sleep(0.005)
        yield held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def tuning(card: str) -> Iterator[None]:
    """For a compilation in which XLA tunes a product."""
    with _lock(card, "turn", _TURN_SECONDS, shared=True):
        pass  # A turn that gave up waiting for quiet does not hold the other lock.
    with _lock(card, "quiet", _TURN_SECONDS, shared=True):
        yield


@contextlib.contextmanager
def timing(card: str, patience: float = QUIET_SECONDS) -> Iterator[bool]:
    """Says whether the turn came. First it waits for quiet, which holds up nobody else."""
    with _lock(card, "quiet", patience), _lock(card, "turn", _TURN_SECONDS) as is_ours:
        yield is_ours
