"""The timing loop that serves both the built-in suite and users' benchmarks."""

import math
import statistics
import time
from dataclasses import dataclass, replace

from pytest_mlx.json_file import MIB
from pytest_mlx.measure.device import default_device_name
from pytest_mlx.measure.memory import MemoryUse, clear_caches, measure_memory
from pytest_mlx.measure.stopping import StoppingRule, relative_spread
from pytest_mlx.measure.workload import Workload

_MAX_CALLS_PER_ROUND = 10_000
# A GPU needs a deep queue of short calls to stay busy; on a CPU it would only spill the caches.
_IN_FLIGHT_BYTES = {"gpu": 512 * MIB, "cpu": 64 * MIB}
_MAX_IN_FLIGHT = 32
# Code whose memory grows with every call is stopped before it exhausts the machine.
_GROWTH_BYTES = 512 * MIB


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # seconds per call, one a round
    calls_per_sample: int
    warmup_seconds: float
    memory: MemoryUse

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        return relative_spread(self.samples)

    @property
    def peak_memory_bytes(self) -> int:
        return self.memory.peak_bytes


@dataclass(frozen=True)
class Plan:
    """What warming up has found."""

    calls: int
    call_seconds: float
    max_rounds: float
    warmup_seconds: float
    memory: MemoryUse


def warm_up(workload: Workload, rule: StoppingRule, memory: MemoryUse | None = None) -> Plan:
    start = time.perf_counter()
    memory = memory or measure_memory(workload)
    workload.watch_state()  # some state appears only after the first call
    fitting = _IN_FLIGHT_BYTES[default_device_name()] // max(1, memory.peak_bytes)
    workload.in_flight = max(2, min(_MAX_IN_FLIGHT, fitting))
    affordable = _GROWTH_BYTES / memory.growth_bytes if memory.growth_bytes else math.inf
    most_calls = max(1, min(_MAX_CALLS_PER_ROUND if workload.batchable else 1, affordable // 100))

    settling = time.perf_counter()
    calls, samples = 1, list[float]()
    # Two rounds at least: the first refills the allocator's cache.
    while len(samples) < 2 or not rule.warm(samples, time.perf_counter() - settling):
        samples.append(workload.time_round(calls))
        calls = int(min(most_calls, 10 * calls, math.ceil(rule.round_seconds / max(samples[-1], 1e-9))))
        if len(samples) * calls > affordable / 4:
            break
    return Plan(calls, samples[-1], affordable / (calls + 1), time.perf_counter() - start, memory)


def time_workload(workload: Workload, rule: StoppingRule, memory: MemoryUse | None = None) -> Timing:
    """Time a workload whose first call has been made. Measure its memory unless that is given."""
    clear_caches()
    plan = warm_up(workload, rule, memory)
    samples: list[float] = []
    start = time.perf_counter()
    while len(samples) < max(1, rule.min_rounds, plan.max_rounds):
        if rule.done(samples, time.perf_counter() - start):
            break
        samples.append(rounded(max(workload.time_round(plan.calls), 1e-9)))
    memory = plan.memory
    if memory.leak_bytes:  # a bounded cache looks like a leak until it is full
        # The first peak stands: by now it would depend on how many calls there was time for.
        memory = replace(measure_memory(workload), peak_bytes=memory.peak_bytes)
    return Timing(tuple(samples), plan.calls, plan.warmup_seconds, memory)


def rounded(value: float) -> float:
    """Six digits keep stored files small, and are far finer than any timing."""
    return float(f"{value:.6g}")
