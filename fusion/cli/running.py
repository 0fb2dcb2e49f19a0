"""`gemm-fusion run`: a Python program, unchanged, under `enable`."""

from __future__ import annotations

import atexit
import pathlib
import signal
import subprocess
import sys
from collections.abc import Sequence

from fusion.hook import programs
from fusion.hook.switch import enable
from fusion.report.explaining import Report, report_of


def run(
    command: Sequence[str], *, is_module: bool, backend: str, interpret: bool, report: bool
) -> int:
    """Runs a script or a module with its arguments, and returns its status as a shell would.

    It gets a process of its own, since this one has imported JAX already (see `startup`).
    """
    startup = pathlib.Path(__file__).with_name("startup.py")
    flags = [str(int(flag)) for flag in (is_module, interpret, report)]
    with subprocess.Popen([sys.executable, startup, backend, *flags, *command]) as program:
        earlier = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # A terminal tells both.
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
        }
        status = program.wait()
    for number, handler in earlier.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def begin(backend: str, interpret: bool, report: bool) -> None:
    """Turns fusion on, in the program's process."""
    enable(backend=backend, interpret=interpret)
    if report:
        reports: list[tuple[str, Report]] = []
        programs.LISTENERS.append(lambda name, plans: reports.append((name, report_of(plans))))
        atexit.register(_print_reports, reports)


def _print_reports(reports: Sequence[tuple[str, Report]]) -> None:
    sys.stdout.flush()
    count = f"{len(reports)} function{'s' * (len(reports) != 1)}"
    print(f"gemm-fusion: compiled {count} with matrix products.", file=sys.stderr)
    for name, report in reports:
        print(f"\n== {name} ==\n{report}", file=sys.stderr)
