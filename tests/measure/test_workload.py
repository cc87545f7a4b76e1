"""A made-up clock shows what lies between its readings, so nothing here depends on speed."""

import functools

import mlx.core as mx
import pytest

from vllm_mlx.measure.arrays import pending_operations
from vllm_mlx.measure.workload import Workload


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
