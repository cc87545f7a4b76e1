"""A made-up clock shows what lies between its readings, so nothing here depends on speed."""

import asyncio
import functools
import itertools
import types

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.measure.graph import pending_operations
from pytest_mlx.measure.reach import find_arrays
from pytest_mlx.measure.workload import Workload


class Watcher:
    """A clock that notes, at each reading, how much of the watched arrays is unevaluated."""

    def __init__(self):
        self.arrays, self.pending, self.now = [], [], 0.0

    def watch(self, array):
        self.arrays.append(array)
        return array

    def __call__(self):
        self.pending.append(pending_operations(self.arrays))
        return self.now


class Box:
    def __init__(self, value):
        self.value = value

    def double(self):
        self.value = self.value * 2


@pytest.fixture
def clock():
    return Watcher()


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda x: x, Box, lambda x: (one for one in [x]), lambda x: {"a": [Box(x)]}]
)
def test_outputs_are_evaluated_before_the_clock_stops(clock, wrap, pipelined):
    workload = Workload(lambda: wrap(clock.watch(mx.ones(8) + 1)), pipelined=pipelined, clock=clock)
    workload.first_call()
    assert clock.pending[-1] == 0
    workload.time_round(5)
    assert (len(clock.arrays), clock.pending[-1]) == (6, 0)


def test_work_on_another_stream_is_waited_for(clock):
    stream, a = mx.new_stream(mx.cpu), mx.ones(8)
    workload = Workload(lambda: clock.watch(mx.add(a, a, stream=stream)), clock=clock)
    workload.first_call()
    workload.time_round(1)
    assert clock.pending[-1] == 0


def test_arguments_and_closures_are_evaluated_before_the_clock_starts(clock):
    passed, named, enclosed = (clock.watch(mx.ones(8) * 3) for _ in range(3))
    Workload(
        lambda a, *, box: a + box.value + enclosed, [passed], {"box": Box(named)}, clock=clock
    ).first_call()
    assert clock.pending[0] == 0


@pytest.mark.parametrize(
    "bind",
    [
        lambda box: (Box.double, [box]),
        lambda box: (box.double, []),
        lambda box: (functools.partial(Box.double, box), []),
    ],
)
def test_state_changed_in_place_is_evaluated(bind):
    box = Box(mx.ones(2))
    workload = Workload(*bind(box))
    workload.first_call()
    workload.time_round(2)
    assert pending_operations([box.value]) == 0
    assert box.value.tolist() == [8, 8]


def test_state_that_starts_empty_is_evaluated():
    cache = []
    workload = Workload(lambda cache: cache.append(mx.ones(2) * 2), [cache])
    workload.first_call()
    workload.time_round(2)
    assert (len(cache), pending_operations(cache)) == (3, 0)


def test_setup_and_flush_stay_outside_the_time(clock):
    def advance(seconds):
        clock.now += seconds

    workload = Workload(
        lambda: advance(2), setup=lambda: advance(100), flush=lambda: advance(50), clock=clock
    )
    assert workload.first_call().seconds == 2
    assert (workload.time_round(1), clock.now) == (2, 304)


@pytest.mark.parametrize("arguments", [lambda x: (x, 3), lambda x: ((x,), {"factor": 3})])
def test_setup_may_supply_lazy_arguments(clock, arguments):
    def scale(x, factor):
        assert pending_operations([x]) == 0
        return x * factor

    workload = Workload(scale, setup=lambda: arguments(mx.ones(1) + 1))
    assert workload.first_call().output.tolist() == [6]
    assert workload.time_round(1) > 0


def test_queued_calls_hold_a_bounded_amount_of_memory():
    a = mx.ones(1 << 20)
    workload = Workload(lambda: mx.add(a, a, stream=mx.cpu), pipelined=True)
    workload.first_call()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    workload.time_round(40)
    assert mx.get_peak_memory() - before <= 5 * a.nbytes


@pytest.mark.parametrize("pipelined", [False, True])
def test_the_parts_of_an_argument_without_arrays_are_not_searched_again(pipelined):
    class Vocabulary(list):
        searches = 0

        def __iter__(self):
            self.searches += 1
            return super().__iter__()

    engine = Box(mx.ones(2))
    engine.vocabulary = Vocabulary(Box(index) for index in range(100))
    workload = Workload(Box.double, [engine], pipelined=pipelined)
    workload.first_call()
    engine.vocabulary.searches = 0
    workload.time_round(3)
    assert (engine.vocabulary.searches, pending_operations([engine.value])) == (0, 0)


def test_a_result_that_is_stored_in_the_closure_is_evaluated():
    store = {}
    workload = Workload(lambda: store.update(latest=mx.ones(2) * 2))
    workload.first_call()
    workload.time_round(1)
    assert pending_operations([store["latest"]]) == 0


TOTAL = mx.zeros(2)


def add_to_a_global():
    global TOTAL
    TOTAL = TOTAL + 1


def steps_with_state():
    """Functions that add 1 to state that they are not given, each with a way to read the state."""
    box, rebound, in_place, traced = Box(mx.zeros(2)), mx.zeros(2), mx.zeros(2), {"total": mx.zeros(2)}
    library, log, cache = types.ModuleType("library"), [], {}
    library.step = add_to_a_global

    def in_an_object():
        box.value = box.value + 1

    def in_a_cell():
        nonlocal rebound
        rebound = rebound + 1

    def in_an_array():
        in_place[:] = in_place + 1

    def in_a_bounded_cache():
        key = next(iter(cache), 0)
        cache[key + 1] = cache.pop(key, mx.zeros(2)) + 1

    def in_a_new_holder():
        box.value = {"inner": [box.value["inner"][0] + 1 if type(box.value) is dict else box.value + 1]}

    class Stepper:
        def step(self):
            add_to_a_global()

        def outer(self):
            self.step()

        __call__ = step

    stepper = Stepper()
    compiled = mx.compile(lambda: traced.update(total=traced["total"] + 1), inputs=traced, outputs=traced)
    return {
        "object": (in_an_object, lambda: box.value),
        "cell": (in_a_cell, lambda: rebound),
        "array": (in_an_array, lambda: in_place),
        "bounded cache": (in_a_bounded_cache, lambda: next(iter(cache.values()))),
        "new holder": (in_a_new_holder, lambda: box.value["inner"][0]),
        "list": (lambda: log.append(mx.zeros(2) + len(log)), lambda: log[-1]),
        "global": (add_to_a_global, lambda: TOTAL),
        "module": (lambda: library.step(), lambda: TOTAL),
        "method": (lambda: stepper.step(), lambda: TOTAL),
        "bound method": (stepper.step, lambda: TOTAL),
        "method of self": (stepper.outer, lambda: TOTAL),
        "callable object": (stepper, lambda: TOTAL),
        "partial": (functools.partial(in_a_cell), lambda: rebound),
        "comprehension": (lambda: [add_to_a_global() for _ in "x"], lambda: TOTAL),
        "compiled": (compiled, lambda: traced["total"]),
    }


@pytest.mark.parametrize("passed", [False, True])
@pytest.mark.parametrize("name", steps_with_state())
def test_state_that_an_inner_function_changes_is_evaluated_after_each_call(name, passed):
    step, read = steps_with_state()[name]
    workload = Workload(lambda fn: fn(), [step]) if passed else Workload(lambda: step())
    workload.first_call()
    for _ in range(3):
        before = read().tolist()
        workload.run(1)
        assert pending_operations([read()]) == 0
        assert read().tolist() == [one + 1 for one in before]


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("returns_the_model", [False, True])
def test_only_the_arrays_that_a_call_changes_are_evaluated(returns_the_model, pipelined):
    def step(model, x):
        model.layers[7].bias = model.layers[7].bias + 1
        return model.layers[0](x), model if returns_the_model else None

    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)))
    workload = Workload(step, [model, mx.ones(2)], pipelined=pipelined)
    workload.first_call()
    workload.time_round(2)
    arrays = workload.lazy_call().arrays
    assert len(arrays) == 2
    assert arrays[1] is model.layers[7].bias


def test_state_that_first_changes_on_a_later_call_is_found_and_then_followed(clock, monkeypatch):
    evaluate, box, calls = mx.eval, Box(mx.ones(2)), itertools.count()

    def slow_eval(*arrays):
        clock.now += pending_operations(find_arrays(arrays))
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", slow_eval)
    workload = Workload(lambda: box.double() if next(calls) else None, clock=clock)
    workload.first_call()
    assert workload.time_round(1) == 0
    assert workload.watch_state()
    assert workload.run(1) > 0
    assert not workload.watch_state()


@pytest.mark.parametrize(("queued", "expected"), [(0, 2), (50, 52)])
def test_a_function_that_evaluates_is_charged_only_for_work_it_left_running(monkeypatch, queued, expected):
    now, running = [0], []

    def fn():
        now[0] += 2
        running.append(queued)

    def synchronize():
        now[0] += 10 + sum(running)
        running.clear()

    monkeypatch.setattr(mx, "synchronize", synchronize)
    workload = Workload(fn, clock=lambda: now[0])
    assert workload.first_call().seconds == workload.time_round(1) == workload.time_round(4) == expected


@pytest.mark.parametrize("in_a_running_loop", [False, True])
@pytest.mark.parametrize("kind", ["coroutine", "generator", "nested"])
def test_async_code_is_run_and_its_arrays_are_evaluated(clock, kind, in_a_running_loop):
    async def coroutine():
        async with asyncio.timeout(60):
            await asyncio.sleep(0)
        clock.now += 3
        return clock.watch(mx.ones(1) + 1)

    async def generator():
        yield await coroutine()

    def measure():
        fn = {"coroutine": coroutine, "generator": generator, "nested": lambda: (coroutine(),)}[kind]
        workload = Workload(fn, clock=clock)
        first = workload.first_call()
        assert find_arrays(first.output)[0].tolist() == [2]
        assert (first.seconds, workload.time_round(2), clock.pending[-1]) == (3, 3, 0)

    async def async_test():
        task = asyncio.current_task()
        measure()
        await asyncio.sleep(0)
        assert asyncio.current_task() is task

    asyncio.run(async_test()) if in_a_running_loop else measure()


def test_an_async_setup_is_awaited():
    async def setup():
        return (mx.ones(1),)

    assert Workload(lambda x: x + 1, setup=setup).first_call().output.tolist() == [2]


def test_an_async_setup_may_supply_an_iterator():
    async def setup():
        return (iter([mx.ones(1)]),)

    assert Workload(lambda batches: next(batches) + 1, setup=setup).first_call().output.tolist() == [2]


def test_a_stream_that_a_coroutine_returns_is_run():
    class Stream:
        def __init__(self):
            self.left = [mx.ones(1)]

        def __aiter__(self):
            return self

        async def __anext__(self):
            if not self.left:
                raise StopAsyncIteration
            return self.left.pop() + 1

    async def request():
        return Stream()

    assert [one.tolist() for one in Workload(request).first_call().output] == [[2]]
