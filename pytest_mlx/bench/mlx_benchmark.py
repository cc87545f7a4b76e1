"""The object that the mlx_benchmark fixture returns."""

import collections
import contextlib
import gc
import re
import sys
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, ParamSpec, TypeVar, Unpack, cast, overload

import pytest

from pytest_mlx.bench import misuse
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.benchmark_options import GivenOptions, from_markers
from pytest_mlx.bench.case import Case
from pytest_mlx.bench.measure import measure
from pytest_mlx.bench.outputs import agreement, first_output
from pytest_mlx.bench.recorder import READS_TIMINGS
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.bench.workload_identity import identify, own_code
from pytest_mlx.compat import pytest_benchmark, skip_at_test
from pytest_mlx.counting.advice import with_unread_state
from pytest_mlx.counting.count import LOOP_WAITS, count_first_call, count_workload
from pytest_mlx.counting.snapshot import Snapshot
from pytest_mlx.judge.limits import memory_limit
from pytest_mlx.judge.work import weights_for
from pytest_mlx.measure import comparison
from pytest_mlx.measure.bandwidth import cache_flusher
from pytest_mlx.measure.comparison import Comparison
from pytest_mlx.measure.device import CannotMeasureError, measuring_on
from pytest_mlx.measure.memory import clear_caches, measure_memory, peak_of
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.workload import RateError, Workload
from pytest_mlx.profiling.run import find_unread_state
from pytest_mlx.progress import in_terminal
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.wording import describe, worded
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.outputs import UNCHECKED
from pytest_mlx.results.records import Finding, Result

P = ParamSpec("P")
T = TypeVar("T")
_QUEUED_ROUND_SECONDS = 0.05
_LONG_CALL_SECONDS = 0.05  # by the count's estimate, which is the same on every machine
_TIMED_FIELDS = re.compile(r"seconds|per_second|samples|spread|gbs|gflops|efficiency|speedup|^bound$")


class MLXBenchmark:
    """Call it with a function and its arguments."""

    def __init__(self, case: Case, benchmark: Any, session: Benchmarking) -> None:
        self._case, self._item, self._benchmark, self._session = case, case.item, benchmark, session
        self._result: Result | None = None
        self._parts: dict[str, MLXBenchmark] = {}  # named ones and subtests, by id
        self._subtests = collections.Counter[str]()
        self._unapplied: set[str] = set()  # options from configure() that no benchmark has had yet
        with _naming_bad_options():
            self._options = from_markers(case.item)

    def named(self, name: str) -> "MLXBenchmark":
        """A further benchmark of this test, with the id `TEST::name`. It starts with the markers' options."""
        __tracebackhide__ = True
        if not isinstance(name, str) or not name.strip():
            pytest.fail(f'mlx_benchmark.named() needs a name such as "decode", not {name!r:.40}', False)
        return self._part(self._case.named(name.strip()))

    def configure(self, **options: Unpack[GivenOptions]) -> None:
        """The marker's options, for values that are known only at run time."""
        if self._result:
            pytest.fail("mlx_benchmark.configure() must come before the benchmark", pytrace=False)
        with _naming_bad_options():
            self._options = self._options.updated(options)
        self._unapplied.update(options)

    @property
    def result(self) -> Result:
        """The figures. In a run that times nothing, reading them skips the test."""
        __tracebackhide__ = True
        if not self._session.measuring:
            _skip_untimed()
        if self._result is None:
            pytest.fail("mlx_benchmark.result: nothing has been measured yet", pytrace=False)
        return self._result if self._session.timing else _UntimedResult(**vars(self._result))

    @overload
    def __call__(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__(
        self, fn: Callable[P, Iterator[T] | AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload  # setup may supply the arguments; mypy does match this, and its twin for compare
    def __call__(self, fn: Callable[..., object], /) -> Any: ...  # type: ignore[overload-cannot-match]

    def __call__(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        """Time fn(*args, **kwargs), and return what its first call returned, evaluated."""
        __tracebackhide__ = True
        with self._running([fn], args, kwargs) as [workload]:
            if not self._session.measuring:
                return self._run_once(workload)
            benchmark = self._first_call(workload, self._session.wanted_output(self._case))
            with self._undisturbed():
                self._measure(replace(benchmark, counted=self._count(benchmark)))
            return benchmark.first.output

    @overload
    def compare(
        self,
        baseline: Callable[P, object],
        candidate: Callable[..., object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Comparison: ...
    @overload
    def compare(self, baseline: Callable[..., object], candidate: Callable[..., object], /) -> Comparison: ...  # type: ignore[overload-cannot-match]

    def compare(
        self, baseline: Callable[..., object], candidate: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> Comparison:
        """How many times as fast `candidate` is. Both get the arguments; `result` is the candidate's."""
        __tracebackhide__ = True
        session, speedup = self._session, None
        with self._running([baseline, candidate], args, kwargs) as [old, new]:
            is_checked = self._options.output_tolerance != UNCHECKED and not session.is_side
            seeds, same_seeds = Snapshot([]), Snapshot([])
            expected = self._first_call(old, "" if is_checked else None)
            seeds.restore()
            found = self._first_call(new, "" if is_checked else session.wanted_output(self._case))
            findings = []
            if found.counted.output and expected.counted.output:
                findings = [agreement(old, new, expected.counted.output, found.counted.output, same_seeds)]
            failure = worded(Result("", None, findings=tuple(findings))).failure
            if session.measuring:
                with self._undisturbed():
                    counted = self._count(found)  # now, while its state is the same in every run
                    if found.rule and not failure:
                        old.long = new.long
                        clear_caches()
                        counted = replace(counted, memory=measure_memory(new))  # likewise
                        speedup, old_peak = comparison.compare(old, new, found.rule, counted.memory)
                        self._warn(misuse.unseen_work(expected, old_peak, "the baseline"))
                    self._measure(replace(found, counted=counted, comparison=speedup), findings)
            elif failure:
                session.recorder.fail_later(self._item, self._case.id, failure)
            elif self._options.max_memory is not None:
                self._run_once(new)
        return speedup or cast(Comparison, _UntimedComparison())

    def _part(self, case: Case) -> "MLXBenchmark":
        if case.id not in self._parts:
            fixture = pytest_benchmark.further_fixture(self._benchmark, case.id.removeprefix(self._case.id))
            self._parts[case.id] = MLXBenchmark(case, fixture, self._session)
        return self._parts[case.id]

    @contextlib.contextmanager
    def _subtest(self, parameters: Mapping[str, object]) -> Iterator["MLXBenchmark"]:
        """It starts with the options set so far. Like a test, it leaves no result if it raises."""
        case = self._case.subtest(parameters, self._session.in_working_tree)
        self._subtests[case.id] += 1
        part = self._part(case if (count := self._subtests[case.id]) == 1 else case.repeated(count))
        part._options, part._unapplied = self._options, self._unapplied.copy()
        try:
            yield part
        except BaseException:
            self._session.recorder.drop(self._item, part._case.id)
            raise

    @contextlib.contextmanager
    def _running(
        self, functions: list[Callable[..., object]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[list[Workload]]:
        """Set the device up for measuring, and yield each function's workload. The last has the rates."""
        __tracebackhide__ = True
        pytest_benchmark.claim(self._benchmark)
        options, estimator = self._options, self._session.estimator
        self._unapplied.clear()
        with _naming_bad_options():
            options.check_consistent()
            for fn in functions:
                if not callable(fn):
                    raise ValueError(f"needs a function, such as `lambda: a @ b`, not a {type(fn).__name__}")
        self._target = target = self._session.current_target()
        progress = in_terminal(self._item.config, f"{one_line(self._case.id)}: ")
        progress.note("first call")
        estimating = estimator.benchmark() if estimator else contextlib.nullcontext()
        try:
            with estimating, measuring_on(target), _naming_bad_options(RateError):
                flush = cache_flusher(target) if options.cold and self._session.timing else None
                workloads = [
                    Workload(fn, args, kwargs, setup=options.setup, flush=flush, pipelined=options.pipelined)
                    for fn in functions
                ]
                workloads[-1].rates = options.rates
                for workload in workloads:
                    workload.on_round = progress.note
                    if not estimator:
                        workload.check_room = target.check_room
                self._session.before_first_call()
                yield workloads
        except CannotMeasureError as error:
            pytest.skip(f"cannot measure: {error}")
        if self._session.measuring and self._item.config.get_verbosity() > 0:
            progress.say_totals()

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Coverage's tracer would be timed with the code. It has seen the first call."""
        self._session.room_check.close()
        tracer, collecting = sys.gettrace(), gc.isenabled()
        sys.settrace(None)
        if pytest_benchmark.limits(self._benchmark).disable_gc:
            gc.disable()
        try:
            yield
        finally:
            sys.settrace(tracer)
            if collecting:
                gc.enable()

    def _count(self, benchmark: Benchmark) -> Measurement:
        counted, workload, work = benchmark.counted, benchmark.workload, self._session.known_work(self._case)
        if not work:
            if self._session.estimator:
                counted = self._session.estimator.measure(counted, workload)
            work = counted.work or count_workload(workload)
            # One graph cannot tell such state from a cache, and a loop is too dear to call twice more.
            if workload.has_state and work.knows("bytes") and not work.waits:
                work = with_unread_state(work, find_unread_state(workload, whole_lines=True))
        seconds = weights_for(counted.device, self._session.hardware).of_work(work)
        workload.long = work.waits >= LOOP_WAITS or seconds >= _LONG_CALL_SECONDS
        if work.weights and work.knows("bytes"):
            workload.counted_peaks = work.peaks
        return replace(counted, work=work)

    def _rule(self) -> StoppingRule:
        min_time, max_time, min_rounds, _ = pytest_benchmark.limits(self._benchmark)
        usual = _QUEUED_ROUND_SECONDS if self._options.pipelined else StoppingRule.round_seconds
        return StoppingRule(
            max_seconds=max_time,
            min_rounds=min_rounds,
            round_seconds=max(min_time, usual),
            min_warmup_seconds=self._options.warmup,
        )

    def _run_once(self, workload: Workload) -> object:
        workload.prepare_first()
        if self._options.max_memory is None:
            return workload.run_first().output
        clear_caches()
        peak, first = peak_of(workload, workload.run_first)
        if peak > self._options.max_memory:  # a timed run does not count what only a first call needs
            workload.prepare()
            peak, _ = peak_of(workload, lambda: workload.run(1))
        for finding in memory_limit(peak, 0, self._options.max_memory):
            self._session.recorder.fail_later(self._item, self._case.id, describe(finding))
        return first.output

    def _first_call(self, workload: Workload, wanted: str | None) -> Benchmark:
        """`wanted` is as the session's wanted_output gives it."""
        options, session, target = self._options, self._session, self._target
        workload.prepare_first()
        identity = identify(self._case.parameters, options, workload.arguments, session.in_working_tree)
        output = None
        # Even one that is unchecked here is read, since the other side of a paired run may check it.
        if wanted is not None and not session.estimator:
            first, work, output = first_output(workload, options.output_tolerance, wanted)
        else:
            first, work = count_first_call(workload)
        counted = session.measurement(self._case.id, target, first, identity)
        counted = replace(
            counted,
            first_work=work,
            output=output,
            code=own_code(self._item),
            rate_unit="tokens" if options.tokens else None,
        )
        return Benchmark(
            counted=counted if options.tolerance is None else replace(counted, tolerance=options.tolerance),
            item=self._item,
            fixture=self._benchmark,
            target=target,
            workload=workload,
            first=first,
            options=options,
            rule=self._rule() if session.timing else None,
            peak=session.peak(target),
            case=self._case,
        )

    def _measure(self, benchmark: Benchmark, findings: Sequence[Finding] = ()) -> None:
        self._result = measure(self._session, benchmark, findings)
        if self._session.is_side:  # the user's own process warns, and the checks may take calls
            return
        for message in misuse.warnings_for(benchmark, self._result):
            self._warn(message)
        # Not a test's warning: the flags may be meant for the project's other benchmarks.
        for name in pytest_benchmark.ignored_options(self._benchmark):
            self._session.recorder.warn(
                f"--benchmark-{name}, as a flag or in the marker, has no effect on mlx_benchmark, "
                "which has a timing loop and options of its own"
            )

    def _warn_of_unapplied_options(self) -> None:
        for part in self._parts.values():
            if self._unapplied and part._case.test != self._case.test:
                self._warn(
                    f"configure({', '.join(sorted(self._unapplied))}) had no effect, since a named benchmark "
                    "starts with only the marker's options: call configure() on what named() returns"
                )
                self._unapplied.clear()
            part._warn_of_unapplied_options()

    def _warn(self, message: str | None) -> None:
        if message:
            path, line, _ = self._item.reportinfo()
            name = one_line(self._case.id.removeprefix(self._item.nodeid))
            warnings.warn_explicit(
                pytest.PytestWarning(f"mlx_benchmark{name}: {message}"), None, str(path), (line or 0) + 1
            )


class _UntimedResult(Result):
    def __getattribute__(self, name: str) -> Any:
        __tracebackhide__ = True
        return _skip_untimed() if _TIMED_FIELDS.search(name) else super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"Result(id={self.id!r}, counted only)"


class _UntimedComparison:
    @property
    def speedup(self) -> NoReturn:
        __tracebackhide__ = True
        _skip_untimed()

    low = high = speedup


def _skip_untimed() -> NoReturn:
    __tracebackhide__ = True
    skip_at_test(f"{READS_TIMINGS}, which need --mlx-bench without --mlx-count-only")


@contextlib.contextmanager
def _naming_bad_options(kind: type[ValueError] = ValueError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise pytest.fail.Exception(f"mlx_benchmark: {error}", pytrace=False) from None
