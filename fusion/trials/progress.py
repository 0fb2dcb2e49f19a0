"""One line on a terminal while measuring takes long. Elsewhere there is no output."""

from __future__ import annotations

import sys
import time

_PATIENCE_SECONDS = 2.0


class Progress:
    def __init__(self) -> None:
        self._start, self._shown = time.monotonic(), ""

    def show(self, text: str) -> None:
        is_long = time.monotonic() - self._start >= _PATIENCE_SECONDS
        if is_long and text != self._shown and sys.stderr is not None and sys.stderr.isatty():
            print(f"\r\x1b[Kfusion: {text}", end="", file=sys.stderr, flush=True)
            self._shown = text

    def clear(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = ""
