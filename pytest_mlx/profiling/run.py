"""Profiling a benchmark, after it has been timed."""

import timeit
from collections import Counter, defaultdict
from typing import Any

import mlx.core as mx

from pytest_mlx.counting.lines import Origin
from pytest_mlx.counting.work import Site
from pytest_mlx.measure.graph import UnreadableError
from pytest_mlx.measure.intercept import intercepted, observed
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.timing import rounded
from pytest_mlx.measure.workload import Workload, now
from pytest_mlx.profiling.functions import EvaluationClock, profile_functions, repeated
from pytest_mlx.profiling.profile import Profile, Stack
from pytest_mlx.profiling.steps import added_seconds, fastest_steps, find_unread_state, time_steps

_BEYOND_DISPATCH = 10
_LEAST_CALLS, _SECONDS = 3, 1.0  # for each of the measurements


def profile_workload(workload: Workload, operations: int, dispatch_seconds: float) -> Profile:
    """A call has this many `operations`, and dispatching them and its waits would take `dispatch_seconds`."""
    host, evaluating = min(repeated(lambda: _split_call(workload), _LEAST_CALLS, _SECONDS), key=sum)
    # cProfile slows the call, so only its proportions are used.
    profiled = profile_functions(workload, least_calls=2)
    scale = host / (profiled.python_seconds + profiled.building_seconds or 1) if profiled else 0
    building = profiled.building_seconds * scale if profiled else 0
    try:
        calls, empties = zip(*repeated(lambda: time_steps(workload), _LEAST_CALLS, _SECONDS), strict=True)
        unread = find_unread_state(workload)
    except UnreadableError:
        calls, empties, unread = ([],), (0.0,), []

    steps = fastest_steps(calls)
    counts, seconds = Counter[Origin](), defaultdict[Origin, float](float)
    for step, added in zip(steps, added_seconds(steps), strict=True):
        counts[step.origin] += step.operations
        seconds[step.origin] += added
    # An empty evaluation's noise is in each step, so a shorter one cannot be timed.
    long_steps = [step for step in steps if step.running_seconds > min(empties)]
    timed = {step.origin: max(0.0, seconds[step.origin]) for step in long_steps}
    covered = min(1.0, counts.total() / operations) if operations else 1.0
    # On a busy machine the steps may explain little of a call, though they far exceed its dispatch.
    least_running = covered * min(evaluating / 2, _BEYOND_DISPATCH * dispatch_seconds)
    dispatch_bound = bool(steps) and (
        dispatch_seconds > (building + evaluating) / 2
        or sum(step.running_seconds for step in long_steps) < least_running
    )
    frames: dict[Site, int] = {}
    stacks = tuple(
        Stack(
            tuple(frames.setdefault(site, len(frames)) for site in reversed(origin.sites)),
            origin.module,
            count,
            rounded(timed[origin]) if origin in timed and not dispatch_bound else None,
            "" if origin.role == "traced" else origin.role,
        )
        for origin, count in counts.items()
    )
    unread_state = tuple(frames.setdefault(site, len(frames)) for site in unread)
    return Profile(
        python_seconds=rounded(host - building),
        building_seconds=rounded(building),
        evaluating_seconds=rounded(evaluating),
        functions=tuple(
            function._replace(seconds=rounded(function.seconds * scale))
            for function in (profiled.functions if profiled else ())
        ),
        frames=tuple(frames),
        stacks=stacks,
        covered=rounded(covered),
        untimed_seconds=0.0
        if dispatch_bound
        else rounded(max(0.0, sum(seconds.values()) - sum(timed.values()))),
        dispatch_bound=dispatch_bound,
        unread_state=unread_state,
    )


def _split_call(workload: Workload) -> tuple[float, float]:
    """Return one call's seconds outside evaluations, and inside them."""
    clock, calls = EvaluationClock(), 0

    def counting(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        return call(function, *args, **kwargs)

    workload.prepare("profiling")
    plain = _seconds_of_a_call_into_mlx()
    with intercepted(counting), observed(clock):
        call = workload.call()
        intercepting = calls * (_seconds_of_a_call_into_mlx() - plain)
    start = now()
    evaluate(call.arrays, call.output)
    afterwards = now() - start
    workload.synchronize()
    host = call.seconds - clock.seconds
    return max(host - intercepting, host / 10), clock.seconds + afterwards


def _seconds_of_a_call_into_mlx() -> float:
    return min(timeit.repeat(mx.default_device, timer=now, number=20)) / 20
