"""Chip names as people type them."""

import difflib
import re

from pytest_mlx.hardware.chips import TIERS, Chip, ChipTable, parse_chip

_MAX_COMPARED_LENGTH = 200


def parse_name(text: str, chips: ChipTable) -> Chip:
    """One chip. A tier that no table has is taken for a typing error."""
    chip = parse_chip(squeezed(text))
    if chip is None or chip.tier not in known_tiers(chips):
        raise ValueError(f"{text.strip()!r:.60} is not a chip name{suggestion(text, chips)}")
    return chip


def squeezed(text: str) -> str:
    """Lower case and without spaces, except between digits: "M1 0" is not an M10."""
    return re.sub(r"(?<![0-9]) | (?![0-9])", "", " ".join(text.lower().split()))


def known_tiers(chips: ChipTable) -> set[str]:
    return {*TIERS, *(name.partition(" ")[2] for name in chips)}


def suggestion(text: str, chips: ChipTable, sign: str = "") -> str:
    typed = "".join(text.lower().split()).removeprefix("apple")[:_MAX_COMPARED_LENGTH]
    if typed.startswith(("=>", "=<")):
        sign, typed = typed[1] + "=", typed[2:]
    stem = re.search(r"[ma][1-9][0-9]{0,2}|^\*", typed)
    if stem and typed == f"{stem[0]}+":
        return f'; did you mean ">={stem[0].upper()}"?'
    stems = [stem[0].upper()] if stem else ["*"]
    names = [f"{one} {tier}".rstrip() for one in stems for tier in sorted(known_tiers(chips))]
    spellings = {name.lower().replace(" ", ""): name for name in (names if stem else [*names, *chips])}
    nearest = difflib.get_close_matches(typed, spellings, n=1)
    return f'; did you mean "{sign}{spellings[nearest[0]]}"?' if nearest else ""
