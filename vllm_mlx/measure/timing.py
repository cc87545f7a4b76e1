"""The timing loop that serves both the built-in suite and users' benchmarks."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vllm_mlx.json_file import MIB
from vllm_mlx.measure.device import Target, default_device_name
from vllm_mlx.measure.memory import MemoryUse, forget_earlier_work, measure_memory
from vllm_mlx.measure.placement import movable, moving
from vllm_mlx.measure.stopping import StoppingRule, relative_spread
from vllm_mlx.measure.workload import Workload

_MAX_CALLS_PER_ROUND = 10_000
# A GPU needs a deep queue of short calls to stay busy; on a CPU it would only spill the caches.
_IN_FLIGHT_BYTES = {"gpu": 512 * MIB, "cpu": 64 * MIB}
_MAX_IN_FLIGHT = 32
_PLACEMENTS = 8
_PLACEMENTS_OF_SLOW_WORK = 4
_MIN_ROUNDS_PER_PLACEMENT = 5
_MIN_ROUNDS_PER_QUARTER = 8
# Code whose memory grows with every call is stopped before it exhausts the machine.
_GROWTH_BYTES = 512 * MIB
_REWARM_BELOW_SECONDS = 0.02
_REWARM_SECONDS = 0.009
_MAX_REWARMING_CALLS = 7

# Workloads of known speed, each with its calls per round.
Controls = Mapping[str, tuple[Workload, int]]


@dataclass(frozen=True)
class Measurement:
    samples: tuple[float, ...]  # seconds per call, one a round
    calls_per_sample: int
    warmup_seconds: float
    memory: MemoryUse
    controls: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # one sample a round, too

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        return relative_spread(self.samples)

    def ratios_to(self, control: str) -> list[float]:
        return _ratios(self.samples, self.controls[control])

    def response_to(self, control: str) -> tuple[float, float]:
        """From the machine's fast rounds to its slow ones: the control's change, and the ratio's, as logs."""
        times, ratios = self.controls[control], self.ratios_to(control)
        # A round is ranked by its neighbours, or its own noise would pass for a response.
        ranked = sorted(range(1, len(times) - 1), key=lambda index: times[index - 1] * times[index + 1])
        quarter = len(ranked) // 4
        if quarter < _MIN_ROUNDS_PER_QUARTER:
            return 0.0, 0.0

        def change(series: Sequence[float]) -> float:
            fast, slow = ([series[index] for index in part] for part in (ranked[:quarter], ranked[-quarter:]))
            return math.log(statistics.median(slow) / statistics.median(fast))

        return change(times), change(ratios)


def _ratios(samples: Sequence[float], control: Sequence[float]) -> list[float]:
    return [own / other for own, other in zip(samples, control, strict=True)]


@dataclass(frozen=True)
class Plan:
    """What warming up has found."""

    calls: int
    call_seconds: float
    max_rounds: float
    warmup_seconds: float
    memory: MemoryUse


def warm_up(workload: Workload, rule: StoppingRule) -> Plan:
    start = time.perf_counter()
    memory = measure_memory(workload)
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


def measure(workload: Workload, rule: StoppingRule, controls: Controls | None = None) -> Measurement:
    """Time a workload whose first call has been made. The controls run between its rounds."""
    return _sample(workload, warm_up(workload, rule), rule, controls or {})


def measure_in_placements(
    workload: Workload, rule: StoppingRule, target: Target, build_controls: Callable[[], Controls]
) -> Measurement:
    """As measure(), with the rounds shared among several placements of large inputs and of the controls."""
    controls = build_controls()
    forget_earlier_work()
    plan = warm_up(workload, rule)
    # Inputs that setup makes, or that grow, do not stay in one place anyway.
    arrays = [] if workload.has_setup or plan.memory.growth_bytes else movable(workload.inputs(), target)
    if not arrays:
        found = _sample(workload, plan, rule, controls)
        # A bounded cache looks like a leak until it is full.
        return replace(found, memory=measure_memory(workload)) if plan.memory.leak_bytes else found
    quick = plan.call_seconds * _PLACEMENTS * _MIN_ROUNDS_PER_PLACEMENT <= rule.max_seconds
    placements = _PLACEMENTS if quick else _PLACEMENTS_OF_SLOW_WORK
    parts = []
    with moving(arrays) as move:
        for placement in range(placements):
            move()
            workload.time_round(1)  # its outputs' new buffers are touched for the first time
            if placement:
                controls = build_controls()
            parts.append(_sample(workload, plan, rule.shared_by(placements), controls))
    names = [name for name in controls if all(name in part.controls for part in parts)]
    return replace(
        parts[0],
        samples=sum((part.samples for part in parts), ()),
        controls={name: sum((part.controls[name] for part in parts), ()) for name in names},
    )


def _sample(workload: Workload, plan: Plan, rule: StoppingRule, controls: Controls) -> Measurement:
    for control, calls in controls.values():
        control.time_round(calls)
    rewarming_calls = _rewarming_calls(plan.call_seconds) if controls and workload.batchable else 0

    samples: list[float] = []
    control_samples: dict[str, list[float]] = {name: [] for name in controls}
    elapsed = 0.0
    while len(samples) < max(1, rule.min_rounds, plan.max_rounds):
        if rule.done(samples, elapsed, (_ratios(samples, times) for times in control_samples.values())):
            break
        if rewarming_calls:
            workload.run(rewarming_calls)
        start = time.perf_counter()
        samples.append(max(workload.time_round(plan.calls), 1e-9))
        elapsed += time.perf_counter() - start
        for name, (control, calls) in controls.items():
            if calls > 1:
                control.run(1)
            control_samples[name].append(control.time_round(calls))
    paired = {name: tuple(times) for name, times in control_samples.items()}
    return Measurement(tuple(samples), plan.calls, plan.warmup_seconds, plan.memory, paired)


def _rewarming_calls(call_seconds: float) -> int:
    """The controls push a workload's data out of the caches, and a last-level cache takes several passes to
    let it back in. A long call refills the caches in a negligible part of its time."""
    if call_seconds >= _REWARM_BELOW_SECONDS:
        return 0
    return max(1, min(_MAX_REWARMING_CALLS, int(_REWARM_SECONDS / max(call_seconds, 1e-9))))
