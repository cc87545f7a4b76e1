"""mlx_benchmark against other clocks.

    pytest --mlx-bench --mlx-suite=off benchmarks/peers/test_accuracy.py -s

Each case prints a ratio and asserts nothing about time. The machine's speed drifts, so a case is repeated
with its peer timed just before and after. The figure is the median of the turns in which those two agree.
"""

import statistics
import time
from collections import defaultdict

import mlx.core as mx
import pytest

GPU = mx.default_device().type == mx.gpu
TURNS = range(3 if GPU else 21)
pytestmark = pytest.mark.benchmark(max_time=0.15 if GPU else 0.03)


@pytest.fixture(scope="module")
def ratios():
    found = defaultdict(list)
    yield found
    for name, values in found.items():
        print(f"\n{name}, {len(values)} turns: {statistics.median(values):.3f}", end="")


def eval_loop_seconds(work):
    mx.eval(work(), work())
    seconds = []
    for _ in range(15):
        start = time.perf_counter()
        mx.eval(work())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


CASES = {
    "matmul": (lambda a: a @ a, (4096, 4096) if GPU else (144, 144)),
    "sine": (mx.sin, (1 << 27 if GPU else 1 << 17,)),
    "add": (lambda a: a + a, (1 << 28 if GPU else 1 << 22,)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("turn", TURNS)
def test_against_an_eval_loop(mlx_benchmark, ratios, name, turn):
    operation, shape = CASES[name]
    a = mx.random.normal(shape)
    before = eval_loop_seconds(lambda: operation(a))
    output = mlx_benchmark(operation, a)
    after = eval_loop_seconds(lambda: operation(a))
    if abs(after / before - 1) < 0.1:
        ratios[f"{name} against an eval loop"].append(2 * mlx_benchmark.result.seconds / (before + after))
    assert output.shape == shape


@pytest.mark.requires_backend("cuda")
@pytest.mark.parametrize("pipelined", [True, False])
@pytest.mark.parametrize("turn", TURNS)
def test_against_cuda_events(mlx_benchmark, ratios, pipelined, turn):
    torch = pytest.importorskip("torch")
    count = 1 << 30
    a, b = mx.random.uniform(shape=(count,)), mx.random.uniform(shape=(count,))
    mlx_benchmark.configure(pipelined=pipelined)
    output = mlx_benchmark(mx.add, a, b)

    x, y, out = (torch.rand(count, device="cuda") for _ in range(3))
    seconds = []
    for _ in range(30):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        torch.add(x, y, out=out)
        stop.record()
        stop.synchronize()
        seconds.append(start.elapsed_time(stop) / 1000)
    label = f"add of 4 GiB arrays, pipelined={pipelined}, against CUDA events"
    ratios[label].append(mlx_benchmark.result.seconds / statistics.median(seconds))
    assert mx.array_equal(output[:8], a[:8] + b[:8])
