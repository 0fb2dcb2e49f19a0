"""Builds HTML in which every plain string is text, and the one style sheet.

Colours are the text's own or translucent, so a view suits whatever theme it is shown in.
"""

from __future__ import annotations

import html
from collections.abc import Iterable

_STYLE = """
.gf { font: 14px/1.45 system-ui, sans-serif; max-width: 1200px; overflow-x: auto;
  --line: rgba(128,128,128,.4); --accent: #3987e5; --second: #d9772a }
.gf h3 { font-size: 16px; margin: 8px 0 }
.gf h4 { font-size: 11px; margin: 0 0 4px; letter-spacing: .06em;
  text-transform: uppercase; opacity: .75 }
.gf p { margin: 3px 0 }
.gf code { font: 12px/1.45 ui-monospace, monospace; color: inherit; background: none; padding: 0 }
.gf .dim { opacity: .72; font-size: 12px; overflow-wrap: break-word }
.gf table { border-collapse: collapse; margin: 8px 0 14px; color: inherit;
  font-size: 13px; table-layout: auto }
.gf table th, .gf table td { text-align: left; vertical-align: top; padding: 5px 14px 5px 4px;
  border-bottom: 1px solid var(--line) }
.gf .whole { white-space: nowrap }
.gf .bar { display: block; height: 8px; margin-top: 5px; border-radius: 2px;
  background: var(--accent) }
.gf .chip { display: inline-block; margin: 1px 3px 1px 0; padding: 0 7px; border-radius: 9px;
  font: 12px/1.6 ui-monospace, monospace; background: rgba(57,135,229,.18) }
.gf details { border-top: 1px solid var(--line); padding: 7px 0 }
.gf summary { cursor: pointer; display: list-item }
.gf .head { display: inline-flex; flex-wrap: wrap; gap: 2px 16px; width: calc(100% - 24px);
  vertical-align: top }
.gf .name { display: flex; flex-direction: column; flex: 1 1 300px; min-width: 0;
  overflow-wrap: anywhere }
.gf .bars { flex: 1 1 300px }
.gf .timed { display: grid; grid-template-columns: 48px 1fr 70px; gap: 6px; align-items: center }
.gf .timed .bar { margin: 0; height: 10px; min-width: 1px }
.gf .bar.before { background: rgba(128,128,128,.6) }
.gf .time { font-size: 12px; text-align: right; font-variant-numeric: tabular-nums }
.gf .kernel { border: 2px solid var(--accent); border-radius: 8px; padding: 10px; margin: 8px 0;
  background: rgba(57,135,229,.06) }
.gf .outside { border: 2px dashed var(--second); border-radius: 8px; padding: 10px; margin: 8px 0 }
.gf .flow { display: flex; flex-wrap: wrap; align-items: center; gap: 8px; margin-top: 8px }
.gf .stack { display: flex; flex-direction: column; gap: 8px; flex: 1 1 160px; min-width: 0 }
.gf .stack.operands { flex: 2 1 320px }
.gf .box { border: 1px solid var(--line); border-radius: 6px;
  padding: 7px 9px; overflow-wrap: anywhere }
.gf .access { display: flex; justify-content: space-between; gap: 10px; margin: 4px 0 }
.gf .arrow { font-size: 22px; opacity: .7 }
.gf svg { flex: none; width: 150px; height: 58px; fill: none }
.gf svg text { fill: currentColor; font-size: 10px; opacity: .72 }
.gf .axis { stroke: var(--line) }
.gf .lane0 { stroke: var(--accent); stroke-width: 2 }
.gf .lane1 { stroke: var(--second); stroke-width: 2; stroke-dasharray: 3 2 }
"""


class Html(str):
    """Markup, as opposed to text."""


def tag(selector: str, *children: object, **attributes: object) -> Html:
    """An element such as "p" or "div.box". Children that are not `Html` are escaped."""
    name, *classes = selector.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    spelt = "".join(f' {key}="{html.escape(str(value))}"' for key, value in attributes.items())
    inside = "".join(c if isinstance(c, Html) else html.escape(str(c)) for c in children)
    return Html(f"<{name}{spelt}>{inside}</{name}>")


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("table", head, body)


def bar(share: float, width: int = 160) -> Html:
    return tag("span.bar", style=f"width: {share * width:.0f}px")


def styled(*children: Html) -> Html:
    """A view for any page. The other classes keep MathJax away from names with a `$`."""
    return tag("div.gf.tex2jax_ignore.mathjax_ignore", tag("style", Html(_STYLE)), *children)


def page(title: str, view: Html) -> str:
    """A whole document, which needs no script and no other file."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark">{tag("title", title)}</head>'
        f'<body style="margin: 20px">{view}</body></html>\n'
    )
