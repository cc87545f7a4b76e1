"""Apple's chips: their names as people type them, and the table of their bins."""

import csv
import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_mlx import values

TIERS = ("", "Pro", "Max", "Ultra")
_NAME = re.compile(r"(?:apple)?([ma])([1-9][0-9]{0,2})([a-z]*)")
_EXAMPLE = "M7 Max: bandwidth=700 gpu_cores=48 cpu_cores=18 memory=48|64 tflops=90"
_KEYS = ("bandwidth", "gpu_cores", "cpu_cores", "memory", "tflops")


class Chip(NamedTuple):
    family: str
    generation: int
    tier: str  # empty for a base chip

    @property
    def name(self) -> str:
        return f"{self.family}{self.generation} {self.tier}".rstrip()


class Bin(NamedTuple):
    """One configuration in which a chip is sold."""

    bandwidth_gbs: float
    gpu_cores: int | None = None
    cpu_cores: int | None = None
    memory_gb: tuple[int, ...] = ()
    tflops: float | None = None  # the peak for float16 matrix products

    def describes(self, other: "Bin") -> bool:
        """Whether the cores and memory that this one names are the other's."""
        if self.memory_gb and other.memory_gb and set(self.memory_gb).isdisjoint(other.memory_gb):
            return False  # separate bins with the same cores, as on the M6
        return self.gpu_cores in (None, other.gpu_cores)


ChipTable = Mapping[str, tuple[Bin, ...]]


def squeezed(text: str) -> str:
    """Return it in lower case and without spaces, except between digits: "M1 0" is not an M10."""
    return re.sub(r"(?<![0-9]) | (?![0-9])", "", " ".join(text.lower().split()))


def parse_chip(text: str) -> Chip | None:
    """Read a name like "Apple M3 Max". Any one word passes as a tier, since Apple may add one."""
    match = _NAME.fullmatch(squeezed(text))
    return Chip(match[1].upper(), int(match[2]), match[3].capitalize()) if match else None


def known_tiers(chips: ChipTable) -> set[str]:
    """Return the tiers that a user may name. Any other is taken for a typing error."""
    return {*TIERS, *(name.partition(" ")[2] for name in chips)}


def suggestion(text: str, chips: ChipTable, sign: str = "") -> str:
    """Return the end of an error that names what was probably meant; empty if nothing is near."""
    typed = squeezed(text).removeprefix("apple")
    found = re.search(r"[ma][1-9][0-9]{0,2}", typed)
    stem = found[0].upper() if found else "*"
    names = [f"{stem} {tier}".rstrip() for tier in known_tiers(chips)]
    spellings = {squeezed(name): name for name in [*names, *chips]}
    nearest = difflib.get_close_matches(typed, spellings)
    return f'; did you mean "{sign}{spellings[nearest[0]]}"?' if nearest else ""


def top_bin(bins: Iterable[Bin]) -> Bin:
    return max(bins, key=lambda one: (one.bandwidth_gbs, one.gpu_cores or 0))


@functools.cache
def builtin_chips() -> ChipTable:
    table: dict[str, tuple[Bin, ...]] = {}
    for row in csv.DictReader(Path(__file__).with_name("chips.csv").read_text("utf-8").splitlines()):
        known = {key: text for key, text in row.items() if text}
        table[row["chip"]] = (*table.get(row["chip"], ()), _parse_bin(known))
    return table


def extended_table(lines: Iterable[object]) -> ChipTable:
    """Return the built-in table with the lines of the option mlx_chips applied. Raises ValueError."""
    table = dict(builtin_chips())
    for line in lines:
        text = str(line).partition("#")[0].strip()
        if not text:
            continue
        try:
            name, entry = _parse_line(text)
        except ValueError as error:
            raise ValueError(f"{text!r:.80}: {error}") from None
        bins = table.get(name, ())
        if any(map(entry.describes, bins)):
            given = {field: value for field, value in entry._asdict().items() if value}
            table[name] = tuple(one._replace(**given) if entry.describes(one) else one for one in bins)
        else:
            table[name] = (*bins, entry)
    return table


def _parse_line(text: str) -> tuple[str, Bin]:
    name, _, rest = text.partition(":")
    chip = parse_chip(name)
    stray, *pairs = re.split(r"(?<![\w-])([\w-]+)\s*=", rest)
    if chip is None or stray.strip() or not pairs:
        raise ValueError(f"a line looks like {_EXAMPLE!r}")
    settings = {}
    for word, value in zip(pairs[::2], pairs[1::2], strict=True):
        key = values.parse_choice(word.replace("-", "_"), _KEYS)
        if key in settings:
            raise ValueError(f"{key} is given twice")
        settings[key] = value.strip().rstrip(",;")
    return chip.name, _parse_bin(settings)


def _parse_bin(settings: dict[str, str]) -> Bin:
    if "bandwidth" not in settings:
        raise ValueError("bandwidth is missing")
    if len(settings) > 1 and "gpu_cores" not in settings:
        raise ValueError("cpu_cores, memory and tflops describe one bin, so gpu_cores is needed too")
    bandwidth = values.parse_bandwidth(settings["bandwidth"])
    cores = {key: values.parse_whole(text) for key, text in settings.items() if key.endswith("_cores")}
    sizes = re.split(r"[|,]", settings["memory"]) if "memory" in settings else []
    return Bin(
        int(bandwidth) if bandwidth.is_integer() else bandwidth,
        cores.get("gpu_cores"),
        cores.get("cpu_cores"),
        tuple(values.parse_whole(re.sub(r"(?i)gi?b\s*$", "", size)) for size in sizes),
        values.parse_positive(settings["tflops"]) if "tflops" in settings else None,
    )
