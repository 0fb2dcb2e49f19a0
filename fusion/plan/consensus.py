"""Makes the processes of a `jax.distributed` job choose alike.

Their times and their tuning caches differ, and their programs must not. For each question, the
first answer that reaches the job's coordinator holds for all. No process waits for another, since
one may compile a function that the others never do.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

import jax

from fusion import compat

type Json = dict[str, Any] | None

_PREFIX = "jax-gemm-fusion/"


def is_needed() -> bool:
    return compat.coordinator() is not None


def settled(question: str) -> Json:
    """The answer that another process has given, if one has."""
    if (store := compat.coordinator()) is None:
        return None
    try:
        return json.loads(store.key_value_try_get(_PREFIX + question))
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None


def settle(question: str, answer: Json) -> Json:
    """Offers `answer`, and returns the one that holds."""
    if (store := compat.coordinator()) is None:
        return answer
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # It has an answer already.
        store.key_value_set(_PREFIX + question, json.dumps(answer))
    return json.loads(store.key_value_try_get(_PREFIX + question))
