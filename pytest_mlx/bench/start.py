"""Checking a run before it measures anything, and registering the plugins that it needs."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from pytest_mlx.compat import find_setup, pytest_benchmark
from pytest_mlx.files import check_writable_file, check_writable_folder
from pytest_mlx.hardware.machines import read_machine
from pytest_mlx.machine import mlx_problem
from pytest_mlx.machine.current import (
    benchmark_device,
    check_no_conflict,
    chip_table,
    estimate_for,
    real_machine,
)
from pytest_mlx.options import ESTIMATOR_PLUGIN, WORKER_PLUGIN, Options, Setting, get_options

if TYPE_CHECKING:
    from pytest_mlx.bench.benchmark import Judge
    from pytest_mlx.bench.recorder import Recorder
    from pytest_mlx.bench.session import Benchmarking

_PATH_FLAGS = (
    "--mlx-history",
    "--mlx-json",
    "--mlx-markdown",
    "--mlx-html",
    "--mlx-simulate",
    "--mlx-estimate",
)
_RECORDER: pytest.StashKey[Recorder] = pytest.StashKey()
_BENCHMARKING: pytest.StashKey[Benchmarking] = pytest.StashKey()


def start(config: pytest.Config, make_judge: Callable[[Benchmarking], Judge]) -> None:
    """Check a run that has one of our flags."""
    options = get_options(config)
    check_no_conflict()
    _check_rootdir(config)
    _check_flags(config, options)
    if options.bench:
        session = benchmarking(config)
        session.judge = make_judge(session)
    elif options.device != "auto" and not mlx_problem(real_machine(config)):
        benchmarking(config)  # it sets the default device
    if writes_files(config):
        _check_paths(options, saving=options.save and is_measuring(config) and not options.only_selects)
        if options.json or options.markdown or options.html:
            recorder(config)


def start_estimating(config: pytest.Config, setting: Setting) -> None:
    """Call it before any conftest.py is imported."""
    if problem := mlx_problem(real_machine(config)):
        raise pytest.UsageError(problem)
    from pytest_mlx.bench.estimator import Estimator

    try:
        machine = read_machine(setting.text.strip(), setting.folder, chip_table(config))
        estimator = Estimator(machine)
    except ValueError as error:
        raise pytest.UsageError(f"{setting.source}: {error}") from None
    estimate_for(config, machine.hardware)
    config.pluginmanager.register(estimator, ESTIMATOR_PLUGIN)
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(estimator.active())


def is_timing(config: pytest.Config) -> bool:
    asked = get_options(config).bench or any(
        config.getoption(name, False) for name in ("benchmark_only", "benchmark_enable")
    )
    return asked and not get_options(config).count_only and pytest_benchmark.why_off(config) is None


def is_measuring(config: pytest.Config) -> bool:
    """Return whether benchmarks leave results: timed ones, or counted ones under --mlx-count-only."""
    return get_options(config).count_only or is_timing(config)


def writes_files(config: pytest.Config) -> bool:
    """Not a worker, nor any rank of a distributed job but the first, nor a run that runs no test."""
    worker = hasattr(config, "workerinput") or config.pluginmanager.has_plugin(WORKER_PLUGIN)
    helper = worker or os.environ.get("MLX_RANK", "").strip() not in ("", "0")
    dry = ("collectonly", "setupplan", "setuponly", "showfixtures", "show_fixtures_per_test")
    return not helper and not any(config.getoption(name, False) for name in dry)


def recorder(config: pytest.Config) -> Recorder:
    if _RECORDER not in config.stash:
        from pytest_mlx.bench.recorder import Recorder

        config.stash[_RECORDER] = Recorder(config, is_measuring(config), writing=writes_files(config))
        config.pluginmanager.register(config.stash[_RECORDER], "mlx-recorder")
    return config.stash[_RECORDER]


def benchmarking(config: pytest.Config) -> Benchmarking:
    if _BENCHMARKING not in config.stash:
        # MLX is imported here only once a child process has shown that it starts.
        if problem := mlx_problem(real_machine(config)):
            raise pytest.UsageError(problem)
        needs_device = is_measuring(config) or get_options(config).device != "auto"
        device = benchmark_device(config) if needs_device else None
        from pytest_mlx.bench.session import Benchmarking

        session = Benchmarking(config, recorder(config), device, is_timing(config))
        config.stash[_BENCHMARKING] = session
        config.pluginmanager.register(session, "mlx-benchmarking")
    return config.stash[_BENCHMARKING]


def _check_flags(config: pytest.Config, options: Options) -> None:
    """Refuse flags that contradict each other, or would do nothing."""
    if options.estimate and options.cpu_named:
        raise pytest.UsageError("--mlx-estimate is of a GPU, so it cannot be used with --mlx-device=cpu")
    if options.bench and not options.count_only and (cause := pytest_benchmark.why_off(config)):
        raise pytest.UsageError(f"--mlx-bench would time nothing, because {cause}")
    if options.count_only and config.getoption("forked", False):
        raise pytest.UsageError("--forked runs each test in a process whose results are lost: remove it")
    if options.bench and (options.against or options.against_python):
        if options.only_selects:
            raise pytest.UsageError(
                "--mlx-against cannot be used with --mlx-simulate, which gives no verdicts"
            )
        if config.getoption("dist", "no") != "no":
            raise pytest.UsageError(
                "--mlx-against runs its own processes, and cannot use xdist's: add `-n 0`"
            )
    # In the ini file, these apply only to the runs that can use them.
    for flag in ("--mlx-against", "--mlx-against-python", "--mlx-operators", "--mlx-save"):
        # A run that pytest-benchmark's own flags time can be saved too.
        if config.getoption(flag) and not (is_measuring(config) if flag == "--mlx-save" else options.bench):
            raise pytest.UsageError(f"{flag} needs --mlx-bench: without it nothing is measured")
    if config.getoption("mlx_profile") and not (is_timing(config) or options.estimate):
        raise pytest.UsageError("--mlx-profile needs --mlx-estimate, or --mlx-bench without --mlx-count-only")


def _check_paths(options: Options, saving: bool) -> None:
    paths = {"json": options.json, "markdown": options.markdown, "html": options.html}
    named = {name: path for name, path in paths.items() if path}
    if len({path.resolve() for path in named.values()}) < len(named):
        raise pytest.UsageError(f"{' and '.join(f'--mlx-{name}' for name in named)} need a file each")
    if options.history.is_file():
        raise pytest.UsageError(f"--mlx-history: {options.history} is not a folder")
    for name, path in (named | ({"history": options.history} if saving else {})).items():
        try:
            (check_writable_folder if name == "history" else check_writable_file)(path)
        except OSError as error:
            raise pytest.UsageError(f"--mlx-{name}: cannot write {path}: {error.strerror}") from None


def _check_rootdir(config: pytest.Config) -> None:
    """Refuse a run in which pytest took a flag's path for a test path.

    pytest picks its rootdir and ini file before it knows our flags, and test ids follow from them.
    """
    words = [str(word) for word in config.invocation_params.args]
    spaced = [(flag, value) for flag, value in itertools.pairwise(words) if flag in _PATH_FLAGS]
    if not spaced or hasattr(config, "workerinput"):
        return
    given = (config.getoption(name) for name in ("file_or_dir", "inifilename", "rootdir"))
    found = find_setup(config.invocation_params.dir, *given)
    if found and found[:2] != (config.rootpath, config.inipath):
        fixed = " ".join(f"{flag}={value}" for flag, value in spaced)
        raise pytest.UsageError(
            "pytest took a flag's path for a test path, and moved its rootdir or missed its ini file, which "
            f"changes ids and settings. Write {fixed}"
        )
