"""Every use of pytest-benchmark's private parts. tests/compat is their contract."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from pytest_mlx.results.records import Result

_MODE = "mlx_benchmark(...)"
_TABLE_FLAGS = tuple(
    f"--benchmark-{name}" for name in ("only", "enable", "columns", "sort", "group-by", "name", "time-unit")
)
_FIGURES = (
    "device",
    "bandwidth_gbs",
    "gflops",
    "tokens_per_second",
    "efficiency",
    "bound",
    "peak_memory_bytes",
    "first_call_seconds",
    "speedup",
    "verdict",
    "work_verdict",
)


def _session(config: pytest.Config) -> Any:
    return getattr(config, "_benchmarksession", None)


def why_off(config: pytest.Config) -> str | None:
    """Why pytest-benchmark times nothing in this run; None if it does."""
    session = _session(config)
    if session is None:
        return "pytest-benchmark is not loaded: remove `-p no:benchmark`"
    if config.getoption("dist", "no") != "no" or hasattr(config, "workerinput"):
        return "xdist's workers would disturb each other's timings: add `-n 0`"
    if session.skip:
        return "--benchmark-skip is set: remove it, or override it with --benchmark-only"
    if session.disabled:
        return "--benchmark-disable is set: remove it, or override it with --benchmark-enable"
    return None


def claim(benchmark: Any) -> None:
    if getattr(benchmark, "_mode", None):
        pytest.fail(
            f"a test can hold one benchmark, and this one has already used {benchmark._mode}; "
            "parametrize it, or use mlx_benchmark.compare",
            pytrace=False,
        )
    benchmark._mode = _MODE


class Limits(NamedTuple):
    """From the benchmark marker or its flags. The defaults are pytest-benchmark's."""

    min_time: float = 5e-6
    max_time: float = 1.0
    min_rounds: int = 5
    disable_gc: bool = False


def limits(benchmark: Any) -> Limits:
    return Limits._make(
        getattr(benchmark, f"_{name}", usual) for name, usual in Limits._field_defaults.items()
    )


def hand_over(benchmark: Any, result: Result) -> None:
    """Give it the samples, for its own table, files and comparisons."""
    calls = result.calls_per_sample or 1
    figures = {name: value for name in _FIGURES if (value := getattr(result, name)) is not None}
    benchmark.extra_info.update(figures | benchmark.extra_info)
    with contextlib.suppress(AttributeError, TypeError):
        stats = benchmark._make_stats(calls)
        for seconds in result.samples:
            stats.update(seconds * calls)


def hide_table(config: pytest.Config, ours: set[str]) -> None:
    """Its table needs 200 columns and repeats ours. It stays if it has more to say, or was asked for."""
    session = _session(config)
    asked = any(str(argument).startswith(_TABLE_FLAGS) for argument in config.invocation_params.args)
    if session is None or asked or session.compare or session.compare_fail or session.histogram:
        return
    if all(benchmark.fullname in ours for benchmark in session.benchmarks):
        session.groups = None
