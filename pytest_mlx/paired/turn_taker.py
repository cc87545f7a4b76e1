"""A worker's stand-in for the judge: it times a benchmark only on its turns, and gives no verdict."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import mlx.core as mx
import pytest

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.explain import profile_lines
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.kernel import kernel_memory
from pytest_mlx.measure.memory import clear_caches
from pytest_mlx.measure.timing import Plan, Timing, warm_up
from pytest_mlx.paired.messages import (
    SLOW_CALL_SECONDS,
    CallMemory,
    Checked,
    CheckState,
    Explain,
    Explained,
    Offer,
    Reply,
    Room,
    RunTest,
    TakeTurn,
    Timed,
    TurnPlan,
)
from pytest_mlx.paired.own_code import OwnCodeWatch
from pytest_mlx.profiling.functions import slowest_functions

_MOST_TURNS = 100_000
_LEAST_SECONDS = 1e-9


class Coordinator(Protocol):
    command: RunTest  # the one being carried out

    def exchange(self, reply: Reply) -> object:
        """Send a reply, and return the next command; None once there are no more."""


class _Note(NamedTuple):
    """What a worker leaves for its side's later ones, to spare them the calls."""

    work: Work
    plan: Plan


class TurnTaker:
    def __init__(
        self, session: Benchmarking, coordinator: Coordinator, watch: OwnCodeWatch, folder: Path
    ) -> None:
        """`folder` lasts from one of this side's workers to the next. All sides share its parent."""
        self._session, self._coordinator, self._watch, self._folder = session, coordinator, watch, folder

    def __call__(self, benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, None]:
        only_borrowed_code = self._watch.stop()
        command, benchmark_id = self._coordinator.command, self._id(benchmark.id, benchmark.item)
        note, samples = self._note(benchmark_id), list[float]()
        if note and benchmark_id in command.unwanted:
            plan = note.plan
        else:
            known = note.plan if note and benchmark_id in command.memory_known else None
            benchmark.workload.long = self._is_long(benchmark_id, benchmark.workload.long)
            plan = self._plan(benchmark, time, known)
            _file(self._folder, benchmark_id).write_bytes(pickle.dumps(_Note(benchmark.work, plan)))
        if benchmark_id not in command.unwanted:
            offer = Offer(
                id=benchmark_id,
                device=benchmark.target.name,
                workload=benchmark.identity,
                tolerance=benchmark.options.tolerance,
                first_call_seconds=benchmark.first.seconds,
                work=None if benchmark_id in command.work_known else benchmark.work,
                memory=None if benchmark_id in command.memory_known else CallMemory(**asdict(plan.memory)),
                plan=_turn_plan(benchmark, plan) if self._session.timing else None,
                room=self.room(),
                long=benchmark.workload.long,
                only_borrowed_code=only_borrowed_code,
                replaced_modules=self._watch.replaced_modules(),
                rate_unit=benchmark.options.rate_unit,
            )
            samples = self._take_turns(benchmark, offer)
        if self._session.timing and not samples:  # the test may read its result
            samples = [max(plan.call_seconds, _LEAST_SECONDS)]
        if not command.work_known:
            self._watch.start()
        return Timing(tuple(samples), plan.calls, plan.warmup_seconds, plan.memory), None

    def known_work(self, benchmark: str, item: pytest.Item) -> Work | None:
        """Return an earlier worker's count, unless memory is to be measured after the same calls as there."""
        command, benchmark_id = self._coordinator.command, self._id(benchmark, item)
        is_known = benchmark_id in command.work_known and benchmark_id in command.memory_known
        note = self._note(benchmark_id) if is_known or benchmark_id in command.unwanted else None
        return note.work if note else None

    def room(self) -> Room:
        target, cached = self._session.current_target(), mx.get_cache_memory()
        # Its cache stays full while the other side takes its turn.
        held, free = mx.get_active_memory() + cached, target.free_bytes() - cached
        return Room(held, free, free_counts_others=not target.hardware.max_working_set_gb)

    def _plan(self, benchmark: Benchmark, time: Callable[[], Timing], known: Plan | None) -> Plan:
        """Warm up. Measure the memory too, unless an earlier worker's plan has it."""
        workload, rule = benchmark.workload, benchmark.rule
        if not self._session.timing:
            return known or Plan(0, 0.0, 0, 0.0, time().memory)
        if known and known.call_seconds >= SLOW_CALL_SECONDS and not rule.min_warmup_seconds:
            return replace(known, warmup_seconds=0.0)  # the first call was its warm-up
        clear_caches()
        if known or benchmark.built_in:
            return warm_up(workload, rule, known.memory if known else kernel_memory(workload))
        plan = warm_up(workload, rule)
        return warm_up(workload, rule) if workload.watch_state() else plan

    def _take_turns(self, benchmark: Benchmark, offer: Offer) -> list[float]:
        workload, samples = benchmark.workload, list[float]()
        reply: Reply = offer
        while True:
            match self._coordinator.exchange(reply):
                case TakeTurn(calls, refill):
                    refill_seconds = workload.time_round(1) if refill else None
                    samples.append(max(workload.time_round(calls), _LEAST_SECONDS))
                    reply = Timed(samples[-1], refill_seconds, workload.rate_seconds)
                case CheckState():
                    reply = Checked(workload.watch_state())
                case Explain():
                    reply = Explained() if benchmark.built_in else self._explained(benchmark)
                case None:
                    pytest.exit("the coordinator has gone")
                case _:
                    return samples

    def _explained(self, benchmark: Benchmark) -> Explained:
        is_slow = benchmark.workload.call_seconds >= SLOW_CALL_SECONDS
        functions = slowest_functions(benchmark.workload, least_calls=1 if is_slow else 2)
        return Explained(
            functions, profile_lines(self._session, benchmark) if self._session.options.profile else None
        )

    def _id(self, benchmark: str, item: pytest.Item) -> str:
        """Return a benchmark's id as it is in the working tree."""
        return self._coordinator.command.test + benchmark.removeprefix(item.nodeid)

    def _note(self, benchmark_id: str) -> _Note | None:
        file = _file(self._folder, benchmark_id)
        return pickle.loads(file.read_bytes()) if file.exists() else None

    def _is_long(self, benchmark_id: str, by_own_count: bool) -> bool:
        """The first side to get here decides, so that all take their peaks from as many calls."""
        if not (file := _file(self._folder.parent, benchmark_id)).exists():
            file.write_text("long" if by_own_count else "short")
        return file.read_text() == "long"


def _file(folder: Path, benchmark_id: str) -> Path:
    return folder / hashlib.sha256(benchmark_id.encode(errors="backslashreplace")).hexdigest()


def _turn_plan(benchmark: Benchmark, plan: Plan) -> TurnPlan:
    return TurnPlan(
        calls=plan.calls,
        call_seconds=plan.call_seconds,
        batchable=benchmark.workload.batchable,
        max_turns=int(min(plan.max_rounds, _MOST_TURNS)),
        max_seconds=benchmark.rule.max_seconds,
        warmup_seconds=plan.warmup_seconds,
    )
