"""What happens when this library fails: under "auto", a warning, and XLA runs that part."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

from analysis import compat
from analysis.reasons import Refusal
from fusion.options import KernelBuildWarning, NotFusedError, Options

# These are answers, and not faults. A warning is raised where a filter makes it an error.
_DELIBERATE = (Refusal, NotFusedError, Warning)


def is_forgiving(options: Options) -> bool:
    return options.backend == "auto" and not options.strict


def _first_lines(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, KernelBuildWarning, stacklevel=1)


def attempt[T](
    what: str, options: Options, action: Callable[[], T], fallback: Callable[[Refusal], T]
) -> T:
    """`action()`, or under "auto" `fallback(why)` with a warning if that fails.

    If the fallback fails too, the program itself is at fault: its error is raised with no warning.
    """
    try:
        return action()
    except _DELIBERATE:
        raise
    except Exception as error:
        if not is_forgiving(options):
            raise
        cause, is_import = _first_lines(error), isinstance(error, ImportError)
    result = fallback(Refusal(f"{what} failed with {cause}", "please report this"))
    if is_import:  # Every kernel that needs the module fails alike.
        _warn_once(f"XLA runs the kernels that need a module which cannot be imported. {cause}")
    else:
        message = f"{what[0].upper()}{what[1:]} failed, so XLA runs it. Please report this. {cause}"
        warnings.warn(message, KernelBuildWarning, stacklevel=1)
    return result


def refusing[**P, T](what: str, options: Options, decide: Callable[P, T]) -> Callable[P, T]:
    """`decide`, which under "auto" warns and raises `Refusal` where it would have failed."""

    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        action: Callable[[], T | Refusal] = functools.partial(decide, *args, **kwargs)
        outcome = attempt(what, options, action, lambda refusal: refusal)
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    return guarded


def unsupported_jax(options: Options) -> Refusal | None:
    """Why nothing can be fused, if a private name of JAX's that this library needs has moved."""
    if not compat.MISSING:
        return None
    why = compat.describe_missing()
    remedy = "upgrade jax-gemm-fusion, or install an earlier JAX"
    if not is_forgiving(options):
        raise ImportError(f"{why}, so nothing can be fused: {remedy}.")
    _warn_once(f"{why}, so XLA runs everything: {remedy}.")
    return Refusal(why, remedy)
