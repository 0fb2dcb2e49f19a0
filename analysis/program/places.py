"""Where in the user's program an operation is: the line, the module and the pass."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import pathlib
import sysconfig
import types
from collections.abc import Iterator, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.source_info_util import SourceInfo

from analysis import compat

_OWN = [
    str(pathlib.Path(__file__).parents[2] / p) for p in ("analysis", "fusion", "pallas_kernels")
]
# Frames that say nothing about a model, even where there is no line of the user's to show.
_PLUMBING = tuple(folder + os.sep for folder in (*_OWN, *jax.__path__))
_INSTALLED = frozenset({"site-packages", "dist-packages"})
# The scope that `jax.checkpoint` puts around what the backward pass computes again.
_RECOMPUTED = "rematted_computation"

for _folder in _OWN:
    source_info_util.register_exclusion(_folder)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where an operation is written.

    Attributes:
        line: the innermost frame outside JAX and installed libraries, if there is one.
        module: the named scopes around it, or else the class of the library's module that runs it.
        phase: "forward", "backward" or "recomputed" under a derivative, and otherwise empty.
    """

    line: str
    module: str
    phase: str


@functools.cache
def _is_users(file: str) -> bool:
    is_library = file.startswith((*_PLUMBING, sysconfig.get_path("stdlib") + os.sep, "<frozen "))
    return not is_library and _INSTALLED.isdisjoint(pathlib.PurePath(file).parts)


def _frames(sources: Sequence[SourceInfo]) -> Iterator[tuple[types.CodeType, int]]:
    """Each frame's code and instruction, innermost first."""
    for source in reversed(sources):
        if traceback := source.traceback:
            yield from zip(*traceback.raw_frames(), strict=True)


def called_from(source: SourceInfo, caller: SourceInfo) -> SourceInfo:
    """The source of an equation in the body of a call. Its own traceback ends at that call."""
    inner, outer = source.traceback, caller.traceback
    traceback = inner + outer if inner and outer else inner or outer
    return source.replace(name_stack=caller.name_stack + source.name_stack, traceback=traceback)


def _spell(code: types.CodeType, instruction: int) -> str:
    """As JAX spells a frame. There is one position for each two bytes of code."""
    number, _, column, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return f"{code.co_filename}:{number}{f':{column}' if column else ''} ({code.co_qualname})"


def line(*sources: SourceInfo) -> str:
    """The user's line of the last source, which the others enclose, outermost first."""
    for code, instruction in _frames(sources):
        if _is_users(code.co_filename):
            return _spell(code, instruction)
    return source_info_util.summarize(sources[-1])  # The whole model is installed.


def _library_class(sources: Sequence[SourceInfo]) -> str:
    """The class whose `__call__` runs the operation, if that is not the user's own code."""
    for code, _ in _frames(sources):
        if _is_users(code.co_filename):
            break
        owner, _, method = code.co_qualname.rpartition(".")
        is_module = method == "__call__" and not owner.startswith("_")
        if is_module and not code.co_filename.startswith(_PLUMBING):
            return owner
    return ""


def place(*sources: SourceInfo) -> Place:
    """Where the last source is. The others are those of the loops and calls around it."""
    scopes, transforms = compat.scopes_and_transforms([source.name_stack for source in sources])
    if "transpose" in transforms:
        phase = "recomputed" if _RECOMPUTED in scopes else "backward"
    else:
        phase = "forward" if "jvp" in transforms else ""
    # JAX adds scopes of its own: those of a checkpoint, and the formula of an einsum.
    named = [
        name for name in scopes if name not in (_RECOMPUTED, "checkpoint") and "->" not in name
    ]
    return Place(line(*sources), "/".join(named) or _library_class(sources), phase)
