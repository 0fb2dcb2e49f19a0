"""Lets many worker processes share one GPU's memory.

XLA's default allocator never gives memory back, and its plain one waits for the GPU at every call,
which a wall clock would count. So workers use CUDA's own pool, and empty it when they are done.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import pathlib
import time
from collections.abc import Iterator

from filelock import FileLock, Timeout

from fusion import targets

_RELEASE_THRESHOLD, _RESERVED_NOW = 4, 5  # Of CUDA's CUmemPool_attribute.
_WIPE_RATE = 1e11  # Bytes a second. The driver wipes freed memory faster than this.
_SHARE_BYTES, _SHARES = 4 << 30, 15


def use_pool() -> None:
    """Must come before JAX first uses the GPU."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def give_back() -> None:
    """Frees what the pool holds unused. From then on it keeps what it takes, until the next call.

    The driver wipes freed memory in the background, which takes up to a sixth of the bandwidth from
    whatever runs meanwhile, so this waits for that too.
    """
    gc.collect()  # Flax models hold their arrays in cycles.
    if targets.present() is None:
        return
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *args: object) -> None:
        if status := getattr(driver, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA's status {status}.")

    context, pool, held = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), 0)
    call("cuMemPoolGetAttribute", pool, _RESERVED_NOW, ctypes.byref(held))
    call("cuCtxSynchronize")
    call("cuMemPoolTrimTo", pool, ctypes.c_size_t(0))
    call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(2**63)))
    time.sleep(held.value / _WIPE_RATE)


@contextlib.contextmanager
def reserved(size: int, folder: str) -> Iterator[None]:
    """Waits until the workers that share `folder` have left `size` bytes unclaimed."""
    wanted = min(math.ceil(size / _SHARE_BYTES), _SHARES) if size > _SHARE_BYTES else 0
    shares = [FileLock(pathlib.Path(folder, f"share{i}.lock"), timeout=0) for i in range(_SHARES)]
    with contextlib.ExitStack() as held:
        # One worker gathers shares at a time, or each could hold a part of what it needs.
        with FileLock(pathlib.Path(folder, "shares.lock")) if wanted else contextlib.nullcontext():
            while wanted:
                for share in shares:
                    if wanted and not share.is_locked:
                        with contextlib.suppress(Timeout):
                            held.enter_context(share)
                            wanted -= 1
                time.sleep(0.05)
        yield
