"""Every use of pytest-benchmark's private parts. tests/compat is their contract."""

from __future__ import annotations

import contextlib
import copy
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
    "items_per_second",
    "unit",
    "efficiency",
    "bound",
    "peak_memory_bytes",
    "input_memory_bytes",
    "retained_memory_bytes",
    "cache_memory_bytes",
    "first_call_seconds",
    "speedup",
    "verdict",
    "work_verdict",
    "memory_verdict",
)


def why_off(config: pytest.Config) -> str | None:
    """Why pytest-benchmark times nothing in this run; None if it does."""
    session = getattr(config, "_benchmarksession", None)
    if session is None:
        return "pytest-benchmark is not loaded: remove `-p no:benchmark`"
    if config.getoption("dist", "no") != "no" or hasattr(config, "workerinput"):
        return "xdist's workers would disturb each other's timings: add `-n 0`"
    if config.getoption("forked", False):
        return "--forked runs each test in a process whose results are lost: remove it"
    if session.skip:
        return "--benchmark-skip is set: remove it, or override it with --benchmark-only"
    if session.disabled:
        return "--benchmark-disable is set: remove it, or override it with --benchmark-enable"
    return None


def claim(benchmark: Any) -> None:
    if getattr(benchmark, "_mode", None):
        pytest.fail(
            f"this test has already used {benchmark._mode}; "
            'give each further benchmark a name, as in mlx_benchmark.named("decode")(fn)',
            pytrace=False,
        )
    mark_used(benchmark)


def mark_used(benchmark: Any) -> None:
    """It warns of a test that did not use it."""
    benchmark._mode = getattr(benchmark, "_mode", None) or _MODE


def further_fixture(benchmark: Any, suffix: str) -> Any:
    """An unused copy, for a further benchmark of the same test."""
    further = copy.copy(benchmark)
    further._mode, further.extra_info = None, {}
    with contextlib.suppress(AttributeError):
        further.name, further.fullname = benchmark.name + suffix, benchmark.fullname + suffix
    return further


def group_of(benchmark: Any) -> str | None:
    return None if (group := getattr(benchmark, "group", None)) is None else str(group)


def ignored_options(benchmark: Any) -> list[str]:
    """Those of its flags, or of its marker's options, that are set and that our timing loop does not have."""
    # By its name, since a test that freezes time replaces time.perf_counter.
    timer = getattr(getattr(benchmark, "_timer", None), "__name__", "perf_counter")
    is_set = {
        "warmup": getattr(benchmark, "_warmup", None),
        "timer": not timer.endswith("perf_counter"),
        "calibration-precision": getattr(benchmark, "_calibration_precision", 10) != 10,
        "precision": getattr(benchmark, "_precision", None),
        "cprofile": getattr(benchmark, "cprofile", None),
    }
    return [name for name, value in is_set.items() if value]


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
    session = getattr(config, "_benchmarksession", None)
    asked = any(str(argument).startswith(_TABLE_FLAGS) for argument in config.invocation_params.args)
    if session is None or asked or session.compare or session.compare_fail or session.histogram:
        return
    if all(benchmark.fullname in ours for benchmark in session.benchmarks):
        session.groups = None
