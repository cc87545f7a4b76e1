"""Running without computing large arrays, in the ways that models' code asks for."""

import copy
import time
import timeit
from pathlib import Path

import mlx.core as mx
import pytest

from pytest_mlx.bench.estimator import Estimator
from pytest_mlx.counting.clock import Clock
from pytest_mlx.counting.count import count_work
from pytest_mlx.counting.work import METAL
from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.hardware.machines import read_machine
from pytest_mlx.measure.graph import Listing

WIDTH = 1024  # a square matrix of it is large


@pytest.fixture
def weights():
    """A large matrix of ones, in an estimate. What is really computed from it has no zeros."""
    with Estimator(read_machine("M1", Path(), builtin_chips())).active():
        yield mx.ones((WIDTH, WIDTH))


@pytest.mark.parametrize("use", [lambda x: x.at[0].add(1), lambda x: next(iter(x))], ids=["at", "iteration"])
def test_a_helper_object_passes_on_whether_its_array_has_values(weights, use):
    assert use(weights.sum(0)[:4]).sum().item() == 0
    assert use(mx.ones(4)).sum().item() > 0


def test_a_copy_of_a_cache_keeps_its_small_values(weights):
    _, padding = copy.deepcopy([weights, mx.array([3, 0]) + 1])
    assert padding.tolist() == [4, 1]


def custom_kernel(x):
    kernel = mx.fast.metal_kernel(name="scan", input_names=["x"], output_names=["y", "state"], source="")
    return kernel(inputs=[x], output_shapes=[x.shape] * 2, output_dtypes=[x.dtype] * 2, grid=(1, 1, 1))


KEEPING = {
    "slice": lambda x: (x, x[:1]),
    "contiguous": lambda x: (x, mx.contiguous(x[:1])),
    "custom kernel": custom_kernel,
}


@pytest.mark.parametrize("keep", KEEPING)
def test_state_that_a_step_keeps_does_not_chain_the_graphs(weights, keep):
    sizes = []

    def steps():
        state = mx.zeros((1, WIDTH))
        for _ in range(4):
            y, state = KEEPING[keep](state @ weights)
            sizes.append(Listing([y]).size)
            mx.eval(y)

    work = count_work(steps)
    assert work.by_operation["Matmul"][:2] == (4, 4 * 2 * WIDTH**2)
    assert sizes[1] == sizes[3]


def test_a_custom_kernel_has_no_values_though_its_operands_do(weights):
    assert custom_kernel(mx.ones(4))[0].tolist() == [0] * 4


def test_work_that_one_step_leaves_to_the_next_is_counted_once(weights):
    scale = mx.compile(lambda x, weights: x * mx.sin(weights))  # whose sine is the same in each step

    def steps():
        state = mx.zeros((1, WIDTH))
        for _ in range(4):
            y = scale(state @ weights, weights)[:1]
            state = mx.exp(y)
            mx.eval(y)

    work = count_work(steps)
    assert work.complete
    assert work.by_operation["Matmul"][:2] == (4, 4 * 2 * WIDTH**2)
    assert work.by_operation["Exp"][:2] == (3, 3 * WIDTH)


def test_the_clock_never_stands_still():
    clock = Clock()
    with clock.installed(), clock.replay([], [METAL]):
        assert time.perf_counter() < time.perf_counter() < 1e-6


def test_a_reading_of_the_clock_can_be_copied():
    clock = Clock()
    with clock.installed(), clock.replay([], [METAL, METAL]):
        reading = time.perf_counter()
    assert copy.deepcopy(reading).each.tolist() == reading.each.tolist()


def test_a_compiled_step_holds_only_its_newest_state(weights):
    state = {"frozen": weights, "trained": weights + 1}

    def train():
        state["trained"] += state["frozen"]

    step, in_use = mx.compile(train, inputs=state, outputs=state), []
    for _ in range(4):
        step()
        mx.eval(state)
        in_use.append(mx.get_active_memory() // weights.nbytes)
    assert in_use[1] == in_use[3]


@pytest.mark.parametrize(
    ("keep", "matrices"),
    [
        (lambda w: mx.split(w * 2, 4), 1),
        (lambda w: (w * 2)[:1], 1),
        (lambda w: mx.contiguous((w * 2)[:1]), 0),
        (lambda w: mx.broadcast_to(w.sum(), w.shape), 0),
        (lambda w: w.reshape(-1), 0),
        (lambda w: w.T.reshape(-1), 1),
        (lambda w: mx.repeat(w, 4, axis=0), 4),
        (lambda w: mx.repeat(w[None], 4, axis=0), 0),
    ],
    ids=["split", "slice", "copied slice", "broadcast", "reshape", "copying reshape", "repeat", "batch"],
)
def test_views_hold_the_buffer_of_an_array_that_python_has_dropped(weights, keep, matrices):
    mx.eval(weights)
    before = mx.get_active_memory()
    mx.eval(views := keep(weights))
    assert round((mx.get_active_memory() - before) / weights.nbytes, 2) == matrices
    del views
    assert mx.get_active_memory() - before < 1024


def test_an_array_that_is_overwritten_whole_lets_go_of_its_old_value(weights):
    mx.eval(weights, other := weights + 1)
    before = mx.get_active_memory()
    other[:] = weights
    mx.eval(other)
    assert round((before - mx.get_active_memory()) / weights.nbytes, 2) == 1


def test_kernels_with_arguments_of_one_form_are_counted_apart(weights):
    def norms():
        return [mx.fast.rms_norm(x, None, 1e-5) for x in (weights, weights * 2, weights[:512])]

    counted = count_work(norms).by_operation["RMSNorm"]
    assert (counted.calls, counted.bytes) == (3, 2 * 2.5 * weights.nbytes)
    with pytest.raises(ValueError, match="rms_norm"):
        mx.fast.rms_norm(weights, mx.ones(3), 1e-5)


def test_attention_that_was_once_forced_is_not_fused_otherwise(weights):
    x = weights.reshape(1, 4, 1024, 256)
    for is_forced in (True, False, True):
        work = count_work(mx.fast.scaled_dot_product_attention, x, x, x, scale=1.0, force_fused=is_forced)
        assert ("Softmax" in work.by_operation) != is_forced


def test_timeit_has_the_same_clock():
    clock = Clock()
    with clock.installed(), clock.replay([], [METAL]):
        assert timeit.default_timer() < time.perf_counter() < 1e-6
