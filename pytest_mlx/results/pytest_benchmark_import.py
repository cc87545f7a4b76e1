"""pytest-benchmark's JSON as a result file, so that people can bring their past runs."""

from pathlib import Path
from typing import Any

from pytest_mlx.files import BadFileError
from pytest_mlx.hardware.chips import parse_chip
from pytest_mlx.hardware.info import UNKNOWN_CHIP
from pytest_mlx.results.records import FORMAT

Json = dict[str, Any]


def from_pytest_benchmark(path: Path, document: Json) -> Json:
    try:
        machine, commit = document.get("machine_info") or {}, document.get("commit_info") or {}
        python = machine.get("python_version")
        return {
            "format": FORMAT,
            "hardware": _hardware(machine),
            "results": [_result(one) for one in document["benchmarks"]],
            "time": document.get("datetime"),
            "commit": _known(commit.get("id")),
            "branch": _known(commit.get("branch")),
            "dirty": commit.get("dirty"),
            "versions": {"Python": python} if python else {},
        }
    except (AttributeError, KeyError, TypeError, ZeroDivisionError) as error:
        raise BadFileError(path, f"is a damaged pytest-benchmark file ({error!r})") from None


def _known(text: object) -> object:
    return None if text in ("unversioned", "unknown", "(unknown)", "(detached head)") else text


def _hardware(machine: Json) -> Json:
    cpu = machine.get("cpu") or {}
    processor = cpu.get("brand_raw") or cpu.get("brand") or machine.get("processor") or None
    name = (processor or "").removesuffix("(Virtual)")
    chip = parse_chip(name) if machine.get("system") == "Darwin" else None
    return {
        "chip_name": chip.name if chip else UNKNOWN_CHIP,
        "processor": processor,
        "cpu_cores": cpu.get("count"),
        "system": machine.get("system"),
        "virtual": name != processor if chip else None,
    }


def _result(benchmark: Json) -> Json:
    stats, name = benchmark["stats"], benchmark.get("fullname") or benchmark["name"]
    parameters = {key: str(value) for key, value in (benchmark.get("params") or {}).items()}
    if any(text.startswith("UNSERIALIZABLE") for text in parameters.values()):
        parameters = {"case": str(benchmark.get("param"))}
    return {
        "id": name,
        "test": name.removesuffix(f"[{benchmark.get('param')}]") if parameters else None,
        "parameters": parameters,
        "group": None if benchmark.get("group") is None else str(benchmark["group"]),
        "seconds": stats["median"],
        "samples": _samples(stats),
        "rounds": stats.get("rounds"),
        "calls_per_sample": stats.get("iterations"),
        "spread": stats["iqr"] / 2 / stats["median"] if "iqr" in stats else None,
    }


def _samples(stats: Json) -> list[float]:
    """They are optional, and what is left of a trimmed list would misstate the run."""
    data = stats.get("data")
    if not isinstance(data, list) or len(data) < (stats.get("rounds") or 0):
        return []
    return [one for one in data if one] if all(type(one) in (int, float) for one in data) else []
