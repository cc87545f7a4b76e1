"""Prefill, decoding and time to first token of the runtime. The plugin records each one's peak memory."""

import mlx.core as mx
import pytest

from benchmarks.harness.bench import STEADY_STEPS, bench_for, every_size
from benchmarks.harness.scheduler import Request

pytestmark = every_size

DECODE_STEPS = 32
# By weights first, so that each model is built once.
DECODE_CASES = [
    *((16, batch, context) for context in (256, 4096) for batch in (1, 8, 32)),
    *((bits, batch, 256) for bits in (8, 4) for batch in (1, 32)),
]


@pytest.mark.parametrize(("batch", "context"), [(1, 256), (8, 256), (32, 256), (1, 4096)])
def test_prefill(mlx_benchmark, size, batch, context):
    bench = bench_for(size, 16)
    prompts = [bench.tokens(context, seed) for seed in range(batch)]
    mlx_benchmark.configure(tokens=batch * context)
    hits = bench.scheduler.hit_tokens
    outputs = mlx_benchmark(lambda: bench.generate(prompts, [1] * batch))
    assert [len(output) for output in outputs] == [1] * batch
    assert bench.scheduler.hit_tokens == hits


@pytest.mark.parametrize("prefix", ["miss", "hit"])
def test_first_token(mlx_benchmark, size, prefix):
    """2,048 tokens that may be cached, then 15 that are not."""
    bench = bench_for(size, 16)
    prompts = [bench.tokens(2048 + 15)]
    bench.generate(prompts, [1])
    hits = bench.scheduler.hit_tokens
    mlx_benchmark(lambda: bench.generate(prompts, [1], cached=prefix == "hit"))
    assert (bench.scheduler.hit_tokens > hits) == (prefix == "hit")


def test_steady_arrivals(mlx_benchmark, size):
    """Rows join and leave all the time, as they do in a server."""
    bench = bench_for(size, 16)
    prompts, counts = bench.mixed()
    if size == "tiny":
        prompts, counts = [prompt[:32] for prompt in prompts[:8]], [count // 4 for count in counts[:8]]
    mlx_benchmark.configure(tokens=sum(counts))
    outputs = mlx_benchmark(lambda: bench.generate(prompts, counts, every=STEADY_STEPS))
    assert list(map(len, outputs)) == counts


@pytest.mark.parametrize(("bits", "batch", "context"), DECODE_CASES)
def test_decode(mlx_benchmark, note, size, bits, batch, context):
    bench = bench_for(size, bits)
    scheduler, model = bench.scheduler, bench.model
    # Rows differ in length, as they do in a server. They share a prefix only to make the set-up quick.
    lengths = [context + row for row in range(batch)]
    requests = []

    def begin():
        scheduler.abort()
        requests[:] = [Request(bench.tokens(length), 10 * DECODE_STEPS) for length in lengths]
        scheduler.submit(requests)
        while not requests[-1].output:
            scheduler.step()

    def decode():
        return all(scheduler.step() for _ in range(DECODE_STEPS))

    # The least that a step must read: the weights once, and every row's keys and values.
    step_bytes = model.weight_bytes + (sum(lengths) + batch * DECODE_STEPS // 2) * model.kv_bytes_per_token
    mlx_benchmark.configure(setup=begin, tokens=batch * DECODE_STEPS, bytes=step_bytes * DECODE_STEPS)
    try:
        assert mlx_benchmark(decode)
    finally:
        scheduler.abort()
        mx.clear_cache()
    assert all(len(request.output) > DECODE_STEPS for request in requests)
    weights, cache = model.weight_bytes / batch, (step_bytes - model.weight_bytes) / batch
    note(f"a token reads {weights / 1e6:.4g} MB of weights and {cache / 1e6:.4g} MB of keys and values")
    if (work := mlx_benchmark.result.work).complete:
        operations, traffic = work.operations / DECODE_STEPS, work.bytes / DECODE_STEPS / step_bytes
        note(f"as counted, a step has {operations:.0f} operations and moves {traffic:.2f} times the least")
