"""Which calls of a benchmark are counted, how much of a long one, and on which threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.counting.count import count_first_call, count_work, count_workload
from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.measure.memory import measure_memory
from pytest_mlx.measure.workload import Workload

MATMUL = 2 * 8**3


def counted(fn, *args):
    workload = Workload(fn, args)
    workload.prepare_first()
    count_first_call(workload)
    return count_workload(workload), workload


@pytest.mark.parametrize("activation", [mx.tanh, nn.silu], ids=["plain", "compiled"])
def test_work_that_varies_is_that_of_the_third_call_and_the_fourth(activation):
    def step(cache, x):
        cache[0] = mx.concatenate([cache[0], activation(x)])
        return cache[0] @ x.T

    cache = [mx.zeros((0, 8))]
    work, _ = counted(step, cache, mx.ones((1, 8)))
    assert (work.complete, work.repeatable, work.later.complete, len(cache[0])) == (True, False, True, 4)
    assert [one.by_operation["Matmul"].flops for one in (work, work.later)] == [3 * 16, 4 * 16]
    assert sum(line.flops for line in work.by_line.values()) == work.flops
    assert not work.later.by_line


@pytest.mark.parametrize("prompt", [8, 253, 254, 255])  # the cache grows after 256 tokens
def test_a_step_on_a_real_cache_is_counted_as_that_step_alone(prompt):
    caches = pytest.importorskip("mlx_lm.models.cache")
    from benchmarks.harness import models

    def filled(steps):
        cache = caches.make_prompt_cache(model)
        for tokens in [mx.arange(prompt)[None], *[token] * steps]:
            mx.eval(model(tokens, cache))
        return cache

    model, token = models.build(models.LLAMA_TINY), mx.array([[1]])
    cache = filled(0)
    with MetalGraph().building() if mx.default_device() == mx.cpu else contextlib.nullcontext():
        work, _ = counted(model, token, cache)
    assert (work.complete, cache[0].offset) == (True, prompt + 4)
    for one, steps in ((work, 2), (work.later, 3)):
        alone = count_work(model, token, filled(steps))
        assert (one.operations, one.flops, one.bytes) == (alone.operations, alone.flops, alone.bytes)


def test_a_replaced_cache_is_updated_in_place_also_beside_compiled_code():
    def step(state, x):
        state[0] = state[0].at[:1].add(nn.silu(x))

    work, _ = counted(step, [mx.zeros((1024, 8))], mx.ones((1, 8)))
    assert work.complete
    assert work.bytes < 1024


@pytest.mark.parametrize("activation", [mx.tanh, nn.silu], ids=["plain", "compiled"])
def test_a_long_call_is_sampled_from_its_first_step_to_its_last(activation):
    def generate(x, w):
        kept = []
        for position in range(120):
            for _ in range(100):
                x = -x
            context = mx.ones((position + 1, 8)) @ w
            if position == 77:
                context = mx.sort(context)
            kept.append(activation(x))
            mx.eval(context, kept[-1])
        return kept

    x = mx.ones((32, 32))
    work, workload = counted(generate, x, mx.ones((8, 8)))
    assert (work.complete, work.repeatable, work.waits) == (True, True, 120)
    assert work.sample < 0.5
    assert work.by_operation["Negative"][:2] == (12_000, 12_000 * x.size)
    assert work.by_operation["Matmul"].flops == pytest.approx(sum(range(121)) * 2 * 64, rel=0.01)
    assert work.by_operation["Sort"].flops == 78 * 8 * 3
    for figure in ("operations", "flops", "bytes", "waits"):
        assert sum(getattr(line, figure) for line in work.by_line.values()) == getattr(work, figure)
    (keeping,) = (line for line in work.by_line.values() if "kept.append" in line.source)
    assert keeping.retained_bytes == 120 * x.nbytes
    workload.long = True
    assert 120 * x.nbytes <= measure_memory(workload).peak_bytes < 150 * x.nbytes


def test_work_that_only_the_first_call_does_is_in_its_count():
    def answer(session, x):
        if not session:
            session["state"] = x @ x @ x
        return session["state"] @ x

    workload = Workload(answer, ({}, mx.ones((8, 8))))
    workload.prepare_first()
    first, work = count_first_call(workload)
    assert (work.flops, work.waits, len(work.by_line), first.output[0, 0]) == (3 * MATMUL, 0, 2, 8**3)
    assert count_workload(workload).flops == MATMUL


def test_a_loader_that_runs_beside_the_function_is_not_counted():
    a, go, reached = mx.ones((8, 8)), threading.Event(), threading.Event()

    def load():
        go.wait()
        reached.set()
        mx.eval(mx.ones((32, 32)) @ mx.ones((32, 32)))

    def step():
        go.set()
        reached.wait()
        return a @ a

    (loader := threading.Thread(target=load)).start()
    work = count_work(step)
    loader.join()
    assert (work.flops, work.waits, work.complete) == (MATMUL, 0, True)


def test_work_that_is_handed_to_an_older_pool_is_named_as_missing():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        work = count_work(lambda: pool.submit(lambda: mx.eval(mx.ones(8) * 2)).result())
    assert not work.knows("operations")
    assert "a thread that it did not start" in work.missing[0]
