"""Checking the flags of a paired run, and putting its judge in place."""

import pytest

from pytest_mlx.bench.start import benchmarking, writes_files
from pytest_mlx.options import get_options


def start_pairing(config: pytest.Config) -> None:
    options = get_options(config)
    if not options.bench:
        # In the ini file, they apply only to the runs that time.
        for name in ("against", "against-python"):
            if config.getoption(f"--mlx-{name}"):
                raise pytest.UsageError(f"--mlx-{name} needs --mlx-bench: without it nothing is timed")
    elif options.simulate is not None:
        raise pytest.UsageError("--mlx-against cannot be used with --mlx-simulate, which gives no verdicts")
    elif writes_files(config):
        session = benchmarking(config)
        from pytest_mlx.paired.judge import PairedJudge

        session.judge = PairedJudge(config, session)
        config.pluginmanager.register(session.judge, "mlx-paired")
