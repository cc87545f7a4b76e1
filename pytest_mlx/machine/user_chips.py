"""The mlx_chips option: chips that a project adds or corrects without waiting for a release."""

import re
from collections.abc import Iterable
from dataclasses import replace

from pytest_mlx import values
from pytest_mlx.hardware.chips import Bin, ChipTable, builtin_chips, parse_chip

_EXAMPLE = "M7 Max: bandwidth=700 gpu_cores=48 cpu_cores=18 memory=48|64"
_KEYS = ("bandwidth", "gpu_cores", "cpu_cores", "memory")
_KEY = re.compile(r"(?<![\w-])([\w-]+)\s*=")


def extended_table(lines: Iterable[object]) -> ChipTable:
    table = dict(builtin_chips())
    given: dict[tuple[str, int], tuple[Bin, ...]] = {}
    for line in lines:
        if not (text := str(line).partition("#")[0].strip()):
            continue
        try:
            name, entry = _parse_line(text)
            bins = table.get(name, ())
            if entry.gpu_cores is None:
                table[name] = _with_bandwidth(bins, entry)
                continue
        except ValueError as error:
            raise ValueError(f"{text!r:.80}: {error}") from None
        # Lines with the same cores and other memory sizes are separate bins, as on the M6.
        key = (name, entry.gpu_cores)
        siblings = tuple(one for one in given.get(key, ()) if one.memory_gb != entry.memory_gb)
        given[key] = (*siblings, entry)
        table[name] = (*(one for one in bins if one.gpu_cores != entry.gpu_cores), *given[key])
    return table


def _with_bandwidth(bins: tuple[Bin, ...], entry: Bin) -> tuple[Bin, ...]:
    if entry.cpu_cores or entry.memory_gb:
        raise ValueError("cpu_cores and memory describe one bin, so gpu_cores is needed too")
    return tuple(replace(one, bandwidth_gbs=entry.bandwidth_gbs) for one in bins) or (entry,)


def _parse_line(text: str) -> tuple[str, Bin]:
    name, _, rest = text.partition(":")
    chip = parse_chip(name)
    stray, *pairs = _KEY.split(rest)
    if chip is None or stray.strip() or not pairs:
        raise ValueError(f"a line looks like {_EXAMPLE!r}")
    settings: dict[str, str] = {}
    for word, value in zip(pairs[::2], pairs[1::2], strict=True):
        if (key := values.parse_choice(word.replace("-", "_"), _KEYS)) in settings:
            raise ValueError(f"{key} is given twice")
        settings[key] = value.strip().rstrip(",;")
    if "bandwidth" not in settings:
        raise ValueError("bandwidth is missing")
    bandwidth = values.parse_bandwidth(settings["bandwidth"])
    sizes = re.split(r"[|,]", settings["memory"]) if "memory" in settings else []
    return chip.name, Bin(
        bandwidth_gbs=int(bandwidth) if bandwidth.is_integer() else bandwidth,
        gpu_cores=_count(settings["gpu_cores"]) if "gpu_cores" in settings else None,
        cpu_cores=_count(settings["cpu_cores"]) if "cpu_cores" in settings else None,
        memory_gb=tuple(_count(re.sub(r"(?i)gi?b\s*$", "", size)) for size in sizes),
    )


def _count(text: str) -> int:
    if not (number := values.parse_positive(text)).is_integer():
        raise ValueError(f"{text!r:.40} is not a whole number")
    return int(number)
