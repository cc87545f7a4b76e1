"""Counting on a CPU what Metal would run."""

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.counting import count
from pytest_mlx.counting.count import count_first_call, count_work, count_workload
from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.counting.work import METAL, VIEWS
from pytest_mlx.measure.memory import measure_memory
from pytest_mlx.measure.workload import Workload

pytestmark = pytest.mark.skipif(mx.device_count(mx.gpu) > 0, reason="a GPU's own graph is counted")


def normal(*shape):
    return mx.random.normal(shape).astype(mx.bfloat16)


def kernels(work):
    assert work.missing == ()
    return {name: one.calls for name, one in work.by_operation.items() if name not in VIEWS}


def rope(x):
    return mx.fast.rope(x, 64, traditional=False, base=1e4, scale=1.0, offset=3)


def attention(q, k, v, **options):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, **options)


CALLS = {
    "RMSNorm": (lambda x, w: mx.fast.rms_norm(x, w, 1e-5), [(32, 64), (64,)]),
    "LayerNorm": (lambda x, w: mx.fast.layer_norm(x, w, None, 1e-5), [(32, 64), (64,)]),
    "RoPE": (rope, [(1, 2, 16, 64)]),
    "ScaledDotProductAttention": (attention, [(1, 4, 16, 64), (1, 2, 16, 64), (1, 2, 16, 64)]),
}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("transform", [lambda fn: fn, mx.compile], ids=["plain", "compiled"])
def test_a_fast_call_is_one_kernel_with_the_same_values(kind, transform):
    fn, shapes = CALLS[kind]
    arrays, fn = [normal(*shape) for shape in shapes], transform(fn)
    expected = fn(*arrays)  # which leaves the CPU's graph in mx.compile's cache
    work = count_work(fn, *arrays)
    assert (kernels(work), work.machine, work.dtypes) == ({kind: 1}, "Metal", {"bfloat16"})
    assert work.bytes == expected.nbytes + sum(one.nbytes for one in arrays)
    with MetalGraph().building():
        assert mx.array_equal(CALLS[kind][0](*arrays), CALLS[kind][0](*arrays))
        found = transform(lambda *arrays: CALLS[kind][0](*arrays))(*arrays)
    assert mx.array_equal(found, expected)


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("transform", [lambda fn: fn, mx.compile], ids=["plain", "compiled"])
def test_its_gradient_is_one_more(kind, transform):
    fn, shapes = CALLS[kind]
    arrays = [normal(*shape) for shape in shapes]
    if (
        kind == "ScaledDotProductAttention"
        and "window_size" not in mx.fast.scaled_dot_product_attention.__doc__
    ):
        pytest.skip("this MLX has no fused gradient of attention")

    gradient = normal(*shapes[0])
    mx.eval(gradient)

    def both(*arrays):
        return mx.vjp(fn, arrays, [gradient])

    expected = {"RoPE": 2} if kind == "RoPE" else {kind: 1, f"{kind}VJP": 1}
    assert kernels(count_work(transform(both), *arrays)) == expected
    with MetalGraph().building():
        _, found = both(*arrays)
    assert all(map(mx.array_equal, found, both(*arrays)[1]))


def test_two_norms_that_share_a_gradient_stay_two():
    def loss(a, b, w):
        return (mx.fast.rms_norm(a, w, 1e-5) + mx.fast.rms_norm(b, w, 1e-5)).square().sum()

    work = count_work(mx.grad(loss, (0, 1, 2)), normal(4, 64), normal(4, 64), normal(64))
    assert kernels(work)["RMSNormVJP"] == 2


@pytest.mark.parametrize("transform", [mx.vmap, lambda fn: mx.compile(fn, shapeless=True)])
def test_a_kernel_is_not_fused_with_its_neighbours(transform):
    work = count_work(transform(lambda x: mx.fast.rms_norm(mx.exp(x), None, 1e-5)), normal(4, 64))
    assert kernels(work) == {"Exp": 1, "RMSNorm": 1}


@pytest.mark.parametrize(
    ("queries", "heads", "size", "options", "is_fused"),
    [
        (16, 2, 80, {}, True),
        (16, 2, 56, {}, False),
        (16, 2, 256, {"mask": "causal"}, False),
        (16, 2, 256, {"force_fused": True}, True),
        (1, 2, 256, {}, True),
        (1, 2, 80, {}, False),
        (8, 4, 64, {}, True),
        (8, 8, 64, {}, False),
    ],
)
def test_attention_is_fused_only_where_metal_fuses_it(queries, heads, size, options, is_fused):
    q, k = normal(1, heads, queries, size), normal(1, 1, 16, size)
    found = kernels(count_work(attention, q, k, k, **options))
    assert ("ScaledDotProductAttention" in found, "Softmax" in found) == (is_fused, not is_fused)


def test_dequantizing_is_one_kernel():
    assert kernels(count_work(mx.dequantize, *mx.quantize(normal(8, 64)))) == {"Quantize": 1}


def test_the_cpu_is_counted_when_it_is_named(monkeypatch):
    x = normal(4, 64)
    assert "RMSNorm" not in kernels(count_work(mx.fast.rms_norm, x, None, 1e-5, stream=mx.cpu))
    monkeypatch.setattr(count, "cpu_named", True)
    work = count_work(mx.fast.rms_norm, x, None, 1e-5)
    assert (work.machine, "Rsqrt" in kernels(work)) == (None, True)


def benchmarked(fn, *args):
    workload = Workload(fn, args)
    with MetalGraph().building():
        workload.prepare_first()
        count_first_call(workload)
        work = count_workload(workload)
        workload.counted_peaks = work.peaks
        return work, measure_memory(workload)


def cost(fn, *args):
    return METAL.of_work(benchmarked(fn, *args)[0])


def test_scores_that_metal_never_holds_are_in_no_peak():
    q = mx.random.normal((1, 1, 512, 64))
    assert benchmarked(attention, q, q, q)[1].peak_bytes == pytest.approx(q.nbytes, abs=1024)
    narrow = q[..., :56]
    assert 1 < benchmarked(attention, narrow, narrow, narrow)[1].peak_bytes / (512 * 512 * 4) < 1.5


@pytest.mark.parametrize(
    ("operation", "arrays"),
    [
        (mx.exp, 1),
        (lambda x: mx.softmax(x, axis=-1), 1),
        (lambda x: mx.cumsum(x, axis=-1), 1),
        (mx.hadamard_transform, 1),
        (lambda x: mx.fast.rms_norm(x, None, 1e-5), 1),
        (lambda x: mx.fast.layer_norm(x, None, None, 1e-5), 1),
        (lambda x: x + mx.softmax(x, axis=-1), 2),
        (lambda x: x @ x, 2),
    ],
)
def test_a_kernel_writes_over_an_input_that_nothing_else_needs(operation, arrays):
    x = mx.random.normal((1, 512, 512))
    peak = benchmarked(lambda: operation(x @ x))[1].peak_bytes
    assert peak == pytest.approx(arrays * x.nbytes, rel=0.01)


def test_state_that_is_replaced_is_freed_on_the_way_to_the_peak():
    def step(state):
        state[:] = [mx.cumsum(one) for one in state]

    state = [mx.random.normal((4096,)) for _ in range(8)]
    assert benchmarked(step, state)[1].peak_bytes == pytest.approx(4096 * 4, abs=1024)


def test_a_wait_behind_queued_work_costs_less_than_one_that_drains_the_queue():
    def decode(w, x, overlap):
        y = x @ w
        for _ in range(6):
            following = y @ w
            if overlap:
                mx.async_eval(following)
            y.tolist()
            y = following
        return y

    w, x = normal(8, 8), normal(1, 8)
    assert cost(decode, w, x, False) > cost(decode, w, x, True) + 4 * METAL.wait_seconds


def test_a_function_that_is_traced_at_each_call_pays_for_it_on_its_line():
    def chain(x):
        return mx.tanh(x) * 2 + x

    def again(x):
        return mx.compile(lambda x: chain(x))(x)

    x, once = normal(64), mx.compile(chain)
    work, _ = benchmarked(again, x)
    assert METAL.of_work(work) > 1.5 * cost(once, x)
    assert [line.function for line in work.by_line.values() if "traced" in line.terms] == [
        again.__qualname__.replace(".<locals>", "")
    ]


def test_state_that_the_first_call_makes_is_no_trace_at_each_call():
    model, state = nn.Linear(8, 8), {}

    @lambda fn: mx.compile(fn, inputs=state, outputs=state)
    def step(x):
        state["total"] = state.get("total", 0) + mx.tanh(model(x)) * 2
        return x + 1

    assert "traced" not in benchmarked(step, normal(8))[0].terms


def test_the_lines_that_asked_for_metal_are_named():
    def choose(x):
        if mx.default_device() == mx.gpu or mx.metal.is_available():
            return x
        return x + 1

    (line,) = count_work(choose, normal(4)).no_metal
    assert line.endswith(f"test_metal.py:{choose.__code__.co_firstlineno + 1}")


def test_state_that_a_compiled_function_leaves_alone_is_not_freed():
    state = {"frozen": [mx.ones((64, 64)) for _ in range(8)], "trained": mx.ones((64, 64))}

    def step():
        kept = [mx.cumsum(state["trained"] @ one, 0) for one in state["frozen"]]
        state["trained"] = mx.stack(kept).sum(0)

    compiled = mx.compile(step, inputs=state, outputs=state)
    assert benchmarked(compiled)[1].peak_bytes == pytest.approx(benchmarked(step)[1].peak_bytes, rel=0.1)
