"""Machines that a user names: a Mac as it is sold, a machine file, or a result file of the built-in suite."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_mlx import values
from pytest_mlx.files import MIB, decode, read_json_object
from pytest_mlx.hardware.chips import ChipTable, known_tiers, parse_chip, squeezed, suggestion
from pytest_mlx.hardware.detect import VIRTUAL_SUFFIX, Snapshot, detect, has_nax, read_machine_file
from pytest_mlx.hardware.info import GIB, HardwareInfo

# The share of memory that macOS 26 gives Metal as its working set, from this many GiB up to the next size.
# Public logs of recommendedMaxWorkingSetSize show it for every size that is sold; in them, and in
# tests/data/machines, the largest buffer is three quarters of the working set.
_WORKING_SET_SHARES = {0: 2 / 3, 16: 0.74, 32: 0.78, 64: 0.81, 128: 0.84, 256: 0.87, 512: 0.90625}
_BUFFER_SHARE = 0.75
# A chip, its GPU cores and its memory, in squeezed text. The chip takes as few digits as it can.
_NAME = re.compile(r"(\D*\d?.*?)(?:[ ,]?(\d{1,4})-?cores?)?(?:[ ,]?(\d{1,4})gi?b)?$")
_LINUX = {
    "cuda": Snapshot("Linux", mlx={"backend": "cuda"}, gpu={"device_name": "NVIDIA GPU"}),
    "cpu": Snapshot("Linux", mlx={"backend": "cpu"}, host={"cpu_model": "Linux CPU"}),
}
_Results = list[dict[str, Any]]


@dataclass(frozen=True)
class Machine:
    """A machine whose speed and memory limits are known."""

    name: str  # like "M3 Max 40-core 64GB", or a file's path as given: read_machine takes it
    hardware: HardwareInfo
    bandwidth_gbs: float
    tflops: float | None  # for 16-bit matrix products
    limit_bytes: int  # Metal's working set, or a CUDA card's memory
    buffer_bytes: int | None  # the largest array
    measured: bool = False  # the rates are the best that the built-in suite reached, not published peaks
    dispatch_seconds: float | None = None  # what an almost empty call cost in that suite


def read_hardware(text: str, folder: Path, chips: ChipTable) -> HardwareInfo:
    """Return the hardware to select tests for. A chip's bare name leaves its bin and memory unknown."""
    name, virtual = VIRTUAL_SUFFIX.subn("", text)
    chip, path = parse_chip(name), _file(text, folder)
    if chip and chip.tier in known_tiers(chips):
        hardware = detect(_mac(f"{chip.name} (Virtual)" if virtual else chip.name), chips)
    elif path:
        hardware, _ = _read_file(path, chips)
    elif text.lower() in _LINUX:
        hardware = detect(_LINUX[text.lower()])
    else:
        hardware = _lowest_mac(text, chips).hardware
    return replace(hardware, simulated=True)


def read_machine(text: str, folder: Path, chips: ChipTable) -> Machine:
    """Return the machine that a name or a file stands for. Raises ValueError."""
    path = _file(text, folder)
    if path is None:
        return _lowest_mac(text, chips)
    hardware, results = _read_file(path, chips)
    if results is None:
        return replace(machine_of(hardware, chips), name=text)
    bandwidth, gflops = _highest(results, "bandwidth", "bandwidth_gbs"), _highest(results, "matmul", "gflops")
    if hardware.simulated or not (bandwidth and gflops):
        raise ValueError(
            f"{path} has no bandwidth and 16-bit matmul timed on its machine's GPU: "
            "make it there with --mlx-bench --mlx-suite=only --mlx-json=FILE"
        )
    return replace(
        machine_of(hardware, chips, bandwidth),
        name=text,
        tflops=gflops / 1000,
        measured=True,
        dispatch_seconds=_highest(results, "dispatch", "seconds"),
    )


def machine_of(hardware: HardwareInfo, chips: ChipTable, bandwidth_gbs: float | None = None) -> Machine:
    """Fill in what the hardware does not say, from its lowest possible bin. Raises ValueError."""
    memory_gb, cores = hardware.total_memory_gb, hardware.min_gpu_cores
    name = hardware.device_name or "this machine"
    if hardware.apple_silicon and memory_gb:
        name = f"{hardware.chip_name} {cores}-core {memory_gb:g}GB"
        share = max(share for least, share in _WORKING_SET_SHARES.items() if least <= memory_gb)
        working_set_gb = hardware.max_working_set_gb or share * memory_gb
        buffer_gb = hardware.max_buffer_gb or _BUFFER_SHARE * working_set_gb
        hardware = replace(
            hardware, backend="metal", max_working_set_gb=working_set_gb, max_buffer_gb=buffer_gb
        )
    bandwidth_gbs = bandwidth_gbs or hardware.min_bandwidth_gbs
    limit_gb = hardware.max_working_set_gb or hardware.gpu_memory_gb
    if not (bandwidth_gbs and limit_gb):
        raise ValueError(
            f"the GPU's bandwidth or memory is unknown for {name}: "
            "give a result file of the built-in suite, or add an Apple chip to mlx_chips"
        )
    tflops = next((one.tflops for one in chips.get(hardware.chip_name, ()) if one.gpu_cores == cores), None)
    if has_nax(hardware.chip) and not hardware.nax:
        tflops = None  # the table's rate is that of the matrix units
    buffer_bytes = round(hardware.max_buffer_gb * GIB) if hardware.max_buffer_gb else None
    hardware = replace(hardware, simulated=True)
    return Machine(name, hardware, bandwidth_gbs, tflops, round(limit_gb * GIB), buffer_bytes)


def every_mac(chips: ChipTable) -> list[Machine]:
    """Return each bin at each of its memory sizes: the least memory first, then the lowest bandwidth."""
    macs: dict[str, Machine] = {}
    for chip, bins in chips.items():
        for one in bins:
            for memory_gb in one.memory_gb:
                snapshot = replace(_mac(chip), gpu_core_count=one.gpu_cores)
                snapshot.sysctl.update({"hw.memsize": memory_gb * GIB, "hw.ncpu": one.cpu_cores})
                mac = machine_of(detect(snapshot, chips), chips)
                macs.setdefault(mac.name, mac)  # some bins differ only in their CPU
    return sorted(macs.values(), key=lambda mac: (mac.limit_bytes, mac.bandwidth_gbs, mac.hardware.gpu_cores))


def _mac(chip: str) -> Snapshot:
    return Snapshot(
        "Darwin", "arm64", sysctl={"machdep.cpu.brand_string": f"Apple {chip}"}, mlx={"backend": "metal"}
    )


def _lowest_mac(text: str, chips: ChipTable) -> Machine:
    name, cores, memory_gb = _NAME.findall(squeezed(text))[0]
    chip = parse_chip(name)
    if not (chip and chip.tier in known_tiers(chips)):
        raise ValueError(
            f"{text.strip()!r:.60} is not a machine{suggestion(name, chips)} (it takes one chip, such as "
            '"M3 Max", "M1 16GB" or "M2 Max 30-core 32GB"; a machine file or a result file; '
            "or, only to select tests, cuda or cpu)"
        )
    sold = [mac for mac in every_mac(chips) if mac.hardware.chip == chip]
    for mac in sold:
        if re.search(f" {cores or '.+'}-core {memory_gb or '.+'}GB", mac.name):
            return mac
    known = ", ".join(mac.name for mac in sold) or "none; mlx_chips adds one"
    raise ValueError(f"no Mac is sold as {text.strip()!r:.60}. With that chip, the table has: {known}")


def _file(text: str, folder: Path) -> Path | None:
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for an unknown user)
    return path if path.suffix or os.sep in text or os.path.isfile(path) else None  # noqa: PTH113 (likewise)


def _read_file(path: Path, chips: ChipTable) -> tuple[HardwareInfo, _Results | None]:
    """Return a file's hardware, and its results if it is a result file."""
    document = read_json_object(path, 64 * MIB)
    if "results" not in document:
        return detect(read_machine_file(path), chips), None
    return decode(path, (document.get("hardware"), document["results"]), tuple[HardwareInfo, _Results])


def _highest(results: _Results, kind: str, key: str) -> float | None:
    """Return a figure among the built-in benchmarks of a kind. One that failed may be a measuring error."""
    figures = [
        values.parse_positive(one.get(key))
        for one in results
        if (one.get("kind"), one.get("device"), one.get("outcome")) == (kind, "gpu", "passed")
        and one.get("name") != "float32"
    ]
    return max(figures, default=None)
