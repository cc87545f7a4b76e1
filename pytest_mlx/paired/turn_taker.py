"""A worker's stand-in for the judge: it times a benchmark only on its turns, and gives no verdict."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import mlx.core as mx
import pytest

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.measure.kernel import kernel_memory
from pytest_mlx.measure.memory import MemoryUse, clear_caches, measure_memory
from pytest_mlx.measure.timing import Plan, Timing, warm_up
from pytest_mlx.paired.messages import Memory, Offer, Reply, TakeTurn, Timed

_SHARE_OF_MAX_TIME = 0.3  # for one pair's turns, so that the least four pairs take about --benchmark-max-time
_LONG_TURN_SECONDS = 0.02  # one this long refills the caches in a negligible part of its time
_MOST_TURNS = 100_000


class TurnTaker:
    def __init__(self, session: Benchmarking, exchange: Callable[[Reply], object], notes: Path) -> None:
        """`notes` is a file that lasts from one of this side's workers to the next."""
        self._session, self._exchange, self._notes = session, exchange, notes
        self.wanted: tuple[str, ...] | None = None

    def __call__(self, benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, None]:
        workload = benchmark.workload
        benchmark = replace(benchmark, id=self._session.in_working_tree(benchmark.id))
        if self.wanted is not None and benchmark.id not in self.wanted:
            return Timing((max(workload.time_round(1), 1e-9),), 1, 0.0, self._memory_use(benchmark)), None
        clear_caches()
        plan = warm_up(workload, benchmark.rule, self._memory_use(benchmark))
        samples = []
        command = self._exchange(self._offer(benchmark, plan))
        while isinstance(command, TakeTurn):
            # The other side has just had the caches.
            if workload.batchable and command.calls * plan.call_seconds < _LONG_TURN_SECONDS:
                workload.run(1)
            samples.append(max(workload.time_round(command.calls), 1e-9))
            command = self._exchange(Timed(samples[-1]))
        if command is None:
            pytest.exit("the coordinator has gone")
        return Timing(
            tuple(samples or [plan.call_seconds]), plan.calls, plan.warmup_seconds, plan.memory
        ), None

    def memory(self) -> Memory:
        target, cached = self._session.current_target(), mx.get_cache_memory()
        # Its cache stays full while the other side takes its turn.
        held, free = mx.get_active_memory() + cached, target.free_bytes() - cached
        return Memory(held, free, free_counts_others=not target.hardware.max_working_set_gb)

    def _memory_use(self, benchmark: Benchmark) -> MemoryUse:
        """A peak is repeatable and slow to measure, so a side's first worker notes it for the later ones."""
        known = json.loads(self._notes.read_text(encoding="utf-8")) if self._notes.exists() else {}
        if benchmark.id not in known:
            measure = kernel_memory if benchmark.built_in else measure_memory
            known[benchmark.id] = asdict(measure(benchmark.workload))
            self._notes.write_text(json.dumps(known), encoding="utf-8")
        return MemoryUse(**known[benchmark.id])

    def _offer(self, benchmark: Benchmark, plan: Plan) -> Offer:
        return Offer(
            id=benchmark.id,
            device=benchmark.target.name,
            workload=benchmark.identity,
            tolerance=benchmark.options.tolerance,
            calls=plan.calls,
            max_turns=int(min(plan.max_rounds, _MOST_TURNS)),
            seconds=_SHARE_OF_MAX_TIME * benchmark.rule.max_seconds,
            warmup_seconds=plan.warmup_seconds,
            peak_memory_bytes=plan.memory.peak_bytes,
            work=benchmark.work,
            leaks=bool(plan.memory.leak_bytes),
            memory=self.memory(),
        )
