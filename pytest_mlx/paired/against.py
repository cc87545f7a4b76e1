"""--mlx-against: the pairs run before the first test, and each benchmark then collects its findings."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.case import Case
from pytest_mlx.bench.environment import publishable
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.bench.vanished import is_of
from pytest_mlx.bench.workload_identity import shared_ids
from pytest_mlx.counting.work import Work
from pytest_mlx.options import is_benchmark, is_built_in
from pytest_mlx.paired.driver import Driver, Evidence, Limits
from pytest_mlx.paired.launch import OwnImports
from pytest_mlx.paired.messages import Side
from pytest_mlx.paired.process import SHARED_RESOURCE, SideError, scratch_folder
from pytest_mlx.paired.sides import Invocation, find_base, invocation_of, new_acceptances, requirements
from pytest_mlx.progress import in_terminal
from pytest_mlx.report.wording import accept_command
from pytest_mlx.repository import GitError
from pytest_mlx.results.measurement import to_results
from pytest_mlx.results.records import COMPARED, Against, Finding, Result

_NOTHING_TO_COMPARE = (
    "--mlx-against has nothing to compare: no selected test uses mlx_benchmark, and the built-in "
    "suite is the same code on both sides unless --mlx-against-python is given"
)


class PairedJudge:
    """Each side runs its own benchmarks. A new or edited one also runs, as it is now, on the base's code."""

    _own: Driver

    def __init__(self, session: Benchmarking) -> None:
        self._session, self._options, self._recorder = session, session.options, session.recorder
        self._repository = session.recorder.repository
        self._base = find_base(self._options, self._repository)
        self._acceptances = list(new_acceptances(self._options.history, self._repository, self._base))
        self._progress = in_terminal(session.config)
        self._tests: set[str] = set()  # those that the pairs have run
        self._lent: Driver | None = None
        session.known_work = self._known_work

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        items = [item for item in session.items if is_benchmark(item) and self._is_paired(item)]
        if session.testsfailed and not session.config.getoption("continue_on_collection_errors"):
            return (yield)
        if not items:
            if self._options.suite == "only":
                raise pytest.UsageError(_NOTHING_TO_COMPARE)
            # One workflow serves every project, also one that has no benchmark of its own yet.
            self._recorder.warn(_NOTHING_TO_COMPARE)
        try:
            with scratch_folder() as scratch:
                self._run_pairs(items, scratch)
        except (SideError, GitError, OSError) as error:
            raise pytest.UsageError(f"--mlx-against: {error}") from None
        return (yield)

    def __call__(self, benchmark: Benchmark) -> list[Result]:
        if not self._is_paired(benchmark.item):
            return self._session.default_judge(benchmark)
        if benchmark.item.nodeid not in self._tests:
            pytest.fail(
                "cannot be compared: a test must ask for mlx_benchmark by argument or marker", pytrace=False
            )
        self._check_install()
        driver, evidence = self._standing(benchmark.counted.id, benchmark.item.nodeid)
        if evidence.gap or self._accepted(evidence.id):
            results = self._uncompared(benchmark, driver, evidence)
        else:
            results = driver.results(evidence, self._shrinking(driver, evidence))
        results = list(map(self._excused, results))
        if not self._options.save:
            return results
        # A saved run is measured like the others, and hands on what they need.
        rows = zip(self._session.default_judge(benchmark), results, strict=True)
        return [replace(saved, findings=paired.findings, against=paired.against) for saved, paired in rows]

    def _uncompared(self, benchmark: Benchmark, driver: Driver, evidence: Evidence) -> list[Result]:
        gap = None if self._accepted(evidence.id) else evidence.gap
        if gap and gap.status == "cannot_run":
            self._report_unfinished(driver, evidence, *gap.details)
        own = self._own.evidence(evidence.id, evidence.test).gap
        gaps = dict.fromkeys([gap, own] if own and own.metric == "gate" else [gap]) if gap else ()
        now = benchmark.measure()
        collected = driver.collected.get(driver.base)
        against = Against(self._base.commit, collected.versions if collected else {}, self._base.python)
        return [replace(row, against=against) for row in to_results(now, [*driver.judge([now], []), *gaps])]

    def _excused(self, result: Result) -> Result:
        """Make an accepted benchmark or rate new."""
        if not (reason := self._accepted(result.id)):
            return result
        findings = [
            Finding(one.metric, "new", name=one.name) for one in result.findings if one.metric in COMPARED
        ]
        return replace(result, findings=(*findings, Finding("note", "accepted", details=(reason,))))

    def _report_unfinished(self, driver: Driver, evidence: Evidence, side: str, error: str) -> None:
        """Fail the test if a side could not measure it with a benchmark of its own."""
        if driver.base.borrowed and side == driver.base.name and not evidence.now:
            self._recorder.warn(
                f"a new benchmark cannot run on {side}: {error}. "
                "If it lacks a file that belongs to the benchmarks, name that with --mlx-against-helpers."
            )
            return
        output = (
            evidence.output or "A test must ask for mlx_benchmark by argument or marker, and keep its names."
        )
        pytest.fail(
            f"cannot be compared: {side} did not finish this benchmark: {error}\n\n{output}\n\n"
            "Each side runs only the tests with benchmarks, and the base has only the files that git tracks. "
            f"If it needs other packages or its own build, see --mlx-against-python. {SHARED_RESOURCE}\n"
            f"To pass without a comparison: {accept_command(evidence.id)}",
            pytrace=False,
        )

    def _standing(self, benchmark: str, test: str) -> tuple[Driver, Evidence]:
        """Return the comparison that counts: the borrowed benchmark's, if the base's own was not enough."""
        own = self._own.evidence(benchmark, test)
        if not (self._lent and self._needs_lending(own)):
            return self._own, own
        lent = self._lent.evidence(benchmark, test)
        shows_more = not lent.gap and (not lent.base[0].shared_code or self._lent.has_regression(lent))
        return (self._lent, lent) if own.gap or shows_more else (self._own, own)

    def _needs_lending(self, own: Evidence) -> bool:
        if self._accepted(own.id):
            return False
        if own.gap:
            return own.gap.status in ("absent", "base_skipped", "workload")
        now, base = own.now[0], own.base[0]
        is_other = self._own.is_edited(base, now) or not now.rates.keys() <= base.rates.keys()
        return is_other and not self._own.has_regression(own)

    def _shrinking(self, driver: Driver, evidence: Evidence) -> Iterator[Finding]:
        """On the base's library, two versions of a benchmark show whether an edit has made it smaller."""
        own = self._own.first[self._own.base].get(evidence.id)
        if own and driver is self._lent:
            edited, original = (
                replace(one, samples=(), shared_code=()) for one in (evidence.base[0], own.measured)
            )
            if any(
                one.metric == "work" and one.status == "less" for one in driver.judge([edited], [original])
            ):
                yield Finding("gate", "shrunk")

    def _known_work(self, case: Case) -> Work | None:
        """Spare this process a count that the change's worker has made. A saved run makes its own."""
        if case.item.nodeid not in self._tests or self._options.save or self._accepted(case.id):
            return None
        evidence = self._standing(case.id, case.item.nodeid)[1]
        return None if evidence.gap else evidence.now[0].work

    def _check_install(self) -> None:
        if stale := self._imports.stale():
            message = (
                f"{stale} differs from the working tree's. The comparison used the working tree, "
                "but the tests themselves ran this copy: install the project again, or editable"
            )
            if self._options.save:
                pytest.fail(f"not saved: {message}", pytrace=False)
            self._recorder.warn(message)

    def _is_paired(self, item: pytest.Item) -> bool:
        return self._base.python is not None or not is_built_in(item)

    def _accepted(self, benchmark: str) -> str:
        """Return the reason of the change's acceptance that covers it; "" if there is none."""
        return "; ".join(
            acceptance.reason for acceptance in self._acceptances if acceptance.covers(benchmark)
        )

    def _run_pairs(self, items: list[pytest.Item], scratch: Path) -> None:
        options, session, base, root = self._options, self._session, self._base, self._repository.root
        ids, tests = shared_ids(items, {})
        self._tests = set(tests)
        invocation = invocation_of(session.config, items, root, scratch, session.target.name)
        invocation = replace(invocation, ids=ids, hardware={None: session.hardware})
        change = Side("the change", root)
        if commit := base.commit:
            base = replace(base, tree=scratch / "base" / root.name)
            self._repository.check_out(commit, base.tree)
            changed = self._repository.changed(commit)
            invocation = replace(invocation, optional=tuple(_other_files(invocation, base, changed)))
            change = replace(change, helpers=invocation.edited_helpers(commit))
            if not base.python:
                self._recorder.add_findings(self._what_is_shared(base, changed))
        self._imports = OwnImports(**invocation.imports(change))

        limits = Limits(
            options.against_time,
            timed=session.timing,
            by_call=session.timing and options.against_turns == "call",
            profile=options.profile,
            held_bytes=mx.get_active_memory() + mx.get_cache_memory(),
            fail_on=options.fail_on,
            is_judged=lambda benchmark: not self._accepted(benchmark),
        )
        own = self._own = Driver(base, change, invocation, limits, self._progress)
        shared = [
            test
            for test, item in tests.items()
            if is_built_in(item) or invocation.place(item.path, base).exists()
        ]
        lacking = set(tests)
        if shared or invocation.optional:
            self._progress.say(f"mlx: measuring the change and {base.name}")
            own.run(shared)
            self._note_losses(own)
            lacking -= set(own.collected[base].tests)
        lacking |= {evidence.test for evidence in own.benchmarks.values() if self._needs_lending(evidence)}
        lent = [test for test, item in tests.items() if test in lacking and not is_built_in(item)]
        if commit and lent:
            base = invocation.with_benchmarks(replace(base, tree=scratch / "lent" / root.name))
            limits = replace(
                limits,
                is_judged=lambda name: (
                    name not in own.benchmarks or self._needs_lending(own.benchmarks[name])
                ),
            )
            self._lent = Driver(base, change, invocation, limits, self._progress)
            self._lent.seconds_left, self._lent.originals = own.seconds_left, own.originals
            self._progress.say(
                f"mlx: measuring the change's new and edited benchmarks on it and on {base.name}"
            )
            self._lent.run(lent)

    def _what_is_shared(self, base: Side, changed: list[Path]) -> Iterator[Finding]:
        """Yield a note if the sides have the same code, or the same packages but ask for others."""
        root = self._repository.root
        files = [str(file) for file in changed if requirements(base.tree / file) != requirements(root / file)]
        if files:
            yield Finding("note", "same_packages", details=tuple(files))
        if self._tests and self._repository.is_at(str(base.commit)):
            yield Finding("note", "no_change")

    def _note_losses(self, own: Driver) -> None:
        """Name what the base measures and the change does not."""
        base, change = own.collected[own.base], own.collected[own.change]
        dropped = [test for test in base.tests if test not in change.tests]
        dropped += (
            base.errors.keys() - change.errors.keys() - {test.partition("::")[0] for test in change.tests}
        )
        findings = [
            Finding("gate", "deselected", name=test)
            for test in base.selected
            if test in change.tests and test not in change.selected
        ]
        for name in own.first[own.base].keys() - own.first[own.change].keys():
            test = next(test for test in base.tests if is_of(test, name))
            if skipped := own.skips.get((own.change, test)):
                findings.append(
                    Finding("gate", "skipped", name=name, details=(publishable(skipped, own.change.tree),))
                )
            elif not own.ending(own.change, test):
                dropped.append(name)
        for evidence in own.benchmarks.values():
            if evidence.now:
                dropped += [
                    f"{evidence.id}::{name}"
                    for name in evidence.base[0].rates.keys() - evidence.now[0].rates.keys()
                ]
        findings += self._session.unmeasured.skipped(dropped)
        self._recorder.add_vanished(set(dropped) - {finding.name for finding in findings})
        self._recorder.add_findings(sorted(findings, key=lambda finding: finding.name))


def _other_files(invocation: Invocation, base: Side, changed: list[Path]) -> Iterator[Path]:
    """Yield the changed files in which the base may have benchmarks, and this run has none."""
    for name in changed:
        file, old = invocation.working_tree / name, base.tree / name
        is_test = (
            file.suffix == ".py" and file.name != "conftest.py" and file.is_relative_to(invocation.rootdir)
        )
        if (
            is_test
            and file not in (invocation.files or ())
            and old.is_file()
            and b"mlx_benchmark" in old.read_bytes()
        ):
            yield file
