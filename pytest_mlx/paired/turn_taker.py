"""A worker's stand-in for the judge: it times a benchmark only on its turns, and gives no verdict."""

import hashlib
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import mlx.core as mx
import pytest

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.case import Case
from pytest_mlx.bench.environment import loaded_files, mlx_settings
from pytest_mlx.bench.measure import profile_lines
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.memory import clear_caches
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import Plan, warm_up
from pytest_mlx.paired.messages import (
    CHECK_STATE,
    EXPLAIN,
    SLOW_CALL_SECONDS,
    Offer,
    Room,
    RunTest,
    TakeTurn,
    Turn,
)
from pytest_mlx.paired.sides import is_within
from pytest_mlx.profiling.functions import slowest_functions
from pytest_mlx.results.measurement import Measurement, to_results
from pytest_mlx.results.records import Result

if TYPE_CHECKING:
    from pytest_mlx.paired.worker import Worker

_LEAST_SECONDS = 1e-9


class TurnTaker:
    def __init__(self, session: Benchmarking, worker: "Worker") -> None:
        self._session, self._worker, self._side = session, worker, worker.side
        self._files: set[str] | None = None  # those that have run, while a benchmark is watched
        session.known_work, session.wanted_output = self._known_work, self._wanted_output
        session.before_first_call = self._watch
        session.in_working_tree = lambda text: text.replace(
            str(self._side.tree), str(worker.invocation.working_tree)
        )

    def __call__(self, benchmark: Benchmark) -> list[Result]:
        command, workload, rule = self._worker.command, benchmark.workload, benchmark.rule
        measured = self._described(benchmark)
        known = command.known.get(measured.id)
        workload.long = command.long.get(measured.id, workload.long)
        plan = _warmed_up(benchmark, rule, known.plan if known else None) if rule else None
        memory = plan.memory if plan else benchmark.measure(known.measured.memory if known else None).memory
        measured = replace(measured, memory=memory, warmup_seconds=plan.warmup_seconds if plan else None)

        # What an earlier process has measured is no further evidence.
        news = replace(measured, work=None, memory=None) if known else measured
        offer = Offer(
            self.room(), news, plan, workload.batchable, rule.max_seconds if rule else 0, workload.long
        )
        with self._worker.timeout_paused():
            self._take_turns(benchmark, offer)
        # The test may read its result.
        return to_results(
            replace(measured, samples=(max(plan.call_seconds, _LEAST_SECONDS),) if plan else ())
        )

    def room(self) -> Room:
        target, cached = self._session.current_target(), mx.get_cache_memory()
        # Its cache stays full while the other side takes its turn.
        held, free = mx.get_active_memory() + cached, target.free_bytes() - cached
        return Room(held, free, free_counts_others=not target.hardware.max_working_set_gb)

    def _known_work(self, case: Case) -> Work | None:
        known = self._worker.command.known.get(self._id(case.id, case.item))
        return known.measured.work if known else None

    def _wanted_output(self, case: Case) -> str | None:
        """A side's first process reads the output, and a later one only if it differs."""
        command, name = self._worker.command, self._id(case.id, case.item)
        return command.locate.get(name, None if name in command.known else "")

    def _id(self, benchmark: str, item: pytest.Item) -> str:
        """Return a benchmark's id as it is in the working tree."""
        return self._worker.command.test + benchmark.removeprefix(item.nodeid)

    def _watch(self) -> None:
        """Note which files run in a benchmark that a commit has borrowed, until it is described."""
        if self._side.borrowed and not self._worker.command.known and sys.getprofile() in (None, self._see):
            self._files = set()
            threading.setprofile(self._see)
            sys.setprofile(self._see)

    def _see(self, frame: FrameType, *_: object) -> None:
        if self._files is None:  # each thread ends its own watch
            threading.setprofile(None)
            sys.setprofile(None)
        else:
            self._files.add(frame.f_code.co_filename)

    def _described(self, benchmark: Benchmark) -> Measurement:
        files, self._files = self._files or set(), None
        side, name = self._side, self._id(benchmark.counted.id, benchmark.item)
        shared = [helper for helper in side.helpers if str(side.tree / helper) in (files or loaded_files())]
        own = (file.relative_to(side.tree) for file in map(Path, files) if file.is_relative_to(side.tree))
        if files and not shared and all(is_within(file, side.borrowed) for file in own):
            shared = [name.partition("::")[0]]
        settings = mlx_settings(os.environ, self._withheld)
        return replace(
            benchmark.counted, id=name, commit=side.commit, conditions=settings, shared_code=tuple(shared)
        )

    def _withheld(self, value: str) -> str:
        """Return what tells a value from the other side's, and means nothing outside this run."""
        salted = f"{self._worker.invocation.scratch}{self._session.in_working_tree(value)}"
        return f"set (#{hashlib.sha256(os.fsencode(salted)).hexdigest()[:4]})"

    def _take_turns(self, benchmark: Benchmark, offer: Offer) -> None:
        workload = benchmark.workload
        reply: object = offer
        while not isinstance(command := self._worker.exchange(reply), RunTest):
            if isinstance(command, TakeTurn):
                refill_seconds = workload.time_round(1) if command.refill else None
                seconds = max(workload.time_round(command.calls), _LEAST_SECONDS)
                reply = Turn(seconds, refill_seconds, workload.rate_seconds)
            elif command == CHECK_STATE:
                reply = workload.watch_state()
            elif command == EXPLAIN:
                reply = offer.measured if benchmark.built_in else self._explained(benchmark, offer.measured)
            else:
                pytest.exit("the driver has gone")

    def _explained(self, benchmark: Benchmark, measured: Measurement) -> Measurement:
        is_slow = benchmark.workload.call_seconds >= SLOW_CALL_SECONDS
        functions = slowest_functions(benchmark.workload, 1 if is_slow else 2)
        profile = profile_lines(self._session, benchmark) if self._session.options.profile else None
        return replace(measured, functions=functions, profile=profile)


def _warmed_up(benchmark: Benchmark, rule: StoppingRule, known: Plan | None) -> Plan:
    """Warm up. Measure the memory too, unless that is known."""
    if known and known.call_seconds >= SLOW_CALL_SECONDS and not rule.min_warmup_seconds:
        return replace(known, warmup_seconds=0.0)  # the first call was its warm-up
    clear_caches()
    workload, memory = benchmark.workload, known.memory if known else benchmark.counted.memory
    plan = warm_up(workload, rule, memory)
    return warm_up(workload, rule) if not memory and workload.watch_state() else plan
