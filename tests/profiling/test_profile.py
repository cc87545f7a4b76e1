import cProfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.counting.count import count_workload
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.measure.workload import Workload
from pytest_mlx.profiling.functions import EvaluationClock, slowest_functions
from pytest_mlx.profiling.run import Step, added_seconds, find_unread_state, profile_workload
from pytest_mlx.report.profile_text import by_line, by_module, describe_profile, profile_tables
from pytest_mlx.report.terminal import summary_lines
from pytest_mlx.results.records import Result, Run


def started(fn, *args):
    workload = Workload(fn, args)
    workload.first_call()
    return workload


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(4096)

    def __call__(self, x):
        view = self.norm(x[:, :1]) + x
        return mx.sort(view.reshape(-1)).reshape(x.shape)


def dawdle():
    time.sleep(0.05)


@pytest.fixture(scope="module")
def profiled():
    model = nn.Sequential(Block(), Block())

    def call(x):
        dawdle()
        mx.eval(x := x + 1)
        return model(x)

    with mx.stream(mx.cpu):
        workload = started(call, mx.random.normal((1, 32, 4096)))
        work = count_workload(workload)
        profile = replace(profile_workload(workload, work.operations, 0.0), ceiling_bandwidth_gbs=10.0)
    return Result("test", 0.1, work=work, profile=profile)


def test_time_goes_to_the_line_that_asked_for_the_work_and_to_the_function_that_slept(profiled):
    profile = profiled.profile
    first = by_line(profile, profiled.work)[0]
    assert first.frame.source.startswith("return mx.sort(")
    assert first.rate.value == profiled.work.by_line[first.frame.key].bytes / first.total.seconds / 1e9
    assert set(by_module(profile)) == {"layers.*", "layers.*.norm"}
    assert profile.functions[0].function == "dawdle"
    assert sum(stack.operations for stack in profile.stacks) == profiled.work.operations
    tables = {table.title: table.texts for table in profile_tables(profiled, 5)}
    assert tables["waits for the device"]["source"] == ["mx.eval(x := x + 1)"]


def test_the_terminal_shows_the_top_lines(profiled):
    text = "\n".join(line for line, _ in summary_lines(Run(detect_hardware(), (profiled,)), 80, False))
    assert "The lines add up to" in text.replace("\n  ", " ")
    assert "\n        return mx.sort(view.reshape(-1)).reshape(x.shape)\n" in text
    assert "float32  tests/profiling/test_profile.py:" in text
    assert max(map(len, text[text.index("profile of") :].splitlines())) <= 80


def test_a_call_bound_by_dispatch_has_no_times():
    def chain(x):
        for _ in range(20):
            x = mx.abs(x)
        return -x

    profile = profile_workload(started(chain, mx.ones(1)), 21, dispatch_seconds=1.0)
    assert [(stack.operations, stack.seconds) for stack in profile.stacks] == [(20, None), (1, None)]
    assert "bound by dispatch" in describe_profile(profile)[-1]


def test_evaluations_that_overlap_on_threads_count_once():
    clock, together = EvaluationClock(), threading.Barrier(4)

    def evaluate(_):
        with clock([], True):
            together.wait()
            time.sleep(0.05)

    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(evaluate, range(4)))
    assert 0.05 <= clock.seconds <= time.perf_counter() - start


def test_a_layer_of_mlx_has_time_in_python_and_in_building_its_graph():
    profile = profile_workload(started(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), mx.ones(2)), 5, 1.0)
    assert profile.python_seconds > 0
    assert profile.building_seconds > 0
    assert [function.path for function in profile.functions] == ["mlx/nn/layers/containers.py"]


def test_a_step_waits_for_its_queueing_only_where_the_device_is_idle():
    times = [(0, 1, 10), (0, 2, 1), (0, 12, 1), (1, 1, 1)]
    assert list(added_seconds([Step(None, 1, *row) for row in times])) == [11, 1, 4, 2]


def test_only_state_that_no_later_output_reads_is_named():
    state = dict.fromkeys(("read", "replaced", "growing"), mx.ones(2))

    def step(x):
        y = state["read"] * x
        state["read"] = state["read"] + 1
        state["replaced"] = mx.exp(x)
        state["growing"] = state["growing"] + y
        return y

    (site,) = find_unread_state(started(step, mx.ones(2)))
    assert site.source.startswith('state["growing"] =')


def test_another_profiler_is_left_running():
    workload = started(dawdle)
    with cProfile.Profile():
        assert slowest_functions(workload) is None


def test_a_line_is_one_row_with_its_compiled_call_and_has_its_type():
    def step(x):
        return nn.gelu(mx.sort(x))

    rows = 2**15 if mx.default_device().type == mx.gpu else 256  # long enough to be timed
    workload = started(step, mx.random.normal((rows, 1024), mx.float16))
    work = count_workload(workload)
    result = Result("test", 0.1, work=work, profile=profile_workload(workload, work.operations, 0.0))
    lines = next(profile_tables(result, 5))
    assert (lines.texts["source"], lines.texts["type"]) == (["return nn.gelu(mx.sort(x))"], ["float16"])
    assert "~" not in " ".join([*lines.figures["time"], *describe_profile(result.profile)])
