"""Chip specs, such as "M3 Max", "M3*", ">=M2,<M4" and "!=M1*"."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_mlx.hardware.chips import TIERS, Chip, ChipTable, known_tiers, parse_chip, squeezed, suggestion

_BOUNDS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_WILDCARD = r"(?:apple)?(?:([ma])([1-9][0-9]{0,2})?)?\*([a-z]*)|applesilicon"
_FORMS = '"M3 Max", "M3*", "* Max", ">=M3", ">=M2,<M4" or "!=M1*"'


class _Clause(NamedTuple):
    """One comparison. A family that is empty, a generation of 0 and a tier of None match anything."""

    sign: str  # empty for "is"
    family: str
    generation: int
    tier: str | None

    def holds(self, chip: Chip) -> bool:
        if self.sign in _BOUNDS:
            compare = _BOUNDS[self.sign]
            if chip.family != "M" or not compare(chip.generation, self.generation):
                return False
            return not self.tier or (
                chip.tier in TIERS and compare(TIERS.index(chip.tier), TIERS.index(self.tier))
            )
        same = (
            self.family in ("", chip.family)
            and self.generation in (0, chip.generation)
            and self.tier in (None, chip.tier)
        )
        return same != (self.sign == "!=")

    def __str__(self) -> str:
        star = "*" if self.tier is None or not self.generation else ""
        return f"{self.sign}{self.family}{self.generation or ''}{star} {self.tier or ''}".rstrip()


_Spec = list[_Clause]


class ChipFilter(NamedTuple):
    """Any of the wanted specs, less the excluded chips. With none wanted, any Apple Silicon."""

    wanted: list[_Spec]
    excluded: _Spec

    def matches(self, chip: Chip | None) -> bool:
        if chip is None or not _holds(self.excluded, chip):
            return False
        return not self.wanted or any(_holds(spec, chip) for spec in self.wanted)

    def __str__(self) -> str:
        wanted = " or ".join(",".join(map(str, spec)) for spec in self.wanted) or "Apple Silicon"
        excluded = " and ".join(str(clause).removeprefix("!=") for clause in self.excluded)
        return f"{wanted} except {excluded}" if excluded else wanted


def parse_specs(texts: Sequence[object], chips: ChipTable) -> ChipFilter:
    """Raises ValueError for a spec that is malformed, or that cannot mean what its author wanted."""
    found = ChipFilter([], [])
    for text in texts:
        spec = _parse_spec(text, chips)
        if all(clause.sign == "!=" for clause in spec):
            found.excluded.extend(spec)
        else:
            found.wanted.append(spec)
    bounds = [spec[0] for spec in found.wanted if len(spec) == 1]
    for low, high in itertools.permutations(bounds, 2):
        is_range = low.sign.startswith(">") and high.sign.startswith("<")
        if is_range and all(
            low.holds(chip) or high.holds(chip) for chip in _every_chip(chips) if chip.family == "M"
        ):
            raise ValueError(
                f'separate specs mean either, so "{low}" and "{high}" match every M-series chip; '
                f'for both, use a comma: "{low},{high}"'
            )
    if not any(map(found.matches, _every_chip(chips))):
        raise ValueError(f"no chip can be {found}")
    return found


def _holds(spec: _Spec, chip: Chip) -> bool:
    return all(clause.holds(chip) for clause in spec)


def _parse_spec(text: object, chips: ChipTable) -> _Spec:
    if not isinstance(text, str):
        raise ValueError(f'each argument must be text such as "M3 Max", not {text!r:.40}')
    spec = [_parse_clause(part, chips) for part in text.split(",")]
    if not any(_holds(spec, chip) for chip in _every_chip(chips)):
        raise ValueError(
            f"no chip can be {text.strip()!r}: a comma means both; for either, give separate specs "
            'or a range such as ">=M2,<M4"'
        )
    return spec


def _parse_clause(text: str, chips: ChipTable) -> _Clause:
    sign, name = re.findall(r"(?:==|(>=|<=|!=|>|<|))(.*)", squeezed(text))[0]
    chip, wildcard = parse_chip(name), re.fullmatch(_WILDCARD, name)
    clause = None
    if chip:
        clause = _Clause(sign, chip.family, chip.generation, chip.tier)
    elif wildcard:
        family, generation, tier = wildcard.groups("")
        clause = _Clause(sign, family.upper(), int(generation or 0), tier.capitalize() or None)
    if clause is None or (clause.tier or "") not in known_tiers(chips):
        hint = suggestion(name, chips, sign)
        raise ValueError(f"{text.strip()!r} is not a chip spec such as {_FORMS}{hint}")
    if sign not in _BOUNDS:
        return clause
    if clause.family != "M" or not clause.generation:
        raise ValueError(f'"{clause}": a bound needs an M-series generation, as in "{sign}M3"')
    if clause.tier and clause.tier not in TIERS:
        raise ValueError(f'"{clause}": only Pro, Max and Ultra have an order')
    if clause.tier and "=" not in sign:
        raise ValueError(
            f'"{clause}" is ambiguous: write "{sign}M{clause.generation}" for the generation, '
            f'or "{sign}=M{clause.generation} {clause.tier}" to bound the tier too'
        )
    return clause


def _every_chip(chips: ChipTable) -> Iterator[Chip]:
    """Yield each chip that a spec can name, and a generation beyond those."""
    return itertools.starmap(Chip, itertools.product("MA", range(1, 1001), known_tiers(chips)))
