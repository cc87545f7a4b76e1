import gc
import sys
import threading
from pathlib import Path

import mlx.core as mx
import pytest
from mlx import nn, optimizers
from mlx.core import matmul

from pytest_mlx import count_work
from pytest_mlx.counting.count import count_workload
from pytest_mlx.measure.workload import Workload

MIB = 2**20


def benchmarked(fn, *args):
    workload = Workload(fn, args)
    workload.first_call()
    return count_workload(workload)


def at(work, text):
    (line,) = [line for line in work.by_line.values() if text in line.source]
    return line


def assert_adds_up(work):
    assert work.complete
    for figure in ("operations", "flops", "bytes", "waits"):
        assert sum(getattr(line, figure) for line in work.by_line.values()) == getattr(work, figure), figure
    assert {dtype for line in work.by_line.values() for dtype in line.dtypes} == work.dtypes


@pytest.fixture(params=[count_work, benchmarked])
def count(request):
    return request.param


def test_each_way_of_asking_for_work_has_its_own_line(count):
    layer, state = nn.Linear(8, 8), {"rows": mx.zeros((8, 8))}

    def step(x):
        state["stored"] = matmul(x, x)
        state["rows"][:2] = mx.sin(x[:2])
        y = layer(x)
        y += 1
        y = mx.array(y, mx.float16)
        first, _ = mx.split(mx.cos(y), 2)
        if first.sum().item() < 1e9:
            return mx.sort(y)
        return None

    work = count(step, mx.ones((8, 8)))
    assert_adds_up(work)
    assert at(work, "matmul").kinds == {"Matmul": 1}
    assert at(work, "matmul").flops == 2 * 8**3
    assert at(work, "mx.sin").kinds == {"Sin": 1, "SliceUpdate": 1}
    assert at(work, "layer(x)").kinds == {"AddMM": 1}
    assert at(work, "y += 1").kinds == {"Add": 1}
    assert at(work, "mx.array").kinds == {"AsType": 1}
    assert at(work, "mx.split").kinds == {"Cos": 1}
    assert [line.source for line in work.by_line.values() if line.waits] == ["if first.sum().item() < 1e9:"]
    assert at(work, "mx.sort").function.endswith(".step")


def test_a_key_is_a_relative_path_and_the_line_with_that_text():
    work = count_work(lambda x: x + 1, mx.ones(4))
    ((key, line),) = work.by_line.items()
    path, number = key.split(":")
    assert path == "tests/counting/test_lines.py"
    assert Path(__file__).read_text().splitlines()[int(number) - 1].strip() == line.source


def test_equal_operations_stay_on_their_own_lines(count):
    def twice(x):
        once = x @ x
        again = x @ x
        return nn.gelu(once + again)

    work = count(twice, mx.ones((8, 8)))
    assert at(work, "once =").flops == at(work, "again =").flops == 2 * 8**3


def test_lines_inside_a_compiled_function_are_found(count):
    @mx.compile
    def inner(x):
        y = mx.exp(x)
        z = mx.tanh(y) * 2
        return z @ x

    work = count(lambda x: inner(x), mx.ones((8, 8)))
    assert_adds_up(work)
    assert (at(work, "mx.exp").flops, at(work, "mx.tanh").flops) == (64, 128)
    assert at(work, "mx.tanh").kinds == {"Compiled": 1}
    assert at(work, "z @ x").kinds == {"Matmul": 1}


def test_a_benchmark_finds_them_even_where_nothing_is_fused():
    @mx.compile
    def inner(x):
        y = x @ x
        return mx.sort(y)

    assert at(benchmarked(inner, mx.ones((8, 8))), "mx.sort").kinds == {"Sort": 1}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_is_under_the_line_that_asked_for_it(compiled):
    model, optimizer = nn.Linear(8, 8), optimizers.Adam(0.1)
    optimizer.init(model.parameters())

    def loss(x):
        y = mx.vmap(mx.exp)(x)
        return mx.tanh(model(y)).sum()

    gradient = nn.value_and_grad(model, loss)

    def step(x):
        value, grads = gradient(x)
        optimizer.update(model, grads)
        return value

    state = [model.state, optimizer.state]
    work = benchmarked(mx.compile(step, state, state) if compiled else step, mx.ones((4, 8)))
    assert_adds_up(work)
    assert [line.source for line in work.by_line.values() if line.backward] == ["value, grads = gradient(x)"]
    assert at(work, "gradient(x)").kinds["Matmul"] == at(work, "mx.tanh").kinds["AddMM"] == 1
    assert at(work, "optimizer.update").flops > 10 * 64


def test_work_on_another_thread_has_its_line():
    def elsewhere(x):
        mx.eval(mx.exp(x))

    def start(x):
        thread = threading.Thread(target=elsewhere, args=(x,))
        thread.start()
        thread.join()

    assert at(count_work(start, mx.array([1.0])), "mx.exp").waits == 1


def test_memory_is_laid_on_the_lines_that_hold_it(count):
    def pin(x):
        whole = mx.exp(mx.tile(x, (4, 1)))
        total = mx.sort(x).sum()
        return total, whole[:3]

    work = count(pin, mx.ones((512, 512)))
    assert at(work, "whole =").retained_bytes == at(work, "whole =").peak_bytes == 4 * MIB
    assert at(work, "mx.sort").retained_bytes == 4


@pytest.mark.parametrize("keep", [0, 4])
def test_arrays_that_are_kept_across_evaluations_count_towards_the_peak(keep):
    def loop(x):
        kept = []
        for _ in range(4):
            kept = [*kept[:keep], mx.exp(x)]
            mx.eval(kept)

    assert at(count_work(loop, mx.ones((512, 512))), "mx.exp").peak_bytes == max(1, keep) * MIB


def test_tracing_keeps_no_array_alive():
    in_use = []

    def loop(x):
        for _ in range(6):
            y = mx.exp(x)
            y.sum()  # never evaluated
            mx.eval(y)
            mx.synchronize()
            in_use.append(mx.get_active_memory())

    count_work(loop, mx.ones((512, 512)))
    assert max(in_use) - min(in_use) < MIB


def test_lines_come_in_order_with_their_callers_and_feeders(count):
    def product(x):
        return nn.silu(x @ x)

    def middle(x):
        waited_for = mx.sort(x)
        mx.eval(waited_for)
        return product(waited_for + 1)

    def outer(x):
        return middle(x)

    work = count(outer, mx.ones((8, 8)))
    keys = {line.source: key for key, line in work.by_line.items()}
    sort, _, add, matmul = keys.values()
    assert [text.split()[-1] for text in keys] == ["mx.sort(x)", "mx.eval(waited_for)", "1)", "x)"]
    assert work.callers[matmul] == (add, *work.callers[add])
    assert len(work.callers[add]) == 1
    assert (work.feeders[matmul], work.feeders[add]) == ((add,), (sort,))


def test_a_wait_inside_a_gradient_has_its_line(count):
    def loss(x):
        y = x @ x
        assert not mx.isnan(y).any().item()
        return y.sum()

    work = count(mx.grad(loss), mx.ones((8, 8)))
    assert not work.knows("operations")
    assert at(work, "mx.isnan").waits == 1


def test_what_a_dead_cycle_holds_is_retained_by_its_line(count):
    def litter(x):
        cycle = [mx.exp(x)]
        cycle.append(cycle)
        return cycle[0].sum()

    assert at(count(litter, mx.ones((512, 512))), "mx.exp").retained_bytes == MIB


def test_a_trace_function_sees_the_same_lines_as_without_a_count():
    def traced(run):
        def fn(x):
            y = x + 1
            return y * 2

        def tracer(frame, event, _):
            if frame.f_code is fn.__code__:
                seen.append((event, frame.f_lineno))
            return tracer

        seen, before = [], sys.gettrace()
        sys.settrace(tracer)
        try:
            return run(fn, mx.ones(2)), seen
        finally:
            sys.settrace(before)

    work, seen = traced(count_work)
    assert seen == traced(lambda fn, x: fn(x))[1]
    assert len(work.by_line) == 2


def test_mlx_is_as_it_was_after_a_count_that_raises():
    def state():
        kinds = map(type, (mx.add, mx.array.sum, mx.ones(1).sum, mx.grad(abs)))
        return [(kind.__flags__ & 0xFFFF, vars(kind)["__call__"]) for kind in kinds], type(
            mx.array
        ).__flags__ & 0xFFFF

    before = state()
    with pytest.raises(ValueError, match="broadcast"):
        count_work(lambda: mx.ones(2) + mx.ones(3))
    gc.collect()
    assert state() == before


def test_a_checkpoint_is_not_taken_for_a_backward_pass():
    work = count_work(lambda x: mx.checkpoint(mx.exp)(x), mx.ones(4))
    assert work.by_line
    assert not any(line.backward for line in work.by_line.values())
