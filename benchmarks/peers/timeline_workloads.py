"""Three tiny benchmarks of mlx-lm, behind the figures in docs/timeline.md.

Copy this file into a clone of mlx-lm as tests/test_timeline.py, and run there:

    pytest-mlx timeline 65725dce..f39cb8e9 tests/test_timeline.py
"""

import mlx.core as mx
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler

VOCABULARY = 4096


def tiny_llama(**settings):
    mx.random.seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return llama.Model(
        llama.ModelArgs("llama", rms_norm_eps=1e-5, vocab_size=VOCABULARY, **sizes, **settings)
    )


def test_sampling(mlx_benchmark):
    logits = mx.random.normal((4, VOCABULARY), key=mx.random.key(0))
    mlx_benchmark(make_sampler(temp=0.7, top_p=0.9, min_p=0.05), logits - mx.logsumexp(logits, 1, True))


def test_prefill_with_yarn(mlx_benchmark):
    model = tiny_llama(rope_scaling={"type": "yarn", "factor": 4.0}, max_position_embeddings=4096)
    mlx_benchmark(lambda tokens: model(tokens, cache=make_prompt_cache(model)), mx.arange(64)[None])


def test_decoding_with_a_window(mlx_benchmark):
    model = tiny_llama()

    def decode(token):
        cache = make_prompt_cache(model, max_kv_size=8)
        for _ in range(10):
            token = model(token, cache=cache).argmax(-1)
            mx.eval(token)
        return token

    mlx_benchmark(decode, mx.array([[1]]))
