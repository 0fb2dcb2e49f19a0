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


_WRITES_NOTHING = re.compile(r"ST[GSL]|RED|BRA|BAR|WARPSYNC|SYNCS|UTMA|CCTL|\wGMMA|CALL|RET")


def _written(instruction):
    """The registers that an instruction other than a wgmma writes."""
    match = re.match(r"(\S+) (?:!?U?P[T\d], )?R(\d+)\b", instruction)
    if not match or _WRITES_NOTHING.match(instruction):
        return range(0)
    name, first = match[1], int(match[2])
    wide = name == "CS2R" or re.search(r"\.(64|WIDE)\b|^LDSM.*\.2$", name)
    return range(
        first, first + (4 if re.search(r"\.128\b|^LDSM.*\.4$", name) else 2 if wide else 1)
    )


def overwritten_operands(text):
    """The wgmmas whose left operand may come from either of two instructions.

    No kernel carries an operand around a loop or out of a branch, so one of the two is a mistake.
    """
    lines = [re.sub(r"/\*.*?\*/", "", line).strip() for line in text.splitlines()]
    plain = [re.sub(r"^@!?U?P\d ", "", line) for line in lines]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    before = {place: [] for place in range(len(lines) + 1)}
    for place, line in enumerate(plain):
        if branch := re.search(r"BRA.*`\((\S+)\)", line):
            before[labels[branch[1]]].append(place)
        if not (line == lines[place] and re.match(r"BRA `|EXIT|RET", line)):
            before[place + 1].append(place)
    written = list(map(_written, plain))

    def writers(register, place):
        found, seen, pending = set(), set(), list(before[place])
        while pending:
            if (place := pending.pop()) not in seen:
                seen.add(place)
                if register in written[place]:
                    found.add(place)
                else:
                    pending += before[place]
        return found

    products = ((place, _PRODUCT.match(line)) for place, line in enumerate(plain))
    return [
        lines[place]
        for place, match in products
        if match and match[3] and any(len(writers(int(match[3]) + i, place)) > 1 for i in range(4))
    ]
