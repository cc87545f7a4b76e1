"""Checking the flags of a paired run, and making its judge."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import pytest

from pytest_mlx.bench.start import writes_files
from pytest_mlx.options import get_options

if TYPE_CHECKING:
    from pytest_mlx.bench.benchmark import Judge
    from pytest_mlx.bench.session import Benchmarking, MakeJudge


def pairing(config: pytest.Config) -> MakeJudge | None:
    """Return what makes the paired judge; None if this process compares nothing."""
    options = get_options(config)
    if not options.bench:
        # In the ini file, they apply only to the runs that time.
        for name in ("against", "against-python"):
            if config.getoption(f"--mlx-{name}"):
                raise pytest.UsageError(f"--mlx-{name} needs --mlx-bench: without it nothing is timed")
    elif options.simulate is not None:
        raise pytest.UsageError("--mlx-against cannot be used with --mlx-simulate, which gives no verdicts")
    elif options.count_only and config.getoption("dist", "no") != "no":
        raise pytest.UsageError("--mlx-against runs its own processes, and cannot use xdist's: add `-n 0`")
    elif writes_files(config):
        return functools.partial(_judge, config)
    return None


def _judge(config: pytest.Config, session: Benchmarking) -> Judge:
    from pytest_mlx.paired.judge import PairedJudge

    judge = PairedJudge(config, session)
    config.pluginmanager.register(judge, "mlx-paired")
    return judge
