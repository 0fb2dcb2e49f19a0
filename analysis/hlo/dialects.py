"""Restates what other tools and releases write in the form that jaxlib parses. No line moves."""

import collections
import re

from analysis.hlo.errors import HloError

# Printers leave out the values of large constants, and XLA's parser would invent some. As calls
# to an unknown target such constants can be analysed, and cannot be run by mistake.
ELIDED_CONSTANT = "elided_constant"

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_ELIDED_HLO = re.compile(r"\bconstant\(\s*\{\s*\.\.\.\s*\}\s*\)")
# Attributes that say nothing of values, and whose fields change from one release to the next.
_REMARK = re.compile(
    rf"({_STRING})|,\s*+(?:api_version=API_VERSION_UNSPECIFIED\b"
    rf"|(?:metadata|outer_dimension_partitions|statistics)="
    rf'\{{(?:[^{{}}"]++|{_STRING}|\{{[^{{}}]*+\}})*+\}})'
)

_SYMBOL = rf"[\w$.-]++|{_STRING}"
_FUNCTION = re.compile(
    rf"\bfunc\.func\s++(?:(?P<visibility>public|private)\s++)?@(?P<name>{_SYMBOL})"
    rf'|"func\.func"\(\)[^\n]*?sym_name = (?P<quoted>{_STRING})'
    r'(?:, sym_visibility = "(?P<marked>\w+)")?'
)
_REFERENCE = re.compile(rf"@({_SYMBOL})")
_RESOURCE = re.compile(
    rf"\b\w+\.constant dense_resource<(?P<name>{_SYMBOL})> :"
    rf'|"\w+\.constant"\(\) <?\{{value = dense_resource<(?P<generic>{_SYMBOL})>'
    r"[^}]*\}>? : \(\) ->"
)
# A blob begins with four bytes that give its alignment.
_BLOB = re.compile(rf'({_SYMBOL}): "0x[0-9A-Fa-f]{{8}}([0-9A-Fa-f]*+)"')


def blank(text: str) -> str:
    """As many line breaks as `text` has."""
    return "\n" * text.count("\n")


def hlo(text: str) -> str:
    text = _REMARK.sub(lambda match: match[1] or blank(match[0]), text)
    call = f'custom-call(), custom_call_target="{ELIDED_CONSTANT}"'
    return _ELIDED_HLO.sub(lambda match: call + blank(match[0]), text)


def stablehlo(text: str, code: str) -> str:
    """`code` is `text` without its comments."""
    return _with_plain_constants(_with_main(text, code))


def _with_main(text: str, code: str) -> str:
    """XLA wants the entry to be `main`. It is the function that no other one calls."""
    functions = list(_FUNCTION.finditer(code))
    names = {f: (f["name"] or f["quoted"]).strip('"') for f in functions}
    if not functions or "main" in names.values():
        return text
    uses = collections.Counter(
        name.strip('"') for name in _REFERENCE.findall(_FUNCTION.sub("", _without_modules(code)))
    )
    roots = [f for f in functions if not uses[names[f]]]
    roots = [f for f in roots if "private" not in (f["visibility"], f["marked"])] or roots
    if len(roots) != 1:
        found = ", ".join(f"@{names[f]}" for f in roots or functions)
        raise HloError(f"any of {found} could be the entry; rename one of them to @main")

    def renamed(match: re.Match[str]) -> str:
        if (match["name"] or match["quoted"]).strip('"') != names[roots[0]]:
            return match[0]
        if match["name"]:
            return "func.func public @main"
        return match[0][: match.start("quoted") - match.start()] + '"main"'

    return _FUNCTION.sub(renamed, text)


def _without_modules(code: str) -> str:
    """A module is often named after its entry, which is no call of it."""
    return re.sub(rf"\bmodule\s++@(?:{_SYMBOL})", "module", code)


def _with_plain_constants(text: str) -> str:
    """XLA reads no constant from a resource, which is where PyTorch's exporters put weights."""
    blobs = dict(_BLOB.findall(text.partition("{-#")[2]))

    def plain(match: re.Match[str]) -> str:
        if (data := blobs.get(match["name"] or match["generic"])) is None:
            return f"stablehlo.custom_call @{ELIDED_CONSTANT}() : () ->"
        return f'stablehlo.constant dense<"0x{data}"> :'

    return _RESOURCE.sub(plain, text)
