"""Estimating a function as --mlx-estimate does, from a script. Enter the Estimator before mlx-lm's import."""

import time
from pathlib import Path

from pytest_mlx.bench.estimator import Estimator
from pytest_mlx.counting.estimate import with_memory
from pytest_mlx.counting.trace import LONG_CALL_OPERATIONS
from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.hardware.machines import read_machine
from pytest_mlx.measure.workload import Workload
from pytest_mlx.results.measurement import Measurement

RATES = {"prompt": lambda rates: rates[0], "generation": lambda rates: rates[1]}


def mac(name):
    return read_machine(name, Path(), builtin_chips())


def estimated(estimator: Estimator, workload: Workload, rates=None):
    """Return the Estimate, and the Measurement that it comes from."""
    workload.rates = rates or {}
    with estimator.benchmark():
        workload.first_call()
        workload.size = LONG_CALL_OPERATIONS + 1  # as for a whole generation, which is not counted twice
        measured = estimator.measure(Measurement("study", tolerance=0), workload)
    return with_memory(measured.work.estimate, measured.work, measured.memory.total_bytes), measured


def generate(model, prompt, tokens):
    """Return prompt_tps and generation_tps, as mlx-lm's stream_generate reads them from the clock."""
    from mlx_lm.generate import generate_step

    times = [time.perf_counter()]
    times += [time.perf_counter() for _ in generate_step(prompt, model, max_tokens=tokens)]
    return len(prompt) / (times[1] - times[0]), tokens / (times[-1] - times[1])
