"""The command line: `gemm-fusion run`, `gemm-fusion explain` and `gemm-fusion doctor`."""

from __future__ import annotations

import argparse
import json
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

from analysis.hlo import HloError, load_hlo
from analysis.hlo.source import MAX_TEXT_SIZE
from fusion.cli import doctor, running
from fusion.options import BACKENDS
from fusion.report.explaining import Report, explain
from fusion.report.spelling import spell_bytes
from pallas_kernels.device import KNOWN

_EXAMPLES = """\
examples:
  gemm-fusion run --report train.py --steps 10   fuse every jit of a program, and say what fused
  gemm-fusion run -m package.train               the same for a module
  gemm-fusion explain layer.hlo                  what happens to each product, and why
  gemm-fusion explain layer.hlo --backend triton --emit
                                                 print the kernels, whatever they cost
  gemm-fusion explain layer.hlo --html plan.html also save the report with its diagrams
  cat layer.mlir | gemm-fusion explain - --json  StableHLO from standard input, as JSON
  XLA_FLAGS=--xla_dump_to=dump python train.py
  gemm-fusion explain dump                       rank a dump's modules by bytes saved
  gemm-fusion doctor                             versions, the GPU, which back ends work
"""
_SUFFIXES = (".hlo", ".mlir", ".mlirbc", ".stablehlo", ".txt")


class _Failure(Exception):
    """Bad input, described in one line."""


def _add_run(command: argparse.ArgumentParser) -> None:
    command.description = "Runs a Python program unchanged, with every jax.jit in it fused."
    command.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    command.add_argument(
        "--backend", choices=BACKENDS, default="auto", help="as for fusion.enable (default: auto)"
    )
    command.add_argument("--interpret", action="store_true", help="run the kernels on the CPU")
    command.add_argument(
        "--report", action="store_true", help="say at the end what was fused in each function"
    )
    command.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    command.add_argument(
        "program", nargs=argparse.PARSER, metavar="SCRIPT", help="the program, and its arguments"
    )


def _run(options: argparse.Namespace) -> int:
    if not options.is_module and not os.path.exists(script := options.program[0]):
        print(f"gemm-fusion: {script}: No such file or directory", file=sys.stderr)
        return 2  # As Python does.
    flags = {
        name: getattr(options, name) for name in ("is_module", "backend", "interpret", "report")
    }
    return running.run(options.program, **flags)


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {
        "epilog": _EXAMPLES,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
    about = "Fuses the matrix products of a JAX program with the work around them, or shows how."
    parser = argparse.ArgumentParser("gemm-fusion", description=about, **style)
    commands = parser.add_subparsers(required=True, dest="command")
    _add_run(commands.add_parser("run", help="run a Python program under fusion.enable", **style))
    about = "Shows how the matrix products of an HLO module fuse with the work around them."
    command = commands.add_parser(
        "explain", help="plan an HLO or StableHLO module", description=about, **style
    )
    command.add_argument(
        "file", metavar="FILE", help="a module, - for standard input, or a folder of XLA dumps"
    )
    command.add_argument(
        "--backend", choices=BACKENDS, default="auto", help="as for fusion.fuse (default: auto)"
    )
    command.add_argument(
        "--device", choices=KNOWN, help="the GPU to plan for (default: this machine's, or h100)"
    )
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--emit", action="store_true", help="print each kernel too")
    command.add_argument("--html", metavar="PATH", help="also save the report as one HTML file")
    commands.add_parser("doctor", help="check versions, the GPU and the back ends")
    return parser


def _read(stream: BinaryIO) -> bytes:
    text = stream.read(MAX_TEXT_SIZE + 1)
    if len(text) > MAX_TEXT_SIZE:
        raise HloError(f"the text is over the limit of {MAX_TEXT_SIZE:,} bytes")
    return text


def _report(file: str, options: argparse.Namespace) -> Report:
    name = "<stdin>" if file == "-" else file
    try:
        if file == "-":
            text = _read(sys.stdin.buffer)
        else:
            with open(file, "rb") as stream:
                text = _read(stream)
        return explain(
            load_hlo(text, os.path.basename(name)), backend=options.backend, device=options.device
        )
    except OSError as error:
        raise _Failure(f"{name}: {error.strerror or error}") from None
    except HloError as error:
        raise _Failure(f"{name}: {error}") from None


def _as_dict(report: Report, emit: bool) -> dict[str, object]:
    data = report.to_dict()
    if emit:
        for fields, planned in zip(data["fusions"], report.fusions, strict=True):
            fields["kernel"] = planned.emit()
    return data


def _print_kernels(report: Report) -> None:
    for planned in {(f.gemm.digest, f.config): f for f in report.fusions}.values():
        print(f"\n# {planned.backend} kernel of {planned.source}\n{planned.emit()}")
    if report.declined and not report.fusions:
        print(
            "\nThere is no kernel to print. --backend mosaic or triton takes every legal product."
        )


def _explain_file(options: argparse.Namespace) -> None:
    report = _report(options.file, options)
    if options.html:
        try:
            report.save_html(options.html)
        except OSError as error:
            raise _Failure(f"{options.html}: {error.strerror or error}") from None
    print(json.dumps(_as_dict(report, options.emit), indent=2) if options.json else report)
    if options.emit and not options.json:
        _print_kernels(report)


def _modules(folder: pathlib.Path) -> list[pathlib.Path]:
    """XLA dumps each module many times. Before its optimisations, the products are still dots."""
    files = sorted(
        file for file in folder.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file()
    )
    return [file for file in files if file.name.endswith("before_optimizations.txt")] or files


def _explain_folder(options: argparse.Namespace) -> None:
    folder = pathlib.Path(options.file)
    if options.html:
        raise _Failure(f"{folder}: --html takes one module, not a folder")
    files = _modules(folder)
    reports, skipped = {}, []
    for number, file in enumerate(files, 1):
        if sys.stderr.isatty():
            print(f"{number}/{len(files)}", end="\r", file=sys.stderr, flush=True)
        try:
            reports[str(file.relative_to(folder))] = _report(str(file), options)
        except _Failure as failure:
            skipped.append(str(failure))
    if not reports:
        raise _Failure(
            skipped[0] if skipped else f"{folder}: no file in it ends in {', '.join(_SUFFIXES)}"
        )
    ranked = sorted(reports.items(), key=lambda item: (-item[1].bytes_saved, -len(item[1].fusions)))
    if options.json:
        modules = [
            {"file": name, "bytes_saved": r.bytes_saved, **_as_dict(r, options.emit)}
            for name, r in ranked
        ]
        print(json.dumps({"modules": modules, "skipped": skipped}, indent=2))
        return
    for problem in skipped:
        print(f"skipped {problem}", file=sys.stderr)
    rows = [(name, report) for name, report in ranked if report.fusions or report.declined]
    print(f"{len(rows)} of {len(ranked)} modules have a matrix product.", end=" ")
    print(f"Planned for {ranked[0][1].gpu}.")
    if rows:
        print(f"{'saves':>10}  fused   left  module")
    for name, report in rows:
        counts = f"{len(report.fusions):>5}  {len(report.declined):>5}"
        print(f"{spell_bytes(report.bytes_saved):>10}  {counts}  {name}")
    for _, report in rows if options.emit else ():
        _print_kernels(report)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for bad input or a broken back end. Bad usage exits with 2.

    `run` returns the status of its program.
    """
    options = _parser().parse_args(argv)
    if options.command == "run":
        return _run(options)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU may be in use.
    try:
        if options.command == "doctor":
            return 0 if doctor.examine() else 1
        is_folder = options.file != "-" and os.path.isdir(options.file)
        (_explain_folder if is_folder else _explain_file)(options)
        sys.stdout.flush()
    except _Failure as failure:
        print(f"gemm-fusion: {failure}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0
