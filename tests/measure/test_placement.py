import ctypes
import mmap
import random
import subprocess
import sys

import mlx.core as mx
import pytest

from vllm_mlx.measure.device import Target
from vllm_mlx.measure.placement import movable, moving
from vllm_mlx.measure.stopping import StoppingRule
from vllm_mlx.measure.timing import measure_in_placements
from vllm_mlx.measure.workload import Workload


def address(array):
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


@pytest.fixture
def cpu(hardware):
    with mx.stream(mx.cpu):
        yield Target(hardware, "cpu")


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.uint32, mx.bool_])
def test_an_array_moves_keeps_its_contents_and_comes_back(cpu, dtype):
    array = (mx.arange(2**20) % 7).astype(dtype).reshape(1024, 1024)
    contents, first = bytes(memoryview(array)), address(array)
    with moving(movable([array], cpu)) as move:
        move()
        assert address(array) != first
        assert (array.dtype, array.shape, bytes(memoryview(array))) == (dtype, (1024, 1024), contents)
    assert address(array) == first


@pytest.mark.parametrize(
    "views", [lambda a: [a.T], lambda a: [a[1:], a[:-1]], lambda a: [a, a.reshape(-1)], lambda a: [a[:1]]]
)
def test_what_a_copy_would_change_stays_where_it_is(cpu, views):
    base = mx.random.normal((1024, 1024))
    mx.eval(base)
    assert movable(views(base), cpu) == []


def test_every_placement_is_timed_and_no_update_is_lost(cpu):
    counter, constant, places = mx.arange(2**18), mx.arange(2**18), []

    def count(state):
        places.append(address(constant))
        state += 1

    workload = Workload(count, [counter])
    workload.first_call()
    found = measure_in_placements(workload, StoppingRule(max_seconds=0, min_rounds=8), cpu, dict)
    assert (len(found.samples), counter[0].item()) == (8, len(places))
    assert len(set(places)) >= 3


@pytest.mark.requires_backend("cpu")  # the GPU builds have allocators of their own
@pytest.mark.parametrize("holes", [0, 40])
def test_arrays_do_not_come_to_lie_in_the_same_places_again(cpu, holes):
    arrays = [mx.full((2**23,), value) for value in (1.0, 2.0)]
    mx.eval(arrays)
    # Earlier tests leave holes in the address space that fit an array exactly.
    regions = [mmap.mmap(-1, arrays[0].nbytes + mmap.PAGESIZE) for _ in range(2 * holes)]
    for region in regions[::2]:
        region.close()
    state, places = random.getstate(), set()
    with moving(arrays) as move:
        for _ in range(8):
            move()
            places.add((address(arrays[0]), address(arrays[1])))
    assert len(places) == 8
    assert random.getstate() == state


DISTANCES = """
import ctypes
import mlx.core as mx
from vllm_mlx.measure.placement import moving

arrays = [mx.full((2**23,), value) for value in (1.0, 2.0)]
mx.eval(arrays)
with moving(arrays) as move:
    for _ in range(8):
        move()
        first, second = (ctypes.addressof(ctypes.c_char.from_buffer(one)) for one in arrays)
        print((first - second) % 2**20)
"""


@pytest.mark.requires_backend("cpu")
def test_the_distance_between_arrays_differs_from_place_to_place():
    # A new process, since holes that earlier tests left can lie at equal distances.
    done = subprocess.run([sys.executable, "-c", DISTANCES], capture_output=True, text=True, check=True)
    assert len(set(done.stdout.split())) >= 5
