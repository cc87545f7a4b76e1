"""Wherever a call keeps its work, that work is evaluated, and what it leaves alone costs nothing."""

import asyncio
import collections
import functools
import itertools
import queue
import sys
import threading
import types
import weakref

import mlx.core as mx
import numpy as np
import pytest

from pytest_mlx.counting.count import count_work, count_workload
from pytest_mlx.measure import reach
from pytest_mlx.measure.graph import pending_operations
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import time_workload
from pytest_mlx.measure.workload import Workload

RULE = StoppingRule(max_seconds=0.01)
MATMUL = 2 * 8**3


def ring():
    slots, turns = [None] * 1000, itertools.count()
    return lambda array: slots.__setitem__(next(turns) % 1000, array)


def fresh_key():
    table = {}
    return lambda array: table.__setitem__(len(table) % 500, array)


def object_array():
    slots = np.empty(1, object)
    return lambda array: slots.__setitem__(0, [array])


def attribute_of(owner):
    return lambda array: setattr(owner, "latest", array)


HOLDERS = {
    "ring": ring,
    "dict": fresh_key,
    "deque": lambda: collections.deque(maxlen=3).append,
    "queue": lambda: queue.SimpleQueue().put,
    "numpy": object_array,
    "thread": lambda: attribute_of(threading.local()),
    "class": lambda: attribute_of(type("Holder", (), {})),
    "module": lambda: attribute_of(types.ModuleType("holder")),
}


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_no_call_leaves_its_work_to_the_next(holder, pipelined):
    a, keep, left, last = mx.ones((8, 8)), HOLDERS[holder](), [], []

    def step():
        left.append(pending_operations([held() for held in last if held() is not None]))
        keep(product := a @ a)
        last[:] = [weakref.ref(product)]

    workload = Workload(step, pipelined=pipelined)
    workload.first_call()
    workload.time_round(20)
    assert left == [0] * 21


def test_state_that_only_late_calls_change_is_found_by_the_closing_check():
    a, state, timed, left = mx.ones((8, 8)), mx.zeros((8, 8)), [], []

    def step():
        left.append(pending_operations([state]))
        if timed:
            state[:] = a @ a
        return a + 1

    workload = Workload(step)
    workload.first_call()
    workload.on_round = lambda stage: timed.append(stage) if stage == "timing" else None
    timing = time_workload(workload, RULE)
    assert any(left)
    assert not any(left[-len(timing.samples) * timing.calls_per_sample :])
    assert not timing.unevaluated


def test_work_that_cannot_be_followed_is_reported():
    a, turns, timed = mx.ones((8, 8)), itertools.count(), []
    slots = [mx.zeros((8, 8)) for _ in range(5000)]

    def step():
        if timed:
            slots[next(turns)][:] = a @ a  # another old array each time
        return a + 1

    workload = Workload(step, setup=list)
    workload.first_call()
    workload.on_round = lambda stage: timed.append(stage) if stage == "timing" else None
    assert time_workload(workload, RULE).unevaluated


def test_another_fixtures_pending_arrays_are_left_alone():
    foreign, a = mx.ones(8) * 3, mx.ones(8)
    workload = Workload(mx.sin, (a,))
    workload.first_call()
    assert not time_workload(workload, RULE).unevaluated
    assert pending_operations([foreign])


def test_a_tokenizer_is_not_searched_at_every_token(monkeypatch):
    walks, walk = [], reach.walk
    merges, step = [[f"a{n}", f"b{n}"] for n in range(1000)], mx.compile(lambda x: x * mx.sigmoid(x))

    def counting_walk(*arguments):
        for one in walk(*arguments):
            walks.extend([None] * (one is merges))
            yield one

    def searches(tokens):
        def decode(merges, x):
            cache = mx.zeros((tokens, 4))
            for position in range(tokens):
                cache[position : position + 1] = step(x @ x)[:1]
                cache[position, 0].item()

        walks.clear()
        workload = Workload(decode, (merges, mx.zeros((4, 4))))
        workload.first_call()
        assert count_workload(workload).complete
        return len(walks)

    monkeypatch.setattr(reach, "walk", counting_walk)
    assert searches(40) == searches(10)


def test_a_returned_closure_holds_work():
    def forward(a):
        product = a @ a
        return lambda: product

    assert count_work(forward, mx.ones((8, 8))).flops == MATMUL


def test_a_name_bound_to_eval_during_one_count_is_seen_in_the_next(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("from mlx.core import eval\ndef run(a): eval(a @ a)\n")
    monkeypatch.syspath_prepend(tmp_path)
    a = mx.ones((8, 8))
    counts = [count_work(lambda: __import__("imported_late").run(a)) for _ in range(2)]
    del sys.modules["imported_late"]
    assert [(work.flops, work.waits) for work in counts] == [(MATMUL, 1)] * 2


def test_a_mapped_file_is_written_once(tmp_path):
    totals, compiled = (
        np.memmap(tmp_path / "totals", np.int32, "w+", shape=1),
        mx.compile(lambda x: x * x + 1),
    )

    def step(totals):
        totals += 1
        return compiled(mx.ones(8))

    assert count_work(step, totals).complete
    assert totals[0] == 1


def test_an_async_function_may_wait_for_a_task_of_the_running_loop():
    async def body():
        requests = asyncio.Queue()

        async def engine():
            while True:
                x, answer = await requests.get()
                answer.set_result(x @ x)

        async def submit(x):
            await requests.put((x, answer := asyncio.get_running_loop().create_future()))
            return await asyncio.wait_for(answer, 30)

        task, x = asyncio.create_task(engine()), mx.ones((8, 8))
        inside = Workload(submit, (x,)).first_call().output
        afterwards = await submit(x)
        task.cancel()
        return inside[0, 0].item(), afterwards[0, 0].item()

    assert asyncio.run(body()) == (8, 8)


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_an_array_that_leaks_from_a_transform_breaks_no_call(transform):
    kept, weights = {}, mx.ones((8, 8))

    def layer(x):
        kept["hidden"] = x @ weights
        return kept["hidden"]

    workload = Workload(lambda fn, x, _: fn(x), (transform(layer), mx.ones((8, 8)), kept), pipelined=True)
    workload.first_call()
    if transform is mx.compile:  # only its first call runs the Python
        assert count_workload(workload).flops == MATMUL
    assert workload.time_round(4) > 0


def test_an_async_function_may_wait_for_a_task_of_a_loop_that_is_not_running():
    requests = asyncio.Queue()

    async def engine():
        while True:
            x, answer = await requests.get()
            answer.set_result(x + 1)

    async def submit(x):
        await requests.put((x, answer := asyncio.get_running_loop().create_future()))
        return await asyncio.wait_for(answer, 30)

    with asyncio.Runner() as runner:  # as for an async fixture of a plain test
        task = runner.get_loop().create_task(engine())
        runner.run(asyncio.sleep(0))
        assert count_work(submit, mx.ones(1)).flops == 1
        workload = Workload(submit, (mx.ones(1),), setup=functools.partial(submit, mx.ones(1)))
        assert workload.first_call().output.tolist() == [2]
        assert workload.time_round(2) > 0
        assert not task.done()
