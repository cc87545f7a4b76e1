"""The runtime against mlx-vlm's own generation, interleaved, on the same weights and processed images.

python -m benchmarks.peers.serving_mlx_vlm
"""

from itertools import count

import mlx.core as mx
import pytest

from benchmarks.harness.bench import LARGE
from benchmarks.harness.images import MODELS, image_bench_for
from benchmarks.harness.scripts import run_benchmarks

REQUESTS, ANSWER_TOKENS = 16, 32

pytestmark = pytest.mark.parametrize(
    "name",
    [name if name.startswith("tiny") else pytest.param(name, marks=LARGE) for name in MODELS],
    scope="module",
)


@pytest.fixture
def bench(name):
    return image_bench_for(name, mx.float32 if name.startswith("tiny") else mx.bfloat16)


@pytest.fixture
def race(mlx_benchmark, note):
    def run(theirs, ours, their_calls=1):
        """`ours` does the work of so many calls of `theirs`."""
        mlx_benchmark.configure(output_tolerance=None)  # the sides may get other questions, or more of them
        found = mlx_benchmark.compare(theirs, ours)
        speedup, low, high = (their_calls * ratio for ratio in (found.speedup, found.low, found.high))
        note(f"{speedup:.2f} times as fast as mlx-vlm ({low:.2f} to {high:.2f})")

    return run


def afresh(bench, work, tokens):
    bench.forget()
    return bench.ours(work, tokens)


def test_the_encoder_stays_within_its_budget(bench, note):
    peak, estimate = bench.encoder_memory()
    note(f"{peak / 2**20:.0f} MiB of an estimated {estimate / 2**20:.0f}")
    assert peak <= estimate


def test_first_token_of_a_new_image(bench, race):
    image = bench.image(0)
    work = [(image, bench.prompt(image, 0))]
    race(lambda: bench.theirs(work, 1), lambda: afresh(bench, work, 1))


def test_first_token_of_a_repeated_image(bench, race):
    """Each call asks a new question."""
    image, seeds = bench.image(0), count()

    def work():
        return [(image, bench.prompt(image, next(seeds)))]

    afresh(bench, work(), 1)
    race(lambda: bench.theirs(work(), 1), lambda: bench.ours(work(), 1))


def test_16_images_at_once(bench, race):
    """The requests are of one size and mlx-vlm keeps nothing between them, so one stands for each of them."""
    images = map(bench.image, range(REQUESTS))
    work = [(image, bench.prompt(image, seed)) for seed, image in enumerate(images)]
    race(lambda: bench.theirs(work[:1], ANSWER_TOKENS), lambda: afresh(bench, work, ANSWER_TOKENS), REQUESTS)


if __name__ == "__main__":
    run_benchmarks(__file__, __doc__, smallest="tiny-qwen3-vl and repeated")
