"""Sends text to jaxlib's parsers in a child process, and turns their failures into `HloError`."""

import atexit
import bisect
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading

from analysis.hlo import worker
from analysis.hlo.errors import HloError, shorten
from analysis.hlo.source import Source

_HLO_DIAGNOSTIC = re.compile(r"^was parsing (\d+):\d+: error: (.*)", re.MULTILINE)
_MLIR_DIAGNOSTIC = re.compile(r"(?:-:(\d+):\d+)?: error: (.*)")
_FAILED_CHECK = re.compile(r"^F\d{4} [^\]]*\] (.*?)^\*\*\*", re.MULTILINE | re.DOTALL)
_BARE_SYNTAX_ERROR = re.compile(r"Syntax error when trying to parse .*:\s*\Z")
_CRASHED = "XLA's parser crashed, as it does on extreme nesting or when memory runs out"


class _Child:
    """One child process. It serves many modules, because it takes far longer to start than to
    parse a typical one."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process.
        self._process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._owner = os.getpid()
        if worker.read_frame(self._replies) is None:
            log = self._read_log()
            self.close()
            raise RuntimeError(f"could not start jaxlib's HLO parser with {sys.executable}:\n{log}")

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, source: Source) -> tuple[bool, bytes]:
        """Returns True and a module, or False and why there is none, even if the child dies."""
        reply = None
        try:
            with contextlib.suppress(BrokenPipeError):
                text = source.bytecode or source.text.encode(errors="replace")
                worker.write_frame(self._requests, source.is_stablehlo, text)
            reply = worker.read_frame(self._replies)
            if reply is None:
                check = _FAILED_CHECK.search(self._read_log())
                return False, (f"XLA rejects this: {check[1]}" if check else _CRASHED).encode()
            return reply
        finally:
            if reply is None:  # After an interrupt, a late reply would answer the next request.
                self.close()

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(BrokenPipeError):
                stream.close()

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


_lock = threading.Lock()
_child: _Child | None = None


@atexit.register
def _close_child() -> None:
    if _child is not None:
        _child.close()


def _ask(source: Source) -> tuple[bool, bytes]:
    global _child
    with _lock:
        if _child is None or not _child.is_usable():
            _close_child()
            _child = _Child()
        return _child.ask(source)


def parse(source: Source) -> bytes:
    """Returns the serialised `HloModuleProto` of HLO or StableHLO text."""
    parsed, payload = _ask(source)
    if parsed:
        return payload
    message = payload.decode(errors="replace")
    found = (_MLIR_DIAGNOSTIC if source.is_stablehlo else _HLO_DIAGNOSTIC).findall(message)
    if found and not source.bytecode:
        # The HLO parser first says that it tried two readings of an operand, then why each failed.
        line, cause = next((d for d in found if not d[1].startswith("cannot parse as")), found[0])
        raise _error_at(source, int(line or 0), cause)
    if source.is_stablehlo:
        raise HloError(message)
    cause = "invalid syntax" if _BARE_SYNTAX_ERROR.search(message) else message
    raise _error_at(source, _line_of_failure(source, payload), cause)


def _line_of_failure(source: Source, failure: bytes) -> int:
    """Places a failure that came without a line. The HLO parser makes one pass, so the shortest
    prefix that fails in the same way ends at the fault."""
    lines = source.text.split("\n")

    def fails_alike(count: int) -> bool:
        return _ask(Source("\n".join(lines[:count]), is_stablehlo=False)) == (False, failure)

    return bisect.bisect_left(range(len(lines)), True, lo=1, key=fails_alike)


def _error_at(source: Source, line: int, cause: str) -> HloError:
    lines = source.text.rstrip().split("\n")
    if line == 0:
        return HloError(cause)
    if line > len(lines):
        return HloError(f"the text ends too soon ({cause}); is a '}}' missing?", len(lines))
    return HloError(f"{shorten(cause, 250)}, in `{shorten(lines[line - 1], 120)}`", line)
