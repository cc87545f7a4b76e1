"""How long does count_work take?

python -m benchmarks.peers.count_speed
"""

import timeit

import mlx.core as mx
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache

from benchmarks.harness.models import LLAMA_1B
from pytest_mlx import count_work


def report(name, count):
    operations = count().operations
    seconds = sorted(timeit.repeat(count, "gc.enable()", number=1, repeat=3))[1]
    print(f"{name}: {operations:,} operations in {seconds:.2f} s, {seconds / operations * 1e6:.0f} us each")


def main():
    for layers in (16, 64, 128):
        model = llama.Model(llama.ModelArgs.from_dict(LLAMA_1B | {"num_hidden_layers": layers}))
        model.set_dtype(mx.bfloat16)
        for tokens in (1, 512) if layers == 16 else (1,):
            report(
                f"Llama 1B with {layers} layers, {tokens} tokens",
                lambda model=model, tokens=tokens: count_work(
                    model, mx.array([[0] * tokens]), cache=make_prompt_cache(model)
                ),
            )


if __name__ == "__main__":
    main()
