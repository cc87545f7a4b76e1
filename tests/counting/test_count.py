"""What a count sees, and what it leaves alone."""

import argparse
import array
import collections
import ctypes
import dataclasses
import io
import itertools
import pickle
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ClassVar

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx import nn, optimizers
from mlx.core import eval as evaluate
from mlx.utils import tree_flatten

from pytest_mlx.counting import trace
from pytest_mlx.counting.count import count_work, count_workload
from pytest_mlx.measure.graph import Listing
from pytest_mlx.measure.workload import Workload

MATMUL = 2 * 8**3


@pytest.fixture
def a():
    return mx.ones((8, 8))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: mx.eval({"nested": [x]}),
        lambda x: evaluate(x),
        lambda x: x[0, 0].item(),
        lambda x: bool(x[0, 0]),
        lambda x: float(x[0, 0]),
        lambda x: f"{x[0, 0]:.1f}",
        lambda x: x.tolist(),
        lambda x: np.array(x),
        lambda x: np.mean(np.asarray(x)),
        lambda x: mx.save(io.BytesIO(), x),
        lambda x: (mx.async_eval(x), mx.synchronize()),
        partial(mx.eval),
        lambda x: partial(x.tolist)(),
        memoryview,
        pickle.dumps,
        str,
    ],
)
def test_work_that_the_function_evaluates_is_counted_once(a, wait):
    def fn():
        product = a @ a
        wait(product)
        return product @ a

    work = count_work(fn)
    assert (work.flops, work.waits, work.complete) == (2 * MATMUL, 1, True)


def test_queueing_work_or_reading_a_computed_array_is_no_wait(a):
    work = count_work(lambda: (a.tolist(), mx.async_eval(a @ a)))
    assert (work.flops, work.waits) == (MATMUL, 0)


def test_generators_and_state_behind_other_functions_are_counted(a):
    state = {"total": a}

    def advance():
        state["total"] = state["total"] @ a

    assert count_work(lambda: advance()).flops == MATMUL
    assert count_work(lambda: (a @ a for _ in range(3))).flops == 3 * MATMUL


def test_large_pending_inputs_are_neither_counted_nor_evaluated():
    x, y = mx.ones((2**14, 2**14)), mx.ones((2**14, 2**14))
    work = count_work(mx.compile(lambda x, y: x + 3 * y), x, y)
    assert (work.operations, work.bytes) == (1, 3 * x.nbytes)
    assert Listing([x]).kinds()


def test_the_graph_is_left_as_it_was(a):
    state = []
    count_work(lambda: state.append(a @ a + a @ a))
    assert [node.name for node in Listing(state).graph().nodes] == ["Matmul", "Matmul", "Add"]


def test_mlx_is_left_as_it_was_even_after_an_error(a):
    def facts():
        fused = [node.kind for node in Listing([nn.silu(a)]).graph().nodes]
        return dict(vars(mx)), dict(vars(mx.array)), evaluate, fused, threading.stack_size()

    mx.eval(a)
    before = facts()
    count_work(nn.silu, a)
    with pytest.raises(ZeroDivisionError):
        count_work(lambda: (np.array(a @ a), 1 / 0))
    assert facts() == before
    assert np.array(a @ a)[0, 0] == 8


def test_disabled_compilation_stays_disabled(a):
    mx.disable_compile()
    try:
        count_work(lambda: mx.contiguous(a.T))
        assert "Compiled" not in count_work(nn.silu, a).by_operation
    finally:
        mx.enable_compile()


def training():
    mx.random.seed(0)
    model, optimizer = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), optimizers.SGD(0.1, 0.9)
    seen, steps = mx.zeros((1, 4)), 0

    def step(x):
        nonlocal steps
        loss, gradients = nn.value_and_grad(model, lambda: model(x).sum())()
        optimizer.update(model, gradients)
        seen[0, steps] += mx.contiguous(loss)  # which takes a second call
        steps += 1

    def state():
        arrays = [one for _, one in tree_flatten([model.parameters(), optimizer.state, seen])]
        return steps, [one.tolist() for one in (*arrays, mx.random.uniform())]

    return step, state


def test_state_ends_as_after_one_call(a):
    step, state = training()
    step(a)
    expected = state()
    step, state = training()
    assert count_work(step, a).complete
    assert state() == expected


def in_place(array):
    array += 1
    return array[0]


def per_thread(local):
    local.calls = getattr(local, "calls", 0) + 1
    return local.calls


def by_attribute(holder):
    holder.value += 1
    return holder.value


def by_item(holder):
    holder[0] += 1
    return holder[0]


SIZES = {
    "namespace": lambda: partial(by_attribute, argparse.Namespace(value=0)),
    "dataclass": lambda: partial(by_attribute, dataclasses.make_dataclass("Made", ["value"])(0)),
    "user dict": lambda: partial(by_item, collections.UserDict({0: 0})),
    "chain map": lambda: partial(by_item, collections.ChainMap({0: 0})),
    "C array": lambda: partial(by_item, array.array("i", [0])),
    "mlx": lambda: mx.random.seed(2**40) or (lambda: mx.random.randint(1, 999).item()),
    "python": lambda: partial(random.Random(0).randint, 1, 999),
    "numpy": lambda: np.random.seed(0) or (lambda: np.random.randint(1, 999)),
    "generator": lambda: partial(np.random.Generator.integers, np.random.default_rng(0), 1, 999),
    "array": lambda: partial(in_place, np.zeros(1, int)),
    "method": lambda: [3, 2, 1].pop,
    "thread": lambda: partial(per_thread, threading.local()),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_second_call_gets_the_sizes_of_the_first_and_uses_none_up(name):
    size = SIZES[name]()
    first, second = size(), size()
    size = SIZES[name]()
    work = count_work(lambda: nn.silu(mx.zeros(int(size()) + 1)).sum())
    assert (work.by_operation["Sum"].flops, size()) == (first + 1, second)


def test_a_large_numpy_array_is_written_once_and_may_be_read(a):
    large = np.zeros(2**18)
    assert "large NumPy array" in missing(lambda: nn.silu(a + by_item(large).item()))
    assert large[0] == 1
    assert count_work(lambda: nn.silu(mx.array(large[:8], mx.float32))).complete


def test_a_queue_or_a_file_is_read_once(a):
    waiting, file = queue.SimpleQueue(), io.BytesIO(b"12")
    waiting.put(a)
    assert "queue or file" in missing(lambda: nn.silu(waiting.get_nowait()))
    assert "queue or file" in missing(lambda: nn.silu(a[: int(file.read(1))]))
    assert file.read() == b"2"


def test_counts_on_several_threads_do_not_disturb_each_other(a):
    mx.eval(a)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: count_work(nn.silu, a), range(8))) == {count_work(nn.silu, a)}


@pytest.mark.parametrize(("sizes", "repeatable"), [([4], True), ([4, 8], False)])
def test_a_benchmark_that_takes_batches_in_turn(sizes, repeatable):
    batches = itertools.cycle(sizes)
    workload = Workload(lambda: nn.silu(mx.zeros(next(batches))).sum())
    workload.first_call()
    assert count_workload(workload).repeatable is repeatable


POSITION = 0


class Counters:
    steps = 0


def test_globals_and_class_attributes_end_as_after_one_call(a, monkeypatch):
    def step():
        global POSITION
        POSITION += 1
        Counters.steps += 1
        return nn.silu(a[:POSITION])

    monkeypatch.setitem(globals(), "POSITION", 0)
    monkeypatch.setattr(Counters, "steps", 0)
    assert (count_work(step).bytes, POSITION, Counters.steps) == (2 * 8 * 4, 1, 1)


class Trainer:
    steps = 0
    kept: ClassVar[list[mx.array]] = []

    def step(self, x):
        self._update(x)
        return mx.contiguous(x[: self.position])

    def _update(self, x):
        type(self).steps += 1
        self.kept.append(x @ x)

    @property
    def position(self):
        global POSITION
        POSITION += 1
        return POSITION


@pytest.mark.parametrize("passed", [False, True])
def test_what_a_method_changes_through_other_members_is_counted_and_changed_once(a, monkeypatch, passed):
    monkeypatch.setitem(globals(), "POSITION", 0)
    monkeypatch.setattr(Trainer, "steps", 0)
    monkeypatch.setattr(Trainer, "kept", [])
    work = count_work(lambda one: one.step(a), Trainer()) if passed else count_work(Trainer().step, a)
    assert (work.flops, work.complete) == (MATMUL, True)
    assert (POSITION, Trainer.steps, len(Trainer.kept)) == (1, 1, 1)


def test_a_coroutine_is_counted(a):
    async def product():
        return a @ a

    assert count_work(product).flops == MATMUL


def test_a_compiled_region_is_one_operation_that_moves_only_its_edges(a):
    def fn(x, y):
        return mx.exp(x * y + 1) - x

    plain, fused = (count_work(lambda f=f: f(a @ a, a) @ a) for f in (fn, mx.compile(fn)))
    assert fused.by_operation["Compiled"] == (1, 4 * 64, 3 * a.nbytes, ("float32",))
    assert (fused.operations, fused.flops) == (3, plain.flops)


STEPS = {
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y,
    "shift": lambda x, y: x - 2,
    "root": lambda x, y: mx.rsqrt(x),
    "matmul": lambda x, y: x @ y,
    "reduce": lambda x, y: x + y.sum(0),
    "select": lambda x, y: mx.where(x > y, x, 0),
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 99)), min_size=1), st.booleans())
def test_compiling_keeps_the_flops_and_adds_no_bytes(program, shapeless):
    def fn(*values):
        for name, other in program:
            values = (*values, STEPS[name](values[-1], values[other % len(values)]))
        return values[-1]

    a, b = mx.ones((4, 4)), mx.ones((4, 4))
    plain, fused = (
        count_work(lambda f=f: f(a + b, f(a, b))) for f in (fn, mx.compile(fn, shapeless=shapeless))
    )
    assert fused.complete
    assert fused.bytes <= plain.bytes
    assert fused.flops <= plain.flops  # compiling merges equal operations
    if not any(name == "reduce" for name, _ in program):
        assert fused.flops == plain.flops


def missing(fn, *args):
    work = count_work(fn, *args)
    assert not work.complete
    return " ".join(work.missing)


def test_what_cannot_be_seen_is_named(a):
    def loss(x):
        return (x @ x).sum() * (x @ x).sum().item()

    batches = iter([a, a * 2])
    assert "CustomTransforms" in missing(mx.checkpoint(lambda x: x @ x), a)
    assert "inside a gradient" in missing(mx.grad(loss), a)
    assert "iterator" in missing(lambda: nn.silu(next(batches)))
    assert next(batches)[0, 0] == 2
    calls = ctypes.c_int()  # which cannot be put back
    assert "another graph" in missing(lambda: [nn.silu(a) for _ in range(by_attribute(calls))])
    assert "another graph" in missing(lambda: nn.silu(a[: by_attribute(calls)]))


@pytest.mark.parametrize("name", ["export_function", "export_to_dot"])
@pytest.mark.parametrize("changed", [None, lambda *_: None])
def test_a_changed_export_api_is_named(a, monkeypatch, name, changed):
    monkeypatch.setattr(mx, name, changed)
    assert f"mx.{name} has changed" in missing(lambda: a @ a)


def test_a_graph_too_deep_for_the_usual_stack_is_skipped_with_a_note(a, monkeypatch):
    def chain(x):
        for _ in range(100_000):
            x = -x
        return x

    monkeypatch.setattr(trace, "MAX_OPERATIONS", 50_000)
    assert "over 50,000 operations" in missing(chain, a)


def test_an_array_is_refused_in_place_of_a_function(a):
    with pytest.raises(TypeError, match="needs a function"):
        count_work(a @ a)
