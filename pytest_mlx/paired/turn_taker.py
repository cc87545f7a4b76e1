"""A worker's stand-in for the judge: it times a benchmark only on its turns, and gives no verdict."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import mlx.core as mx
import pytest

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.measure.kernel import kernel_memory
from pytest_mlx.measure.memory import MemoryUse, clear_caches, measure_memory
from pytest_mlx.measure.timing import Plan, Timing, warm_up
from pytest_mlx.measure.workload import Workload
from pytest_mlx.paired.messages import CallMemory, Offer, Reply, Room, RunTest, TakeTurn, Timed, TurnPlan
from pytest_mlx.paired.own_code import OwnCodeWatch

_MOST_TURNS = 100_000
_LEAST_SECONDS = 1e-9


class Coordinator(Protocol):
    command: RunTest  # the one being carried out

    def exchange(self, reply: Reply) -> object:
        """Send a reply, and return the next command; None once there are no more."""


class TurnTaker:
    def __init__(
        self, session: Benchmarking, coordinator: Coordinator, watch: OwnCodeWatch, notes: Path
    ) -> None:
        """`notes` is a file that lasts from one of this side's workers to the next."""
        self._session, self._coordinator, self._watch, self._notes = session, coordinator, watch, notes

    def __call__(self, benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, None]:
        only_borrowed_code = self._watch.stop()
        command, workload = self._coordinator.command, benchmark.workload
        benchmark_id = command.test + benchmark.id.removeprefix(benchmark.item.nodeid)
        is_wanted = benchmark_id not in command.unwanted
        is_known = not is_wanted or benchmark_id in command.memory_known
        if is_wanted:
            clear_caches()
        memory = self._memory_use(benchmark_id, benchmark, is_known)
        plan = warm_up(workload, benchmark.rule, memory) if is_wanted and self._session.timing else None
        samples: list[float] = []
        if is_wanted:
            offer = Offer(
                id=benchmark_id,
                device=benchmark.target.name,
                workload=benchmark.identity,
                tolerance=benchmark.options.tolerance,
                first_call_seconds=benchmark.first.seconds,
                work=None if benchmark_id in command.work_known else benchmark.work,
                memory=None if is_known else CallMemory(**asdict(memory)),
                plan=_turn_plan(benchmark, plan) if plan else None,
                room=self.room(),
                only_borrowed_code=only_borrowed_code,
            )
            samples = self._take_turns(workload, offer)
        if self._session.timing and not samples:  # the test may read its result
            samples = [plan.call_seconds if plan else max(workload.time_round(1), _LEAST_SECONDS)]
        if not command.work_known:
            self._watch.start()
        return Timing(
            tuple(samples), plan.calls if plan else 1, plan.warmup_seconds if plan else 0.0, memory
        ), None

    def room(self) -> Room:
        target, cached = self._session.current_target(), mx.get_cache_memory()
        # Its cache stays full while the other side takes its turn.
        held, free = mx.get_active_memory() + cached, target.free_bytes() - cached
        return Room(held, free, free_counts_others=not target.hardware.max_working_set_gb)

    def _take_turns(self, workload: Workload, offer: Offer) -> list[float]:
        samples = []
        command = self._coordinator.exchange(offer)
        while isinstance(command, TakeTurn):
            refill = workload.time_round(1) if command.refill else None
            samples.append(max(workload.time_round(command.calls), _LEAST_SECONDS))
            command = self._coordinator.exchange(Timed(samples[-1], refill))
        if command is None:
            pytest.exit("the coordinator has gone")
        return samples

    def _memory_use(self, benchmark_id: str, benchmark: Benchmark, is_known: bool) -> MemoryUse:
        """Memory is slow to measure, so a side's workers note it for the later ones."""
        noted = json.loads(self._notes.read_text(encoding="utf-8")) if self._notes.exists() else {}
        if not (is_known and benchmark_id in noted):
            measure = kernel_memory if benchmark.built_in else measure_memory
            noted[benchmark_id] = asdict(measure(benchmark.workload))
            self._notes.write_text(json.dumps(noted), encoding="utf-8")
        return MemoryUse(**noted[benchmark_id])


def _turn_plan(benchmark: Benchmark, plan: Plan) -> TurnPlan:
    return TurnPlan(
        calls=plan.calls,
        call_seconds=plan.call_seconds,
        batchable=benchmark.workload.batchable,
        max_turns=int(min(plan.max_rounds, _MOST_TURNS)),
        max_seconds=benchmark.rule.max_seconds,
        warmup_seconds=plan.warmup_seconds,
    )
