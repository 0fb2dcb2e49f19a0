"""Turns text as people have it into text that jaxlib parses. No step moves a line."""

import codecs
import dataclasses
import re

from analysis.hlo import dialects
from analysis.hlo.dialects import blank
from analysis.hlo.errors import HloError

MAX_TEXT_SIZE = 256 * 2**20
"""The longest text accepted, in characters or bytes."""

_MLIR_BYTECODE = b"ML\xefR"
_LOG_PREFIX = re.compile(r"^[IWEF]\d{4} [\d:.]+ +\d+ [\w.-]+:\d+\] ?", re.MULTILINE)
_QUOTES = r"""["']{3}"""
_HEADER = re.compile(rf'^[ \t]*(?:.*R"\w*\([ \t]*|.*{_QUOTES})?(HloModule)[ \t]', re.MULTILINE)
_END_OF_LITERAL = re.compile(rf'^[ \t}}]*(\)\w*"|{_QUOTES})', re.MULTILINE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_ODD_SPACE = re.compile("[\f\v\xa0\u2000-\u200b\u202f\u3000\ufeff]")
_FENCE = re.compile(r"^[ \t]*(?:```|~~~).*$", re.MULTILINE)
_HASH_COMMENT = re.compile(r"^[ \t]*#.*$", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//.*|/\*(?s:.*?)(?:\*/|\Z)')
_STABLEHLO = re.compile(
    r'^[ \t]*(?:module[ \t]*(?:@|attributes\b|\{)|func\.func\b|"(?:builtin\.module|func\.func)")',
    re.MULTILINE,
)
# What follows the `=` tells an instruction from an attribute on a continuation line.
_DEFINITION = re.compile(
    r"(?:^|[{}])[ \t]*+(?:ROOT[ \t]++)?%?([\w.-]++)[ \t]*+=\s*+(?:\(|[\w-]++[ \t]*+[\[(])",
    re.MULTILINE,
)


@dataclasses.dataclass(frozen=True)
class Source:
    """Text that is ready for one of jaxlib's parsers, or else MLIR's `bytecode`."""

    text: str
    is_stablehlo: bool
    bytecode: bytes = b""

    def definitions(self) -> list[tuple[str, int]]:
        """The name and line of each HLO instruction that starts a line or follows a brace."""
        if self.is_stablehlo:
            return []
        code = _without_comments(self.text)
        found, line, position = [], 1, 0
        for match in _DEFINITION.finditer(code):
            line += code.count("\n", position, match.start())
            position = match.start()
            found.append((match[1], line))
        return found


def clean(text: str | bytes) -> Source:
    """Strips what surrounds a module, and finds its dialect."""
    if not isinstance(text, str | bytes):
        raise TypeError(
            f"load_hlo takes the text of a module, not a {type(text).__name__}; "
            "use path.read_bytes() for a file and .as_text() for a lowered function"
        )
    if len(text) > MAX_TEXT_SIZE:
        raise HloError(f"the text is {len(text):,} long, over the limit of {MAX_TEXT_SIZE:,}")
    if isinstance(text, bytes):
        if text.startswith(_MLIR_BYTECODE):
            return Source("", is_stablehlo=True, bytecode=text)
        is_utf16 = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = text.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    if control := _CONTROL_CHARACTER.search(text):
        raise HloError(
            f"the input is binary, not HLO text: it has the byte {ord(control[0]):#04x} "
            f"at offset {control.start()}"
        )
    text = _ODD_SPACE.sub(" ", text.replace("\r\n", "\n").replace("\r", "\n"))
    text = _LOG_PREFIX.sub("", _inside_fence(text))
    if _STABLEHLO.search(_without_comments(text)):
        return Source(dialects.stablehlo(text, _without_comments(text)), is_stablehlo=True)

    text = dialects.hlo(_one_module(_HASH_COMMENT.sub("", text)))
    code = _without_comments(text)
    if not code.strip():
        raise HloError("the input is empty: it holds no HLO")
    first = _DEFINITION.search(code)
    if first is None and "{" not in code and "HloModule" not in code:
        raise HloError(f"expected HLO or StableHLO text, found {code.strip()[:80]!r}")
    if first is not None and not code[: first.start()].strip():
        text = "ENTRY main { " + text + "\n}"  # Instructions with no computation around them.
    return Source(text, is_stablehlo=False)


def _one_module(text: str) -> str:
    """Drops what comes before `HloModule`, and the end of a string literal that it may be in."""
    if "HloModule" not in text or not (headers := list(_HEADER.finditer(text))):
        return text
    if len(headers) > 1:
        line = text.count("\n", 0, headers[1].start()) + 1
        raise HloError("a second module begins here; read each one by itself", line)
    start = headers[0].start(1)
    end = _END_OF_LITERAL.search(text, start)
    return blank(text[:start]) + text[start : end.start(1) if end else None]


def _inside_fence(text: str) -> str:
    """Keeps only the first Markdown block that holds a module, if there are any blocks."""
    parts = _FENCE.split(text)
    blocks = range(1, len(parts), 2)
    if not blocks:
        return text
    marks = (_DEFINITION, _STABLEHLO)
    chosen = next((i for i in blocks if any(mark.search(parts[i]) for mark in marks)), 1)
    return blank("".join(parts[:chosen])) + parts[chosen]


def _without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda m: m[0] if m[0][0] == '"' else blank(m[0]), text)
