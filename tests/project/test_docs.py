"""The README and the pages under docs/: their examples run, and their links lead somewhere."""

import itertools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Each Python block, after enough blank lines that a traceback gives the page's own line."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in FENCE.finditer(text)
        if block[1] == "python"
    ]


def prose(page):
    return FENCE.sub("", read(page))


def links(page):
    """The file and the anchor of each relative link or image."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"\w+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def lasting(line):
    """A line of a report, without its place in a file, its estimates, and what its tile decides."""
    line = re.sub(r" *[\d.]+( µs| ms|x\b| MiB(?= with))|; not measured, as [^.]*", "", line)
    return re.sub(r" at \S+:\d+|(?<=mosaic) \(.*\)|(?<=advance:) .*", "", line)


@each([page for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path))  # No other test may see what they tune.
    monkeypatch.chdir(tmp_path)
    blocks = examples(page)
    assert len(blocks) == read(page).count("```python"), "a block is indented or not closed"
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)
    printed = set(map(lasting, capsys.readouterr().out.splitlines()))
    for before, block in itertools.pairwise(FENCE.finditer(read(page))):
        # Text that directly follows an example is what the example prints.
        if (before[1], block[1]) == ("python", "text") and block.start() == before.end() + 2:
            assert set(map(lasting, block[2].splitlines())) <= printed


@each(PAGES)
def test_links_resolve(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_lists_every_page_and_notebook():
    listed = {path for path, _ in links(README)}
    assert {*PAGES[1:], *ROOT.glob("notebooks/*.ipynb")} <= listed
