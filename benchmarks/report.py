"""Writes the tables and charts of the performance page from the benchmark's result files."""

from __future__ import annotations

import argparse
import pathlib
from collections.abc import Sequence

from benchmarks import results
from benchmarks.tables import TABLES

DOCS = pathlib.Path(__file__).parent.parent / "docs"


def _between_markers(page: str, name: str, text: str) -> str:
    start, end = f"<!-- table: {name} -->", f"<!-- end: {name} -->"
    before, _, rest = page.partition(start)
    _, marker, after = rest.partition(end)
    if not marker:
        raise ValueError(f"The performance page lacks {start} followed by {end}.")
    return f"{before}{start}\n\n{text}\n\n{end}{after}"


def write(found: results.Results, docs: pathlib.Path) -> None:
    """Replaces the tables and charts that `found` has rows for, and leaves the others."""
    from benchmarks import charts  # Measuring needs no Matplotlib.

    path = docs / "performance.md"
    page = (path if path.exists() else DOCS / path.name).read_text(encoding="utf-8")
    for name, table in TABLES.items():
        if text := table(found):
            page = _between_markers(page, name, text)
    docs.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    charts.write(found, docs)
    print(f"Updated {path}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=pathlib.Path, help="a later file's rows win")
    parser.add_argument("--docs", type=pathlib.Path, default=DOCS, help="the folder to update")
    options = parser.parse_args(argv)
    try:
        found = results.load(options.files)
    except (OSError, ValueError, KeyError, TypeError) as error:
        names = ", ".join(map(str, options.files))
        parser.error(f"Cannot read {names} as results of `python -m benchmarks`: {error}")
    write(found, options.docs)


if __name__ == "__main__":
    main()
