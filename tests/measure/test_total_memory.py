"""All that is held for a benchmark, wherever it is kept, and nothing that other tests have left."""

import collections
import functools
import itertools
import threading

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.measure.memory import clear_caches, measure_memory
from pytest_mlx.measure.state import imported
from pytest_mlx.measure.workload import Workload
from pytest_mlx.selection.isolation import begin_benchmark

MIB = 2**20
views = pytest.mark.skipif(
    not hasattr(mx, "get_array_buffer_size"), reason="MLX does not tell buffers' sizes"
)


def mebibytes(count):
    array = mx.zeros((count * 256, 1024))
    mx.eval(array)
    return array


@pytest.fixture
def begin(request):
    """What is made before this is called stands for an earlier test's."""
    return functools.partial(begin_benchmark, request.node)


def memory(fn, *args):
    workload = Workload(fn, args)
    first = workload.first_call()
    clear_caches()
    return measure_memory(workload), first


def total_mib(fn, *args):
    return round(memory(fn, *args)[0].total_bytes / MIB, 1)


@pytest.mark.parametrize("loaded_earlier", [False, True])
def test_a_cached_model_counts_in_full_whoever_loaded_it(begin, loaded_earlier):
    load = functools.cache(lambda: nn.Sequential(nn.Embedding(256, 1024), nn.Linear(1024, 512, bias=False)))
    if loaded_earlier:
        mx.eval(load().parameters())
    begin()
    assert total_mib(lambda ids: load().layers[0](ids), mx.arange(2)) == 3


def test_of_older_arrays_only_what_is_read_counts(begin):
    older = {"read": mebibytes(1), "sliced": mebibytes(4), "unread": mebibytes(8), "freed": mebibytes(2)}
    begin()
    del older["freed"]
    assert total_mib(lambda: older["read"].sum() + older["sliced"][:128].sum()) == 1.5


def test_what_a_compiled_function_has_captured_counts(begin):
    weight = mebibytes(1)
    step = mx.compile(lambda x: (weight @ x).sum())
    mx.eval(step(mx.ones(1024)))
    begin()
    assert total_mib(step, mx.ones(1024)) == 1


@views
def test_a_view_counts_as_the_buffer_that_it_holds_and_only_once(begin):
    begin()
    view = mebibytes(4)[:2]
    assert total_mib(lambda *arrays: sum(map(mx.sum, arrays)), view, view.T) == 4


@views
@pytest.mark.parametrize(("keep", "expected"), [(lambda row: row + 1, 2), (lambda row: row, 3)])
def test_a_slice_that_is_pinned_in_a_lasting_cache_counts(begin, keep, expected):
    def step(x):
        y = x * 2
        cache["last"] = keep(y[-1:])
        return y.sum()

    cache = {"last": mebibytes(1)}
    begin()
    assert total_mib(step, mebibytes(1)) == expected


@pytest.mark.parametrize("cyclic", [False, True])
def test_what_a_cycle_holds_until_the_collector_runs_counts(begin, cyclic):
    def step(x):
        node = [x * 2]
        node.append(node if cyclic else None)
        return node[0].sum()

    begin()
    assert total_mib(step, mebibytes(1)) == 2 + cyclic


@pytest.mark.parametrize(("bound", "leak"), [(40, 0), (None, 4096)])
def test_a_bounded_cache_is_no_leak(bound, leak):
    kept, x = collections.deque(maxlen=bound), mx.ones(1024)
    assert memory(lambda: kept.append(x * 2))[0].leak_bytes == leak


@pytest.mark.parametrize(("bound", "growth"), [(40, 0), (None, 4096)])
def test_what_an_argument_keeps_for_good_is_growth(bound, growth):
    found = memory(lambda kept, x: kept.append(x * 2), collections.deque(maxlen=bound), mx.ones(1024))[0]
    assert found.growth_bytes == growth


@pytest.mark.parametrize("period", [3, 8])
def test_a_leak_on_only_some_calls_is_one(period):
    kept, calls, x = [], itertools.count(), mx.ones(8192)
    found = memory(lambda: x * 2 if next(calls) % period else kept.append(x * 2))[0]
    assert found.leak_bytes == pytest.approx(x.nbytes / period, rel=0.02)


def test_an_imported_table_counts_in_full_however_little_is_read(begin):
    table = mebibytes(4)
    imported[id(table)] = table
    begin()
    assert total_mib(lambda: table[:8].sum()) == 4


@pytest.mark.parametrize("reads_theirs", [False, True])
def test_leftovers_are_noted_only_for_a_call_that_shares_with_earlier_tests(begin, reads_theirs):
    older = {"read": mebibytes(1), "unread": mebibytes(8)}
    begin()
    x = older["read"] if reads_theirs else mebibytes(1)
    assert (memory(x.sum)[0].leftover_bytes >= 8 * MIB) == reads_theirs


def test_a_loader_thread_is_not_in_the_peak_and_leaves_the_total_unknown():
    stop, queue, x = threading.Event(), collections.deque(maxlen=8), mebibytes(1)

    def load():
        while not stop.wait(0.001):
            queue.append(mebibytes(2))

    thread = threading.Thread(target=load)
    thread.start()
    try:
        found = memory(mx.exp, x)[0]
    finally:
        stop.set()
        thread.join()
    assert (found.peak_bytes // MIB, found.total_bytes, found.lacks_total) == (1, None, True)
