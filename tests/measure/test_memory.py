import itertools
import os
import sys
import threading
import time

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.measure.memory import measure_memory, peak_of
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import time_workload
from pytest_mlx.measure.workload import Workload

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process order its threads")


def started(fn, *args):
    workload = Workload(fn, args)
    workload.first_call()
    return workload


def rotate_and_add(x, times):
    for _ in range(times):
        x = mx.concatenate([x[1:], x[:1]]) + x
    return x


def test_work_that_is_queued_ahead_is_not_counted():
    x = mx.ones(2**16)
    with mx.stream(mx.cpu):
        assert measure_memory(started(rotate_and_add, x, 40)).peak_bytes <= 4 * x.nbytes


@linux
def test_earlier_work_does_not_change_the_peak():
    def append(x):
        for _ in range(8):
            x = mx.concatenate([x, mx.ones(1024)])
        return x

    peaks = []
    with mx.stream(mx.cpu):
        workload = started(append, mx.ones(2**16))
        for views in range(10):
            calls = []
            for _ in range(5):
                mx.eval([mx.stop_gradient(mx.array(1)) for _ in range(views)])
                calls.append(peak_of(workload, lambda: workload.run(1))[0])
            peaks.append(sorted(calls)[2])
    assert len(set(peaks)) == 1, peaks


def test_a_peak_that_doubles_on_some_calls_is_given_at_its_highest():
    x, turns = mx.ones(2**18), itertools.count()
    workload = started(lambda: [x + x, x * x] if next(turns) % 4 == 0 else x + x)
    assert measure_memory(workload).peak_bytes == 2 * x.nbytes


@pytest.mark.parametrize("pause", [0, 0.07])
def test_a_slow_machine_sees_the_same_rare_peak(pause):
    x, turns = mx.ones(2**18), itertools.count(1)

    def sometimes():
        time.sleep(pause)
        return [x + x, x * x] if next(turns) % 8 == 0 else x + x

    assert measure_memory(started(sometimes)).peak_bytes == 2 * x.nbytes


def test_the_peak_of_code_that_leaks_does_not_depend_on_how_long_it_was_timed(monkeypatch):
    def append():
        module = sys.modules[__name__]  # out of sight, so it is a leak and not state
        module.kept = mx.concatenate([module.kept, mx.ones(2**10)])
        return module.kept.sum()

    found = []
    for rounds in (3, 12):
        monkeypatch.setattr(sys.modules[__name__], "kept", mx.ones(2**10), raising=False)
        found.append(time_workload(started(append), StoppingRule(max_seconds=0, min_rounds=rounds)).memory)
    assert found[0].leak_bytes
    assert found[0].peak_bytes == pytest.approx(found[1].peak_bytes, abs=1024)


@linux
def test_the_limits_and_every_threads_scheduling_are_restored_after_an_error():
    def settings(thread=0):
        mx.set_memory_limit(limit := mx.set_memory_limit(2**62))  # MLX 0.31.0 has no getter
        return os.sched_getaffinity(thread), os.sched_getscheduler(thread), limit

    done = threading.Event()
    born_inside = threading.Thread(target=done.wait, daemon=True)

    def fail():
        born_inside.start()
        raise KeyError

    before = settings()
    with mx.stream(mx.cpu), pytest.raises(KeyError):
        peak_of(started(int), fail)
    assert settings() == settings(born_inside.native_id) == before
    done.set()


def test_input_memory_tells_a_model_from_its_quantized_form():
    model, x = nn.Sequential(nn.Linear(256, 256, bias=False)), mx.ones((1, 256))
    assert measure_memory(started(model, x)).input_bytes == 4 * (256 * 256 + 256)
    nn.quantize(model, bits=4)
    assert measure_memory(started(lambda: model(x))).input_bytes < 256 * 256


def test_a_slice_that_pins_its_buffer_shows_as_retained_memory(request):
    limit = mx.set_cache_limit(2**26)  # a server's test may have lowered it
    request.addfinalizer(lambda: mx.set_cache_limit(limit))
    x = mx.ones((1024, 256))
    pinned = measure_memory(started(lambda: (x * 2)[-3:]))
    copied = measure_memory(started(lambda: (x * 2)[-3:] + 0))
    assert copied.retained_bytes < x.nbytes / 10 < x.nbytes <= pinned.retained_bytes
    mx.eval(x * 2)
    if mx.get_cache_memory():  # the CPU build of MLX 0.31.0 has no cache
        assert copied.cache_bytes >= x.nbytes


@linux
def test_a_long_calls_one_peak_does_not_depend_on_earlier_work_on_a_librarys_stream():
    generate = pytest.importorskip("mlx_lm.generate")
    from benchmarks.harness import models

    model, prompt, peaks = models.build(models.LLAMA_TINY), mx.arange(64), set()
    for earlier in range(5):
        workload = started(lambda: list(generate.generate_step(prompt, model, max_tokens=2)))
        workload.long = True
        with mx.stream(generate.generation_stream):
            mx.eval([prompt + n for n in range(earlier)])
        peaks.add(measure_memory(workload).peak_bytes)
    assert len(peaks) == 1
