"""Apple chip names, and the table of their bins."""

import csv
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

TIERS = ("", "Pro", "Max", "Ultra")
_NAME = re.compile(r"(?:apple)?\s*([ma])\s*([1-9][0-9]{0,2})\s*([a-z]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Chip:
    family: str
    generation: int
    tier: str  # empty for a base chip

    @property
    def name(self) -> str:
        return f"{self.family}{self.generation} {self.tier}".rstrip()


@dataclass(frozen=True)
class Bin:
    """One configuration in which a chip is sold."""

    bandwidth_gbs: float
    gpu_cores: int | None = None
    cpu_cores: int | None = None
    memory_gb: tuple[int, ...] = ()


ChipTable = Mapping[str, tuple[Bin, ...]]


def parse_chip(text: str) -> Chip | None:
    """Read a name like "Apple M3 Max". Any one word passes as a tier, since Apple may add one."""
    match = _NAME.fullmatch(text.strip())
    return Chip(match[1].upper(), int(match[2]), match[3].capitalize()) if match else None


def top_bin(bins: tuple[Bin, ...]) -> Bin:
    return max(bins, key=lambda one: (one.bandwidth_gbs, one.gpu_cores or 0))


@functools.cache
def builtin_chips() -> ChipTable:
    table: dict[str, tuple[Bin, ...]] = {}
    with Path(__file__).with_name("chips.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            bandwidth = float(row["bandwidth_gbs"])
            entry = Bin(
                bandwidth_gbs=int(bandwidth) if bandwidth.is_integer() else bandwidth,
                gpu_cores=int(row["gpu_cores"]),
                cpu_cores=int(row["cpu_cores"]) if row["cpu_cores"] else None,
                memory_gb=tuple(int(size) for size in row["memory_gb"].split("|") if size),
            )
            table[row["chip"]] = (*table.get(row["chip"], ()), entry)
    return MappingProxyType(table)
