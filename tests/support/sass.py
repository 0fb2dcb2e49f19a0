"""Finds, in disassembled Hopper code, uses of registers that a running wgmma still owns."""

import re

_PRODUCT = re.compile(r"\wGMMA\.64x(\d+)x\S+ R(\d+), (?:R(\d+),)?")


def _owned(instruction):
    """The accumulator of a wgmma, and its left operand if that is in registers."""
    if not (match := _PRODUCT.match(instruction)):
        return frozenset()
    columns, total, left = (int(group or -1) for group in match.groups())
    return frozenset(
        [*range(total, total + columns // 2), *(range(left, left + 4) if left >= 0 else ())]
    )


def hazards(text):
    """The instructions that, on some path, name a register before its wgmma was awaited."""
    lines = [re.sub(r"/\*.*?\*/", "", line).strip() for line in text.splitlines()]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    found, seen, pending = set(), set(), [(0, (frozenset(),))]
    while pending:
        place, groups = pending.pop()  # The last group is not committed yet.
        while place < len(lines) and (place, groups) not in seen:
            seen.add((place, groups))
            plain = re.sub(r"^@!?U?P\d ", "", lines[place])
            if "GMMA" in plain:
                groups = (*groups[:-1], groups[-1] | _owned(plain))
                groups = (*groups[-3:], frozenset()) if "gsb0" in plain else groups
            elif plain.startswith("WARPGROUP.DEPBAR"):
                groups = groups[-1 - int(re.search(r"0x(\d)", plain)[1]) :]
            elif (
                not frozenset().union(*groups).isdisjoint(map(int, re.findall(r"\bR(\d+)", plain)))
            ):
                found.add(place)
            if branch := re.search(r"BRA.*`\((\S+)\)", plain):
                pending.append((labels[branch[1]], groups))
            if plain == lines[place] and re.match(r"BRA `|EXIT|RET", plain):
                break
            place += 1
    return [lines[place] for place in sorted(found)]
