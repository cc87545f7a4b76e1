"""Adding the built-in suite to a run, as ordinary items whose ids are the same everywhere."""

import re
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_mlx.bench.start import benchmarking
from pytest_mlx.compat import reparse_id
from pytest_mlx.options import SUITE_ID, get_options, is_benchmark, is_built_in
from pytest_mlx.suite import bodies

# Away from the rootdir, pytest prints ids with a relative path in front.
_PASTED_ID = re.compile(rf"(?:\.\./)*{SUITE_ID}(?:::(.+))?", re.DOTALL)
_FLOOR_TEST = "test_best_bandwidth"


class SuiteCollection:
    def __init__(self, config: pytest.Config) -> None:
        session = benchmarking(config)
        self._options = options = get_options(config)
        self._may_be_empty = session.is_side  # the change may bring the first benchmark
        suite = bodies.Suite(session)
        pasted = [match[1] or "" for match in map(_PASTED_ID.fullmatch, config.args) if match]
        operators = options.operators or any(name.startswith("test_operator") for name in pasted)
        self._bodies: dict[str, Callable[[pytest.Item, Any], None]] = {
            f"test_{case.kind}[{case.name.replace(' ', '')}]": partial(suite.run_case, case)
            for case in bodies.cases(session.target, operators)
        }
        if suite.floors.best is not None:
            self._bodies[_FLOOR_TEST] = lambda item, benchmark: suite.check_best(benchmark)

        if not pasted and options.suite != "off":
            pasted = [""]  # the whole suite
        chosen = set()
        for wanted in pasted:
            found = {name for name in self._bodies if wanted in ("", name, name.partition("[")[0])}
            if not found:
                raise pytest.UsageError(f"not found: {SUITE_ID}::{wanted}; it has {', '.join(self._bodies)}")
            chosen |= found
        self._names = [name for name in self._bodies if name in chosen]
        if not self._names and config.getoption("mlx_min_efficiency") and options.min_efficiency:
            raise pytest.UsageError("--mlx-min-efficiency judges the built-in suite, which is off")
        if not self._names and config.getoption("mlx_operators"):
            raise pytest.UsageError("--mlx-operators adds to the built-in suite, which is off")
        self._user_args = [word for word in config.args if not _PASTED_ID.fullmatch(word)]
        if self._names and options.min_efficiency and suite.floors.peak is None and options.simulate is None:
            raise pytest.UsageError(
                "--mlx-min-efficiency needs a peak, and none is known for this device: "
                "add --mlx-peak-bandwidth=GBS"
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config, given = session.config, session.config.args
        config.args = [] if self._options.suite == "only" else self._user_args
        try:
            outcome = yield
        finally:
            config.args = given
        if not (session.testsfailed or self._may_be_empty or any(map(is_benchmark, session.items))):
            raise pytest.UsageError(
                "--mlx-bench would time nothing: no selected test uses mlx_benchmark, "
                "and the built-in suite is off or deselected"
            )
        return outcome

    # First, so that -k, -m and --deselect apply to these items too.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        # Made by hand rather than collected, which the project's naming options and --lf could prevent.
        module = pytest.Module.from_parent(session, path=Path(bodies.__file__), nodeid=SUITE_ID)
        module.name, module.obj = SUITE_ID, bodies
        self._module = module
        added: list[Any] = [self._item(name) for name in self._names]
        hooks = session.config.hook
        hooks.pytest_collectreport(report=pytest.CollectReport(SUITE_ID, "passed", None, added))
        for item in added:
            hooks.pytest_itemcollected(item=item)
        items[:0] = added

    # Another plugin may have shuffled them, and the floor's test must come after the kernels.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        ours = sorted(filter(is_built_in, session.items), key=lambda item: self._names.index(item.name))
        names = [item.name for item in ours]
        session.items[:] = [ours.pop(0) if is_built_in(item) else item for item in session.items]
        # A floor that was asked for holds for whichever kernels were selected.
        asked = self._options.min_efficiency and _FLOOR_TEST in self._bodies and _FLOOR_TEST not in names
        if asked and any(name.startswith("test_bandwidth[") for name in names):
            session.items.append(self._item(_FLOOR_TEST))

    def _item(self, name: str) -> pytest.Function:
        def built_in_benchmark(request: pytest.FixtureRequest, benchmark: Any) -> None:
            self._bodies[name](request.node, benchmark)

        item = pytest.Function.from_parent(self._module, name=name, callobj=built_in_benchmark)
        reparse_id(item)
        # The project's autouse fixtures could change the device, or need things that the suite does not have.
        item.fixturenames[:] = ["request", "benchmark"]
        item.add_marker("mlx_benchmark")
        return item
