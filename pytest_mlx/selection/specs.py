"""Chip specs, such as "M3 Max", "M3*", ">=M2,<M4" and "!=M1*"."""

import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pytest_mlx.hardware.chips import TIERS, Chip, ChipTable, known_tiers, parse_chip, squeezed, suggestion

MAX_SPEC_LENGTH = 200
_BOUNDS: dict[str, Callable[[int, int], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_CLAUSE = re.compile(r"(>=|<=|!=|==|>|<|)(.*)")
_GENERATION = re.compile(r"(?:apple)?([ma])([1-9][0-9]{0,2})?\*")
_TIER = re.compile(r"(?:apple)?(m?)\*([a-z]+)")
_FORMS = '"M3 Max", "M3*", "* Max", ">=M3", ">=M2,<M4" or "!=M1*"'


@dataclass(frozen=True)
class _Clause:
    """One comparison. A part that is None matches anything."""

    operator: str  # empty for "is"
    family: str | None
    generation: int | None
    tier: str | None

    def holds(self, chip: Chip) -> bool:
        if self.operator in _BOUNDS:
            return self._bounds(chip, _BOUNDS[self.operator])
        same = (
            self.family in (None, chip.family)
            and self.generation in (None, chip.generation)
            and self.tier in (None, chip.tier)
        )
        return same != (self.operator == "!=")

    def _bounds(self, chip: Chip, compare: Callable[[int, int], bool]) -> bool:
        if chip.family != "M" or self.generation is None or not compare(chip.generation, self.generation):
            return False
        return not self.tier or (
            chip.tier in TIERS and compare(TIERS.index(chip.tier), TIERS.index(self.tier))
        )

    def __str__(self) -> str:
        if self.generation is None:
            return f"{self.operator}{self.family or ''}* {self.tier or ''}".rstrip()
        suffix = "*" if self.tier is None else f" {self.tier}".rstrip()
        return f"{self.operator}{self.family}{self.generation}{suffix}"


_Spec = tuple[_Clause, ...]


@dataclass(frozen=True)
class ChipFilter:
    """Any of the wanted specs, less the excluded chips. With none wanted, any Apple Silicon."""

    wanted: tuple[_Spec, ...]
    excluded: _Spec

    def matches(self, chip: Chip | None) -> bool:
        if chip is None or not _holds(self.excluded, chip):
            return False
        return not self.wanted or any(_holds(spec, chip) for spec in self.wanted)

    def __str__(self) -> str:
        wanted = " or ".join(",".join(map(str, spec)) for spec in self.wanted) or "Apple Silicon"
        excluded = " and ".join(str(clause).removeprefix("!=") for clause in self.excluded)
        return f"{wanted} except {excluded}" if excluded else wanted


def parse_specs(texts: Sequence[str], chips: ChipTable) -> ChipFilter:
    """Raises ValueError for a spec that is malformed, or that cannot mean what its author wanted."""
    specs = [_parse_spec(text, chips) for text in texts]
    exclusions = [spec for spec in specs if all(clause.operator == "!=" for clause in spec)]
    chip_filter = ChipFilter(
        wanted=tuple(spec for spec in specs if spec not in exclusions),
        excluded=tuple(itertools.chain(*exclusions)),
    )
    _refuse_open_range(chip_filter.wanted)
    if not any(map(chip_filter.matches, _witnesses(specs))):
        raise ValueError(f"no chip can be {chip_filter}")
    return chip_filter


def _holds(spec: _Spec, chip: Chip) -> bool:
    return all(clause.holds(chip) for clause in spec)


def _parse_spec(text: str, chips: ChipTable) -> _Spec:
    if len(text) > MAX_SPEC_LENGTH:
        raise ValueError(f"a spec has at most {MAX_SPEC_LENGTH} characters, not {len(text)}")
    spec = tuple(_parse_clause(part, chips) for part in text.split(","))
    if not any(_holds(spec, chip) for chip in _witnesses([spec])):
        raise ValueError(
            f"no chip can be {text.strip()!r}: a comma means both; for either, give separate specs "
            'or a range such as ">=M2,<M4"'
        )
    return spec


def _parse_clause(text: str, chips: ChipTable) -> _Clause:
    match = _CLAUSE.fullmatch(squeezed(text))
    assert match
    sign, name = match[1].replace("==", ""), match[2]
    if name in ("*", "apple*", "applesilicon"):
        clause = _Clause(sign, None, None, None)
    elif found := _GENERATION.fullmatch(name):
        clause = _Clause(sign, found[1].upper(), int(found[2]) if found[2] else None, None)
    elif (found := _TIER.fullmatch(name)) and found[2].capitalize() in known_tiers(chips):
        clause = _Clause(sign, found[1].upper() or None, None, found[2].capitalize())
    elif (chip := parse_chip(name)) and chip.tier in known_tiers(chips):
        clause = _Clause(sign, chip.family, chip.generation, chip.tier)
    else:
        hint = suggestion(name, chips, sign) or f"; specs look like {_FORMS}"
        raise ValueError(f"{text.strip()!r} is not a chip spec{hint}")
    if sign in _BOUNDS:
        _check_bound(clause)
    return clause


def _check_bound(clause: _Clause) -> None:
    if clause.family != "M" or clause.generation is None:
        raise ValueError(f'"{clause}": a bound needs an M-series generation, as in "{clause.operator}M3"')
    if clause.tier and clause.tier not in TIERS:
        raise ValueError(f'"{clause}": only Pro, Max and Ultra have an order')
    if clause.tier and clause.operator in ("<", ">"):
        raise ValueError(
            f'"{clause}" is ambiguous: write "{clause.operator}M{clause.generation}" for the generation, '
            f'or "{clause.operator}=M{clause.generation} {clause.tier}" to bound the tier too'
        )


def _refuse_open_range(wanted: tuple[_Spec, ...]) -> None:
    bounds = [spec[0] for spec in wanted if len(spec) == 1 and spec[0].operator in _BOUNDS]
    for low, high in itertools.product(bounds, bounds):
        if low.operator.startswith(">") and high.operator.startswith("<"):
            m_series = (chip for chip in _witnesses([(low, high)]) if chip.family == "M")
            if all(low.holds(chip) or high.holds(chip) for chip in m_series):
                raise ValueError(
                    f'separate specs mean either, so "{low}" and "{high}" match every M-series chip; '
                    f'for both, use a comma: "{low},{high}"'
                )


def _witnesses(specs: Sequence[_Spec]) -> Iterator[Chip]:
    """A chip from every class that these specs can tell apart."""
    clauses = list(itertools.chain(*specs))
    generations = {1} | {max(1, (one.generation or 1) + step) for one in clauses for step in (-1, 0, 1)}
    tiers = {*TIERS, *(one.tier for one in clauses if one.tier)}
    return itertools.starmap(Chip, itertools.product("MA", generations, tiers))
