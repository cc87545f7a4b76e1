"""The timing loop that serves both the built-in suite and users' benchmarks."""

import math
import statistics
from dataclasses import dataclass, field, replace

from pytest_mlx.files import MIB
from pytest_mlx.measure.device import default_device_name
from pytest_mlx.measure.memory import MOST_GROWTH_BYTES, MemoryUse, clear_caches, measure_memory
from pytest_mlx.measure.stopping import StoppingRule, rounded
from pytest_mlx.measure.workload import Workload, now

_MAX_CALLS_PER_ROUND = 10_000
_LONG_ROUND_SECONDS = 0.25
# A GPU needs a deep queue of short calls to stay busy; on a CPU it would only spill the caches.
_IN_FLIGHT_BYTES = {"gpu": 512 * MIB, "cpu": 64 * MIB}
_MAX_IN_FLIGHT = 32


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # seconds per call, one a round; none if nothing was timed
    calls_per_sample: int
    warmup_seconds: float
    memory: MemoryUse
    rates: dict[str, tuple[float, ...]] = field(default_factory=dict)  # one over each rate, one a round
    unevaluated: bool = False  # whether the calls left work that the samples lack

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Plan:
    """What warming up has found."""

    calls: int
    call_seconds: float
    max_rounds: float
    warmup_seconds: float
    memory: MemoryUse


def warm_up(workload: Workload, rule: StoppingRule, memory: MemoryUse | None = None) -> Plan:
    is_measured = memory is not None
    memory = memory or measure_memory(workload)
    fitting = _IN_FLIGHT_BYTES[default_device_name()] // max(1, memory.peak_bytes)
    workload.in_flight = max(2, min(_MAX_IN_FLIGHT, fitting))
    affordable = MOST_GROWTH_BYTES / memory.growth_bytes if memory.growth_bytes else math.inf
    most_calls = max(1, min(_MAX_CALLS_PER_ROUND if workload.batchable else 1, affordable // 100))

    # The last call for the memory was an ordinary one, and counts as the first round.
    samples = [workload.time_round(1) if is_measured else workload.call_seconds]
    settling, calls = now() - samples[0], 1
    # The first round refills the allocator's cache, which is a negligible part of a long one.
    least = 1 if samples[0] >= _LONG_ROUND_SECONDS else 2
    while True:
        calls = int(min(most_calls, 10 * calls, math.ceil(rule.round_seconds / max(samples[-1], 1e-9))))
        is_warm = len(samples) >= least and rule.warm(samples, now() - settling)
        if is_warm or len(samples) * calls > affordable / 4:
            break
        samples.append(workload.time_round(calls))
    seconds = now() - settling
    if is_measured:
        workload.watch_state()  # state that appears only after the first call, which no other call has shown
    return Plan(calls, samples[-1], affordable / (calls + 1), seconds, memory)


def time_workload(workload: Workload, rule: StoppingRule | None, memory: MemoryUse | None = None) -> Timing:
    """Time a workload whose first call has been made. Measure its memory unless that is given.

    Without a rule, nothing is timed. If the calls leave work unevaluated, measure again with that work.
    """
    timing = _measure(workload, rule, memory)
    if not workload.watch_state():
        return timing
    return replace(_measure(workload, rule, memory), unevaluated=workload.watch_state())


def _measure(workload: Workload, rule: StoppingRule | None, memory: MemoryUse | None) -> Timing:
    clear_caches()
    if rule is None:
        return Timing((), 0, 0.0, memory or measure_memory(workload))
    plan = warm_up(workload, rule, memory)
    samples: list[float] = []
    rates: dict[str, tuple[float, ...]] = dict.fromkeys(workload.rate_seconds, ())
    start = now()
    rule = replace(rule, max_rounds=min(rule.max_rounds, plan.max_rounds))
    while not rule.done(samples, now() - start):
        samples.append(rounded(max(workload.time_round(plan.calls), 1e-9)))
        rates = {name: (*rates[name], rounded(seconds)) for name, seconds in workload.rate_seconds.items()}
    return Timing(tuple(samples), plan.calls, plan.warmup_seconds, plan.memory, rates)
