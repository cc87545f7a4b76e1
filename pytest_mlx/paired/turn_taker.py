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

from pytest_mlx import measure
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.environment import loaded_files, mlx_settings
from pytest_mlx.bench.measure import profile_lines
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.memory import clear_caches
from pytest_mlx.measure.timing import Plan, warm_up
from pytest_mlx.paired.messages import (
    CHECK_STATE,
    EXPLAIN,
    SLOW_CALL_SECONDS,
    Offer,
    Room,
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
        self._session, self._worker, self._side = session, worker, worker.job.side
        self.calls = CallWatch()
        session.known_work, session.wanted_output = self._known_work, self._wanted_output
        session.in_working_tree = lambda text: text.replace(
            str(self._side.tree), str(worker.job.working_tree)
        )

    def __call__(self, benchmark: Benchmark) -> list[Result]:
        command, workload = self._worker.command, benchmark.workload
        measured = self._described(benchmark)
        known = command.known.get(measured.id)
        workload.long = command.long.get(measured.id, workload.long)
        if known and (measured.id in command.unwanted or not benchmark.rule):
            plan, memory = known.plan, known.measured.memory
        elif benchmark.rule:
            plan = self._warmed_up(benchmark, known.plan if known else None)
            memory = plan.memory
        else:
            plan, memory = None, benchmark.measure().memory
        measured = replace(measured, memory=memory, warmup_seconds=plan.warmup_seconds if plan else None)

        samples: tuple[float, ...] = ()
        if measured.id not in command.unwanted:
            # What an earlier process has measured is no further evidence.
            news = replace(measured, work=None, memory=None) if known else measured
            max_seconds = benchmark.rule.max_seconds if benchmark.rule else 0
            samples = self._take_turns(
                benchmark, Offer(self.room(), news, plan, workload.batchable, max_seconds, workload.long)
            )
        if plan and not samples:  # the test may read its result
            samples = (max(plan.call_seconds, _LEAST_SECONDS),)
        self.watch()
        return to_results(replace(measured, samples=samples))

    def watch(self) -> None:
        if self._side.borrowed and not self._worker.command.known:
            self.calls.start()

    def room(self) -> Room:
        target, cached = self._session.current_target(), mx.get_cache_memory()
        # Its cache stays full while the other side takes its turn.
        held, free = mx.get_active_memory() + cached, target.free_bytes() - cached
        return Room(held, free, free_counts_others=not target.hardware.max_working_set_gb)

    def _known_work(self, benchmark: str, item: pytest.Item) -> Work | None:
        known = self._worker.command.known.get(self._id(benchmark, item))
        return known.measured.work if known else None

    def _wanted_output(self, benchmark: str, item: pytest.Item) -> str | None:
        """A side's first process reads the output, and a later one only if it differs."""
        command, name = self._worker.command, self._id(benchmark, item)
        return command.locate.get(name, None if name in command.known else "")

    def _id(self, benchmark: str, item: pytest.Item) -> str:
        """Return a benchmark's id as it is in the working tree."""
        return self._worker.command.test + benchmark.removeprefix(item.nodeid)

    def _described(self, benchmark: Benchmark) -> Measurement:
        side, benchmark_id = self._side, self._id(benchmark.counted.id, benchmark.item)
        files = self.calls.stop()
        shared = [name for name in side.helpers if str(side.tree / name) in (files or loaded_files())]
        own = (
            Path(file).relative_to(side.tree) for file in files or () if Path(file).is_relative_to(side.tree)
        )
        if files and not shared and all(is_within(file, side.borrowed) for file in own):
            shared = [benchmark_id.partition("::")[0]]
        settings = mlx_settings(os.environ, self._withheld)
        return replace(
            benchmark.counted,
            id=benchmark_id,
            commit=side.commit,
            conditions=settings,
            shared_code=tuple(shared),
        )

    def _withheld(self, value: str) -> str:
        """Return what tells a value from the other side's, and means nothing outside this run."""
        salted = f"{self._worker.job.scratch.parent}{self._session.in_working_tree(value)}"
        return f"set (#{hashlib.sha256(os.fsencode(salted)).hexdigest()[:4]})"

    def _warmed_up(self, benchmark: Benchmark, known: Plan | None) -> Plan:
        """Warm up. Measure the memory too, unless that is known."""
        workload, rule = benchmark.workload, benchmark.rule
        assert rule is not None
        if known and known.call_seconds >= SLOW_CALL_SECONDS and not rule.min_warmup_seconds:
            return replace(known, warmup_seconds=0.0)  # the first call was its warm-up
        clear_caches()
        if memory := known.memory if known else benchmark.counted.memory:
            return warm_up(workload, rule, memory)
        plan = warm_up(workload, rule)
        return warm_up(workload, rule) if workload.watch_state() else plan

    def _take_turns(self, benchmark: Benchmark, offer: Offer) -> tuple[float, ...]:
        workload, samples = benchmark.workload, list[float]()
        reply: object = offer
        while True:
            command = self._worker.exchange(reply)
            if isinstance(command, TakeTurn):
                refill_seconds = workload.time_round(1) if command.refill else None
                samples.append(max(workload.time_round(command.calls), _LEAST_SECONDS))
                reply = Turn(samples[-1], refill_seconds, workload.rate_seconds)
            elif command == CHECK_STATE:
                reply = workload.watch_state()
            elif command == EXPLAIN:
                reply = offer.measured if benchmark.built_in else self._explained(benchmark, offer.measured)
            elif command is None:
                pytest.exit("the driver has gone")
            else:
                return tuple(samples)

    def _explained(self, benchmark: Benchmark, measured: Measurement) -> Measurement:
        is_slow = benchmark.workload.call_seconds >= SLOW_CALL_SECONDS
        measured = replace(measured, functions=slowest_functions(benchmark.workload, 1 if is_slow else 2))
        if self._session.options.profile:
            return replace(measured, profile=profile_lines(self._session, benchmark))
        return measured


class CallWatch:
    """A profile function that notes which files run in a benchmark that a commit has borrowed."""

    def __init__(self) -> None:
        self._files: set[str] | None = None

    def start(self) -> None:
        if sys.getprofile() is None:
            self._files = set()
            threading.setprofile(self._see)
            sys.setprofile(self._see)

    def stop(self) -> set[str] | None:
        """Return the files; None if it has not watched."""
        files, self._files = self._files, None
        if files is not None:
            threading.setprofile(None)
            sys.setprofile(None)
        return files

    def _see(self, frame: FrameType, event: str, _: object) -> None:
        if self._files is None:  # in a thread that outlives the watch
            sys.setprofile(None)
        elif event == "call" and frame.f_code.co_filename not in self._files and _is_timed(frame):
            self._files.add(frame.f_code.co_filename)


def _is_timed(frame: FrameType | None) -> bool:
    """Tell the benchmark's calls from those that build its inputs. Another thread's may be either."""
    while frame and not frame.f_code.co_filename.startswith(tuple(measure.__path__)):
        frame = frame.f_back
    return frame is not None or threading.current_thread() is not threading.main_thread()
