"""The machine as properties of JUnit's test suite."""

import pytest

from pytest_mlx.machine.current import machine_if_used

_FIELDS = (
    "chip_name",
    "device_name",
    "backend",
    "total_memory_gb",
    "memory_bandwidth_gbs",
    "bandwidth_uncertain",
    "gpu_cores",
    "cpu_cores",
    "model",
    "virtual",
    "simulated",
    "mlx_version",
)


def properties(config: pytest.Config) -> dict[str, str]:
    """Those that are known; none if the run has used no flag, marker or fixture of ours."""
    hardware = machine_if_used(config)
    facts = {name: getattr(hardware, name) for name in _FIELDS} if hardware else {}
    return {
        f"mlx_{name.removeprefix('mlx_')}": _text(fact) for name, fact in facts.items() if fact is not None
    }


def _text(fact: object) -> str:
    if isinstance(fact, bool):
        return str(fact).lower()
    return f"{fact:g}" if isinstance(fact, float) else str(fact)
